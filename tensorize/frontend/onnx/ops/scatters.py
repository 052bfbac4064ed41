"""The operators that write at positions which the data gives.

TVM's scatters write wherever an index points. Here each index first passes through a plain load,
which the compiler checks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    Expr,
    Invalid,
    Node,
    Shape,
    Value,
    dtype_of,
    replaced,
    shape_of,
)
from tensorize.frontend.onnx.ops.indexing import check_elements, wrapped
from tensorize.frontend.onnx.ops.tables import tabulated
from tensorize.frontend.onnx.ops.window import per_axis
from tensorize.frontend.onnx.size_values import moved
from tensorize.frontend.script import Script
from tensorize.sizes import Extent
from tensorize.sizes.tir import to_expression

# The columns that one thread takes through all the updates.
_STRIP = 256


def _combined(reduction: str, old: Any, new: Any) -> Any:
    if reduction in ("none", "add", "mul"):
        return {"none": new, "add": old + new, "mul": old * new}[reduction]
    wins = new > old if reduction == "max" else new < old
    is_float = str(new.ty.dtype) in FLOAT_TYPES
    return tirx.Select(tirx.any(wins, tirx.isnan(new)) if is_float else wins, new, old)


@functools.cache
def _routine(height: Extent, width: Extent, count: Extent, dtype: str, reduction: str) -> Any:
    script = Script(-(-width // _STRIP))
    rows, updates = script.parameter(count), script.parameter(count * width, dtype)
    result, first = script.parameter(height * width, dtype), script.row * _STRIP
    columns = tirx.min(to_expression(width) - first, _STRIP)
    with script.when(to_expression(height) > 0), script.loop(count) as k, script.loop(columns) as j:
        at = rows[k] * width + first + j
        result[at] = _combined(reduction, result[at], updates[k * width + first + j])
    return script.function()


def _scattered(node: Node, data: Value, rows: Value, updates: Value, axes: int, how: str) -> Expr:
    """The data is seen as a matrix, whose rows are its leading `axes`."""
    shape, dtype = shape_of(data), dtype_of(data)
    work = {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}.get(dtype, dtype)
    how = {"add": "max", "mul": "min"}.get(how, how) if dtype == "bool" else how
    measures = math.prod(shape[:axes]), math.prod(shape[axes:]), math.prod(shape_of(rows))
    given = node.cast(data, work), rows, node.cast(updates, work)
    (result,) = node.routine(_routine(*measures, work, how), given, (shape, work), updated=1)
    return node.cast(result, dtype)


def _scatter_rows(node: Node, rows: Expr, axes: int) -> Expr:
    how = node.choice("reduction", "none", "add", "mul", "min", "max", "mean")
    if how != "mean":
        return _scattered(node, node.value(0), rows, node.value(2), axes, how)
    work = node.work_type if node.dtype(0) in FLOAT_TYPES else "int64"
    given = node.tensor(0, work), node.tensor(2, work)
    ones = [node.compute(shape_of(x), lambda _: tirx.const(1, work)) for x in given]
    sums, counts = (_scattered(node, x, rows, y, axes, "add") for x, y in (given, ones))
    divide = relax.op.floor_divide if work == "int64" else relax.op.divide
    return node.cast(divide(sums, counts), node.dtype(0))


def _row(coordinates: Sequence[Any], extents: Shape) -> Any:
    row = tirx.const(0, "int64")
    for i, extent in zip(coordinates, extents, strict=True):
        row = row * extent + i
    return row


def _checker(node: Node, extent: Extent) -> Value:
    """Reading it at an index gives that index, once it has been checked."""
    return tabulated(node, [extent], lambda i: i, "int64")


def _unchanged(node: Node) -> Value:
    node.read_inputs |= {1, 2}
    node.attribute("reduction")
    return node.value(0)


def scatter_elements(node: Node) -> Expr:
    axis, shape = node.axis(), node.shape(0)
    node.expect(2, node.shape(1))
    check_elements(node, axis)
    if 0 in node.shape(2):
        return _unchanged(node)
    rows = node.compute(
        node.shape(1),
        lambda i, at, checked: _row(replaced(i, axis, checked(at(*i))), shape),
        wrapped(node, node.value(1), shape[axis]),
        _checker(node, shape[axis]),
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

    indices = wrapped(node, node.value(1), shape[:depth])
    operands = [indices if depth else np.array(0), *(_checker(node, n) for n in shape[:depth])]
    return _scatter_rows(node, node.compute(outer, element, *operands), depth)


def _scatter_sizes(node: Node) -> Value | None:
    return moved(0, 2)(node) if node.attribute("reduction", "none") == "none" else None


def max_unpool(node: Node) -> Expr:
    """The indices count through all of its result."""
    (batch, channels, *extents), kernel = node.shape(0), node.attribute("kernel_shape")
    node.expect(1, node.shape(0))
    rank = len(kernel)
    strides, pads = per_axis(node, "strides", rank, 1), per_axis(node, "pads", 2 * rank, 0)
    measures = zip(extents, strides, kernel, pads[:rank], pads[rank:], strict=True)
    inferred = ((n - 1) * stride + span - a - b for n, stride, span, a, b in measures)
    shape = tuple(
        map(node.needs.size, node.extents_in("", 2, 2 + rank) or (batch, channels, *inferred))
    )
    checker = _checker(node, math.prod(shape))
    rows = node.compute(node.shape(1), lambda i, at, x: x(at(*i)), node.value(1), checker)
    zeros = node.compute(shape, lambda _: tirx.const(0, node.dtype(0)))
    return _scattered(node, zeros, rows, node.value(0), len(shape), "none")


def tensor_scatter(node: Node) -> Expr:
    shape, axis = node.shape(0), node.axis()
    length, count = shape[axis], node.shape(1)[axis]
    is_circular = node.choice("mode", "linear", "circular") == "circular"
    if not axis:
        raise Invalid("its axis is the batch's")
    node.expect(1, replaced(shape, axis, count))
    node.expect(2, shape[:1])
    node.needs.at_most(count, length)
    starts = node.tensor(2) if node.has(2) else node.compute(shape[:1], lambda _: to_expression(0))
    if node.has(2) and not is_circular:
        checker = _checker(node, node.needs.most(length - count, 0) + 1)
        starts = node.compute(shape[:1], lambda i, at, checked: checked(at(*i)), starts, checker)

    def element(index: Sequence[Any], past: Any, update: Any, start: Any) -> Any:
        at = index[axis] - start(index[0])
        at = at % length if is_circular else at
        is_new = tirx.all(at >= 0, at < count)
        return tirx.if_then_else(is_new, update(*replaced(index, axis, at)), past(*index))

    return node.compute(shape, element, node.value(0), node.value(1), starts)


OPERATORS = {
    "MaxUnpool": Operator(max_unpool, inferred="types"),
    "Scatter": Operator(scatter_elements),
    "ScatterElements": Operator(scatter_elements, folds=is_small),
    "ScatterND": Operator(scatter_nd, folds=is_small, on_sizes=_scatter_sizes),
    "TensorScatter": Operator(tensor_scatter),
}
