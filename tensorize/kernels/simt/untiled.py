"""Kernels without a mapping: elementwise stages, reductions, and chains of them over rows."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Reduction, Stage
from tensorize.kernels.kernel import Argument, Code, Kernel, Scratch
from tensorize.kernels.quantised import IN_ROWS, reading_codes
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.program import Program, power_of_two_over
from tensorize.kernels.simt.runs import Run, item_bytes
from tensorize.kernels.strides import by_stride, main_address, stride_in
from tensorize.rules.long_sums import SHORT_CHAIN, may_drift
from tensorize.sizes import largest, typical
from tensorize.support.integers import ceil_div
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    bytes_of,
    cast,
    constant,
    dtype_of,
    extent_of,
    load,
    loads_in,
    new_buffer,
    rewrite,
    size_of,
    substitute,
    unravel,
)

THREADS = 128


def untiled_kernel(kernel: Kernel, device: Device) -> Code:
    kernel, arguments = reading_codes(kernel, IN_ROWS)
    if len(kernel.stages) > 1 or kernel.temporaries:
        work = max(typical(stage.points) for stage in kernel.stages)
        team = _team_size(_count(kernel.rows), work, THREADS, device)
        return _Teams(kernel, team, device, arguments).write()
    (stage,) = kernel.stages
    axes = kernel.rows + stage.axes
    if stage.reduction is None:
        return _elementwise(stage, axes, device).code(arguments)
    # A warp shares a sum whose terms are neighbours. Else neighbouring sums read neighbours.
    address, summed = main_address(stage.term), stage.reduced
    is_dense = any(typical(axis.extent) >= 8 and stride_in(address, axis) == 1 for axis in summed)
    team = _team_size(_count(axes), _count(summed), device.lanes if is_dense else 1, device)
    team = team if stage.reduction.only_if is None else 1
    by_point = replace(kernel, stages=(replace(stage, axes=()),), rows=axes)
    return _Teams(by_point, team, device, arguments).write()


def _count(axes: Iterable[Axis]) -> int:
    return typical(extent_of(axes))


def _team_size(rows: int, work: int, usual: int, device: Device) -> int:
    """Threads for one row: the usual number, or more while the chip would stand idle."""
    team = min(usual, power_of_two_over(ceil_div(work, 4)))
    while team < device.threads and rows * team < device.processors * 512 and work >= 16 * team:
        team *= 2
    return team


def _elementwise(stage: Stage, axes: tuple[Axis, ...], device: Device) -> Program:
    flat = Axis.new("point", extent_of(axes))
    bounds, point = Bounds([flat]), unravel(flat.var, axes)
    element, value = (bounds.simplify(substitute(x, point)) for x in (stage.written, stage.value))
    most = min(8, VECTOR_BYTES // max(map(item_bytes, [element, *loads_in(value)])))
    run = Run.widest([flat], flat, most, lambda run: run.is_vector(element.indices[0]))
    runs = flat.extent // run.width
    threads = min(2 * THREADS, ceil_div(largest(runs), device.lanes) * device.lanes)
    program = Program(device, ceil_div(runs, threads), threads)
    number = program.block * threads + program.thread
    with program.when(number < runs):
        first = {flat.var: number * run.width}
        run.write(program, element, first, run.read(program, value, first))
    return program


class _Teams:
    """A team of threads takes each row through all the stages. A block holds whole teams."""

    def __init__(
        self, kernel: Kernel, team: int, device: Device, arguments: dict[Buffer, Argument]
    ) -> None:
        self.kernel, self.team, self.arguments = kernel, team, arguments
        rows, teams = extent_of(kernel.rows), max(1, THREADS // team)
        self.program = program = Program(device, ceil_div(rows, teams), teams * team)
        self.member, number = program.thread % team, program.thread // team
        row = program.block * teams + number
        self.has_row, self.row = row < rows, unravel(row, kernel.rows)

        # Temporaries live in shared memory while half of it lasts, then in scratch memory.
        self.homes: dict[Buffer, tuple[Buffer, Expr]] = {}
        room = device.static_shared_bytes // 2
        for buffer in sorted(kernel.temporaries, key=lambda x: largest(bytes_of(x))):
            size, dtype = size_of(buffer), dtype_of(buffer)
            room -= teams * largest(bytes_of(buffer)) + VECTOR_BYTES
            if room >= 0:
                self.homes[buffer] = (
                    program.array("row", teams * largest(size), dtype, "shared"),
                    number * size,
                )
            else:
                scratch = new_buffer([rows * size], dtype, "rows")
                self.homes[buffer] = scratch, row * size
                arguments[scratch] = Scratch(bytes_of(scratch))

    def write(self) -> Code:
        for number, stage in enumerate(self.kernel.stages):
            if number:
                self.program.barrier()
            self._stage(stage)
        return self.program.code(self.arguments, reads_own_output=len(self.kernel.stages) > 1)

    def _at(self, value: Expr, point: Mapping[Var, Expr]) -> Expr:
        def housed(read: Expr) -> Expr:
            if read.source not in self.homes:
                return read
            home, start = self.homes[read.source]
            return load(home, [start + read.indices[0]])

        return self.program.at(rewrite(value, TensorLoad, housed), {**self.row, **point})

    def _stage(self, stage: Stage) -> None:
        program, points = self.program, extent_of(stage.axes)
        # The threads that share one point. If there are several, one turn reaches all points.
        group = max(1, self.team // power_of_two_over(largest(points))) if stage.reduction else 1
        groups = self.team // group
        with program.loop(ceil_div(points, groups), name="turn") as turn:
            number = turn * groups + self.member // group
            point, exists = unravel(number, stage.axes), (self.has_row, number < points)
            if stage.reduction:
                point[stage.total] = self._reduce(stage, point, exists, group)
            with program.when(*exists, self.member % group < 1):
                element = self._at(stage.written, point)
                program.assign(element, self._at(stage.value, point))

    def _reduce(
        self, stage: Stage, point: Mapping[Var, Expr], exists: tuple[Expr, ...], group: int
    ) -> Expr:
        """The result, which the group's first thread holds."""
        program, reduction = self.program, stage.reduction
        assert reduction is not None
        dtype, combine = dtype_of(reduction.total), reduction.combiner.apply
        axes = by_stride(reduction.axes, main_address(reduction.term))
        total, terms = load(program.array("total", 1, dtype), [0]), extent_of(axes)
        program.assign(total, reduction.combiner.identity(dtype))
        lost = None
        if may_drift(reduction, largest(terms) // group, SHORT_CHAIN):
            program.assign(lost := load(program.array("lost", 1, dtype), [0]), constant(0, dtype))
        needed = [] if reduction.only_if is None else [self._at(reduction.only_if, point)]
        with (
            program.when(*exists),
            program.when(*needed),
            program.loop(ceil_div(terms, group), name="term") as turn,
        ):
            number = turn * group + self.member % group
            with program.when(number < terms):
                term = self._at(reduction.term, {**point, **unravel(number, axes)})
                if lost is None:
                    program.assign(total, combine(total, term))
                else:
                    self._add_compensated(total, lost, term)
        self._gather(reduction, total, group)
        return total

    def _add_compensated(self, total: Expr, lost: Expr, term: Expr) -> None:
        """Kahan's sum: what rounding took from one addition joins the next."""
        program = self.program
        added, earlier = (load(program.array(x, 1, "float32"), [0]) for x in ("added", "earlier"))
        program.assign(added, term + lost)
        program.assign(earlier, total)
        program.assign(total, earlier + added)
        is_finite = tirx.abs(total) < f32(math.inf)
        program.assign(lost, tirx.Select(is_finite, added - (total - earlier), f32(0)))

    def _gather(self, reduction: Reduction, total: Expr, group: int) -> None:
        """Every thread of the block takes part, whether or not it has a point."""
        program, lanes = self.program, self.program.device.lanes
        dtype, combine = dtype_of(total), reduction.combiner.apply
        wide = cast("int32", total) if item_bytes(total) < 4 else total
        for bit in range(min(group, lanes).bit_length() - 1):
            other = cast(dtype, program.dialect.exchange(wide, 1 << bit))
            program.assign(total, combine(total, other))
        if group <= lanes:
            return
        warp = program.thread // lanes
        shares = program.array("shares", program.threads // lanes, dtype, "shared")
        with program.when(program.thread % lanes < 1):
            program.assign(load(shares, [warp]), total)
        program.barrier()
        with (
            program.when(program.thread % group < 1),
            program.unrolled("i", group // lanes - 1) as i,
        ):
            program.assign(total, combine(total, load(shares, [warp + i + 1])))
