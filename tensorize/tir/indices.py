"""Indices that join several axes, split one, or stand for a vector's lanes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import tirx

from tensorize.tir.expressions import Axis, Expr, Var, index, ravel
from tensorize.workarounds.walk import collect

DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)


def fused(axes: Sequence[Axis], point: Mapping[Var, Expr] | None = None) -> Expr:
    """The position in the axes' product: the inverse of `unravel`."""
    return ravel([point[x.var] if point else x.var for x in axes], [x.extent for x in axes])


def divisors_of(axis: Axis, node: Any, kinds: Any = DIVISIONS) -> list[int]:
    """The numbers by which the axis is divided there, if they split it evenly."""
    found = (x.b for x in collect(node, kinds) if x.a.same_as(axis.var))
    numbers = (int(x) for x in found if isinstance(x, tirx.IntImm))
    return [n for n in numbers if 1 < n != axis.extent and axis.extent % n == 0]


def ramp(start: int | Expr, lanes: int) -> Expr:
    return tirx.Ramp(index(start), index(1), lanes)
