"""The C source that joins a model's kernels into one library."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensorize.graph.expressions import shape_of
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


# DLPack's tensor, and the tagged argument of TVM's packed functions; tag 7 is a tensor's address.
PACKED_CALLS = """\
struct tensor {
  void *data; int device, id, rank; unsigned char code, bits; unsigned short lanes;
  const long *shape, *strides; long offset;
};
struct any { int tag, unused; void *value; };
"""


def _adapter(symbol: str, function: Any) -> str:
    lines = [f"int __tvm_ffi_{symbol}(void *, struct any *, int, struct any *);"]
    lines.append(f"int {symbol}(void **data) {{")
    for at, buffer in enumerate(function.params):
        shape, dtype = shape_of(buffer), buffer.ty.dtype.dtype
        strides = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
        arrays = ", ".join(f"(long[]){{{''.join(f'{n}, ' for n in x)}0}}" for x in (shape, strides))
        kind = f"{len(shape)}, {int(dtype.type_code)}, {dtype.bits}, 1"
        lines.append(f"  struct tensor t{at} = {{data[{at}], 1, 0, {kind}, {arrays}, 0}};")
    count = len(function.params)
    arguments = ", ".join(f"{{7, 0, &t{at}}}" for at in range(count))
    lines.append(f"  struct any arguments[] = {{{arguments}}}, result = {{0}};")
    return "\n".join([*lines, f"  return __tvm_ffi_{symbol}(0, arguments, {count}, &result);", "}"])


def entry_source(steps: Sequence[Step], packed: Mapping[str, Any]) -> str:
    """`packed` are the functions that TVM's own pipeline built, by symbol."""
    lines = [f"int {name}(void **);" for name in dict.fromkeys(step.kernel for step in steps)]
    lines += [PACKED_CALLS, *(_adapter(*pair) for pair in packed.items())] if packed else []
    lines += ["", "int tensorize_run(void **table) {"]
    offset = 0
    for step in steps:
        lines.append(f"  if ({step.kernel}(table + {offset})) return -1;")
        offset += len(step.arguments)
    return "\n".join([THREADS, *lines, "  return 0;", "}", ""])
