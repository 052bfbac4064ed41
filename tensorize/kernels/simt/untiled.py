"""Kernels without a mapping: elementwise stages, reductions, and chains of them over rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm.ir import TensorLoad

from tensorize.graph.ir import Stage
from tensorize.kernels.kernel import Argument, Code, Kernel, Scratch
from tensorize.kernels.quantised import IN_ROWS, reading_codes
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.elementwise import elementwise
from tensorize.kernels.simt.patches import WIDEST_STEP, Patch, widest_for
from tensorize.kernels.simt.program import Program, power_of_two_over
from tensorize.kernels.simt.reducing import Sharers, reduced
from tensorize.kernels.simt.runs import Point, Run, item_bytes
from tensorize.kernels.strides import by_stride, main_address, main_read, neighbours, stride_in
from tensorize.sizes import Extent, is_fixed, largest, typical
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    bytes_of,
    dtype_of,
    extent_of,
    index,
    load,
    loads_in,
    new_buffer,
    rewrite,
    size_of,
    substitute,
    unravel,
    vars_in,
)

THREADS = 128
# The threads that keep a processor's loads going, and the bytes of a line that a warp should read.
BUSY_THREADS, LINE_BYTES = 512, 128
# The most taps that a thread takes at once, and the most rows of a matrix that share a vector.
WIDEST_WINDOW, MOST_ROWS = 7, 4


def untiled_kernel(kernel: Kernel, device: Device) -> Code:
    kernel, arguments = reading_codes(kernel, IN_ROWS)
    if len(kernel.stages) > 1 or kernel.temporaries:
        return _Rows(kernel, device, arguments).write()
    (stage,) = kernel.stages
    stage = replace(stage, axes=kernel.rows + stage.axes)
    if stage.reduction is None:
        return elementwise(stage, stage.axes, device).code(arguments)
    return _reduction(stage, device).code(arguments)


class _Flat:
    """A stage over one axis of points and one of terms, and the patch that a thread takes of it."""

    def __init__(
        self, stage: Stage, outer: Sequence[Axis], change: Callable[[Expr], Expr], device: Device
    ) -> None:
        """A stage with no `outer` axes has its launch to itself."""
        address = main_address(stage.term if stage.reduction else stage.value)
        terms = by_stride(stage.reduced, address)
        self.points = Axis.new("point", extent_of(stage.axes))
        self.terms = Axis.new("term", extent_of(terms))
        self.axes = axes = [*outer, self.points, self.terms]
        bounds = Bounds(axes)
        place = unravel(self.points.var, stage.axes) | unravel(self.terms.var, terms)

        def flat(value: Expr) -> Expr:
            return bounds.simplify(substitute(change(value), place))

        self.element, self.stage = flat(stage.written), stage.map(flat)
        self.is_dense = False
        if stage.reduction is None:
            runs = self._written(widest_for(self.points, self.element, self.stage.value)), self._one
        elif stage.reduction.only_if is not None:
            runs = self._written(1), self._one
        else:
            last = terms[-1] if terms else self.terms
            self.is_dense = typical(extent_of(neighbours(terms, address))) >= 8
            runs = self._along_terms(outer, device) if self.is_dense else self._along_points(last)
        self.patch = Patch(axes, *runs, may_cover=not (outer or self.is_dense))

    @property
    def _one(self) -> Run:
        return Run(self.axes, self.terms, 1)

    def _written(self, most: int) -> Run:
        (address,) = self.element.indices
        return Run.widest(self.axes, self.points, most, lambda run: run.is_vector(address))

    def _read(self, axis: Axis, most: int) -> Run:
        return Run.widest(self.axes, axis, most, lambda x: bool(x.vector_reads(self.stage.term)))

    def _along_terms(self, outer: Sequence[Axis], device: Device) -> tuple[Run, Run]:
        """A few rows of a matrix share the vector that they multiply, if the chip stays full."""
        term, rows = self.stage.term, 1
        shares = any(
            vars_in(x) & {self.points.var, self.terms.var} == {self.terms.var}
            for x in loads_in(term)
        )
        most = widest_for(self.terms, term)
        if shares and not outer and (main := main_read(term)) is not None:
            most = VECTOR_BYTES // item_bytes(main)
            rows = min(
                MOST_ROWS,
                power_of_two_over(typical(self.points.extent) // device.processors + 1) // 2,
            )
        return self._written(max(rows, 1)), self._read(self.terms, most)

    def _along_points(self, taps: Axis) -> tuple[Run, Run]:
        term = self.stage.term
        most, step = widest_for(self.points, term), stride_in(main_address(term), self.points)
        is_window = is_fixed(taps.extent) and 1 < taps.extent <= WIDEST_WINDOW
        if is_window and 0 < step <= WIDEST_STEP:
            points = self._written(max(1, most // power_of_two_over(step)))
            patch = Patch(self.axes, points, Run(self.axes, self.terms, taps.extent), True)
            if (main := main_read(term)) is not None and patch.cover(main):
                return patch.runs
        points = self._read(self.points, most)
        return points, self._read(self.terms, min(MOST_ROWS, widest_for(self.terms, term)))

    @property
    def counts(self) -> tuple[Extent, Extent]:
        """Of the runs of points, and of terms."""
        points, terms = (run.axis.extent // run.width for run in self.patch.runs)
        return points, terms

    def write(
        self,
        program: Program,
        outer: Point,
        number: Expr,
        exists: Sequence[Expr],
        sharers: Sharers,
    ) -> None:
        """The run of points of that number."""
        stage, run = self.stage, self.patch.runs[0]
        point = {**outer, self.points.var: program.simplified(number * run.width)}
        exists, totals = [*exists, number < self.counts[0]], None
        if reduction := stage.reduction:
            needed = [] if reduction.only_if is None else [program.at(reduction.only_if, point)]
            totals = reduced(program, reduction, self.patch, point, exists, needed, sharers)
        with program.when(*exists, sharers.number(program.thread) < 1):
            value_at = run.read(program, stage.value, point)

            def result(step: Expr) -> Expr:
                known = {} if totals is None else {stage.total: load(totals, [step])}
                return substitute(value_at(step), known)

            run.write(program, self.element, point, result)


def _team_size(rows: int, runs: int, usual: int, most: int, device: Device) -> int:
    """Threads for one row: the usual number, or more while the chip would stand idle."""
    team = min(usual, power_of_two_over(runs))
    while team < most and rows * team < device.processors * BUSY_THREADS and runs >= 4 * team:
        team *= 2
    return team


class ReductionPlan(NamedTuple):
    flat: _Flat
    sharers: Sharers
    threads: int

    @property
    def blocks(self) -> Extent:
        return ceil_div(self.flat.counts[0], self.threads // self.sharers.threads)


def reduction_plan(stage: Stage, device: Device) -> ReductionPlan:
    """A warp shares a sum whose terms are neighbours. Else neighbouring sums read neighbours."""
    flat = _Flat(stage, [], lambda x: x, device)
    points, terms = (max(1, typical(x)) for x in flat.counts)
    apart = 1
    if not flat.is_dense:
        each = flat.patch.runs[0].width * VECTOR_BYTES // widest_for(flat.points, flat.stage.term)
        line = LINE_BYTES if device.is_filled_by(points * each // LINE_BYTES) else LINE_BYTES // 2
        apart = min(device.lanes, max(1, line // each), power_of_two_over(points))
    usual = min(device.lanes, power_of_two_over(ceil_div(terms, 2))) if flat.is_dense else 1
    count = _team_size(points, terms, usual, device.threads // 2 // apart, device)
    count = count if stage.reduction and stage.reduction.only_if is None else 1
    threads = max(count * apart, device.lanes)
    while threads < THREADS and points * count >= 2 * threads * device.processors:
        threads *= 2
    return ReductionPlan(flat, Sharers(count, apart), threads)


def _reduction(stage: Stage, device: Device) -> Program:
    plan = reduction_plan(stage, device)
    program, (count, apart) = Program(device, plan.blocks, plan.threads), plan.sharers
    own = program.thread // (count * apart) * apart + program.thread % apart
    plan.flat.write(program, {}, program.block * (plan.threads // count) + own, [], plan.sharers)
    return program


class _Rows:
    """A team of threads takes each row through all the stages. A block holds whole teams."""

    def __init__(self, kernel: Kernel, device: Device, arguments: dict[Buffer, Argument]) -> None:
        self.kernel, self.device, self.arguments = kernel, device, arguments
        rows, work = extent_of(kernel.rows), max(typical(stage.points) for stage in kernel.stages)
        self.team = team = _team_size(
            typical(rows), ceil_div(work, 4), THREADS, device.threads, device
        )
        teams = max(1, THREADS // team)
        self.program = program = Program(device, ceil_div(rows, teams), teams * team)
        row, number = self.outer = Axis.new("row", rows), Axis.new("team", teams)
        own = program.thread // team
        self.place = program.point(self.outer, program.block * teams + own, own)

        # Temporaries live in shared memory while half of it lasts, then in scratch memory.
        self.homes: dict[Buffer, tuple[Buffer, Expr]] = {}
        room = device.static_shared_bytes // 2
        for buffer in sorted(kernel.temporaries, key=lambda x: largest(bytes_of(x))):
            size, dtype = size_of(buffer), dtype_of(buffer)
            room -= teams * largest(bytes_of(buffer)) + VECTOR_BYTES
            if room >= 0:
                home = program.array("row", teams * largest(size), dtype, "shared")
                self.homes[buffer] = home, number.var * size if teams > 1 else index(0)
            else:
                scratch = new_buffer([rows * size], dtype, "rows")
                self.homes[buffer] = scratch, row.var * size
                arguments[scratch] = Scratch(bytes_of(scratch))

    def write(self) -> Code:
        for number, stage in enumerate(self.kernel.stages):
            if number:
                self.program.barrier()
            self._stage(_Flat(stage, self.outer, self._in_row, self.device))
        return self.program.code(self.arguments, reads_own_output=len(self.kernel.stages) > 1)

    def _in_row(self, value: Expr) -> Expr:
        def housed(read: Expr) -> Expr:
            if read.source not in self.homes:
                return read
            home, start = self.homes[read.source]
            return load(home, [start + read.indices[0]])

        row = unravel(self.outer[0].var, self.kernel.rows)
        return substitute(rewrite(value, TensorLoad, housed), row)

    def _stage(self, flat: _Flat) -> None:
        program, row, points = self.program, self.outer[0], flat.counts[0]
        # The threads that share one run of points. If there are several, one turn reaches all.
        count = (
            max(1, self.team // power_of_two_over(largest(points))) if flat.stage.reduction else 1
        )
        groups, member = self.team // count, program.thread % self.team
        sharers = Sharers(count, 1 if flat.is_dense or count == 1 else groups)
        own = member // count if flat.is_dense else member % groups
        with program.loop(ceil_div(points, groups), name="turn") as turn:
            exists = [self.place[row.var] < row.extent]
            flat.write(program, self.place, turn * groups + own, exists, sharers)
