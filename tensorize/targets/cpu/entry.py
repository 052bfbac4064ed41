"""The C source that joins a model's kernels into one library."""

from collections.abc import Sequence

from tensorize.runtime.artifact import Step

# Kernels reach TVM's pool through this pointer. Standing between the two lets each model have
# its own number of threads, with no change to the pool that the rest of the process uses.
THREADS = """\
#include <pthread.h>

struct group { void *sync; int tasks; };
typedef int (*task)(int, struct group *, void *);
typedef int (*launcher)(task, void *, int);

__attribute__((weak)) launcher __TVMBackendParallelLaunch;
static launcher pool;
static int threads; /* 0 for all of the pool's */

static int launch(task run, void *data, int tasks) {
  struct group alone = {0, 1};
  return threads == 1 ? run(0, &alone, data) : pool(run, data, threads);
}

/* A forked child has the pool, but not its threads. */
static void after_fork(void) { threads = 1; }

void tensorize_set_up(launcher tvm_pool, int count) {
  pool = tvm_pool;
  threads = count;
  __TVMBackendParallelLaunch = launch;
  pthread_atfork(0, 0, after_fork);
}
"""


def entry_source(steps: Sequence[Step]) -> str:
    lines = [f"int {name}(void **);" for name in dict.fromkeys(step.kernel for step in steps)]
    lines += ["", "int tensorize_run(void **table) {"]
    offset = 0
    for step in steps:
        lines.append(f"  if ({step.kernel}(table + {offset})) return -1;")
        offset += len(step.arguments)
    return "\n".join([THREADS, *lines, "  return 0;", "}", ""])
