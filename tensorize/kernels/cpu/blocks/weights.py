"""One product's columns: where their codes and scales lie, and where their results go."""

from __future__ import annotations

from collections.abc import Iterator

from tvm import tirx

from tensorize.kernels.code import VECTORIZED
from tensorize.kernels.cpu.blocks.space import Plan
from tensorize.kernels.cpu.place import edges
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.cpu.whole_vectors import filled, get, named, put, viewed
from tensorize.kernels.joining import point_of, weights_of
from tensorize.kernels.kernel import Argument, Kernel
from tensorize.kernels.quantised import IN_STRIPS, STRIP_ROWS, Matrix
from tensorize.rules.blocks import lowers_codes
from tensorize.support.integers import ceil_div
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Buffer, Expr, cast, index, load, loads_in, substitute

# With a larger zero point, a block's sum could leave the integers that a float32 holds.
LARGEST_WHOLE_ZERO = 255


class Weights:
    def __init__(
        self, writer: CpuWriter, plan: Plan, product: Kernel, arguments: dict[Buffer, Argument]
    ) -> None:
        assert product.mapping
        self.writer, self.plan, self.product = writer, plan, product
        read, roles = weights_of(product), product.mapping.roles
        record = product.quantised[read.source]
        matrix = Matrix(read, record, ((), roles.n, roles.k), IN_STRIPS, arguments)
        self.columns, self.strips = roles.shape.n, ceil_div(roles.shape.n, STRIP_ROWS)
        self.words, (_, _, self.depth, _) = matrix.words
        self.block_words = self.depth // plan.blocks
        self.tables = {"scales": cast("float32", matrix.element("scales"))}
        moved_by = matrix.moved_by - 128 * lowers_codes(plan.mapping)
        shared = 0 if record.zeros is None else record.shared_zero
        # What each block's sum starts from, for each unit of the sum of A's codes.
        self.start = 0
        if shared is not None and float(shared).is_integer() and abs(shared) <= LARGEST_WHOLE_ZERO:
            self.start = -int(shared) - moved_by
        else:
            self.tables["zeros"] = cast("float32", matrix.element("zeros")) + f32(moved_by)

    def first_word(self, strip: Expr, block: int | Expr) -> Expr:
        return (strip * self.depth + block * self.block_words) * STRIP_ROWS

    def word(self, strip: Expr, block: Expr, at: int, column: int) -> Expr:
        place = self.first_word(strip, block) + at * STRIP_ROWS + column
        return named(self.writer, get(self.writer, self.words, place, self.plan.lanes))

    def streamed(self, strip: Expr) -> Iterator[tuple[Expr, dict[str, Buffer]]]:
        """Each block of a strip, with its elements of the tables."""
        writer = self.writer
        tables = {x: writer.allocate([STRIP_ROWS], "float32", x, True) for x in self.tables}
        with writer.loop(self.plan.blocks, name="block") as block:
            if self.plan.distance:
                self._prefetch(strip, block, self.plan.distance)
            for name, table in tables.items():
                self.copy_table(name, table, 0, strip, block)
            yield block, tables

    def _prefetch(self, strip: Expr, block: Expr, distance: int) -> None:
        count = self.block_words * STRIP_ROWS
        self.writer.prefetch(self.words, self.first_word(strip, block) + distance // 4, count)
        for read in loads_in(
            [self._at(x, strip * STRIP_ROWS, block) for x in self.tables.values()]
        ):
            ahead = ceil_div(distance, 4 * count) * STRIP_ROWS
            self.writer.prefetch(read.source, read.indices[0] + ahead)

    def codes(self, strip: Expr, block: Expr, column: int) -> list[Expr]:
        """For each step of a block, a vector of words from that column of the strip on."""
        mapping, lanes = self.plan.mapping, self.plan.lanes
        is_wide = mapping.dot.shape.k == 2
        mask = ((1 << mapping.bits) - 1) * (0x00010001 if is_wide else 0x01010101)
        shifts = [x + y for x in range(0, 8, mapping.bits) for y in (0, 8)[: 1 + is_wide]]
        steps = []
        for at in range(self.block_words):
            word = self.word(strip, block, at, column)
            word = word ^ filled(0x80808080, "uint32", lanes) if lowers_codes(mapping) else word
            for shift in shifts:
                part = (word >> filled(shift, "uint32", lanes)) & filled(mask, "uint32", lanes)
                steps.append(viewed(part, "int32", lanes))
        return steps

    def _at(self, value: Expr, column: Expr, block: Expr) -> Expr:
        k = block * self.plan.mapping.block
        return substitute(value, point_of(self.product, index(0), column, k))

    def copy_table(self, name: str, to: Buffer, at: int | Expr, strip: Expr, block: Expr) -> None:
        """A strip's elements for one block, as float32."""
        lanes = self.plan.lanes
        for first in range(0, STRIP_ROWS, lanes):
            with self.writer.loop(lanes, VECTORIZED, "lane") as lane:
                value = self._at(self.tables[name], strip * STRIP_ROWS + first + lane, block)
                self.writer.store(to, [at + first + lane], value)

    def clamped(self, strip: Expr) -> Expr:
        """The last strip stands in for those that fill a panel."""
        is_ragged = self.strips * STRIP_ROWS % self.plan.columns
        return tirx.min(strip, index(self.strips - 1)) if is_ragged else strip

    def zeros(self, count: int) -> Buffer:
        totals = self.writer.allocate([count], "float32", "totals", on_stack=True)
        for at in range(0, count, self.plan.lanes):
            put(self.writer, totals, at, filled(0, "float32", self.plan.lanes))
        return totals

    def store_results(
        self, totals: Buffer, width: int, row: Expr, rows: int | Expr, at: Expr
    ) -> None:
        """The epilogue, for panel number `at` of those of that width."""
        writer, (stage,) = self.writer, self.product.stages
        for panel, columns in edges(writer, at, width, self.columns):
            with writer.span(0, rows, self.plan.rows, name="row") as i:
                for j in writer.lanes(columns, min(width & -width, 2 * self.plan.lanes)):
                    point = point_of(self.product, row + i, panel * width + j, index(0))
                    writer.store_result(stage, point | {stage.total: load(totals, [i * width + j])})
