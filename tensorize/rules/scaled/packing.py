"""Lay a block-scaled operand out as its instruction reads it: in a launch, or now if constant.

Codes are bytes, as [batch, row, k]. Scales are words of four along k, as [batch, word, row].
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from tensorize.graph.evaluate import evaluate
from tensorize.graph.ir import Graph, Stage
from tensorize.intrin.forms import E4M3, word_span
from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InShared, operand_of
from tensorize.rules.scaled.factors import Blocks
from tensorize.sizes import Extent, is_fixed
from tensorize.support.integers import round_up
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    cast,
    constant,
    dtype_of,
    extent_of,
    index,
    load,
    new_buffer,
    ravel,
    substitute,
    unravel,
)
from tensorize.tir.indices import fused
from tensorize.tir.narrow_floats import decoded, values_of

# The rows of scales are padded to a multiple of this. For tensor memory, the four quarters of so
# many rows are interleaved.
ROWS, QUARTER = 128, 32


def scale_rows(rows: Extent) -> Extent:
    return round_up(rows, ROWS)


class Packed:
    """`classes` are the operand's axes: batch, rows and k. `name` is "a" or "b"."""

    def __init__(
        self,
        blocks: Blocks,
        record: Instruction,
        name: str,
        classes: Sequence[Sequence[Axis]],
        graph: Graph,
        source: str,
    ) -> None:
        self.blocks, self.classes, self.graph, self.source = blocks, classes, graph, source
        self.operand, self.scale = operand_of(record, name), operand_of(record, f"{name}_scale")
        self.block, self.span = record.steps_of(f"{name}_scale")["k"], word_span(record, "a_scale")
        self.batches, self.rows, self.k = map(extent_of, classes)
        self.depth = round_up(self.k, self.span)
        self.stages: list[Stage] = []
        self.codes, self.scales = self._pack_codes(), self._pack_scales()

    def element(self, batch: Expr, row: Expr, k: Expr) -> Expr:
        """The operand's value, from what was packed."""
        each = self.operand.per_carrier
        shape = [self.batches, self.rows, self.depth // each]
        byte = load(self.codes, [ravel([batch, row, k // each], shape)])
        code = byte >> cast("uint8", k % each * 4)
        shape = [self.batches, self.depth // self.span, scale_rows(self.rows)]
        place = self._turned(row, ROWS // QUARTER, QUARTER)
        word = load(self.scales, [ravel([batch, k // self.span, place], shape)])
        scale = cast("uint8", word >> cast("uint32", k // self.block % 4 * 8))
        return tirx.Mul(decoded(code, self.operand.dtype), decoded(scale, self.scale.dtype))

    def _turned(self, row: Expr, lines: int, length: int) -> Expr:
        if not isinstance(self.scale, InShared):
            return row
        return row // ROWS * ROWS + row % length * lines + row % ROWS // length

    def _at(self, value: Expr, *place: Expr) -> Expr:
        """Zero beyond the edges."""
        points = (unravel(at, axes) for at, axes in zip(place, self.classes, strict=True))
        value = substitute(value, {var: at for point in points for var, at in point.items()})
        exists = tirx.And(place[1] < index(self.rows), place[2] < index(self.k))
        return tirx.if_then_else(exists, value, constant(0, "uint8"))

    def _scale(self) -> Expr:
        if self.blocks.coded:
            return self.blocks.coded.in_type(self.scale.dtype, self.graph)
        return constant(int((values_of(self.scale.dtype) == 1).argmax()), "uint8")

    def _pack_codes(self) -> Buffer:
        each, code = (
            self.operand.per_carrier,
            self.blocks.codes.in_type(self.operand.dtype, self.graph),
        )
        if self.scale.dtype == E4M3:  # the chip ignores its sign
            code ^= (
                self._scale() >> constant(7, "uint8") << constant(self.operand.bits - 1, "uint8")
            )
        code &= constant((1 << self.operand.bits) - 1, "uint8")
        axes = batch, row, k = self._axes(self.rows, self.depth // each)
        parts = (self._at(code, batch.var, row.var, k.var * each + at) for at in range(each))
        return self._made("codes", axes, _joined(list(parts), self.operand.bits, "uint8"))

    def _pack_scales(self) -> Buffer:
        scale = self._scale() & constant(127 if self.scale.dtype == E4M3 else 255, "uint8")
        axes = batch, word, place = self._axes(self.depth // self.span, scale_rows(self.rows))
        row = self._turned(place.var, QUARTER, ROWS // QUARTER)
        firsts = (word.var * self.span + at * self.block for at in range(4))
        parts = [self._at(scale, batch.var, row, k) for k in firsts]
        return self._made("scales", axes, _joined(parts, 8, "uint32"))

    def _axes(self, *extents: Extent) -> list[Axis]:
        return [Axis.new(f"i{at}", n) for at, n in enumerate((self.batches, *extents))]

    def _made(self, name: str, axes: Sequence[Axis], value: Expr) -> Buffer:
        tensor = new_buffer([extent_of(axes)], dtype_of(value), name)
        long = tuple(x for x in axes if x.extent != 1)
        value = substitute(value, {x.var: index(0) for x in axes if x not in long})
        stage = Stage(tensor, (fused(long),), long, value, self.source).simplified()
        if self.graph.is_constant(value) and is_fixed(stage.points):
            self.graph.constants[tensor] = evaluate(stage.value, long, self.graph.constants).ravel()
        else:
            self.stages.append(stage)
        return tensor


def _joined(parts: Sequence[Expr], bits: int, dtype: str) -> Expr:
    moved = (cast(dtype, x) << constant(at * bits, dtype) for at, x in enumerate(parts))
    return reduce(tirx.BitwiseOr, moved)
