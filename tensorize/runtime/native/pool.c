/* The threads that share a kernel's loop.
 *
 * TVM's own pool is set up through the environment, pins the calling thread, and waits for every
 * worker, even one that is asleep or has lost its core. Here each thread starts on its own run of
 * a loop's tasks, which keeps its data in its cache, and then takes what others have not begun.
 * Workers start when they are needed and end when they have been idle for a while.
 *
 * Models that run one after another use the same pool, and those that run at once have one each.
 */
#include "cpu.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { TASKS_PER_THREAD = 16, SPIN_NS = 1000000, IDLE_SECONDS = 2 };

struct share {
  /* The next task in the low half, and the end in the high half. */
  _Alignas(LINE) _Atomic uint64_t range;
  _Atomic int is_alive, id;
  struct pool *pool;
  _Alignas(LINE) struct spares spares;
};
struct pool {
  _Alignas(LINE) task task;
  void *data;
  struct group group;
  struct cpu_run *run;
  _Atomic int cpu, epoch, is_backwards;
  _Alignas(LINE) _Atomic int left, failed, sleepers, workers, is_ending;
  /* Each worker that ends joins the one before it, so only the last is left to wait for. */
  _Atomic pthread_t last_ended;
  _Alignas(LINE) int threads, is_for_teams;
  const struct kernels *owner;
  struct pool *next;
  struct share shares[];
};

static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;
static struct pool *pools;
static int users;

static int claim(struct share *share, int from_end) {
  uint64_t range = share->range;
  for (;;) {
    uint32_t next = range, end = range >> 32;
    if (next >= end) return -1;
    uint64_t rest = from_end ? range - ((uint64_t)1 << 32) : range + 1;
    if (atomic_compare_exchange_weak(&share->range, &range, rest)) return from_end ? end - 1 : next;
  }
}

/* The job is read only after a claim, and cannot change until that task has been counted. */
static void work(struct pool *pool, int me) {
  if (me) local.spares = &pool->shares[me].spares, local.is_in_task = 1;
  for (int step = 0; step < pool->threads; step++) {
    struct share *share = pool->shares + (me + step) % pool->threads;
    int done = 0;
    for (int id; (id = claim(share, (step > 0) != pool->is_backwards)) >= 0; done++) {
      local.run = pool->run;
      if (!pool->failed && stoppable(pool->task, id, &pool->group, pool->data)) pool->failed = 1;
    }
    if (done) pool->left -= done;
  }
  if (me) local.is_in_task = 0;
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

static int wait_for_job(struct pool *pool, int seen) {
  int64_t end = now() + SPIN_NS;
  for (unsigned turn = 0; pool->epoch == seen && (turn % 256 || now() < end); turn++) relax(turn);
  if (pool->epoch != seen) return 1;
  struct timespec idle = {IDLE_SECONDS, 0};
  pool->sleepers++;
  long failed = syscall(SYS_futex, &pool->epoch, FUTEX_WAIT_PRIVATE, seen, &idle, 0, 0);
  pool->sleepers--;
  return !failed || errno != ETIMEDOUT;
}

static void wake(struct pool *pool) {
  syscall(SYS_futex, &pool->epoch, FUTEX_WAKE_PRIVATE, MOST_THREADS, 0, 0, 0);
}

/* Linux tends to wake a thread on its waker's processor, above all in a virtual machine. */
static void leave(int cpu, int threads) {
  cpu_set_t allowed, others;
  if (sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR(cpu, &others);
  if (CPU_COUNT(&allowed) >= threads && !sched_setaffinity(0, sizeof others, &others))
    sched_setaffinity(0, sizeof allowed, &allowed);
}

static void replace_last_ended(struct pool *pool, pthread_t thread) {
  pthread_t before = atomic_exchange(&pool->last_ended, thread);
  if (before) pthread_join(before, 0);
}

static void *worker(void *own) {
  struct share *share = own;
  struct pool *pool = share->pool;
  int seen;
  share->id = thread_id();
  do {
    seen = pool->epoch;
    leave(pool->cpu, pool->threads);
    work(pool, share - pool->shares);
  } while (!pool->is_ending && wait_for_job(pool, seen));
  free_spares(&share->spares);
  share->id = 0;
  share->is_alive = 0;
  replace_last_ended(pool, pthread_self());
  pool->workers--;
  return 0;
}

/* If a thread cannot be had, the others take its tasks. */
static void start(struct pool *pool, struct share *share) {
  sigset_t all, before;
  pthread_t thread;
  sigfillset(&all);
  sigdelset(&all, STOP);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  share->pool = pool;
  share->is_alive = 1;
  pool->workers++;
  if (pthread_create(&thread, 0, worker, share)) {
    share->is_alive = 0;
    pool->workers--;
  }
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

static void work_with_workers(struct pool *pool) {
  pool->cpu = sched_getcpu();
  pool->epoch++;
  if (pool->sleepers) wake(pool), sched_yield(); /* lets a worker that woke here leave */
  for (int i = 1; i < pool->threads; i++)
    if (!pool->shares[i].is_alive) start(pool, pool->shares + i);
  work(pool, 0);
  for (unsigned turn = 0; pool->left; turn++) relax(turn);
}

static void work_in_team(void *own) {
  struct pool *pool = own;
  work(pool, pool->run->team.number());
}

/* A second caller of the same model gets none, and works by itself. */
static struct pool *take_pool(const struct cpu_run *run) {
  struct pool *found = 0, **last = &pools;
  int is_for_teams = run->team.parallel != 0, is_second = 0;
  pthread_mutex_lock(&listing);
  for (struct pool *pool; (pool = *last); last = &pool->next) {
    is_second |= pool->owner == run->kernels;
    if (!found && !pool->owner && pool->threads == run->threads &&
        pool->is_for_teams == is_for_teams)
      found = pool;
  }
  size_t bytes = sizeof *found + run->threads * sizeof(struct share);
  if (is_second) found = 0;
  else if (!found && (*last = found = aligned_alloc(LINE, bytes)))
    memset(found, 0, bytes), found->threads = run->threads, found->is_for_teams = is_for_teams;
  if (found) found->owner = run->kernels;
  pthread_mutex_unlock(&listing);
  return found;
}

void leave_pool(struct cpu_run *run) {
  if (!run->pool) return;
  pthread_mutex_lock(&listing);
  run->pool->owner = 0, run->pool = 0;
  pthread_mutex_unlock(&listing);
}

int share_out(task body, void *data, int asked) {
  struct cpu_run *run = local.run;
  int64_t threads = run->threads, count = local.passes ?: threads,
          most = threads * TASKS_PER_THREAD;
  int is_alone = threads == 1 || count == 1 || local.is_small || local.is_in_task;
  local.passes = local.is_small = 0;
  if (is_alone || !(run->pool = run->pool ?: take_pool(run)))
    return stoppable(body, 0, &(struct group){0, 1}, data);
  struct pool *pool = run->pool;
  int64_t each = (count + most - 1) / most;
  uint64_t tasks = (count + each - 1) / each;
  pool->task = body, pool->data = data, pool->group.tasks = tasks, pool->run = run;
  pool->is_backwards = run->walker.is_backwards;
  pool->failed = 0;
  pool->left = tasks;
  for (int i = 0; i < threads; i++)
    pool->shares[i].range = (i * tasks + threads - 1) / threads |
                            ((i + 1) * tasks + threads - 1) / threads << 32;
  local.is_in_task = 1;
  pool->is_for_teams ? run->team.parallel(work_in_team, pool, threads, 0) : work_with_workers(pool);
  local.is_in_task = 0;
  return -pool->failed;
}

void signal_workers(void) {
  pthread_mutex_lock(&listing);
  for (struct pool *pool = pools; pool; pool = pool->next)
    for (int i = 1, id; i < pool->threads; i++)
      if ((id = pool->shares[i].id)) signal_thread(id);
  pthread_mutex_unlock(&listing);
}

/* After this, no thread is in our code, and it may be unloaded. */
static void end(struct pool *pool) {
  pool->is_ending = 1;
  pool->epoch++;
  wake(pool);
  while (pool->workers) sched_yield();
  replace_last_ended(pool, 0);
  for (int i = 0; i < pool->threads; i++) free_spares(&pool->shares[i].spares);
  free(pool);
}

static void forget_pools(void) {
  pools = 0, local.id = 0, listing = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_pools); }

void count_pool_users(int change) {
  pthread_mutex_lock(&listing);
  users += change;
  for (struct pool *pool; !users && (pool = pools);) pools = pool->next, end(pool);
  pthread_mutex_unlock(&listing);
}
