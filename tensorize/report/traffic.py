"""What one kernel moves and computes."""

from __future__ import annotations

from collections.abc import Container, Sequence
from collections.abc import Mapping as ReadOnlyDict
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Control, Graph, Opaque, Reduction, Stage
from tensorize.graph.mapping import Mapping
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.grouping import kernel_of
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.work import bytes_moved
from tensorize.sizes import Extent, Symbol, typical, value_of
from tensorize.targets.roofline import Roofline
from tensorize.tir.dtypes import exact_type, holds
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    as_choice,
    dtype_of,
    extent_of,
    loads_in,
    vars_in,
)

# The plain operations that it takes to round an element and put it in its place.
_CONVERSION = 2


class Demand(NamedTuple):
    bytes: int = 0
    weight_bytes: int = 0
    # As the bytes that the chip could move in the same time.
    arithmetic: float = 0

    @property
    def cost(self) -> float:
        return max(self.bytes, self.arithmetic)

    def share(self, at: int, count: int) -> Demand:
        """One of so many equal parts, which add up to the whole."""
        nbytes, weights = ((n + at) // count for n in (self.bytes, self.weight_bytes))
        return Demand(nbytes, weights, self.arithmetic / count)


@dataclass(frozen=True)
class Meter:
    roofline: Roofline
    # The value at which each size that varies is reported. Any other has its typical one.
    sizes: ReadOnlyDict[Symbol, int]

    def at(self, extent: Extent) -> int:
        return int(typical(value_of(extent, self.sizes)))

    def demand(self, kernel: Kernel | Opaque, tiles: Sequence[tuple[Mapping, int]]) -> Demand:
        """`tiles` has each tiled product's mapping, and how many products share that."""
        arithmetic = sum(self._time(x.issued_macs, x.instruction) / count for x, count in tiles)
        if isinstance(kernel, Opaque):
            tiled = {origin for origin, x in kernel.decisions.items() if x.mapping}
            arithmetic += self._time(sum(x.macs or 0 for x in kernel.products if x not in tiled))
        elif not tiles:  # only the terms of reductions count
            arithmetic = sum(
                self._time(x.points * extent_of(kernel.rows), None, dtype_of(x.reduction.total))
                for x in kernel.stages
                if x.reduction and x.reduction.only_if is None
            )
        moved, weights = map(self.at, bytes_moved(kernel))
        return Demand(moved, weights, arithmetic)

    def effort(self, graph: Graph) -> float:
        """Of a decided graph's contractions, if nothing overlapped. It only compares policies."""
        bodies = (body for x in graph.nodes if isinstance(x, Control) for body in x.bodies)
        effort = sum(map(self.effort, bodies), 0.0)
        for stage in (x for x in graph.stages if x.products):
            kernel = replace(
                kernel_of([stage], graph), mapping=None if stage.softmax else stage.mapping
            )
            demand = self.demand(kernel, [(x.mapping, 1) for x in stage.products if x.mapping])
            converted = sum(_converted(x, stage, graph) for x in stage.products)
            effort += demand.bytes + demand.arithmetic + self._time(_CONVERSION * converted)
        return effort

    def _time(
        self, macs: Extent, record: Instruction | None = None, summed_in: str = "float32"
    ) -> float:
        summed_in = record.c.dtype if record else summed_in
        return self.at(macs) / self.roofline.macs_per_byte(record, summed_in)


def _converted(product: Reduction, stage: Stage, graph: Graph) -> Extent:
    """The elements that each run must round to the instruction's types."""
    if not (product.mapping and (record := product.mapping.instruction)):
        return 0
    count = 0
    for value, operand in ((product.term.a, record.a), (product.term.b, record.b)):
        is_packed_ahead = graph.is_constant(value) and not product.reads_codes
        is_split = product.mapping.promotes
        if not is_packed_ahead and (is_split or not holds(operand.dtype, exact_type(value))):
            count += extent_of(axis for axis in stage.all_axes if axis.var in vars_in(value))
    return count


def kind_of(kernel: Kernel | Opaque, checks: Container[Buffer]) -> str:
    if isinstance(kernel, Opaque):
        return "function"
    if kernel.stages[-1].output in checks:
        return "check"
    if any(loads_in(x.indices) for stage in kernel.stages for x in loads_in(stage.expressions)):
        return "gather"
    if any(stage.reduction for stage in kernel.stages):
        return "reduction"
    return "copy" if all(_only_moves(stage.value) for stage in kernel.stages) else "elementwise"


def _only_moves(value: Expr) -> bool:
    if isinstance(value, tirx.Cast):
        return _only_moves(value.value)
    if choice := as_choice(value):
        return not loads_in(choice[0]) and all(map(_only_moves, choice[1:]))
    return isinstance(value, TensorLoad | tirx.IntImm | tirx.FloatImm)
