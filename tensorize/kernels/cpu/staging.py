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
from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.cpu.tiling import Tiling
from tensorize.kernels.cpu.vectors import CpuWriter, regular_axes
from tensorize.sizes import Extent, is_fixed, typical
from tensorize.support import host
from tensorize.support.integers import round_up
from tensorize.support.interrupts import Threads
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
    shape_of,
    substitute,
    unravel,
)
from tensorize.tir.indices import fused, ramp

# Packing fewer is not worth a further thread.
LEAST_SHARED_BYTES = 1 << 20


def stage_row(
    writer: CpuWriter, problem: Problem, staged: Buffer, row: Expr, point: dict[Var, Expr]
) -> None:
    """Copy the row of A at a point of its batch and m axes."""
    # Most windows of a convolution touch no padding, and are copied in long runs.
    for is_inside in writer.either(substitute(interior_of(problem.a, problem.roles.k), point)):
        choice = as_choice(problem.a)
        value = choice[1] if choice and is_inside else problem.a
        axes, values = regular_axes(problem.roles.k, [value], problem.stage.axes)
        *outer, last = axes or [Axis.new("k", 1)]
        # Now, since `k // 3 * 3 + k % 3` is not seen to be contiguous once a number is added to k.
        value = Bounds([*problem.stage.axes, *axes]).simplify(substitute(value, values))
        value = substitute(value, point)
        with writer.loops(outer) as step:
            start = fused(outer, step) * last.extent
            for at in _overlapping(writer, last.extent, problem.machine.lanes):
                writer.store(staged, [row, start + at], substitute(value, step | {last.var: at}))
    for at in writer.lanes(problem.padded_k - problem.k, problem.machine.lanes):
        writer.store(staged, [row, problem.k + at], constant(0, dtype_of(staged)))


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


def interior_of(value: Expr, axes: Sequence[Axis]) -> Expr:
    """A condition under which a padded value's guard holds at every point of the axes."""
    choice, never = as_choice(value), tirx.const(False, "bool")
    if choice is None or not is_index_condition(choice[0]):
        return never
    tests = []
    for test in conjuncts(choice[0]):
        is_ordering = isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE)
        if not is_ordering or (form := linear_form(test.a - test.b, axes)) is None:
            return never
        rising = isinstance(test, tirx.LT | tirx.LE)
        worst = [(stride > 0) == rising for stride in form[0]]
        corner = {x.var: (x.extent - 1) * end for x, end in zip(axes, worst, strict=True)}
        tests.append(substitute(test, corner))
    return tirx.all(*tests)


@dataclass(frozen=True, eq=False)
class Panel:
    """`count` columns of B, which go to the rows of `packed` from `first_row` on."""

    writer: CpuWriter
    problem: Problem
    packed: Buffer
    first_row: Expr
    batch: dict[Var, Expr]
    first_column: Expr
    count: Extent

    def pack(self, first: Expr, end: Expr) -> None:
        """Those groups, of `depth` k each."""
        (self._in_lanes if self.problem.view.k_lanes > 1 else self._in_words)(first, end)

    def _element(self, k: Expr, column: Expr) -> Expr:
        roles = self.problem.roles
        point = self.batch | unravel(k, roles.k) | unravel(column, roles.n)
        return substitute(self.problem.b, point)

    def _in_words(self, first: Expr, end: Expr) -> None:
        """The elements of a group are joined and stored as one word."""
        writer, problem, packed = self.writer, self.problem, self.packed
        depth, bits, lanes = problem.depth, 8 * problem.element_bytes, problem.step.n
        _, width = shape = shape_of(packed)[:2]
        target = writer.alias(packed, shape, f"uint{bits * depth}") if depth > 1 else packed
        is_ragged = not is_fixed(self.count)
        count = width if is_ragged else self.count

        def element(k: Expr, column: Expr) -> Expr:
            column += self.first_column
            if is_ragged:  # the last column stands in for those beyond it, whose sums are dropped
                column = tirx.min(column, index(problem.n - 1))
            value = self._element(k, column)
            if problem.k != problem.padded_k:
                value = tirx.if_then_else(k < problem.k, value, constant(0, dtype_of(value)))
            return value

        def word(group: Expr, column: Expr) -> Expr:
            if depth == 1:
                return element(group, column)
            values = (element(group * depth + d, column) for d in range(depth))
            # TVM cannot reinterpret a constant integer zero.
            as_bits = tirx.reinterpret if dtype_of(packed) == "float16" else cast
            return word_of([as_bits(f"uint{bits}", x) for x in values], bits)

        done = first

        def lines(group: Expr, column: Expr, rows: int) -> list[Expr]:
            """Where each column's words lie, once they have been computed."""
            if depth == 1 and problem.b_runs_along_k:
                return [element(group, column + row) for row in range(rows)]
            held = writer.allocate([rows * lanes * depth], dtype_of(packed), "lines", on_stack=True)
            with writer.loop(rows, name="column") as row:
                for at in writer.lanes(lanes * depth, lanes * depth):
                    place = tirx.min(self.first_column + column + row, index(problem.n - 1))
                    value = self._element(group * depth + at, place)
                    writer.store(held, [row * lanes * depth + at], value)
            words = writer.alias(held, [rows * lanes], dtype_of(target)) if depth > 1 else held
            return [load(words, [row * lanes]) for row in range(rows)]

        if problem.b_follows_k and typical(problem.k) >= lanes * depth:
            squares = (tirx.max(first, tirx.min(end, index(problem.k // depth))) - first) // lanes
            squares = (end - first) // lanes if problem.k == problem.padded_k else squares
            for start, rows in writer.chunks(count, lanes):
                with writer.span(0, squares, problem.k // lanes, name="square") as square:
                    reads = lines(first + square * lanes, start, rows)
                    corner = self.first_row + square * lanes, start
                    transpose(writer, reads, target, corner, lanes)
            done = first + squares * lanes
        with writer.span(done, end, problem.padded_k // depth, name="k") as group:
            row = self.first_row + group - first
            for column in writer.lanes(count, lanes):
                writer.store(target, [row, column], word(group, column))
            for extra in writer.lanes(round_up(count, lanes) - count, lanes):
                writer.store(target, [row, count + extra], constant(0, dtype_of(target)))

    def _in_lanes(self, first: Expr, end: Expr) -> None:
        """Each element of a group has a lane of its own."""
        writer, problem, packed, count = self.writer, self.problem, self.packed, self.count
        _, width, depth = problem.step
        zero, simple = constant(0, dtype_of(packed)), writer.bounds.simplify_index

        def interleave(row: Expr, k: Expr, start: Expr) -> None:
            reads = [self._element(k + d, self.first_column + start) for d in range(depth)]
            rows = [load(x.source, [ramp(simple(x.indices[0]), width)]) for x in reads]
            mixed = tirx.Shuffle(rows, [d * width + j for j in range(width) for d in range(depth)])
            place = [simple(row), simple(start), ramp(0, width * depth)]
            writer.emit(tirx.BufferStore(packed, mixed, place))

        with writer.span(first, end, problem.padded_k // depth, name="k") as group:
            row, k = self.first_row + group - first, group * depth
            for is_whole in writer.either(k + depth <= problem.k):
                in_vectors = is_whole and width > 1 and problem.b_runs_along_n
                done = count - count % width if in_vectors else 0
                for start, _ in writer.chunks(done, width):
                    interleave(row, k, start)
                with writer.span(done, count, count, name="column") as column:
                    for d in writer.lanes(depth, depth):
                        value = self._element(k + d, self.first_column + column)
                        if not is_whole:
                            value = tirx.if_then_else(k + d < problem.k, value, zero)
                        writer.store(packed, [row, column, d], value)
            with writer.loop(round_up(count, width) - count, name="column") as extra:
                for d in writer.lanes(depth, depth):
                    writer.store(packed, [row, count + extra, d], zero)


def word_of(parts: Sequence[Expr], bits: int) -> Expr:
    """Unsigned parts of so many bits side by side, the first lowest."""
    whole = f"uint{bits * len(parts)}"
    shifted = (cast(whole, x) << constant(at * bits, whole) for at, x in enumerate(parts))
    return functools.reduce(tirx.BitwiseOr, shifted)


def transpose(
    writer: CpuWriter, reads: list[Expr], target: Buffer, corner: tuple[Expr, Expr], lanes: int
) -> None:
    """Store the vector that starts at each read as a column of a square; the rest are zero.

    Interleaving the rows of the two halves, once for each bit of a lane's number, transposes it.
    """

    simple = writer.bounds.simplify_index
    rows = [load(x.source, [ramp(simple(x.indices[0]), lanes)]) for x in reads]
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
        place = [simple(corner[0] + at), ramp(simple(corner[1]), lanes)]
        writer.emit(tirx.BufferStore(target, row, place))


def pack_a(tiling: Tiling, constants: Constants, into: np.ndarray) -> None:
    problem, roles = tiling.problem, tiling.problem.roles
    a = evaluate_matrix(problem.a, [roles.batch, roles.m, roles.k], constants)
    rows = into.view(a.dtype).reshape(problem.batches, tiling.a_rows, tiling.a_row_length)
    rows[:, : problem.m, : problem.k] = a


def pack_b(tiling: Tiling, constants: Constants, into: np.ndarray) -> None:
    problem, roles, width = tiling.problem, tiling.problem.roles, tiling.tile_n
    b = evaluate_matrix(problem.b, [roles.batch, roles.k, roles.n], constants)
    panels = into.view(b.dtype).reshape(problem.batches, tiling.panels, -1, width, problem.depth)

    def fill(first: int, end: int, columns: int) -> None:
        for d in range(problem.depth):
            part = b[:, d :: problem.depth, first * width :][..., : (end - first) * columns]
            part = part.reshape(*part.shape[:2], end - first, columns).swapaxes(1, 2)
            panels[:, first:end, : part.shape[2], :columns, d] = part

    whole, rest = divmod(problem.n, width)
    fill(whole, tiling.panels, rest)
    count = min(host.cores(), 1 + into.size // LEAST_SHARED_BYTES)
    ends = [whole * n // count for n in range(count + 1)]
    with Threads(count) as pool:
        list(pool.map(fill, ends, ends[1:], [width] * count))
