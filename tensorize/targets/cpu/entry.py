"""The C source that joins a model's kernels into one library."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorize.runtime.artifact import Step
from tensorize.tir.expressions import shape_of

RUNTIME = [Path(__file__).with_name(name) for name in ("stop.c", "pool.c")]
# A run's tensors come as one handle, so that the caller need not look up their addresses: a list
# of objects lies at one offset from it, and each one's address at another offset from the object.
TENSORS = """\
static long list_offset, address_offset;
void tensorize_use_offsets(int list, int address) { list_offset = list, address_offset = address; }
static void *tensor(char *handle, int number) {
  return *(void **)(((char **)(handle + list_offset))[number] + address_offset);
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
    lines += ["", "static int steps(int id, struct group *group, void *table) {"]
    offset = 0
    for step in steps:
        lines.append(f"  if ({step.kernel}((void **)table + {offset}) || is_unwanted()) return -1;")
        offset += len(step.arguments)
    lines += ["  return 0;", "}", ""]
    lines.append("int tensorize_run(void **table, char *inputs, char *outputs) {")
    for slot, place in enumerate(place for step in steps for place in step.arguments):
        if place.region in ("input", "output"):
            lines.append(f"  table[{slot}] = tensor({place.region}s, {place.at});")
    lines += ["  return start_run(steps, table);", "}", ""]
    return "\n".join([*(path.read_text() for path in RUNTIME), TENSORS, *lines])
