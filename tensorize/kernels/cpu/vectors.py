"""Vector loops, and the reshaping of axes that makes their accesses contiguous."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from tensorize.intrin.instruction import GridEmitter, Instruction
from tensorize.kernels.code import PARALLEL, SERIAL, UNROLLED, VECTORIZED, Writer
from tensorize.kernels.cpu.functions import lower_functions
from tensorize.kernels.cpu.uniform import without_lane
from tensorize.kernels.kernel import Argument, Code
from tensorize.kernels.strides import stride_in
from tensorize.sizes import Extent, is_fixed, largest, proven, typical
from tensorize.support.integers import ALIGNMENT
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    collect,
    dtype_of,
    extent_of,
    index,
    loads_in,
    node_count,
    substitute,
    unravel,
    vars_in,
)
from tensorize.tir.indices import DIVISIONS, divisors_of

# This many passes keep any likely number of threads evenly busy.
ENOUGH_TASKS = 256
LONGEST_SHORT_VALUE = 100
# A long value's operations wait on one another, so this many vectors go through them together.
INTERLEAVED_VECTORS = 4
INSTRUCTION_ATTRIBUTE = "tensorize.instruction"
NEEDS = "tensorize.needs"


def is_long(value: Expr) -> bool:
    return node_count(lower_functions(value)) > LONGEST_SHORT_VALUE


class CpuWriter(Writer):
    # The innermost loop, while that is a vector's lanes.
    _lane: Axis | None = None

    # What a run must have, and how much of it, before threads share its loops.
    _threshold: tuple[Extent, int] | None = None

    def shares(self, work: Extent, least: int) -> bool:
        """Whether some run has work enough for threads. Where that varies, each run decides."""
        self._threshold = None if proven(work - least) else (work, least)
        return largest(work) >= least

    @contextmanager
    def loop(self, extent: Extent, kind: object = SERIAL, name: str = "i") -> Iterator[Expr]:
        with super().loop(extent, kind, name) as position:
            outer, self._lane = self._lane, None
            if kind == VECTORIZED and isinstance(position, tirx.Var) and is_fixed(extent):
                self._lane = Axis(position, extent)
            yield position
            self._lane = outer

    def _loop_statement(self, loop: tirx.For) -> tirx.Stmt:
        if loop.kind != PARALLEL or not self._threshold:
            return loop
        call = tirx.call_extern("void", "tensorize_next_work", *map(index, self._threshold))
        return tirx.stmt_seq(tirx.Evaluate(call), loop)

    def store(self, buffer: Buffer, indices: Sequence[int | Expr], value: Expr) -> None:
        if self._lane is not None:
            parts = (*indices, value)
            *indices, value = (without_lane(index(x), self._lane, self.bounds) for x in parts)
        super().store(buffer, indices, lower_functions(value))

    def prefetch(self, buffer: Buffer, element: Expr, count: int = 1) -> None:
        """Start fetching some elements into the L2 cache. They may lie outside the buffer."""
        size = np.dtype(dtype_of(buffer)).itemsize
        first = self.bounds.simplify_index(element * size)
        read, to_l2, data = (tirx.const(n, "int32") for n in (0, 2, 1))
        for offset in range(0, count * size, ALIGNMENT):
            address = tirx.handle_add_byte_offset(buffer.data, first + offset)
            self.emit(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, to_l2, data))

    def prefetch_row(self, value: Expr, along: Axis, point: Mapping[Var, Expr]) -> None:
        """What a value reads along an axis, where that is a plain run."""
        for read in loads_in(value):
            (address,) = read.indices
            if stride_in(address, along) == 1 and not loads_in(address):
                first = substitute(address, {**point, along.var: 0})
                self.prefetch(read.source, first, along.extent)

    @contextmanager
    def only_if(self, *conditions: Expr) -> Iterator[None]:
        with self._scope() as body:
            yield
        statement = tirx.stmt_seq(*body)
        self.emit(
            tirx.IfThenElse(tirx.all(*conditions), statement, None) if conditions else statement
        )

    @contextmanager
    def session(self, grid: GridEmitter | None) -> Iterator[None]:
        """Between what a grid's instructions need before their first use and after their last."""
        before, after = grid.session() if grid else ([], [])
        self._scopes[-1] += before
        yield
        self._scopes[-1] += after

    def code(
        self,
        arguments: Mapping[Buffer, Argument],
        record: Instruction | None,
        macs: Extent | None = None,
        further: Sequence[Instruction] = (),
    ) -> Code:
        """The function is built with the features that `record` and the further ones need."""
        function = self.finish(list(arguments))
        function = function.with_attr(INSTRUCTION_ATTRIBUTE, record.name) if record else function
        if needs := sorted({x for other in further for x in other.needs}):
            function = function.with_attr(NEEDS, needs)
        return Code(function, tuple(arguments.values()), macs=macs)

    def vectors(
        self, count: int, lanes: int, kind: object = UNROLLED
    ) -> Iterator[tuple[Expr, Expr]]:
        """Each of so many vectors, and its lane."""
        with self.loop(count, kind) as at, self.loop(lanes, VECTORIZED, "lane") as lane:
            yield at, lane

    def chunks(
        self, extent: Extent, width: int, kind: object = SERIAL
    ) -> Iterator[tuple[Expr, int]]:
        """The start and the length of each chunk. The caller's body is written for each length."""
        full, rest = divmod(extent, width)
        if full:
            with self.loop(full, kind, "chunk") as chunk:
                yield chunk * width, width
        if rest and is_fixed(rest):
            yield index(full * width), rest
        elif rest:  # its length must be a number, so ever shorter chunks take the rest
            for start, count in self.chunks(rest, max(1, width // 4)):
                yield full * width + start, count

    def lanes(self, extent: Extent, width: int, kind: object = SERIAL) -> Iterator[Expr]:
        """Each position below `extent`, a vector at a time."""
        for start, count in self.chunks(extent, width, kind):
            with self.loop(count, VECTORIZED, "lane") as lane:
                yield start + lane

    def points(self, axes: Sequence[Axis], parallel: bool) -> Iterator[dict[Var, Expr]]:
        """Loops over the axes. The leading ones are shared between threads, if `parallel`."""
        lead = 0
        while parallel and lead < len(axes) and typical(extent_of(axes[:lead])) < ENOUGH_TASKS:
            lead += 1
        with (
            self.loop(extent_of(axes[:lead]), PARALLEL, "task") as task,
            self.loops(axes[lead:]) as inner,
        ):
            yield unravel(task, axes[:lead]) | inner


def regular_axes(
    axes: Sequence[Axis], expressions: Sequence[Expr], others: Sequence[Axis] = ()
) -> tuple[list[Axis], dict[Var, Expr]]:
    """Axes that visit the same points in the same order, with long runs and few divisions.

    Also gives the old axes' values. `others` are the further axes that the expressions use.
    """
    axes = list(axes)
    values: dict[Var, Expr] = {axis.var: axis.var for axis in axes}

    def applied(new: list[Axis], change: dict[Var, Expr]) -> list[Expr]:
        bounds = Bounds([*others, *new])
        return [bounds.simplify(substitute(x, change)) for x in expressions]

    if axes and (size := min(divisors_of(axes[-1], list(expressions)), default=0)):
        old = axes.pop()
        axes += [Axis.new(old.name, old.extent // size), Axis.new(old.name, size)]
        values[old.var] = axes[-2].var * size + axes[-1].var
        return axes, values
    while len(axes) > 1:
        merged = Axis.new(axes[-1].name, extent_of(axes[-2:]))
        change = unravel(merged.var, axes[-2:])
        trial = applied([*axes[:-2], merged], change)
        if any(merged.var in vars_in(x) for x in collect(trial, DIVISIONS)):
            break
        axes, expressions = [*axes[:-2], merged], trial
        values = {var: substitute(value, change) for var, value in values.items()}
    return axes, values
