"""One of attention's two products, as tiles with the queries along the lanes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tensorize.intrin.instruction import GridEmitter, Instruction, Shape, register_with_tvm
from tensorize.kernels.code import SERIAL, UNROLLED
from tensorize.kernels.cpu.staging import word_of
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Buffer, Expr, index, shape_of, size_of
from tensorize.tir.storage import storage_type, stored

# More rows only save loads of B, which a tile this tall no longer waits for.
MOST_ROWS = 8
MOST_VECTORS, MOST_SUMS = 4, 16
# Fewer sums than this wait for each other's results.
ENOUGH_SUMS = 12
STEPS_AT_ONCE = 4


@dataclass(frozen=True)
class Product:
    """A is staged as rows, `[m, k]`, and B as a panel, `[k // word, n, word]`."""

    record: Instruction
    lanes: int
    registers: int

    @property
    def grid(self) -> GridEmitter | None:
        return self.record.emit if isinstance(self.record.emit, GridEmitter) else None

    @property
    def word(self) -> int:
        return self.record.b.word_bytes // self.record.b.staged_bytes

    @property
    def dtype(self) -> str:
        return storage_type(self.record.a.staged_dtype)

    @property
    def vectors(self) -> int:
        """The width of the tile that has the most sums, and is the widest among those."""
        widths = range(1, MOST_VECTORS + 1)
        fitting = [n for n in widths if self.rows(n) >= 4]
        return max(fitting, key=lambda n: (n * self.rows(n), n))

    def rows(self, vectors: int) -> int:
        """A power of two, so that tiles fill a block of keys. 0 if none fits the registers."""
        m, n, _ = self.record.shape
        for count in (MOST_ROWS, MOST_ROWS // 2, 2, 1):
            if self.grid:
                fits = count <= 2 * vectors and self.grid.holds(count, vectors * self.lanes // n)
            else:
                fits = self._holds(count, vectors) and count * vectors <= MOST_SUMS
            if fits:
                return count * m
        return 0

    def _holds(self, rows: int, vectors: int) -> bool:
        """The sums, a row of B and an element of A. With no register to spare, LLVM spills."""
        return (rows + 1) * vectors + 1 < self.registers

    def tiles(
        self, writer: CpuWriter, count: Expr, most: int, vectors: int
    ) -> Iterator[tuple[Expr, int]]:
        """The first row and the height of tiles that cover `count` rows, of at most `most`."""
        rows, done = self.rows(vectors), index(0)
        usual = writer.bounds.simplify_index((count + (rows - 1)) // rows)
        taller = rows * 3 // 2
        may_grow = not self.grid and self._holds(taller, vectors) and most >= 3 * rows
        if may_grow and rows * vectors < ENOUGH_SUMS:  # two taller tiles then stand for three
            with writer.span(0, usual // 3 * 2, most, name="tile") as tile:
                yield tile * taller, taller
            usual, done = usual % 3, usual // 3 * (3 * rows)
        with writer.span(0, usual, most, name="tile") as tile:
            yield done + tile * rows, rows

    def staged(self, value: Expr) -> Expr:
        return stored(value, self.record.a.staged_dtype)

    def panel(self, writer: CpuWriter, k: int, n: int, name: str) -> tuple[Buffer, Buffer]:
        """A buffer for B, and a view of it that has one element for each word."""
        shape = [k, n] if self.word == 1 else [k // self.word, n, self.word]
        buffer = writer.allocate(shape, self.dtype, name, on_stack=False)
        return buffer, self.in_words(writer, buffer)

    def in_words(self, writer: CpuWriter, buffer: Buffer) -> Buffer:
        if self.word == 1:
            return buffer
        rows = shape_of(buffer)[0]
        shape = rows, size_of(buffer) // rows // self.word
        return writer.alias(buffer, shape, f"uint{8 * self.record.b.word_bytes}")

    def joined(self, elements: Sequence[Expr]) -> Expr:
        """The word that holds these staged elements."""
        return word_of(elements, 8 * self.record.b.staged_bytes) if self.word > 1 else elements[0]

    def elements(self, writer: CpuWriter, totals: Buffer) -> Iterator[tuple[Expr, Expr]]:
        rows, columns = shape_of(totals)
        with writer.loop(columns // self.lanes, UNROLLED, "vector") as vector:
            for row, lane in writer.vectors(rows, self.lanes, SERIAL if self.grid else UNROLLED):
                yield row, vector * self.lanes + lane

    def tile(
        self,
        writer: CpuWriter,
        rows: int,
        vectors: int,
        a: tuple[Buffer, Expr],
        b: tuple[Buffer, Expr, Expr],
        k: int | Expr,
    ) -> Buffer:
        """Sums over the first `k`, from A's given row and from B's given k and column.

        `k` is a multiple of the instruction's. One that is no number is so of `STEPS_AT_ONCE`
        instructions', and is not for a grid.
        """
        shape, step = [rows, vectors * self.lanes], self.record.shape
        totals = writer.allocate(shape, "float32", "totals", on_stack=True)
        for i, j in self.elements(writer, totals):
            writer.store(totals, [i, j], f32(0))

        def multiply(intrinsic: str, row: Expr, column: Expr, at: Expr) -> None:
            in_b = [b[1] // self.word + at * (step.k // self.word), b[2] + column, index(0)]
            corners = (a[0], [a[1] + row, at * step.k]), (b[0], in_b[: len(b[0].shape)])
            writer.tile(intrinsic, [*corners, (totals, [row, column])])

        if self.grid:
            repeat = Shape(shape[0] // step.m, shape[1] // step.n, int(k) // step.k)
            multiply(register_with_tvm(self.record, repeat), index(0), index(0), index(0))
            return totals
        steps = writer.bounds.simplify_index(index(k) // step.k)
        is_known = isinstance(steps, tirx.IntImm)
        run = math.gcd(int(steps), 2 * STEPS_AT_ONCE) if is_known else STEPS_AT_ONCE
        with (
            writer.span(0, steps // run, shape_of(a[0])[1] // step.k, name="k") as at,
            writer.loop(run, UNROLLED, "step") as within,
            writer.loop(shape[0], UNROLLED, "i") as i,
            writer.loop(vectors, UNROLLED, "j") as j,
        ):
            multiply(self.record.tensor_intrin(), i, j * self.lanes, at * run + within)
        return totals
