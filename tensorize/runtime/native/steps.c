/* Calls a plan's kernels on the processor. */
#include "cpu.h"

#include <time.h>

/* One thread's own clock stops while other processes have the core. */
static double seconds(const struct cpu_run *run) {
  struct timespec time;
  clock_gettime(run->threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int note_time(struct cpu_run *run, word step, double started) {
  struct timed timed = {step, seconds(run) - started}, *times = run->times;
  if (!(run->timed & (run->timed - 1))) /* its room doubles at each power of two */
    times = realloc(times, (2 * run->timed + 1) * sizeof timed);
  if (!times) return -1;
  run->times = times, times[run->timed++] = timed;
  return 0;
}

static int launch(struct walker *walker, word first, word end) {
  struct cpu_run *run = (struct cpu_run *)walker;
  for (word at = first; at < end && !is_unwanted(run); at++) {
    const struct step *step = run->program->steps.at + at;
    double started = run->is_timed ? seconds(run) : 0;
    if (run->kernels->at[step->kernel](run->addresses + step->first_slot)) return -1;
    if (run->is_timed && note_time(run, at, started)) return -1;
  }
  return -is_unwanted(run);
}

static int read_slot(struct walker *walker, word slot, int64_t *value) {
  memcpy(value, ((struct cpu_run *)walker)->addresses[slot], sizeof *value);
  return 0;
}

static int walk_to(int id, struct group *group, void *end) {
  struct cpu_run *run = local.run;
  return walk(run->program, 0, *(word *)end, run->table, &run->walker) < 0;
}

int run_steps(struct cpu_run *run, word end) {
  run->walker = (struct walker){launch, read_slot};
  run->caller = thread_id(), run->timed = 0;
  local.run = run, local.spares = &run->spares, local.passes = local.is_small = 0;
  int failed = stoppable(walk_to, 0, 0, &end);
  local.run = 0;
  leave_pool(run);
  if (!failed) return 0;
  return fail("A kernel failed: it could not get its memory, or an assertion in its TensorIR "
              "function does not hold. Free some memory, or check the inputs.");
}
