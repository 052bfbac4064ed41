"""Copy operands into the forms that a tile reads, at run time or, for constants, ahead.

A is staged as rows, `[m, k]`. B is packed as panels, `[k // depth, n, depth]`, a tile wide.
Padding is zero, and is added after any conversion.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tensorize.graph.evaluate import evaluate_matrix
from tensorize.graph.ir import Constants
from tensorize.kernels.cpu.k_lanes import vector as lanes_from
from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.cpu.tiling import Tiling
from tensorize.kernels.cpu.vectors import CpuWriter, regular_axes
from tensorize.sizes import Extent, is_fixed, typical
from tensorize.support.integers import round_up
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    as_choice,
    cast,
    conjuncts,
    constant,
    dtype_of,
    index,
    is_index_condition,
    linear_form,
    load,
    new_buffer,
    ravel,
    size_of,
    substitute,
    unravel,
)


def stage_row(
    writer: CpuWriter, problem: Problem, staged: Buffer, row: Expr, point: dict[Var, Expr]
) -> None:
    """Copy the row of A at a point of its batch and m axes."""
    interior = interior_of(problem.a, problem.roles.k)
    if interior is None:
        _copy_row(writer, problem, problem.a, staged, row, point)
    else:
        # Most windows of a convolution touch no padding, and are copied in long runs.
        for inside in writer.either(substitute(interior, point)):
            value = as_choice(problem.a)[1] if inside else problem.a  # type: ignore[index]
            _copy_row(writer, problem, value, staged, row, point)
    for at in writer.lanes(problem.padded_k - problem.k, problem.machine.lanes):
        writer.store(staged, [row, problem.k + at], constant(0, dtype_of(staged)))


def _copy_row(
    writer: CpuWriter,
    problem: Problem,
    value: Expr,
    staged: Buffer,
    row: Expr,
    point: dict[Var, Expr],
) -> None:
    axes, values = regular_axes(problem.roles.k, [value], problem.stage.axes)
    *outer, last = axes or [Axis.new("k", 1)]
    # Now, since `k // 3 * 3 + k % 3` is not seen to be contiguous once a number is added to k.
    value = Bounds([*problem.stage.axes, *axes]).simplify(substitute(value, values))
    value = substitute(value, point)
    with writer.loops(outer) as step:
        start = ravel(list(step.values()), [axis.extent for axis in outer]) * last.extent
        for at in _overlapping(writer, last.extent, problem.machine.lanes):
            writer.store(staged, [row, start + at], substitute(value, step | {last.var: at}))


def _overlapping(writer: CpuWriter, extent: Extent, width: int) -> Iterator[Expr]:
    """Whole vectors only, where the run is long enough: the last one repeats part of another."""
    if not is_fixed(extent) or extent < 2:
        yield from writer.lanes(extent, width)
        return
    width = min(width, 1 << extent.bit_length() - 1)
    yield from writer.lanes(extent - extent % width, width)
    if rest := extent % width:
        count = 1 << (rest - 1).bit_length()
        yield from (extent - count + at for at in writer.lanes(count, count))


def interior_of(value: Expr, axes: Sequence[Axis]) -> Expr | None:
    """A condition under which a padded value's guard holds at every point of the axes."""
    choice = as_choice(value)
    if choice is None or not is_index_condition(choice[0]):
        return None
    tests = []
    for test in conjuncts(choice[0]):
        if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            return None
        form = linear_form(test.a - test.b, axes)
        if form is None:
            return None
        rising = isinstance(test, tirx.LT | tirx.LE)
        worst = [(stride > 0) == rising for stride in form[0]]
        corner = {x.var: (x.extent - 1) * end for x, end in zip(axes, worst, strict=True)}
        tests.append(substitute(test, corner))
    return tirx.all(*tests)


def pack_panel(
    writer: CpuWriter,
    problem: Problem,
    packed: Buffer,
    first_row: Expr,
    *,
    batch: dict[Var, Expr],
    columns: tuple[Expr, Extent],
    groups: tuple[Expr, Expr],
) -> None:
    """Pack `columns` (first, count) of B, for the `groups` (first, end) of `depth` k each."""
    depth, roles, (first_column, count) = problem.depth, problem.roles, columns
    if problem.view.k_lanes > 1:
        _pack_in_lanes(writer, problem, packed, first_row, batch, columns, groups)
        return
    target, bits = packed, 8 * problem.element_bytes
    whole = f"uint{bits * depth}"
    if depth > 1:  # the elements of a group are joined and stored as one word
        width = int(packed.shape[1])
        target = new_buffer([size_of(packed) // depth // width, width], whole, "words")
        writer.emit(tirx.DeclBuffer(target, data=packed.data))

    is_ragged = not is_fixed(count)
    count = int(packed.shape[1]) if is_ragged else count

    def element(k: Expr, column: Expr) -> Expr:
        column += first_column
        if is_ragged:  # the last column stands in for those beyond it, whose sums are dropped
            column = tirx.min(column, index(problem.n - 1))
        point = batch | unravel(k, roles.k) | unravel(column, roles.n)
        value = substitute(problem.b, point)
        if problem.k != problem.padded_k:
            value = tirx.if_then_else(k < problem.k, value, constant(0, dtype_of(value)))
        return value

    def word(group: Expr, column: Expr) -> Expr:
        if depth == 1:
            return element(group, column)
        values = (element(group * depth + d, column) for d in range(depth))
        # TVM cannot reinterpret a constant integer zero.
        as_bits = tirx.reinterpret if dtype_of(packed) == "float16" else cast
        parts = (as_bits(f"uint{bits}", x) for x in values)
        shifted = (cast(whole, x) << constant(d * bits, whole) for d, x in enumerate(parts))
        return functools.reduce(tirx.BitwiseOr, shifted)

    lanes = problem.step.n
    first, end = groups
    if depth == 1 and problem.b_runs_along_k and typical(problem.k) >= lanes:
        squares = (end - first) // lanes
        for start, rows in writer.chunks(count, lanes):
            with writer.span(0, squares, problem.k // lanes, name="square") as square:
                reads = [element(first + square * lanes, start + row) for row in range(rows)]
                transpose(writer, reads, target, (first_row + square * lanes, start), lanes)
        first = first + squares * lanes
    with writer.span(first, end, problem.padded_k // depth, name="k") as group:
        row = first_row + group - groups[0]
        for column in writer.lanes(count, lanes):
            writer.store(target, [row, column], word(group, column))
        for extra in writer.lanes(round_up(count, lanes) - count, lanes):
            writer.store(target, [row, count + extra], constant(0, dtype_of(target)))


def _pack_in_lanes(
    writer: CpuWriter,
    problem: Problem,
    packed: Buffer,
    first_row: Expr,
    batch: dict[Var, Expr],
    columns: tuple[Expr, int],
    groups: tuple[Expr, Expr],
) -> None:
    """`pack_panel`, where each element of a group has a lane of its own."""
    (_, width, depth), roles, (first_column, count) = problem.step, problem.roles, columns
    zero, simple = constant(0, dtype_of(packed)), writer.bounds.simplify_index

    def element(k: Expr, column: int | Expr) -> Expr:
        point = batch | unravel(k, roles.k) | unravel(first_column + column, roles.n)
        return substitute(problem.b, point)

    def interleave(row: Expr, k: Expr, start: Expr) -> None:
        reads = [element(k + d, start) for d in range(depth)]
        rows = [load(x.source, [lanes_from(simple(x.indices[0]), width)]) for x in reads]
        mixed = tirx.Shuffle(rows, [d * width + j for j in range(width) for d in range(depth)])
        place = [simple(row), simple(start), lanes_from(0, width * depth)]
        writer.emit(tirx.BufferStore(packed, mixed, place))

    with writer.span(*groups, problem.padded_k // depth, name="k") as group:
        row, k = first_row + group - groups[0], group * depth
        for is_whole in writer.either(k + depth <= problem.k):
            done = count - count % width if is_whole and width > 1 and problem.b_runs_along_n else 0
            for start, _ in writer.chunks(done, width):
                interleave(row, k, start)
            with writer.span(done, count, count, name="column") as column:
                for d in writer.lanes(depth, depth):
                    value = element(k + d, column)
                    value = value if is_whole else tirx.if_then_else(k + d < problem.k, value, zero)
                    writer.store(packed, [row, column, d], value)
        with writer.loop(round_up(count, width) - count, name="column") as extra:
            for d in writer.lanes(depth, depth):
                writer.store(packed, [row, count + extra, d], zero)


def transpose(
    writer: CpuWriter, reads: list[Expr], target: Buffer, corner: tuple[Expr, Expr], lanes: int
) -> None:
    """Store the vector that starts at each read as a column of a square; the rest are zero.

    Interleaving the rows of the two halves, once for each bit of a lane's number, transposes it.
    """

    def vector(start: Expr) -> Expr:
        return tirx.Ramp(writer.bounds.simplify_index(start), index(1), lanes)

    rows = [load(x.source, [vector(x.indices[0])]) for x in reads]
    rows += [tirx.Broadcast(constant(0, dtype_of(target)), lanes)] * (lanes - len(rows))
    half = lanes // 2
    for _ in range(lanes.bit_length() - 1):
        names = [tirx.Var("row", row.ty) for row in rows]
        for name, row in zip(names, rows, strict=True):
            writer.emit(tirx.Bind(name, row))
        rows = [
            tirx.Shuffle(names[i::half], [start + j // 2 + j % 2 * lanes for j in range(lanes)])
            for i in range(half)
            for start in (0, half)
        ]
    for at, row in enumerate(rows):
        place = [writer.bounds.simplify_index(corner[0] + at), vector(corner[1])]
        writer.emit(tirx.BufferStore(target, row, place))


@dataclass(frozen=True, eq=False)
class _Packer:
    tiling: Tiling
    buffer: Buffer

    @property
    def nbytes(self) -> int:
        return size_of(self.buffer) * self.tiling.problem.element_bytes


class PackedA(_Packer):
    def pack(self, constants: Constants, into: np.ndarray) -> None:
        tiling, problem = self.tiling, self.tiling.problem
        roles = problem.roles
        a = evaluate_matrix(problem.a, [roles.batch, roles.m, roles.k], constants)
        rows = into.view(a.dtype).reshape(problem.batches, tiling.a_rows, tiling.a_row_length)
        rows[:, : problem.m, : problem.k] = a


class PackedB(_Packer):
    def pack(self, constants: Constants, into: np.ndarray) -> None:
        tiling, problem = self.tiling, self.tiling.problem
        roles, width, depth = problem.roles, tiling.tile_n, problem.depth
        b = evaluate_matrix(problem.b, [roles.batch, roles.k, roles.n], constants)
        panels = into.view(b.dtype).reshape(problem.batches, tiling.panels, -1, width, depth)
        for panel in range(tiling.panels):
            for d in range(depth):
                part = b[:, d::depth, panel * width : (panel + 1) * width]
                panels[:, panel, : part.shape[1], : part.shape[2], d] = part
