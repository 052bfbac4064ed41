"""One tile of accumulators through one block of k."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tvm import tirx

from tensorize.intrin.instruction import Shape, register_with_tvm
from tensorize.kernels.code import UNROLLED, VECTORIZED
from tensorize.kernels.cpu import k_lanes
from tensorize.kernels.cpu.operands import Corner, OperandA, OperandB
from tensorize.kernels.cpu.place import Place
from tensorize.kernels.cpu.windows import Windows
from tensorize.sizes import is_fixed
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    dtype_of,
    extent_of,
    index,
    load,
    shape_of,
    substitute,
    unravel,
)


@dataclass(frozen=True)
class MainLoop:
    a: OperandA
    b: OperandB
    place: Place
    totals: Buffer
    # The tile's extents, in instructions.
    count: Shape
    # The first and the end of its instructions along k: the place's block, or a part of that.
    steps: tuple[Expr, Expr]

    def write(self) -> None:
        place, tiling, problem = self.place, self.a.tiling, self.a.problem
        if problem.instruction and problem.in_memory:
            at_once = tiling.steps if is_fixed(tiling.steps) else 1
            intrinsic = register_with_tvm(problem.instruction, self.count._replace(k=at_once))
            with self.a.writer.loop(tiling.steps // at_once, name="k") as step:
                corners = [operand.at(place, index(0), step) for operand in (self.a, self.b)]
                self.a.writer.tile(intrinsic, [*corners, (self.totals, [index(0), index(0)])])
        elif problem.windows:
            self._taps(problem.windows)
        else:
            self._steps(*self.steps, partial(self.a.at, place), absent=[])

    def _taps(self, windows: Windows) -> None:
        """Each pattern of rows that meet no padding has a loop, which leaves the others out."""
        writer, place, tiling = self.a.writer, self.place, self.a.tiling
        (first, end), run, rows = self.steps, windows.run // self.a.step.k, range(place.rows)
        with writer.span(first // run, (end + run - 1) // run, extent_of(windows.taps)) as tap:
            bits = index(0)
            for i in rows:
                inside = substitute(windows.guard, place.point(i, 0) | unravel(tap, windows.taps))
                bits += tirx.Select(
                    writer.bounds.analyzer.simplify(inside), index(1 << i), index(0)
                )
            span = tirx.max(first, tap * run), tirx.min(end, (tap + 1) * run)
            if not windows.is_known:
                self._any_rows(bits, span, tap)
                return
            for pattern in windows.patterns(tiling.tile_m, at_edge=place.rows < tiling.tile_m):
                with writer.only_if(tirx.EQ(bits, index(pattern))):
                    absent = [i for i in rows if not pattern >> i & 1]
                    self._steps(*span, partial(self.a.in_window, place, tap), absent)

    def _any_rows(self, bits: Expr, span: tuple[Expr, Expr], tap: Expr) -> None:
        """Where the patterns are not known ahead, a tile with some padding goes row by row."""
        writer, place, (rows, width) = self.a.writer, self.place, shape_of(self.totals)

        def move(to: Buffer, at: Expr, source: Buffer, start: Expr, count: int) -> None:
            with writer.loop(count, UNROLLED, "row") as i:
                for j in writer.lanes(width, self.a.problem.lanes, UNROLLED):
                    writer.store(to, [at + i, j], load(source, [start + i, j]))

        held = writer.allocate([1], "int64", "inside", on_stack=True)
        writer.store(held, [0], bits)
        bits, zero = load(held, [0]), index(0)
        with writer.only_if(tirx.EQ(bits, index(2**rows - 1))):
            self._steps(*span, partial(self.a.in_window, place, tap), [])
        if rows == 1:
            return
        with writer.only_if(bits > 0, bits < 2**rows - 1):
            tile, one = (
                writer.allocate([n, width], dtype_of(self.totals), "totals", on_stack=True)
                for n in (rows, 1)
            )
            move(tile, zero, self.totals, zero, rows)
            with writer.loop(rows, name="row") as row, writer.only_if((bits >> row & 1) > 0):
                move(one, zero, tile, row, 1)
                alone = replace(self, totals=one, count=self.count._replace(m=1))
                alone._steps(*span, lambda _, k: self.a.in_window(place, tap, row, k), [])
                move(tile, row, one, zero, 1)
            move(self.totals, zero, tile, zero, rows)

    def _steps(
        self, first: Expr, end: Expr, a_at: Callable[[Expr, Expr], Corner], absent: list[int]
    ) -> None:
        writer, tiling = self.a.writer, self.a.tiling
        with writer.span(first, end, tiling.steps, name="k") as step:
            if tiling.prefetch:
                self.b.prefetch(self.place, step)
            if tiling.prefetch_a:
                self.a.prefetch(self.place, step)
            with (
                writer.loop(self.count.m, UNROLLED, "i") as i,
                writer.only_if(*(tirx.NE(i, index(row)) for row in absent)),
                writer.loop(self.count.n, UNROLLED, "j") as j,
            ):
                b = self.b.at(self.place, j * self.a.step.n, step)
                self._multiply(a_at(i, step), b, i, j * tiling.problem.lanes)

    def _multiply(self, a: Corner, b: Corner, row: Expr, column: Expr) -> None:
        writer, problem, totals = self.a.writer, self.a.problem, self.totals
        if record := problem.instruction:
            k = problem.view.k_lanes
            intrinsic = k_lanes.intrinsic(record, k) if k > 1 else record.tensor_intrin()
            writer.tile(intrinsic, [a, b, (totals, [row, column])])
            return
        with writer.loop(problem.lanes, VECTORIZED, "lane") as lane:
            product = load(*a) * load(b[0], [*b[1][:-1], b[1][-1] + lane])
            at = [row, column + lane]
            writer.store(totals, at, load(totals, at) + product)
