/* The processor as a device. A kernel is `int kernel(void **arguments)`, in a library of TVM's. */
#ifndef TENSORIZE_CPU_H
#define TENSORIZE_CPU_H
#include "runtime.h"

#include <setjmp.h>
#include <signal.h>

/* The signal is ignored by default, so one that comes late does no harm. */
enum { STOP = SIGURG, MOST_HELD = 32, MOST_THREADS = 256, NAME_BYTES = 192 };

/* library.c */
struct kernels {
  /* Where its instructions lie. */
  const char *start, *end;
  int (*at[])(void **);
};
void *open_library(const void *content, size_t bytes, char name[NAME_BYTES]);
struct kernels *find_kernels(const struct program *, void *library);
void free_kernels(struct kernels *);

/* The caller's OpenMP, whose threads then work in place of ours. */
struct team {
  void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
  int (*number)(void);
};
/* Blocks that a thread's kernels have given back, by depth. Each starts with its size. */
struct spares { uint64_t *at[MOST_HELD]; };
struct timed { word step; double seconds; };
struct cpu_run {
  struct walker walker;
  const struct program *program;
  const struct kernels *kernels;
  /* Of each slot. */
  void **addresses;
  int32_t *table;
  int threads, caller;
  struct team team;
  struct pool *pool;
  struct spares spares;
  int is_timed;
  struct timed *times;
  word timed;
};

/* steps.c: walks the items before `end`. */
int run_steps(struct cpu_run *, word end);

/* cpu.c */
struct block { char *start; word bytes; };
struct cpu_session {
  struct session session;
  struct cpu_run run;
  const char *weights;
  struct block arena, state;
  /* The slots of the inputs and outputs. */
  word *open_slots, open_count;
};
struct cpu_session *new_cpu_session(const struct program *, const struct kernels *,
                                    const void *weights, int threads);
int run_on_cpu(struct cpu_session *, void *const *inputs, void *const *outputs);
int map_block(struct block *, word bytes, int advice);
void unmap_block(struct block);

/* stop.c */
struct group { void *barrier; int tasks; };
typedef int (*task)(int, struct group *, void *);
extern _Thread_local struct local {
  jmp_buf *volatile way_out;
  /* Whose kernels the thread is in, and where it keeps their memory. */
  struct cpu_run *run;
  struct spares *spares;
  int id, is_in_task, count;
  /* What its kernel has said of the next parallel loop. */
  int64_t passes, is_small;
  void *held[MOST_HELD];
} local;
int thread_id(void);
int stoppable(task, int id, struct group *, void *data);
int is_unwanted(const struct cpu_run *);
void signal_thread(int id);
void stop_run(int caller);
void *borrow(int device, int id, uint64_t bytes, int code, int bits);
int give_back(int device, int id, void *data);
void free_spares(struct spares *);

/* pool.c */
int share_out(task, void *data, int asked);
void leave_pool(struct cpu_run *);
void signal_workers(void);
/* The threads end with the last user. */
void count_pool_users(int change);
#endif
