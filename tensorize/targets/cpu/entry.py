"""The C source that joins a model's kernels to the runtime."""

import math
from collections.abc import Mapping
from typing import Any

from tensorize.tir.expressions import shape_of

HOOKS = """\
#include <stdint.h>
/* The runtime fills these in. A kernel says how long its next parallel loop is, and where sizes
 * vary, whether that is too little work to share. */
void (*tensorize_note_loop)(int64_t), (*tensorize_note_work)(int64_t, int64_t);
void tensorize_next_loop(int64_t count) { tensorize_note_loop(count); }
void tensorize_next_work(int64_t work, int64_t least) { tensorize_note_work(work, least); }
"""
# DLPack's tensor, and the tagged argument of TVM's packed functions; tag 7 is a tensor's address.
# One that fails returns -1 as well, so it needs nothing of TVM's to say so.
PACKED_CALLS = """\
struct tensor {
  void *data; int device, id, rank; unsigned char code, bits; unsigned short lanes;
  const long *shape, *strides; long offset;
};
struct any { int tag, unused; void *value; };
__attribute__((visibility("hidden"))) void TVMFFIErrorSetRaisedFromCStr() {}
__attribute__((visibility("hidden"))) void TVMFFIErrorSetRaisedFromCStrParts() {}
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


def entry_source(packed: Mapping[str, Any]) -> str:
    """`packed` are the functions that TVM's own pipeline built, by symbol."""
    adapters = [PACKED_CALLS, *(_adapter(*pair) for pair in packed.items())] if packed else []
    return "\n".join([HOOKS, *adapters, ""])
