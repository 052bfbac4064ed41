"""The C source that joins a model's kernels into one library."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorize.runtime.flow import Flow
from tensorize.runtime.steps import Block, Guard, If, Launches, Let, Loop, Step, place_read
from tensorize.sizes.size import Atom, Division, Extent, Symbol, ordered
from tensorize.tir.expressions import shape_of

RUNTIME = [Path(__file__).with_name(name) for name in ("stop.c", "pool.c", "flow.c")]
# A caller may know its tensors by one handle, and find it slow to look up their addresses: a list
# of objects lies at one offset from that, and each one's address at another offset from the object.
BY_HANDLES = """\
static long list_offset, address_offset;
void tensorize_use_offsets(int list, int at) {{ list_offset = list, address_offset = at; }}
static void *tensor(char *handle, int number) {{
  return *(void **)(((char **)(handle + list_offset))[number] + address_offset);
}}

int tensorize_run(void **table, char *given, char *wanted) {{
  void *inputs[] = {{{input}0}}, *outputs[] = {{{output}0}};
  return tensorize_call(table, inputs, outputs);
}}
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


class _FlowWriter:
    """Does in C what `Flow.walk` does."""

    def __init__(self, steps: Sequence[Step], flow: Flow) -> None:
        self.steps, self.slots = steps, {x: at for at, x in enumerate(flow.symbols)}
        self.offsets = list(itertools.accumulate((len(x.arguments) for x in steps), initial=0))
        self.numbers, self.reads = itertools.count(1), itertools.count(self.offsets[-1])

    def value(self, extent: Extent) -> str:
        def factor(atom: Atom) -> str:
            if isinstance(atom, Division):
                name = "quotient" if atom.sign == "//" else "modulo"
                return f"{name}({', '.join(map(self.value, atom.parts))})"
            assert isinstance(atom, Symbol)
            return f"sizes[{self.slots[atom]}]"

        terms = (" * ".join([f"(wide){n}", *map(factor, atoms)]) for atoms, n in ordered(extent))
        return " + ".join(terms) or "0"

    def lines(self, block: Block) -> Iterator[str]:
        for item in block:
            if isinstance(item, Launches):
                for step, offset in zip(
                    self.steps[slice(*item)], self.offsets[item.first :], strict=False
                ):
                    yield f"if ({step.kernel}(table + {offset}) || is_unwanted()) return -1;"
            elif isinstance(item, If):
                yield f"if ({self.value(item.condition)} > 0) {{"
                yield from (*self.lines(item.then), "} else {", *self.lines(item.otherwise), "}")
            elif isinstance(item, Loop):
                yield f"while ({self.value(item.condition)} > 0) {{"
                yield from (*self.lines(item.body), "if (is_unwanted()) return -1;")
                yield from ("is_backwards = !is_backwards;", "}", "is_backwards = 0;")
            else:
                yield self._check(item)

    def _check(self, check: Any) -> str:
        found = f"*(int64_t *)table[{next(self.reads)}]" if place_read(check) else ""
        if isinstance(check, Let):
            at, value = self.slots[check.symbol], found or self.value(check.value)
            found, room = f"sizes[{at}]", f"sizes[{len(self.slots) + at}]"
            fails = f"({found} = saturated({value})) < {check.symbol.low} || {found} > {room}"
        elif isinstance(check, Guard):
            fails = f"{found} != INT64_MIN"
        else:
            found, fails = "0", f"{self.value(check.more - check.less)} < 0"
        words = f"sizes + {2 * len(self.slots)}"
        return f"if ({fails}) return stopped({words}, {next(self.numbers)}, {found});"


def entry_source(steps: Sequence[Step], flow: Flow | None, packed: Mapping[str, Any]) -> str:
    """`packed` are the functions that TVM's own pipeline built, by symbol."""
    flow = flow or Flow((), (Launches(0, len(steps)),), None)
    places = [*(place for step in steps for place in step.arguments), *flow.places]
    lines = [f"int {name}(void **);" for name in dict.fromkeys(step.kernel for step in steps)]
    lines += [PACKED_CALLS, *(_adapter(*pair) for pair in packed.items())] if packed else []
    lines += ["", "static int steps(int id, struct group *group, void *data) {"]
    lines.append("  void **table = data;")
    if flow.table:
        lines.append(f"  int32_t *sizes = table[{len(places) - 1}];")
    lines += [f"  {line}" for line in _FlowWriter(steps, flow).lines(flow.block)]
    lines += ["  return 0;", "}", ""]
    lines.append("int tensorize_call(void **table, void *const *inputs, void *const *outputs) {")
    counts = {"input": 0, "output": 0}
    for slot, (region, at, _) in enumerate(places):
        if region in counts:
            lines.append(f"  table[{slot}] = {region}s[{at}];")
            counts[region] = max(counts[region], at + 1)
    lines += ["  return start_run(steps, table);", "}", ""]
    listed = {
        region: "".join(f"tensor({handle}, {at}), " for at in range(counts[region]))
        for region, handle in (("input", "given"), ("output", "wanted"))
    }
    return "\n".join([*(path.read_text() for path in RUNTIME), *lines, BY_HANDLES.format(**listed)])
