"""GridSample, and the AffineGrid that feeds it.

TVM repeats the whole computation of a position in every tap, and the expression takes minutes to
compile. Here each axis first gets tensors of the rows and weights of its taps.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import FLOAT_TYPES, Expr, Node, Unsupported, shape_of
from tensorize.frontend.onnx.ops import stock

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_CUBIC = -0.75


def _taps(node: Node, axis: int, count: int) -> tuple[Expr, Expr]:
    """The rows and the weights along one spatial axis, with the tap as the last index."""
    size, dtype = node.shape(0)[2 + axis], node.work_type
    *points, rank = node.shape(1)
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    low, span = (0.0, size - 1.0) if node.attribute("align_corners") else (-0.5, float(size))

    def number(value: float) -> Any:
        return tirx.const(value, dtype)

    def position(index: Sequence[Any], grid: Any) -> Any:
        return (grid(*index, rank - 1 - axis) + number(1)) * number(span / 2) + number(low)

    def place(index: Sequence[Any], positions: Any) -> Any:
        x = positions(*index[:-1])
        if count == 1:
            return tirx.nearbyint(x)
        return tirx.floor(x) + (index[-1] - (count // 2 - 1)).astype(dtype)

    def row(index: Sequence[Any], positions: Any) -> Any:
        x = place(index, positions)
        if padding == "reflection" and span:
            x = tirx.fmod(tirx.abs(x - number(low)), number(2 * span))
            x = number(low + span) - tirx.abs(x - number(span))
        return tirx.Select(x > 0, tirx.min(x, number(size - 1)), number(0)).astype("int64")

    def weight(index: Sequence[Any], positions: Any) -> Any:
        x = place(index, positions)
        d, a = tirx.abs(x - positions(*index[:-1])), number(_CUBIC)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        share = {1: number(1), 2: 1 - d, 4: tirx.Select(d <= 1, near, far)}[count]
        outside = tirx.any(x < 0, x > size - 1)
        return tirx.Select(outside, number(0), share) if padding == "zeros" else share

    positions = node.compute(points, position, node.tensor(1, dtype))
    rows = node.compute((*points, count), row, positions)
    return rows, node.compute(shape_of(rows), weight, positions)


def grid_sample(node: Node) -> Expr:
    if node.dtype(0) not in FLOAT_TYPES:
        raise Unsupported("it samples a tensor that is not of floats", "Cast the input to a float")
    (batch, channels, *sizes), count = node.shape(0), _TAPS[node.choice("mode", *_TAPS)]
    node.expect(1, (batch, *node.shape(1)[1:-1], len(sizes)))
    tables = [table for axis in range(len(sizes)) for table in _taps(node, axis, count)]

    def element(index: Sequence[Any], source: Any, *tensors: Any) -> Any:
        point, terms = (index[0], *index[2:]), []
        for taps in itertools.product(range(count), repeat=len(sizes)):
            rows = [table(*point, tap) for table, tap in zip(tensors[::2], taps, strict=True)]
            weights = [table(*point, tap) for table, tap in zip(tensors[1::2], taps, strict=True)]
            # They are in range. Saying so spares a check at run time.
            rows = [tirx.max(tirx.min(r, n - 1), 0) for r, n in zip(rows, sizes, strict=True)]
            terms.append(functools.reduce(operator.mul, weights, source(*index[:2], *rows)))
        return functools.reduce(operator.add, terms)

    shape = (batch, channels, *node.shape(1)[1:-1])
    x = node.tensor(0, node.work_type)
    return node.cast(node.compute(shape, element, x, *tables), node.dtype(0))


def affine_grid(node: Node) -> Expr:
    size = node.integers("size", 1) or []
    node.needs.alike(node.shape(0), [*size[:1], len(size) - 2, len(size) - 1])
    return stock.widened(node)


OPERATORS = {
    "AffineGrid": Operator(affine_grid, deciding=(1,)),
    "GridSample": Operator(grid_sample),
}
