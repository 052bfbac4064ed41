"""ONNX operators that index by data.

TVM's converters read the extent of the indexed axis at run time, through the Relax VM. Here a
negative index wraps once, and any other bad one reaches a plain load, which the compiler checks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Value,
    checked_axis,
    replaced,
    shape_of,
    sizes,
)
from tensorize.frontend.onnx.size_values import moved
from tensorize.sizes import Extent, is_fixed, typical


def wrapped(node: Node, indices: Value, extents: Extent | Sequence[Extent]) -> Value:
    """`indices` in int64, counted from the start. Several extents go along the last axis."""
    is_known = is_fixed(*np.array(extents, object).flat)
    if isinstance(indices, np.ndarray) and not is_known and (indices >= 0).all():
        return indices.astype("int64")
    if isinstance(indices, np.ndarray) and is_known:
        limits = np.array(extents, "int64")
        outside = (indices < -limits) | (indices >= limits)
        if outside.any():
            raise Invalid(f"its index {indices[outside][0]} is out of range for {extents} entries")
        return np.where(indices < 0, indices + limits, indices).astype("int64")
    if 0 in np.array(extents, object).flat and is_fixed(*shape_of(indices)):
        raise Invalid("it indexes an empty axis")
    indices = node.cast(indices, "int64")
    negative = relax.op.less(indices, relax.const(0, "int64"))
    return node.emit(relax.op.where(negative, indices + node.emit(sizes(extents)), indices))


def gather(node: Node) -> Expr:
    axis, shape = node.axis(), node.shape(0)
    if isinstance(given := node.value(1), np.ndarray):
        reach = max(int(given.max(initial=0)) + 1, -int(given.min(initial=0)))
        node.needs.at_most(reach, shape[axis])
    indices = wrapped(node, given, shape[axis])
    rank = len(shape_of(indices))
    result = replaced(shape, axis, *shape_of(indices))
    if isinstance(indices, np.ndarray) and indices.size == 1:
        row = int(indices.reshape(()))
        return node.compute(
            result, lambda i, data: data(*i[:axis], row, *i[axis + rank :]), node.tensor(0)
        )
    return relax.op.take(node.tensor(0), node.emit(indices), axis, mode="fast")


def check_elements(node: Node, axis: int) -> None:
    data, indices = node.shape(0), node.shape(1)
    pairs = list(zip(replaced(indices, axis), replaced(data, axis), strict=False))
    for count, extent in pairs:
        node.needs.at_most(count, extent)
    if len(data) != len(indices) or any(is_fixed(a, b) and a > b for a, b in pairs):
        raise Invalid("its indices should have the data's rank, and fit it on the other axes")


def gather_elements(node: Node) -> Expr:
    axis = node.axis()
    check_elements(node, axis)
    indices = wrapped(node, node.value(1), node.shape(0)[axis])
    return node.compute(
        node.shape(1), lambda i, data, at: data(*replaced(i, axis, at(*i))), node.tensor(0), indices
    )


def gather_nd(node: Node) -> Expr:
    shape, batch = node.shape(0), node.attribute("batch_dims", 0)
    *outer, depth = node.shape(1)
    node.needs.equal(depth, min(typical(depth), len(shape) - batch))  # it decides the rank
    node.needs.alike(shape[:batch], outer)
    if batch + depth > len(shape) or tuple(outer[:batch]) != shape[:batch]:
        raise Invalid(f"its indices do not fit the data, with batch_dims={batch}")

    def element(index: Sequence[Any], data: Any, at: Any) -> Any:
        picked = [at(*index[: len(outer)], k) for k in range(depth)]
        return data(*index[:batch], *picked, *index[len(outer) :])

    indices = wrapped(node, node.value(1), shape[batch : batch + depth])
    return node.compute((*outer, *shape[batch + depth :]), element, node.tensor(0), indices)


def one_hot(node: Node) -> Expr:
    """TVM loses the type of `values`, and needs them constant."""
    shape, given = node.shape(0), node.value(1)
    is_whole = not isinstance(given, tvm.ir.Var) or "int" in node.dtype(1)
    (depth,) = node.as_sizes(given if is_whole else node.cast(given, "int64"), "depth").flat
    depth = int(depth) if is_fixed(depth) else node.needs.size(depth)
    axis = checked_axis(node.attribute("axis"), len(shape) + 1)
    node.expect(2, (2,))

    def element(index: Sequence[Any], indices: Any, values: Any) -> Any:
        given = indices(*replaced(index, axis))
        hot = tirx.any(given == index[axis], given + depth == index[axis])
        return tirx.Select(hot, values(1), values(0))

    result = (*shape[:axis], depth, *shape[axis:])
    return node.compute(result, element, node.tensor(0, "int64"), node.tensor(2))


OPERATORS = {
    "Gather": Operator(gather, folds=is_small, on_sizes=moved(0), only_moves=True),
    "GatherElements": Operator(gather_elements, folds=is_small),
    "GatherND": Operator(gather_nd, folds=is_small),
    "OneHot": Operator(one_hot),
}
