"""One tile's data to the points, and its sums back, a vector of channels at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from tensorize.kernels.code import SERIAL, UNROLLED, VECTORIZED
from tensorize.kernels.cpu.staging import interior_of
from tensorize.kernels.cpu.vectors import CpuWriter, is_long
from tensorize.kernels.cpu.winograd.plan import Plan, phases_at
from tensorize.rules.winograd.toom_cook import data_at_points, results_from
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    Var,
    as_choice,
    constant,
    extent_of,
    index,
    is_index_condition,
    is_zero,
    load,
    substitute,
    unravel,
)
from tensorize.tir.indices import fused, ramp
from tensorize.tir.storage import stored


class _Transform:
    def __init__(self, writer: CpuWriter, plan: Plan) -> None:
        self.writer, self.plan, self.problem = writer, plan, plan.problem
        self.y, self.x, self.lanes = plan.convolution.y, plan.convolution.x, plan.convolution.lanes
        self.depth, self.data = plan.convolution.depth, plan.problem.stage.term.a

    def _data(self) -> Expr:
        """Zero beyond the last window, where a ragged tile reaches."""
        value, tests = self.data, []
        if (choice := as_choice(value)) and is_zero(choice[2]) and is_index_condition(choice[0]):
            value, tests = choice[1], [choice[0]]
        for slide in (self.y, self.x):
            tests.append(slide.position.var * slide.stride + slide.tap.var < index(slide.reach))
        return tirx.if_then_else(tirx.all(*tests), value, f32(0))

    def _registers(self, *shape: int) -> Buffer:
        return self.writer.allocate(shape, "float32", "held", on_stack=True)

    def _along_rows(
        self,
        element: Callable[[Expr, Expr, Expr], Expr],
        transform: Callable[[Sequence[Expr]], list[Expr]],
        length: int,
        lanes: int,
    ) -> Buffer:
        """The first of the two passes, over `element(row, column, lane)`."""
        writer = self.writer
        held = self._registers(self.y.points, length, lanes)
        row = self._registers(self.x.points, lanes)
        with writer.loop(self.y.points, UNROLLED, "row") as i:
            for j, lane in writer.vectors(self.x.points, lanes):
                writer.store(row, [j, lane], element(i, j, lane))
            with writer.loop(lanes, VECTORIZED, "lane") as lane:
                values = transform([load(row, [j, lane]) for j in range(self.x.points)])
                for column, value in enumerate(values):
                    writer.store(held, [i, column, lane], value)
        return held

    def _column(self, held: Buffer, j: Expr, lane: Expr) -> list[Expr]:
        return [load(held, [i, j, lane]) for i in range(self.y.points)]


class ToPoints(_Transform):
    def write(self, tile: Expr, into: Buffer, start: Expr) -> None:
        writer, y, x = self.writer, self.y, self.x
        *outer, last = self.plan.convolution.channels or [Axis.new("only", 1)]
        row, column = Axis.new("row", y.points), Axis.new("column", x.points)
        point = self.plan.corner(writer, tile)
        point[y.position.var] += row.var
        point[x.position.var] += column.var
        # A tap stands for its phase, and the position moves on in place of the later taps.
        phases = [Axis(y.tap.var, y.phases), Axis(x.tap.var, x.phases)]
        data = substitute(self._data(), point)
        interior = interior_of(data, [row, column, *phases, *outer, last])
        for is_inside in writer.either(interior):
            value = data.args[1] if is_inside else data
            with writer.loops(phases) as phase, writer.loops(outer) as step:
                run = fused(outer, step) * last.extent
                for first, count in writer.chunks(last.extent, self.lanes):

                    def element(i: Expr, j: Expr, lane: Expr) -> Expr:
                        at = {row.var: i, column.var: j, last.var: first + lane}  # noqa: B023
                        return substitute(value, at | phase | step)  # noqa: B023

                    held = self._along_rows(element, data_at_points, x.points, count)
                    self._store(
                        held, count, into, start * self.depth + run + first, *phase.values()
                    )

    def _store(
        self, held: Buffer, lanes: int, into: Buffer, start: Expr, down: Expr, across: Expr
    ) -> None:
        """The second pass. A phase has no place at a point where its filter is zero."""
        writer, plan, y, x = self.writer, self.plan, self.y, self.x
        with (
            writer.loop(x.points, UNROLLED, "column") as j,
            writer.only_if(writer.bounds.simplify_index(across < phases_at(x, j))),
        ):
            at = j * plan.data_point + (down * phases_at(x, j) + across) * plan.channels
            column = self._registers(y.points, lanes)
            with writer.loop(lanes, VECTORIZED, "lane") as lane:
                for row, value in enumerate(data_at_points(self._column(held, j, lane))):
                    writer.store(column, [row, lane], value)
            with (
                writer.loop(y.points, UNROLLED, "row") as i,
                writer.only_if(writer.bounds.simplify_index(down < phases_at(y, i))),
                writer.loop(lanes, VECTORIZED, "lane") as lane,
            ):
                place = start + (at + i * x.points * plan.data_point) * self.depth + lane
                writer.store(into, [place], stored(load(column, [i, lane]), plan.dtype))


class FromPoints(_Transform):
    def __init__(self, writer: CpuWriter, plan: Plan, as_written: Buffer) -> None:
        super().__init__(writer, plan)
        self.as_written = as_written

    def write(
        self,
        corner: dict[Var, Expr],
        is_sound: Expr,
        sums: tuple[Buffer, Expr],
        column: Expr,
        count: int,
    ) -> None:
        """Finish `count` filters of a tile, from the vector that starts at `column`."""
        writer, problem, results = self.writer, self.problem, self._results(*sums)
        is_right = tirx.And(is_sound, self._is_finite(results))
        unrolls = problem.stores_vectors and not is_long(problem.stage.value)
        for is_usual in writer.either(is_right if unrolls else tirx.const(False, "bool")):
            if is_usual:
                for at, point in self._outputs(corner, UNROLLED):
                    self._epilogue(point, results, at, column, count)
                continue
            kept = self._registers(self.y.outputs * self.x.outputs, self.lanes)
            for at, lane in writer.vectors(self.y.outputs * self.x.outputs, self.lanes):
                writer.store(kept, [at, lane], load(results, [at, lane]))
            with writer.only_if(tirx.Not(is_right)):
                self._sum_as_written(corner, kept, column)
            for at, point in self._outputs(corner, SERIAL):
                self._epilogue(point, kept, at, column, count)

    def _results(self, sums: Buffer, start: Expr) -> Buffer:
        y, x = self.y, self.x

        def element(i: Expr, j: Expr, lane: Expr) -> Expr:
            return load(sums, [start + (i * x.points + j) * self.plan.sums_point + lane])

        back = functools.partial(results_from, outputs=x.outputs)
        held = self._along_rows(element, back, x.outputs, self.lanes)
        results = self._registers(y.outputs * x.outputs, self.lanes)
        for j, lane in self.writer.vectors(x.outputs, self.lanes):
            for i, value in enumerate(results_from(self._column(held, j, lane), y.outputs)):
                self.writer.store(results, [i * x.outputs + j, lane], value)
        return results

    def _is_finite(self, results: Buffer) -> Expr:
        """A transform may overflow where the sum as written does not."""
        writer = self.writer
        marks = writer.allocate([self.lanes], "int32", "marks", on_stack=True)
        with writer.loop(self.lanes, VECTORIZED, "lane") as lane:
            terms = [load(results, [at, lane]) for at in range(self.y.outputs * self.x.outputs)]
            while len(terms) > 1:
                terms = [*terms[2:], tirx.Add(*terms[:2])]
            # Only the exponent of what is not finite makes this negative.
            exponent = tirx.reinterpret("int32", terms[0]) & constant(0x7F800000, "int32")
            writer.store(marks, [lane], tirx.Sub(constant(0x7F000000, "int32"), exponent))
        vector = load(marks, [ramp(0, self.lanes)])
        mark = writer.allocate([1], "int32", "mark", on_stack=True)
        joined = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.or", vector)
        writer.emit(tirx.BufferStore(mark, joined, [index(0)]))
        return load(mark, [0]) >= 0

    def _outputs(
        self, corner: dict[Var, Expr], kind: object
    ) -> Iterator[tuple[Expr, dict[Var, Expr]]]:
        """Each result of a tile that exists: its number, and its point of m."""
        writer, y, x = self.writer, self.y, self.x
        with writer.loop(y.outputs, kind, "row") as i, writer.loop(x.outputs, kind, "column") as j:
            moved = {s.position.var: corner[s.position.var] + at for s, at in ((y, i), (x, j))}
            ragged = (s.position for s in (y, x) if s.position.extent % s.outputs != 0)
            with writer.only_if(*(moved[axis.var] < index(axis.extent) for axis in ragged)):
                yield i * x.outputs + j, corner | moved

    def _patch(self, corner: dict[Var, Expr]) -> Buffer:
        """A tile's data with its padding, as [row, column, channel]."""
        writer, channels = self.writer, self.plan.convolution.channels
        slides = self.y, self.x
        pixels = [Axis.new("pixel", (x.outputs - 1) * x.stride + x.tap.extent) for x in slides]
        shape = [*(axis.extent for axis in pixels), extent_of(channels)]
        patch = writer.allocate(shape, "float32", "patch", on_stack=False)
        *outer, last = channels or [Axis.new("only", 1)]
        with writer.loops(pixels) as pixel, writer.loops(outer) as step:
            taps = {x.tap.var: at for x, at in zip(slides, pixel.values(), strict=True)}
            run = fused(outer, step) * last.extent
            for at in writer.lanes(last.extent, self.lanes):
                value = substitute(self._data(), corner | taps | step | {last.var: at})
                writer.store(patch, [*pixel.values(), run + at], value)
        return patch

    def _sum_as_written(self, corner: dict[Var, Expr], kept: Buffer, column: Expr) -> None:
        """A tap at a time, with all the tile's results in registers."""
        writer, y, x, channels = self.writer, self.y, self.x, self.plan.convolution.channels
        patch, count = self._patch(corner), y.outputs * x.outputs
        for at, lane in writer.vectors(count, self.lanes):
            writer.store(kept, [at, lane], f32(0))
        with writer.loops([y.tap, x.tap]) as tap:
            sums = self._registers(count, self.lanes)
            for at, lane in writer.vectors(count, self.lanes):
                writer.store(sums, [at, lane], f32(0))
            with writer.loops(channels) as step:
                channel, row = fused(channels, step), fused([y.tap, x.tap, *channels], tap | step)
                for at, lane in writer.vectors(count, self.lanes):
                    down = at // x.outputs * y.stride + tap[y.tap.var]
                    across = at % x.outputs * x.stride + tap[x.tap.var]
                    weight = load(
                        self.as_written, [column // self.lanes * self.problem.k + row, lane]
                    )
                    product = load(patch, [down, across, channel]) * weight
                    writer.store(sums, [at, lane], product + load(sums, [at, lane]))
            for at, lane in writer.vectors(count, self.lanes):
                writer.store(kept, [at, lane], load(kept, [at, lane]) + load(sums, [at, lane]))

    def _epilogue(
        self, point: dict[Var, Expr], results: Buffer, at: Expr, column: Expr, count: int
    ) -> None:
        stage = self.problem.stage
        with self.writer.loop(count, VECTORIZED, "lane") as lane:
            point = point | unravel(column + lane, self.problem.roles.n)
            self.writer.store_result(stage, point | {stage.total: load(results, [at, lane])})
