"""The result that a warp sums, and its way to memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tensorize.intrin.instruction import Unit
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.lanes_tir import fragments
from tensorize.kernels.attention import LOWEST
from tensorize.kernels.simt.attention.place import Place
from tensorize.kernels.simt.attention.softmax import OnlineSoftmax
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.kernels.simt.results import Destination, Trades
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Expr, index, load, substitute


class Totals:
    def __init__(self, tiling: AttentionTiling, softmax: OnlineSoftmax, warp_row: Expr) -> None:
        self.tiling, self.softmax, self.warp_row = tiling, softmax, warp_row
        self.program, self.problem, self.way = softmax.program, tiling.problem, tiling.handover
        queries, others = tiling.fragment
        # Along the columns.
        self.fragments = tiling.columns // others
        self.grid = self.way.sides.shape(tiling.warp_rows // queries, self.fragments)
        self.sums = self.program.declare(fragments(self.way.second, "c", self.grid))
        self.program.clear(self.sums)

    @contextmanager
    def each(self, first: int | Expr, count: int) -> Iterator[tuple[Expr, Expr]]:
        """For `count` fragments along the columns: each register, and its row among the lane's."""
        program, sides, layout = self.program, self.way.sides, self.way.second.c
        assert isinstance(layout, InLanes)
        queries, rows = self.tiling.fragment[0], getattr(self.grid, sides.query)
        with program.nest(i=rows, j=count, register=layout.registers) as (i, j, register):
            query = i * queries + layout.position(sides.query, 0, register)
            row = program.simplified(self.softmax.rows.register_of({"q": query}))
            yield load(self.sums, sides.place(i, first + j, register)), row

    def decay(self, first: int | Expr, count: int) -> None:
        with self.each(first, count) as (total, row):
            self.program.assign(total, total * load(self.softmax.decay, [row]))

    def store(self, place: Place) -> None:
        program, problem, softmax, sides = self.program, self.problem, self.softmax, self.way.sides
        attention, second, first_row = (
            problem.attention,
            self.way.second,
            place.first_row + self.warp_row,
        )
        softmax.finish()
        if attention.part:
            self._store_statistics(place, first_row)
        assert isinstance(second.c, InLanes)
        ends = {sides.query: problem.row, sides.other: problem.value}
        to = Destination(
            (problem.batch, ends["m"], ends["n"]), problem.element, problem.result, sides.other
        )
        # A lane must keep its rows, whose reciprocals it holds.
        most = to.widest if second.unit is Unit.MATRIX and second.family != "plain" else 1
        most = max(most, min(to.widest, second.c.run_along(sides.other)))
        trades = Trades(second.c, second.shape, self.grid, to, most, keeps_lines=True)
        for m, n, total in trades.runs(program, lambda *x: load(self.sums, x), "float32"):
            at = {"m": m, "n": n}
            row = softmax.rows.register_of({"q": substitute(at[sides.query], {program.thread: 0})})
            at[sides.query] += first_row
            at[sides.other] += place.first_column
            known = {attention.reciprocal: load(softmax.decay, [program.simplified(row)])}

            def finish(step: Expr, value: Expr) -> Expr:
                return substitute(value, known | {attention.total: total(step)})  # noqa: B023

            to.store(program, trades.run, (place.batch, at["m"], at["n"]), finish)

    def _store_statistics(self, place: Place, first_row: Expr) -> None:
        program, problem, softmax = self.program, self.problem, self.softmax
        is_first = [softmax.lane // bit % 2 < 1 for bit in self.way.row_lanes]
        with softmax.each_row() as row:
            query = first_row + softmax.rows.position("q", softmax.lane, row)
            point = program.point(
                [problem.batch, problem.row, problem.value], place.batch, query, 0
            )
            largest = tirx.Max(load(softmax.largest, [row]) * f32(problem.scale), f32(LOWEST))
            with program.when(*is_first, query < problem.row.extent, index(place.first_column) < 1):
                start = program.at(problem.element, point).indices[0] + problem.value.extent
                for at, value in enumerate((largest, load(softmax.sums, [row]))):
                    program.store(problem.element.source, [start + at], value)
