/* Ends a run from another thread, however long its kernel is, and takes back what it borrowed.
 *
 * Kernels test no flag. A signal makes a thread jump out of one, but only from the model's own
 * instructions: inside the C library or TVM it may hold a lock, so the signal is sent again.
 */
#include "cpu.h"

#include <stdatomic.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

_Thread_local struct local local;
static _Atomic int unwanted;

int thread_id(void) { return local.id ?: (local.id = syscall(SYS_gettid)); }

void *borrow(int device, int id, uint64_t bytes, int code, int bits) {
  uint64_t **spare = local.spares->at + local.count % MOST_HELD, *block = *spare;
  *spare = 0;
  if (!block || *block < bytes) {
    free(block);
    if (!(block = aligned_alloc(LINE, (bytes / LINE + 2) * LINE))) return 0;
    *block = bytes;
  }
  if (local.count < MOST_HELD) local.held[local.count++] = (char *)block + LINE;
  return (char *)block + LINE;
}

int give_back(int device, int id, void *data) {
  for (int i = local.count - 1; i >= 0; i--)
    if (local.held[i] == data) local.held[i] = local.held[--local.count];
  uint64_t **spare = local.spares->at + local.count % MOST_HELD;
  free(*spare);
  *spare = (uint64_t *)((char *)data - LINE);
  return 0;
}

void free_spares(struct spares *spares) {
  for (int depth = 0; depth < MOST_HELD; depth++) free(spares->at[depth]), spares->at[depth] = 0;
}

/* A task that fails or is stopped gives its memory back. */
int stoppable(task run, int id, struct group *group, void *data) {
  jmp_buf here, *outer = local.way_out;
  int count = local.count;
  volatile int failed = -1;
  if (!_setjmp(here)) {
    local.way_out = &here;
    failed = run(id, group, data);
  }
  local.way_out = outer;
  while (failed && local.count > count) give_back(1, 0, local.held[local.count - 1]);
  return failed;
}

int is_unwanted(const struct cpu_run *run) { return unwanted == run->caller; }

static void jump_out(int number, siginfo_t *info, void *context) {
#ifdef __x86_64__
  const char *at = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
#else
  const char *at = (char *)((ucontext_t *)context)->uc_mcontext.pc;
#endif
  const struct cpu_run *run = local.way_out ? local.run : 0;
  if (run && at >= run->kernels->start && at < run->kernels->end && is_unwanted(run))
    _longjmp(*local.way_out, 1);
}

void signal_thread(int id) { syscall(SYS_tgkill, getpid(), id, STOP); }

/* One try, which borrows the signal for a moment. */
void stop_run(int caller) {
  struct sigaction ours = {.sa_sigaction = jump_out}, before;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_RESTART;
  sigaction(STOP, &ours, &before);
  unwanted = caller;
  for (int turn = 0; turn < 20; turn++) {
    signal_thread(caller);
    signal_workers();
    usleep(500);
  }
  unwanted = 0;
  sigaction(STOP, &before, 0);
}
