"""Vectorised loops for the stages that use no tile: elementwise work and plain reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tvm.ir import Call

from tensorize.graph.ir import Reduction, Stage
from tensorize.kernels.code import PARALLEL, SERIAL, VECTORIZED
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.sliding import SlidingWriter
from tensorize.kernels.cpu.turning import Turning
from tensorize.kernels.cpu.vectors import INTERLEAVED_VECTORS, CpuWriter, is_long, regular_axes
from tensorize.kernels.kernel import Code, Kernel
from tensorize.kernels.quantised import IN_STRIPS, reading_codes
from tensorize.kernels.sliding import Sliding
from tensorize.kernels.strides import by_stride, main_address, stride_in
from tensorize.rules.long_sums import SHORT_CHAIN, may_drift
from tensorize.sizes import is_fixed, largest, typical
from tensorize.sizes.tir import to_extent
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    Var,
    as_choice,
    cast,
    collect,
    dtype_of,
    extent_of,
    load,
    loads_in,
    shape_of,
    size_of,
    substitute,
    vars_in,
)

# Below this many elements, waking a thread costs more than it saves.
LEAST_PARALLEL_POINTS = 1 << 14
FEWEST_OUTER_TASKS = 8
# Independent vectors of partial results, to cover the latency of an addition.
CHAINS = 4


def generate(kernel: Kernel, machine: Machine) -> Code:
    writer = CpuWriter()
    kernel, arguments = reading_codes(kernel, IN_STRIPS)
    points = extent_of(kernel.rows) * sum(stage.points for stage in kernel.stages)
    parallel = writer.shares(points, LEAST_PARALLEL_POINTS)
    for row in writer.points(kernel.rows, parallel):
        write_row(writer, kernel, row, machine, parallel)
    return Code(writer.finish(list(arguments)), tuple(arguments.values()))


def write_row(
    writer: CpuWriter, kernel: Kernel, row: dict[Var, Expr], machine: Machine, parallel: bool
) -> None:
    local = {
        old: writer.allocate(shape_of(old), dtype_of(old), old.name, on_stack=True)
        for old in kernel.temporaries
    }
    for stage in kernel.stages:
        if not kernel.rows and (sliding := Sliding.find(stage)):
            SlidingWriter(writer, sliding, machine).write(parallel)
            continue
        stage = _regular(stage, kernel.rows).substituted(row).rehoused(local)
        write_stage(writer, stage, machine, parallel and not kernel.rows)


def routine(function: Any) -> Code:
    writer, loop = CpuWriter(), function.body
    rows = to_extent(loop.extent)
    is_shared = writer.shares(sum(map(size_of, function.params)), LEAST_PARALLEL_POINTS // 8)
    with writer.loop(rows, PARALLEL if is_shared else SERIAL, "row") as row:
        writer.emit(substitute(loop.body, {loop.loop_var: row}))
    return Code(writer.finish(function.params), tuple(range(len(function.params))))


def write_stage(writer: CpuWriter, stage: Stage, machine: Machine, parallel: bool) -> None:
    if turning := Turning.find(stage, machine.lanes):
        turning.write(writer, parallel)
        return
    kind = _ReductionWriter if stage.reduction else _StageWriter
    kind(writer, stage, machine, parallel).write()


def _length(axis: Axis) -> int:
    return max(1, typical(axis.extent))


def _regular(stage: Stage, rows: Sequence[Axis]) -> Stage:
    is_rare = stage.reduction and stage.reduction.only_if is not None
    usual = [stage.value] if is_rare else stage.expressions
    axes, values = regular_axes(stage.axes, [stage.written, *usual], [*rows, *stage.reduced])
    stage = replace(stage, axes=tuple(axes)).substituted(values)
    if stage.reduction:
        ordered = by_stride(stage.reduced, main_address(stage.term))
        inner, values = regular_axes(ordered, [stage.term], [*rows, *axes])
        stage = stage.with_reduction(axes=tuple(inner)).substituted(values)
    return stage


class _StageWriter:
    def __init__(self, writer: CpuWriter, stage: Stage, machine: Machine, parallel: bool) -> None:
        self.writer, self.stage, self.lanes, self.parallel = writer, stage, machine.lanes, parallel
        self.last = stage.axes[-1] if stage.axes else Axis.new("only", 1)

    def write(self) -> None:
        for first, count in self._runs(self.lanes * self._vectors_at_once()):
            with self.writer.loop(count, VECTORIZED, "lane") as lane:
                self.writer.store_result(self.stage, self._moved(first, lane))

    def _vectors_at_once(self) -> int:
        stage, last = self.stage, self.last
        accesses = [stage.written, *loads_in(stage.value)]
        is_plain = all(stride_in(x.indices[0], last) in (0, 1) for x in accesses)
        tests = [choice[0] for x in collect(stage.value, Call) if (choice := as_choice(x))]
        is_plain &= is_fixed(last.extent) and last.var not in vars_in(tests)
        return INTERLEAVED_VECTORS if is_plain and is_long(stage.value) else 1

    def _runs(self, width: int) -> Iterator[tuple[dict[Var, Expr], int]]:
        """The first point and the length of each run of up to `width` along the last axis."""
        outer, last = self.stage.axes[:-1], self.last
        split_last = typical(extent_of(outer)) < FEWEST_OUTER_TASKS <= typical(last.extent) // width
        inner_kind = PARALLEL if self.parallel and split_last else SERIAL
        for point in self.writer.points(outer, self.parallel and not split_last):
            for start, count in self.writer.chunks(last.extent, width, inner_kind):
                yield point | {last.var: start}, count

    def _moved(self, point: dict[Var, Expr], lane: Expr) -> dict[Var, Expr]:
        return point | {self.last.var: point[self.last.var] + lane}


class _ReductionWriter(_StageWriter):
    @property
    def reduction(self) -> Reduction:
        assert self.stage.reduction
        return self.stage.reduction

    def write(self) -> None:
        if self.reduction.only_if is not None:
            self._reduce_where_needed()
        elif self._reduces_along_vectors():
            self._reduce_along_vectors()
        else:
            for first, count in self._runs(self.lanes * CHAINS):
                self._reduce_across_vectors(first, count)

    def _reduces_along_vectors(self) -> bool:
        stage = self.stage
        if not stage.reduced or not stage.axes:
            return bool(stage.reduced)
        address, last = main_address(stage.term), stage.reduced[-1]
        # In `min(a[i, k] + b[k, j])`, vectors along k would gather b, and along j nothing.
        reads = [read.indices[0] for read in loads_in(stage.term)]
        suits_all = max((stride_in(x, stage.axes[-1]) for x in reads), default=0) == 1
        suits_all &= any(stride_in(x, last) > 1 for x in reads)
        across = suits_all or stride_in(address, stage.axes[-1]) == 1
        across &= _length(stage.axes[-1]) >= 4
        return stride_in(address, last) == 1 and _length(last) >= 4 and not across

    def _partials(self, count: int, sharing: int = 1) -> Buffer:
        """`sharing` of them take the terms of one result between them."""
        reduction = self.reduction
        drifts = may_drift(reduction, largest(extent_of(reduction.axes)) // sharing, SHORT_CHAIN)
        dtype = "float64" if drifts else dtype_of(reduction.total)
        partials = self.writer.allocate([count], dtype, "partials", on_stack=True)
        with self.writer.loop(count, VECTORIZED, "lane") as lane:
            self.writer.store(partials, [lane], reduction.combiner.identity(dtype))
        return partials

    def _combine(self, partials: Buffer, lane: Expr, term: Expr) -> None:
        old, new = load(partials, [lane]), cast(dtype_of(partials), term)
        self.writer.store(partials, [lane], self.reduction.combiner.apply(old, new))

    def _finish(self, point: dict[Var, Expr], partial: Expr) -> None:
        total = self.stage.total
        self.writer.store_result(self.stage, point | {total: cast(dtype_of(total), partial)})

    def _reduce_where_needed(self) -> None:
        """A run in which no point needs the reduction skips it."""
        writer, reduction = self.writer, self.reduction
        unused = {reduction.total: reduction.combiner.identity(dtype_of(reduction.total))}
        for first, count in self._runs(self.lanes * CHAINS):
            needs = writer.allocate([count], "int32", "needs", on_stack=True)
            with writer.loop(count, VECTORIZED, "lane") as lane:
                need = substitute(reduction.only_if, self._moved(first, lane))
                writer.store(needs, [lane], cast("int32", need))
            left = count
            while left > 1:
                half, left = left // 2, left - left // 2
                with writer.loop(half, VECTORIZED, "lane") as lane:
                    writer.store(needs, [lane], load(needs, [lane]) | load(needs, [lane + left]))
            for is_needed in writer.either(load(needs, [0]) > 0):
                if is_needed:
                    self._reduce_across_vectors(first, count)
                elif not reduction.is_unread_elsewhere:
                    with writer.loop(count, VECTORIZED, "lane") as lane:
                        self.writer.store_result(self.stage, self._moved(first, lane) | unused)

    def _reduce_across_vectors(self, first: dict[Var, Expr], count: int) -> None:
        """Each lane holds another element of the result."""
        writer, reduction = self.writer, self.reduction
        partials = self._partials(count)
        with writer.loops(reduction.axes) as step, writer.loop(count, VECTORIZED) as lane:
            term = substitute(reduction.term, self._moved(first, lane) | step)
            self._combine(partials, lane, term)
        with writer.loop(count, VECTORIZED, "lane") as lane:
            self._finish(self._moved(first, lane), load(partials, [lane]))

    def _reduce_along_vectors(self) -> None:
        """All lanes work on one element of the result, and are then folded by halves."""
        writer, reduction = self.writer, self.reduction
        *outer, last = reduction.axes
        longest = self.lanes * (CHAINS if _length(last) >= 4 * CHAINS * self.lanes else CHAINS // 2)
        width = min(longest, 1 << _length(last).bit_length() - 1)
        for point in writer.points(self.stage.axes, self.parallel):
            partials = self._partials(width, sharing=width)
            with writer.loops(outer) as step:
                for start, count in writer.chunks(last.extent, width):
                    with writer.loop(count, VECTORIZED, "lane") as lane:
                        term = substitute(reduction.term, point | step | {last.var: start + lane})
                        self._combine(partials, lane, term)
            for half in (width >> n for n in range(1, width.bit_length())):
                with writer.loop(half, VECTORIZED, "lane") as lane:
                    self._combine(partials, lane, load(partials, [lane + half]))
            self._finish(point, load(partials, [0]))
