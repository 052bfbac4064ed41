/* The threads of one model.
 *
 * TVM's own pool is set up through the environment, pins the calling thread, and waits for every
 * worker, even one that is asleep or has lost its core. Here each thread starts on its own run of
 * a loop's tasks, which keeps its data in its cache, and then takes what others have not begun.
 * Workers start when they are needed and end when they have been idle for a while.
 *
 * This follows stop.c in one source.
 */
#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { TASKS_PER_THREAD = 16, SPIN_NS = 1000000, IDLE_SECONDS = 2 };

/* `range` holds the next task in its low half, and the end in its high half. */
static struct { _Alignas(64) _Atomic uint64_t range; _Atomic int alive, id; } shares[MOST_THREADS];
static struct {
  _Alignas(64) task run; void *data; struct group group; int caller;
  _Atomic int cpu, epoch, is_backwards;
} job;
static struct { _Alignas(64) _Atomic int left, failed, sleepers, busy, workers, ending; } state;
/* Each worker that ends joins the one before it, so only the last is left to wait for. */
static _Atomic pthread_t last_ended;
static int threads = 1;
static _Thread_local int64_t passes, is_small;
/* Every other iteration of a loop starts on the weights that the last one left in the cache. */
static _Thread_local int is_backwards;

/* A kernel says how long its next parallel loop is. */
void tensorize_next_loop(int64_t count) { passes = count; }

/* One whose sizes vary also says whether that is too little work to share. */
void tensorize_next_work(int64_t work, int64_t least) { is_small = work < least; }

static int claim(int share, int from_end) {
  uint64_t range = shares[share].range;
  for (;;) {
    uint32_t next = range, end = range >> 32;
    if (next >= end) return -1;
    uint64_t rest = from_end ? range - ((uint64_t)1 << 32) : range + 1;
    if (atomic_compare_exchange_weak(&shares[share].range, &range, rest))
      return from_end ? end - 1 : next;
  }
}

/* The job is read only after a claim, and cannot change until that task has been counted. */
static void work(int me) {
  for (int step = 0; step < threads; step++) {
    int done = 0;
    int share = (me + step) % threads;
    for (int id; (id = claim(share, (step > 0) != job.is_backwards)) >= 0; done++) {
      local.caller = job.caller;
      if (!state.failed && stoppable(job.run, id, &job.group, job.data)) state.failed = 1;
    }
    if (done) state.left -= done;
  }
}

static void relax(unsigned turn) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined __aarch64__
  __asm__ volatile("yield");
#endif
  if (turn % 256 == 255) sched_yield();
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int wait_for_job(int seen) {
  int64_t end = now() + SPIN_NS;
  for (unsigned turn = 0; job.epoch == seen && (turn % 256 || now() < end); turn++) relax(turn);
  if (job.epoch != seen) return 1;
  struct timespec idle = {IDLE_SECONDS, 0};
  state.sleepers++;
  long failed = syscall(SYS_futex, &job.epoch, FUTEX_WAIT_PRIVATE, seen, &idle, 0, 0);
  state.sleepers--;
  return !failed || errno != ETIMEDOUT;
}

/* Linux tends to wake a thread on its waker's processor, above all in a virtual machine. */
static void leave(int cpu) {
  cpu_set_t allowed, others;
  if (sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR(cpu, &others);
  if (CPU_COUNT(&allowed) >= threads && !sched_setaffinity(0, sizeof others, &others))
    sched_setaffinity(0, sizeof allowed, &allowed);
}

static void replace_last_ended(pthread_t thread) {
  pthread_t before = atomic_exchange(&last_ended, thread);
  if (before) pthread_join(before, 0);
}

static void *worker(void *number) {
  int me = local.number = (intptr_t)number, seen;
  shares[me].id = syscall(SYS_gettid);
  do {
    seen = job.epoch;
    leave(job.cpu);
    work(me);
  } while (!state.ending && wait_for_job(seen));
  shares[me].alive = shares[me].id = 0;
  replace_last_ended(pthread_self());
  state.workers--;
  return 0;
}

/* If a thread cannot be had, the others take its tasks. */
static void start(int number) {
  sigset_t all, before;
  pthread_t thread;
  sigfillset(&all);
  sigdelset(&all, STOP);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  shares[number].alive = 1, state.workers++;
  if (pthread_create(&thread, 0, worker, (void *)(intptr_t)number))
    shares[number].alive = 0, state.workers--;
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void signal_workers(void) {
  for (int i = 1, id; i < threads; i++)
    if ((id = shares[i].id)) signal_thread(id);
}

static int share_out(task run, void *data) {
  int64_t count = passes ? passes : threads, most = threads * TASKS_PER_THREAD;
  struct group alone = {0, 1};
  int is_alone = threads == 1 || count == 1 || is_small;
  passes = is_small = 0;
  /* A second caller of the same model works by itself. */
  if (is_alone || atomic_exchange(&state.busy, 1)) return stoppable(run, 0, &alone, data);
  int64_t each = (count + most - 1) / most;
  uint64_t tasks = (count + each - 1) / each;
  job.run = run, job.data = data, job.group.tasks = tasks, job.cpu = sched_getcpu();
  job.caller = local.caller, job.is_backwards = is_backwards;
  state.failed = 0, state.left = tasks;
  for (int i = 0; i < threads; i++)
    shares[i].range = (i * tasks + threads - 1) / threads |
                      ((i + 1) * tasks + threads - 1) / threads << 32;
  job.epoch++;
  if (state.sleepers) {
    syscall(SYS_futex, &job.epoch, FUTEX_WAKE_PRIVATE, MOST_THREADS, 0, 0, 0);
    sched_yield(); /* lets a worker that woke here leave */
  }
  for (int i = 1; i < threads; i++)
    if (!shares[i].alive) start(i);
  work(0);
  for (unsigned turn = 0; state.left; turn++) relax(turn);
  int failed = state.failed;
  state.busy = 0;
  return -failed;
}

static int launch(task run, void *data, int asked) {
  jmp_buf *way_out = local.way_out;
  local.way_out = 0;
  int failed = share_out(run, data);
  local.way_out = way_out;
  return failed;
}

static void forget_workers(void) {
  for (int i = 0; i < threads; i++) shares[i].alive = shares[i].id = 0, shares[i].range = 0;
  state.sleepers = state.busy = state.workers = local.caller = 0, last_ended = 0;
}

/* After this, no thread is in the library, and it may be unloaded. */
void tensorize_end_threads(void) {
  state.ending = 1, job.epoch++;
  syscall(SYS_futex, &job.epoch, FUTEX_WAKE_PRIVATE, MOST_THREADS, 0, 0, 0);
  while (state.workers) sched_yield();
  replace_last_ended(0);
  free_spares();
}

__attribute__((weak)) int (*__TVMBackendParallelLaunch)(task, void *, int);

/* Called once, after any loader of TVM's has filled in its launcher. Returns the number in force. */
int tensorize_use_threads(int count) {
  __TVMBackendParallelLaunch = launch;
  watch_memory();
  pthread_atfork(0, 0, forget_workers);
  return threads = count < MOST_THREADS ? count : MOST_THREADS;
}
