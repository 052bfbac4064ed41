"""Take a vector's lane out of the divisions and the tests whose answer is the same in all lanes.

TVM misses that in `(48 * panel + lane) // 64` and in `16 * chunk + lane < 32`, and then reads and
writes the lanes one by one.
"""

import math

from tvm import tirx

from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Expr,
    dtype_of,
    index,
    linear_form,
    loads_in,
    rebuild,
    vars_in,
)
from tensorize.workarounds.walk import mapped


def without_lane(expr: Expr, lane: Axis, bounds: Bounds) -> Expr:
    def first_lane(value: Expr, divisor: int = 0) -> Expr | None:
        """The first lane's value, if later ones count up from it, and pass no multiple."""
        if dtype_of(value) != "int64" or lane.var not in vars_in(value) or loads_in(value):
            return None
        form = linear_form(value, [lane])
        if form is None or form[0] != [1]:
            return None
        known = bounds.analyzer.modular_set(form[1])
        period = math.gcd(int(known.coeff), divisor)
        return form[1] if period and known.base % period + lane.extent <= period else None

    def division(node: Expr) -> Expr:
        is_by_number = isinstance(node.b, tirx.IntImm) and int(node.b) > 0
        if not is_by_number or (start := first_lane(node.a, int(node.b))) is None:
            return node
        whole = rebuild(node, [start, node.b])
        return whole + lane.var if isinstance(node, tirx.FloorMod) else whole

    def test(node: Expr) -> Expr:
        if dtype_of(node.a) != "int64":
            return node
        low, high = (node.a, node.b) if isinstance(node, tirx.LT | tirx.LE) else (node.b, node.a)
        high = high + 1 if isinstance(node, tirx.LE | tirx.GE) else high
        if (start := first_lane(low - high)) is not None:
            return tirx.LT(start, index(0))
        if (start := first_lane(high - low - 1)) is not None:
            return tirx.GE(start, index(0))
        return node

    tests = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
    return mapped(expr, ((tirx.FloorDiv, tirx.FloorMod), division), (tests, test))
