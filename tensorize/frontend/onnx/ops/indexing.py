"""ONNX operators that index by data.

TVM's converters read the extent of the indexed axis at run time, through the Relax VM, and its
scatters write wherever an index points. Here a negative index wraps once, and any other bad one
reaches a plain load, which the compiler checks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorize.frontend.onnx.converters import Operator, Refusal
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
from tensorize.frontend.onnx.ops.scatter_kernel import scatter_kernel
from tensorize.frontend.onnx.size_values import moved
from tensorize.sizes import is_fixed


def _wrapped(node: Node, indices: Value, extents: int | Sequence[int]) -> Value:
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
    if 0 in np.array(extents, object).flat:
        raise Invalid("it indexes an empty axis")
    indices = node.cast(indices, "int64")
    negative = relax.op.less(indices, relax.const(0, "int64"))
    return node.emit(relax.op.where(negative, indices + node.emit(sizes(extents)), indices))


def gather(node: Node) -> Expr:
    axis, shape = node.axis(), node.shape(0)
    if isinstance(given := node.value(1), np.ndarray):
        reach = max(int(given.max(initial=0)) + 1, -int(given.min(initial=0)))
        node.needs.at_most(reach, shape[axis])
    indices = _wrapped(node, given, shape[axis])
    rank = len(shape_of(indices))
    result = replaced(shape, axis, *shape_of(indices))
    if isinstance(indices, np.ndarray) and indices.size == 1:
        row = int(indices.reshape(()))
        return node.compute(
            result, lambda i, data: data(*i[:axis], row, *i[axis + rank :]), node.tensor(0)
        )
    return relax.op.take(node.tensor(0), node.emit(indices), axis, mode="fast")


def _check_elements(node: Node, axis: int) -> None:
    data, indices = node.shape(0), node.shape(1)
    pairs = list(zip(replaced(indices, axis), replaced(data, axis), strict=False))
    for count, extent in pairs:
        node.needs.at_most(count, extent)
    if len(data) != len(indices) or any(is_fixed(a, b) and a > b for a, b in pairs):
        raise Invalid("its indices should have the data's rank, and fit it on the other axes")


def gather_elements(node: Node) -> Expr:
    axis = node.axis()
    _check_elements(node, axis)
    indices = _wrapped(node, node.value(1), node.shape(0)[axis])
    return node.compute(
        node.shape(1), lambda i, data, at: data(*replaced(i, axis, at(*i))), node.tensor(0), indices
    )


def gather_nd(node: Node) -> Expr:
    shape, batch = node.shape(0), node.attribute("batch_dims", 0)
    *outer, depth = node.shape(1)
    node.needs.alike(shape[:batch], outer)
    if batch + depth > len(shape) or tuple(outer[:batch]) != shape[:batch]:
        raise Invalid(f"its indices do not fit the data, with batch_dims={batch}")

    def element(index: Sequence[Any], data: Any, at: Any) -> Any:
        picked = [at(*index[: len(outer)], k) for k in range(depth)]
        return data(*index[:batch], *picked, *index[len(outer) :])

    indices = _wrapped(node, node.value(1), shape[batch : batch + depth])
    return node.compute((*outer, *shape[batch + depth :]), element, node.tensor(0), indices)


def _scatter_rows(node: Node, rows: Expr, indexed_axes: int) -> Expr:
    """Scatters the updates over the data, seen as a matrix whose rows are its leading axes."""
    shape, count = node.shape(0), math.prod(shape_of(rows))
    reduction = node.choice("reduction", "none", "add", "mul", "min", "max")
    height, width = math.prod(shape[:indexed_axes]), math.prod(shape[indexed_axes:])
    work = node.work_type
    kernel = scatter_kernel(height, width, count, work, reduction)
    operands = [
        node.reshape(node.tensor(0, work), (height, width)),
        node.reshape(rows, (count,)),
        node.reshape(node.tensor(2, work), (count, width)),
    ]
    function = node.emitter.blocks.add_func(kernel, "scatter")
    result = relax.call_tir(function, operands, relax.TensorType((height, width), work))
    return node.cast(node.reshape(result, shape), node.dtype(0))


def _row(coordinates: Sequence[Any], extents: Sequence[int]) -> Any:
    row = tirx.const(0, "int64")
    for i, extent in zip(coordinates, extents, strict=True):
        row = row * extent + i
    return row


def _unchanged(node: Node) -> Value:
    node.read_inputs |= {1, 2}
    node.attribute("reduction")
    return node.value(0)


def scatter_elements(node: Node) -> Expr:
    axis, shape = node.axis(), node.shape(0)
    node.expect(2, node.shape(1))
    _check_elements(node, axis)
    if 0 in node.shape(2):
        return _unchanged(node)
    rows = node.compute(
        node.shape(1),
        lambda i, at, checked: _row(replaced(i, axis, checked(at(*i))), shape),
        _wrapped(node, node.value(1), shape[axis]),
        np.arange(shape[axis]),
    )
    return _scatter_rows(node, rows, len(shape))


def scatter_nd(node: Node) -> Expr:
    shape, (*outer, depth) = node.shape(0), node.shape(1)
    node.needs.equal(depth, len(shape) + len(outer) - len(node.shape(2)))
    if depth > len(shape):
        raise Invalid("its indices do not fit its data")
    node.expect(2, (*outer, *shape[depth:]))
    if 0 in node.shape(2):
        return _unchanged(node)

    def element(index: Sequence[Any], at: Any, *checked: Any) -> Any:
        return _row([table(at(*index, k)) for k, table in enumerate(checked)], shape[:depth])

    indices = _wrapped(node, node.value(1), shape[:depth])
    operands = [indices if depth else np.array(0), *map(np.arange, shape[:depth])]
    return _scatter_rows(node, node.compute(outer, element, *operands), depth)


def _scatter_sizes(node: Node) -> Value | None:
    return moved(0, 2)(node) if node.attribute("reduction", "none") == "none" else None


def one_hot(node: Node) -> Expr:
    """TVM loses the type of `values`, and needs them constant."""
    shape, depth = node.shape(0), int(node.constant(1).reshape(()))
    axis = checked_axis(node.attribute("axis"), len(shape) + 1)
    node.expect(2, (2,))

    def element(index: Sequence[Any], indices: Any, values: Any) -> Any:
        given = indices(*replaced(index, axis))
        hot = tirx.any(given == index[axis], given + depth == index[axis])
        return tirx.Select(hot, values(1), values(0))

    result = (*shape[:axis], depth, *shape[axis:])
    return node.compute(result, element, node.tensor(0, "int64"), node.tensor(2))


_OF_DATA = Refusal("the shape of its result depends on the data", "Move that step out of the model")
OPERATORS = {
    **dict.fromkeys(("Compress", "NonMaxSuppression", "NonZero", "Unique"), Operator(_OF_DATA)),
    "Gather": Operator(gather, folds=is_small, on_sizes=moved(0)),
    "GatherElements": Operator(gather_elements, folds=is_small),
    "GatherND": Operator(gather_nd, folds=is_small),
    "OneHot": Operator(one_hot, deciding=(1,)),
    "Scatter": Operator(scatter_elements),
    "ScatterElements": Operator(scatter_elements, folds=is_small),
    "ScatterND": Operator(scatter_nd, folds=is_small, on_sizes=_scatter_sizes),
}
