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
from tensorize.sizes import Extent
from tensorize.tir.expressions import constant

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_CUBIC = -0.75


def _taps(node: Node, axis: int, count: int) -> tuple[Expr, Expr]:
    """The rows and the weights along one spatial axis, with the tap as the last index."""
    size, dtype = node.shape(0)[2 + axis], node.work_type
    *points, rank = node.shape(1)
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    low = 0 if (is_aligned := node.attribute("align_corners")) else -0.5
    node.needs.at_most(1, size)
    span = size - 1 if is_aligned else size

    def number(value: float | Extent) -> Any:
        return constant(value, dtype)

    def position(index: Sequence[Any], grid: Any) -> Any:
        return (grid(*index, rank - 1 - axis) + number(1)) * (number(span) * number(0.5)) + number(
            low
        )

    def place(index: Sequence[Any], positions: Any) -> Any:
        x = positions(*index[:-1])
        if count == 1:
            return tirx.nearbyint(x)
        return tirx.floor(x) + (index[-1] - (count // 2 - 1)).astype(dtype)

    def row(index: Sequence[Any], positions: Any) -> Any:
        x = place(index, positions)
        if padding == "reflection" and span != 0:
            x = tirx.fmod(tirx.abs(x - number(low)), number(2 * span))
            x = (number(low) + number(span)) - tirx.abs(x - number(span))
        return tirx.Select(x > 0, tirx.min(x, number(size - 1)), number(0)).astype("int64")

    def weight(index: Sequence[Any], positions: Any) -> Any:
        x = place(index, positions)
        d, a = tirx.abs(x - positions(*index[:-1])), number(_CUBIC)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        share = {1: number(1), 2: 1 - d, 4: tirx.Select(d <= 1, near, far)}[count]
        outside = tirx.any(x < 0, x > number(size - 1))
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
    batch, _, *extents = map(
        node.needs.size, node.extents_in("size", 1, node.shape(0)[1] + 2) or [0, 0]
    )
    rank, work, is_aligned = len(extents), node.work_type, node.attribute("align_corners")
    node.expect(0, (batch, rank, rank + 1))
    one = constant(1, work)

    def element(index: Sequence[Any], theta: Any) -> Any:
        n, *point, row = index
        total = theta(n, row, rank)
        for column, (at, extent) in enumerate(zip(point[::-1], extents[::-1], strict=True)):
            span = tirx.max(constant(extent - is_aligned, work), one)
            total += theta(n, row, column) * ((2 * at + 1 - is_aligned).astype(work) / span - one)
        return total

    return node.cast(
        node.compute((batch, *extents, rank), element, node.tensor(0, work)), node.dtype(0)
    )


OPERATORS = {
    "AffineGrid": Operator(affine_grid),
    "GridSample": Operator(grid_sample),
}
