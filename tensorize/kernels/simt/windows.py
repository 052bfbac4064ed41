"""Keep the arithmetic of a convolution's addresses and of its padding out of the main loop.

A piece of a tile lies at its row's start, plus an offset that depends on k alone. Each thread finds
its rows' starts once, with a bit for each tap at which that row is in the padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Point
from tensorize.sizes import largest
from tensorize.tir.dtypes import unpadded
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    cast,
    conjuncts,
    constant,
    extent_of,
    index,
    linear_form,
    load,
    loads_in,
    size_of,
    substitute,
    unravel,
    vars_in,
)

# The last bit of a word stands for the end of k.
MOST_TAPS, MOST_ELEMENTS = 30, 2**30


@dataclass(frozen=True, eq=False)
class Window:
    tensor: Buffer
    # Over the batch and the row.
    start: Expr
    k: Sequence[Axis]
    # Over those axes.
    offset: Expr
    # For each of them that padding depends on: where the operand is not zero.
    taps: dict[Axis, Expr]

    @staticmethod
    def of(value: Expr, k: Sequence[Axis]) -> Window | None:
        """`value` is over the batch, the row, and each axis of k."""
        read, conditions = unpadded(value)
        if len(k) < 2 or not isinstance(read, TensorLoad) or loads_in([*read.indices, *conditions]):
            return None
        linear = linear_form(read.indices[0], k)
        if linear is None or largest(size_of(read.source)) > MOST_ELEMENTS:
            return None
        tests: dict[Axis, list[Expr]] = {}
        for condition in (part for x in conditions for part in conjuncts(x)):
            used = [x for x in k if x.var in vars_in(condition)]
            if len(used) > 1:
                return None
            tests.setdefault(used[0] if used else k[0], []).append(condition)
        if sum(largest(axis.extent) for axis in tests) > MOST_TAPS:
            return None
        offset = sum(x.var * index(stride) for x, stride in zip(k, linear[0], strict=True))
        taps = {axis: reduce(tirx.And, parts) for axis, parts in tests.items()}
        return Window(read.source, linear[1], k, index(offset), taps)

    def first_bit(self, axis: Axis) -> int:
        earlier = list(self.taps)[: list(self.taps).index(axis)]
        return sum(largest(x.extent) for x in earlier)


class Rows:
    """One thread's rows of a window, by their turn."""

    def __init__(self, window: Window, program: Program, turns: int) -> None:
        self.window, self.program = window, program
        self.starts, self.padding = (
            program.array(x, turns, "int32") for x in ("starts", "padding")
        )

    def find(self, turn: Expr, point: Point) -> None:
        program, window, padding = self.program, self.window, load(self.padding, [turn])
        start = program.simplified(substitute(window.start, point))
        program.assign(load(self.starts, [turn]), cast("int32", start))
        program.assign(padding, _bit(index(MOST_TAPS)))
        for axis, condition in window.taps.items():
            with program.unrolled("tap", largest(axis.extent)) as tap:
                is_inside = program.simplified(substitute(condition, {**point, axis.var: tap}))
                bit = _bit(tap + window.first_bit(axis))
                program.assign(padding, padding | tirx.Select(is_inside, constant(0, "int32"), bit))

    def at(self, turn: Expr, k: Expr, is_ragged: bool) -> tuple[Expr, Expr | None]:
        """The element, and whether it is there. `k` should be the same in every turn."""
        program, window = self.program, self.window
        point = {x: program.simplified(at) for x, at in unravel(k, window.k).items()}
        offset = cast("int32", substitute(window.offset, point))
        bits = [_bit(point[x.var] + window.first_bit(x)) for x in window.taps]
        wanted = reduce(tirx.BitwiseOr, bits, constant(0, "int32"))
        if is_ragged:
            wanted = tirx.Select(k < index(extent_of(window.k)), wanted, _bit(index(MOST_TAPS)))
        is_there = tirx.EQ(load(self.padding, [turn]) & wanted, constant(0, "int32"))
        element = load(window.tensor, [cast("int64", load(self.starts, [turn]) + offset)])
        return element, is_there if bits or is_ragged else None


def _bit(number: Expr) -> Expr:
    return constant(1, "int32") << (cast("int32", number) & constant(31, "int32"))
