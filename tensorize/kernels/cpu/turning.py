"""An elementwise stage that reads a tensor across its lines: squares are turned in registers."""

from __future__ import annotations

from dataclasses import dataclass, replace

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, TensorLoad

from tensorize.graph.ir import Stage
from tensorize.kernels.code import VECTORIZED
from tensorize.kernels.cpu.staging import transpose
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.strides import main_read
from tensorize.sizes import is_fixed
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Axis,
    Expr,
    as_choice,
    collect,
    dtype_of,
    index,
    linear_form,
    load,
    loads_in,
    rewrite,
    substitute,
)

LEAST_SIDE = 4
# The most squares that are taken in a row along the read's lines, which a prefetcher follows.
MOST_TOGETHER = 32


@dataclass(frozen=True, eq=False)
class Turning:
    stage: Stage
    read: Expr
    # Along which the read has its neighbours. The result has them along its last axis.
    across: Axis
    side: int

    @staticmethod
    def find(stage: Stage, lanes: int) -> Turning | None:
        read = None if stage.reduction else main_read(stage.value)
        if read is None or len(stage.axes) < 2 or not is_fixed(stage.points):
            return None
        # A read that a condition guards may lie outside its tensor.
        is_guarded = any(as_choice(x) and loads_in(x) for x in collect(stage.value, Call))
        forms = [linear_form(x.indices[0], stage.axes) for x in (read, stage.written)]
        if is_guarded or loads_in(read.indices) or not (forms[0] and forms[1]):
            return None
        strides = list(forms[0][0])
        if 1 not in strides[:-1] or strides[-1] in (0, 1) or forms[1][0][-1] != 1:
            return None
        across = stage.axes[strides.index(1)]
        side = 1 << min(lanes, across.extent, stage.axes[-1].extent).bit_length() - 1
        is_alone = stage.output not in stage.reads
        return Turning(stage, read, across, side) if side >= LEAST_SIDE and is_alone else None

    def write(self, writer: CpuWriter, parallel: bool) -> None:
        """The last square on each side overlaps the one before."""
        stage, side, across, last = self.stage, self.side, self.across, self.stage.axes[-1]
        squares = ceil_div(across.extent, side)
        together = max(n for n in range(1, MOST_TOGETHER + 1) if squares % n == 0)
        group, column = (
            Axis.new("group", squares // together),
            Axis.new("column", ceil_div(last.extent, side)),
        )
        outer = [x for x in stage.axes[:-1] if x is not across]
        for point in writer.points([*outer, group, column], parallel):
            with writer.loop(together, name="square") as own:
                numbers = point[group.var] * together + own, point[column.var]
                top, left = (
                    tirx.Min(at * side, index(x.extent - side)) if x.extent % side else at * side
                    for at, x in zip(numbers, (across, last), strict=True)
                )
                square = writer.allocate([side, side], dtype_of(self.read), "square", on_stack=True)
                firsts = (point | {across.var: top, last.var: left + at} for at in range(side))
                reads = [substitute(self.read, x) for x in firsts]
                transpose(writer, reads, square, (index(0), index(0)), side)
                with writer.loop(side, name="row") as i, writer.loop(side, VECTORIZED, "lane") as j:
                    value = self._reading(load(square, [i, j]))
                    at = point | {across.var: top + i, last.var: left + j}
                    writer.store_result(replace(stage, value=value), at)

    def _reading(self, element: Expr) -> Expr:
        def moved(read: Expr) -> Expr:
            return element if tvm_ffi.structural_equal(read, self.read) else read

        return rewrite(self.stage.value, TensorLoad, moved)
