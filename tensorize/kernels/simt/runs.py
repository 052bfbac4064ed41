"""Read and write neighbouring elements in one access, where that is proven aligned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.program import Program
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    as_choice,
    children,
    constant,
    dtype_of,
    index,
    load,
    loads_in,
    rewrite,
    substitute,
    vars_in,
)

Point = Mapping[Var, Expr]
# The registers that hold what each load has read.
Held = Mapping[Expr, Buffer]


def item_bytes(value: Expr | Buffer) -> int:
    return np.dtype(dtype_of(value)).itemsize


class Run:
    """`width` consecutive values of one axis, from a multiple of `width`, which divides it."""

    def __init__(self, axes: Sequence[Axis], axis: Axis, width: int) -> None:
        self.axis, self.width = axis, width
        self._known = {other.var for other in axes}
        self._first, self._step = Axis.new("run", axis.extent // width), Axis.new("step", width)
        self._bounds = Bounds([*axes, self._first, self._step])
        self._analyzer = self._bounds.analyzer

    @staticmethod
    def widest(axes: Sequence[Axis], axis: Axis, most: int, fits: Callable[[Run], bool]) -> Run:
        while most > 1:
            if axis.extent % most == 0 and fits(run := Run(axes, axis, most)):
                return run
            most //= 2
        return Run(axes, axis, 1)

    def _at(self, expr: Expr, step: Expr) -> Expr:
        inside = {self.axis.var: self._first.var * self.width + step}
        return self._analyzer.simplify(self._bounds.simplify_index(substitute(expr, inside)))

    def is_uniform(self, condition: Expr) -> bool:
        if not vars_in(condition) <= self._known:
            return False
        return self._step.var not in vars_in(self._at(condition, self._step.var))

    def is_vector(self, position: Expr) -> bool:
        """Whether an index counts up by one through the run, from a multiple of its width."""
        tensors = {read.source for read in loads_in(position)}
        if not vars_in(position) - tensors <= self._known:
            return False
        first = self._at(position, index(0))
        rest = self._analyzer.simplify(self._at(position, self._step.var) - self._step.var)
        residue = self._analyzer.modular_set(first)
        is_aligned = residue.coeff % self.width == 0 and residue.base % self.width == 0
        return is_aligned and self._bounds.are_equal(first, rest)

    def vector_reads(self, value: Expr) -> dict[Expr, tuple[Expr, ...]]:
        """The loads that one access can serve for the whole run, each with its conditions."""
        uses: dict[Expr, list[tuple[Expr, ...] | None]] = defaultdict(list)

        def visit(node: Expr, guards: tuple[Expr, ...] | None) -> None:
            parts = children(node)
            if isinstance(node, TensorLoad):
                uses[node].append(guards)
                guards = None
            if as_choice(node):
                test = parts[0]
                visit(test, guards)
                for part, holds in zip(parts[1:], (test, tirx.Not(test)), strict=True):
                    is_known = guards is not None and self.is_uniform(test)
                    visit(part, (*(guards or ()), holds) if is_known else None)
                return
            for part in parts:
                visit(part, None if isinstance(node, tirx.And | tirx.Or) else guards)

        visit(value, ())
        return {
            read: () if () in guards else guards[0] or ()
            for read, guards in uses.items()
            if () in guards or (len(guards) == 1 and guards[0] is not None)
            if self.width > 1 and self.is_vector(read.indices[0])
        }

    def fetch(self, program: Program, value: Expr, point: Point, held: Held, first: Expr) -> None:
        """Do the vector loads of the run at `point`, each into its array from `first` on."""
        for read, guards in self.vector_reads(value).items():
            self.fetch_one(program, read, guards, point, load(held[read], [first]))

    def fetch_one(
        self, program: Program, read: Expr, guards: Sequence[Expr], point: Point, to: Expr
    ) -> None:
        if guards and item_bytes(read) == 1:  # nvcc 13.0 can crash on bytes that may be unset
            with program.unrolled("step", self.width) as step:
                program.assign(load(to.source, [to.indices[0] + step]), constant(0, dtype_of(read)))
        with program.when(*(substitute(guard, point) for guard in guards)):
            self._move(program, to, program.at(read, point))

    def value_at(
        self, program: Program, value: Expr, point: Point, held: Held, first: Expr, step: Expr
    ) -> Expr:
        """The value at one step of the run, once it is fetched."""

        def local(read: Expr) -> Expr:
            return load(held[read], [first + step]) if read in held else read

        here = {**point, self.axis.var: point[self.axis.var] + step}
        return program.at(rewrite(value, TensorLoad, local), here)

    def arrays(self, program: Program, value: Expr, runs: int) -> Held:
        """Registers for the vector loads of several runs."""
        size = runs * self.width
        return {x: program.array("loaded", size, dtype_of(x)) for x in self.vector_reads(value)}

    def read(self, program: Program, value: Expr, point: Point) -> Callable[[Expr], Expr]:
        """Fetch the run at `point`. The result gives the value at each of its steps."""
        held = self.arrays(program, value, 1)
        self.fetch(program, value, point, held, index(0))
        return partial(self.value_at, program, value, point, held, index(0))

    def write(
        self, program: Program, element: Expr, point: Point, value: Callable[[Expr], Expr]
    ) -> None:
        """Store `value(step)` through the run. `element` is a load of where it goes."""
        if self.width > 1 and self.is_vector(element.indices[0]):
            held = program.array("result", self.width, dtype_of(element))
            with program.unrolled("step", self.width) as step:
                program.assign(load(held, [step]), value(step))
            self._move(program, program.at(element, point), load(held, [0]))
            return
        with program.unrolled("step", self.width) as step:
            here = {**point, self.axis.var: point[self.axis.var] + step}
            program.assign(program.at(element, here), value(step))

    def _move(self, program: Program, to: Expr, source: Expr) -> None:
        count = min(self.width, VECTOR_BYTES // item_bytes(to))
        for start in range(0, self.width, count):
            ends = (load(x.source, [x.indices[0] + start]) for x in (to, source))
            program.emit(program.dialect.move(next(ends), next(ends), count * item_bytes(to)))
