"""Toom and Cook's way to filter with few multiplications, on which Winograd's convolution rests.

For `outputs` neighbouring results of a filter of `taps` taps, the data and the filter are each
taken to `outputs + taps - 1` points, multiplied point by point, and taken back.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.polynomial import polynomial
from tvm import tirx

from tensorize.tir.expressions import Expr, constant

# By their number, counting infinity, which comes last. Opposite points share their sums, and
# these have so few digits that every factor below is exact in float32. With six, the error is
# under half that of the usual 0, 1, -1, 2 and -2; more points would double it or worse.
POINTS: dict[int, tuple[float, ...]] = {
    1: (),
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (3 / 8, -3 / 8, 5 / 4, -5 / 4),
    6: (0, 11 / 16, -11 / 16, 23 / 16, -23 / 16),
}
MOST_POINTS = max(POINTS)


def _with_roots(points: Iterable[float]) -> np.ndarray:
    return np.asarray(polynomial.polyfromroots(list(points)))


def _weighted(factors: Iterable[float], values: Sequence[Expr]) -> Expr:
    """Their sum, which starts with a term that needs no multiplication if there is one."""
    pairs = [(float(n), x) for n, x in zip(factors, values, strict=False) if n]
    total = None
    for factor, value in sorted(pairs, key=lambda pair: pair[0] != 1):
        if total is not None and factor == -1:
            total = tirx.Sub(total, value)
            continue
        term = value if factor == 1 else tirx.Mul(value, constant(factor, "float32"))
        total = term if total is None else tirx.Add(term, total)
    assert total is not None
    return total


def filter_matrix(outputs: int, taps: int) -> np.ndarray:
    """Takes a filter to the points, in float64. All the divisions are here."""
    points = POINTS[outputs + taps - 1]
    rows = [
        float(p) ** np.arange(taps) / np.prod([p - q for q in points if q != p]) for p in points
    ]
    return np.array([*rows, np.arange(taps) == taps - 1], "float64")


def data_at_points(data: Sequence[Expr]) -> list[Expr]:
    """Only the value at infinity depends on the last element."""
    points = POINTS[len(data)]

    def at(point: float) -> Expr:
        others = _with_roots(q for q in points if abs(q) != abs(point))
        if not point:
            return _weighted(others, data)
        return _weighted((1, point), [_weighted(others, data[1:]), _weighted(others, data)])

    return [*map(at, points), _weighted(_with_roots(points), data)]


def results_from(products: Sequence[Expr], outputs: int) -> list[Expr]:
    *finite, at_infinity = products
    at = dict(zip(POINTS[len(products)], finite, strict=True))

    @functools.cache
    def joined(point: float, is_odd: bool) -> Expr:
        return (tirx.Sub if is_odd else tirx.Add)(at[point], at[-point]) if point else at[0]

    def result(power: int) -> Expr:
        sizes = [p for p in at if p >= 0]
        factors = [power == outputs - 1, *(p**power for p in sizes)]
        return _weighted(factors, [at_infinity, *(joined(p, power % 2 == 1) for p in sizes)])

    return [result(power) for power in range(outputs)]
