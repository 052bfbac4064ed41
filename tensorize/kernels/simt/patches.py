"""A thread's runs along two axes at once, so that each tensor is read along its own lines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Point, Run, item_bytes
from tensorize.sizes import is_fixed
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Expr,
    dtype_of,
    index,
    linear_form,
    load,
    loads_in,
    rewrite,
    size_of,
    substitute,
    vars_in,
)

# The farthest apart that a run's elements may lie, for what lies between them to be read too.
WIDEST_STEP = 4


def widest_for(axis: Axis, *values: Expr) -> int:
    """The run at which the widest of the tensors that move along the axis takes one access."""
    moving = (
        x for x in loads_in(list(values)) if axis.var in vars_in(x) and not _indexes(x, values)
    )
    return VECTOR_BYTES // max(map(item_bytes, moving), default=4)


def _indexes(read: Expr, values: Sequence[Expr]) -> bool:
    return any(read.same_as(y) for x in loads_in(list(values)) for y in loads_in(x.indices))


class Cover(NamedTuple):
    """The aligned vectors that hold all that one load reads of a patch, as a pool's window is."""

    width: int
    vectors: int
    # Where the patch's first element lies in them, and how far each of its axes moves.
    first: int
    strides: Sequence[int]


class Patch:
    """The first run's width is a power of two."""

    def __init__(self, axes: Sequence[Axis], first: Run, second: Run, may_cover: bool) -> None:
        self.axes, self.runs, self.may_cover = axes, (first, second), may_cover

    def cover(self, read: Expr) -> Cover | None:
        (position,), size = read.indices, size_of(read.source)
        if not (self.may_cover and is_fixed(size)) or loads_in(position) or self.runs[0].width < 2:
            return None
        starts = [Axis.new("run", x.axis.extent // x.width) for x in self.runs]
        steps = [Axis.new("step", x.width) for x in self.runs]
        bounds, parts = (
            Bounds([*self.axes, *starts, *steps]),
            zip(self.runs, starts, steps, strict=True),
        )
        inside = {run.axis.var: start.var * run.width + step.var for run, start, step in parts}
        linear = linear_form(bounds.simplify_index(substitute(position, inside)), steps)
        if not linear or not is_fixed(*linear[0]):
            return None
        (along, across), residue = linear[0], bounds.analyzer.modular_set(linear[1])
        if not (0 < along <= WIDEST_STEP and 0 <= across <= WIDEST_STEP):
            return None
        width = VECTOR_BYTES // item_bytes(read)
        while residue.coeff % width or size % width:
            width //= 2
        first = int(residue.base) % width
        end = first + along * (steps[0].extent - 1) + across * (steps[1].extent - 1) + 1
        return Cover(width, ceil_div(end, width), first, (along, across)) if width > 1 else None

    def read(self, program: Program, value: Expr, point: Point) -> Callable[[Expr, Expr], Expr]:
        """Fetch the patch at `point`. The result gives the value at a step of each run."""
        places: dict[Expr, Callable[[Sequence[Expr]], Expr]] = {}
        vectors = [x.vector_reads(value) if x.width.bit_count() == 1 else {} for x in self.runs]
        for read in dict.fromkeys(loads_in(value)):
            side = next((at for at, found in enumerate(vectors) if read in found), None)
            if side != 0 and (cover := self.cover(read)):
                places[read] = self._covered(program, read, cover, point)
            elif side is not None:
                places[read] = self._in_lines(program, side, read, vectors[side][read], point)

        def value_at(*steps: Expr) -> Expr:
            held = rewrite(value, TensorLoad, lambda x: places[x](steps) if x in places else x)
            pairs = zip(self.runs, steps, strict=True)
            return program.at(
                held, {**point, **{x.axis.var: point[x.axis.var] + n for x, n in pairs}}
            )

        return value_at

    def _in_lines(
        self, program: Program, side: int, read: Expr, guards: Sequence[Expr], point: Point
    ) -> Callable[[Sequence[Expr]], Expr]:
        run, other = self.runs[side], self.runs[1 - side]
        lines = other.width if other.axis.var in vars_in([read, *guards]) else 1
        held = program.array("loaded", lines * run.width, dtype_of(read))
        with program.unrolled("line", lines) as line:
            here = {**point, other.axis.var: point[other.axis.var] + line}
            run.fetch_one(program, read, guards, here, load(held, [line * run.width]))
        return lambda steps: load(held, [steps[1 - side] * (lines > 1) * run.width + steps[side]])

    def _covered(
        self, program: Program, read: Expr, cover: Cover, point: Point
    ) -> Callable[[Sequence[Expr]], Expr]:
        """What lies outside the tensor is padding, which the value does not use."""
        held = program.array("covered", cover.vectors * cover.width, dtype_of(read))
        start = substitute(read.indices[0], point) - cover.first
        with program.unrolled("vector", cover.vectors) as vector:
            at = program.simplified(start + vector * cover.width)
            nearest = tirx.Min(tirx.Max(at, index(0)), index(size_of(read.source) - cover.width))
            ends = (
                load(held, [vector * cover.width]),
                load(read.source, [program.simplified(nearest)]),
            )
            program.emit(program.dialect.move(*ends, cover.width * item_bytes(read)))
        along, across = cover.strides
        return lambda steps: load(held, [steps[0] * along + steps[1] * across + cover.first])
