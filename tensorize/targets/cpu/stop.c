/* Ends a run from another thread, however long its kernel is.
 *
 * Kernels test no flag. A signal makes a thread jump out of one, but only from this library's own
 * instructions: inside the C library or TVM it may hold a lock, so the signal is sent again.
 */
#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* It is ignored by default, so one that comes late does no harm. */
enum { STOP = SIGURG, MOST_HELD = 32, MOST_THREADS = 256, LINE = 64 };

struct group { void *barrier; int tasks; };
typedef int (*task)(int, struct group *, void *);

static _Thread_local struct local {
  /* Set only while the thread is in a kernel's own code. */
  jmp_buf *volatile way_out;
  /* The id of the thread whose run this is. */
  volatile int caller;
  /* Its number among the workers; 0 for a caller. */
  int number;
  /* The memory that its kernels have borrowed. */
  int count;
  void *held[MOST_HELD];
} local;
static _Atomic int unwanted;

__attribute__((weak)) void *(*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int);
__attribute__((weak)) int (*__TVMBackendFreeWorkspace)(int, int, void *);
static typeof(__TVMBackendAllocWorkspace) allocate;
static typeof(__TVMBackendFreeWorkspace) release;

/* A block that is given back waits here, by thread and by depth. It starts with its size. */
static _Atomic(uint64_t *) spare[MOST_THREADS][MOST_HELD];

static void *take_spare(int device, int id, uint64_t bytes, int code, int bits) {
  uint64_t *block = atomic_exchange(&spare[local.number][local.count % MOST_HELD], 0);
  if (!block || *block < bytes) {
    free(block);
    if (!(block = aligned_alloc(LINE, (bytes / LINE + 2) * LINE))) return 0;
    *block = bytes;
  }
  return (char *)block + LINE;
}

static int keep_spare(int device, int id, void *data) {
  uint64_t *block = (uint64_t *)((char *)data - LINE);
  free(atomic_exchange(&spare[local.number][local.count % MOST_HELD], block));
  return 0;
}

static void free_spares(void) {
  for (int i = 0; i < MOST_THREADS; i++)
    for (int depth = 0; depth < MOST_HELD; depth++)
      if (spare[i][depth]) free(atomic_exchange(&spare[i][depth], 0));
}

static void *borrow(int device, int id, uint64_t bytes, int code, int bits) {
  jmp_buf *way_out = local.way_out;
  local.way_out = 0;
  void *data = allocate(device, id, bytes, code, bits);
  if (data && local.count < MOST_HELD) local.held[local.count++] = data;
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  local.way_out = way_out;
  return data;
}

static int give_back(int device, int id, void *data) {
  jmp_buf *way_out = local.way_out;
  local.way_out = 0;
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  for (int i = local.count - 1; i >= 0; i--)
    if (local.held[i] == data) local.held[i] = local.held[--local.count];
  int failed = release(device, id, data);
  local.way_out = way_out;
  return failed;
}

/* The loader may have given it an allocator. */
static void watch_memory(void) {
  allocate = __TVMBackendAllocWorkspace ?: take_spare;
  release = __TVMBackendFreeWorkspace ?: keep_spare;
  __TVMBackendAllocWorkspace = borrow, __TVMBackendFreeWorkspace = give_back;
}

/* A task that fails or is stopped gives its memory back. */
static int stoppable(task run, int id, struct group *group, void *data) {
  jmp_buf here, *outer = local.way_out;
  int count = local.count;
  volatile int failed = -1;
  if (!_setjmp(here)) {
    local.way_out = &here;
    failed = run(id, group, data);
  }
  local.way_out = 0;
  while (failed && local.count > count) release(1, 0, local.held[--local.count]);
  local.way_out = outer;
  return failed;
}

__attribute__((noinline)) static int is_unwanted(void) {
  int thread = unwanted;
  return thread && thread == local.caller;
}

static int start_run(task steps, void *table) {
  if (!local.caller) local.caller = syscall(SYS_gettid);
  return stoppable(steps, 0, 0, table);
}

static void jump_out(int number, siginfo_t *info, void *context) {
  extern const char __ehdr_start[] __attribute__((visibility("hidden")));
  extern const char _etext[] __attribute__((visibility("hidden")));
#ifdef __x86_64__
  const char *at = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
#else
  const char *at = (char *)((ucontext_t *)context)->uc_mcontext.pc;
#endif
  if (at >= __ehdr_start && at < _etext && local.way_out && is_unwanted())
    _longjmp(*local.way_out, 1);
}

static void signal_thread(int thread) { syscall(SYS_tgkill, getpid(), thread, STOP); }
static void signal_workers(void);

/* One try, which borrows the signal for a moment. */
void tensorize_stop(int caller) {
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
