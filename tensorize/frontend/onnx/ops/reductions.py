"""Reductions.

TVM starts a maximum from the lowest finite number and drops NaNs. So the maximum of -inf is
finite, and its ArgMax is -1. With `noop_with_empty_axes` it also skips the element-wise part of
a reduction, such as ReduceL1's absolute value. Its mean of int32 is int64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    Expr,
    Node,
    Sizes,
    Value,
    checked_axis,
    dtype_of,
    reduce_axes,
    replaced,
    scalar,
    shape_of,
    sizes,
)
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.elementwise import raised
from tensorize.sizes.tir import to_expression


def lowest(dtype: str) -> float:
    return -math.inf if dtype in FLOAT_TYPES else int(np.iinfo(dtype).min)


def _highest(dtype: Any) -> Any:
    name = str(dtype)
    return tirx.const(math.inf, name) if name in FLOAT_TYPES else tirx.max_value(name)


largest = te.comm_reducer(
    lambda a, b: tirx.Max(a, b), lambda t: tirx.const(lowest(str(t)), str(t)), name="max"
)
smallest = te.comm_reducer(lambda a, b: tirx.Min(a, b), _highest, name="min")


def reduced(
    node: Node, reducer: Callable[..., Any], x: Expr, axes: Sequence[int], dtype: str | None = None
) -> Expr:
    """`x`, cast to `dtype` and reduced over `axes`, which stay with extent 1."""
    x = node.emit(x)
    shape, work = shape_of(x), dtype or dtype_of(x)
    if not axes:
        return node.cast(x, work)

    def element(index: Sequence[Any], source: Any) -> Any:
        inner = dict(zip(axes, reduce_axes([shape[axis] for axis in axes]), strict=True))
        value = source(*(inner.get(axis, i) for axis, i in enumerate(index)))
        return reducer(value.astype(work), axis=list(inner.values()))

    return node.compute([1 if a in axes else n for a, n in enumerate(shape)], element, x)


def lp_norm(node: Node, summed: Callable[[Expr], Expr]) -> Expr:
    """Of the first input, in the work type. `summed` says over which elements."""
    x, p = node.tensor(0, node.work_type), node.attribute("p")
    return node.emit(raised(node, summed(raised(node, relax.op.abs(x), p)), 1 / p))


def _extreme(reducer: Callable[..., Any], node: Node, x: Expr, axes: Sequence[int]) -> Expr:
    dtype = dtype_of(x)
    result = reduced(node, reducer, x, axes, "uint8" if dtype == "bool" else dtype)
    if dtype not in FLOAT_TYPES:
        return result
    # An ordered comparison loses a NaN; a sum keeps it.
    nans = node.elementwise(lambda v: tirx.Select(tirx.isnan(v), v, tirx.const(0, dtype)), x)
    return relax.op.subtract(result, reduced(node, te.sum, nans, axes))


def _log_sum_exp(node: Node, x: Expr, axes: Sequence[int]) -> Expr:
    dtype = dtype_of(x)
    infinity, zero = tirx.const(math.inf, dtype), tirx.const(0, dtype)
    peak = reduced(node, largest, x, axes)
    shift = node.elementwise(lambda v: tirx.Select(tirx.abs(v) < infinity, v, zero), peak)
    terms = relax.op.exp(relax.op.subtract(x, shift))
    return relax.op.add(relax.op.log(reduced(node, te.sum, terms, axes)), shift)


def _mean(node: Node, x: Expr, axes: Sequence[int]) -> Expr:
    if dtype_of(x) in FLOAT_TYPES:
        return relax.op.mean(x, list(axes), keepdims=True) if axes else x
    work = "uint64" if dtype_of(x).startswith("u") else "int64"
    count = math.prod(shape_of(x)[axis] for axis in axes)
    return relax.op.divide(reduced(node, te.sum, x, axes, work), node.emit(sizes(count, work)))


def _squares(node: Node, x: Expr, axes: Sequence[int]) -> Expr:
    return reduced(node, te.sum, x * x, axes)


_OF_REAL_NUMBERS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _drop_axes(node: Node, kept: Expr, axes: Sequence[int]) -> Expr:
    if node.attribute("keepdims"):
        return kept
    return node.reshape(kept, [n for a, n in enumerate(node.shape(0)) if a not in axes])


def reduce(function: Callable[[Node, Expr, Sequence[int]], Expr], node: Node) -> Expr:
    dtype, rank = node.dtype(0), len(node.shape(0))
    axes = sorted({checked_axis(axis, rank) for axis in node.integers("axes", 1) or ()})
    if not node.attribute("noop_with_empty_axes") and not axes:
        axes = list(range(rank))
    widen = node.operator in _OF_REAL_NUMBERS and dtype not in FLOAT_TYPES
    x = node.tensor(0, "float64" if widen else node.work_type)
    return _drop_axes(node, node.cast(function(node, x, axes), dtype), axes)


def _positions(node: Node, shape: Sequence[int], axis: int) -> Expr:
    extents = replaced((1,) * len(shape), axis, shape[axis])
    return node.compute(extents, lambda index: index[axis].astype("int64"))


def arg_extreme_of(node: Node, reducer: Callable[..., Any], x: Expr, axis: int, last: bool) -> Expr:
    """The first or the last position of the extreme, or of a NaN, along a kept axis."""
    shape, is_float = shape_of(x), dtype_of(x) in FLOAT_TYPES
    elsewhere = to_expression(-1 if last else shape[axis])

    def position(value: Any, best: Any, at: Any) -> Any:
        found = tirx.any(value == best, tirx.isnan(value)) if is_float else value == best
        return tirx.Select(found, at, elsewhere)

    best = _extreme(reducer, node, x, [axis])
    candidates = node.elementwise(position, x, best, _positions(node, shape, axis))
    return reduced(node, te.max if last else te.min, candidates, [axis])


def arg_extreme(node: Node) -> Expr:
    axis, x = node.axis(), node.tensor(0, node.work_type)
    reducer = largest if node.operator == "ArgMax" else smallest
    found = arg_extreme_of(node, reducer, x, axis, node.attribute("select_last_index", 0))
    return _drop_axes(node, found, [axis])


def hardmax(node: Node) -> Expr:
    axis, shape, dtype = node.axis(), node.shape(0), node.dtype(0)
    flat = shape if node.version >= 13 else (*shape[:axis], math.prod(shape[axis:]))
    x = node.reshape(node.tensor(0, node.work_type), flat)
    hot = relax.op.equal(
        arg_extreme_of(node, largest, x, axis, False), _positions(node, flat, axis)
    )
    return node.reshape(relax.op.where(hot, scalar(1, dtype), scalar(0, dtype)), shape)


def _of_sizes(node: Node) -> Value | None:
    x, keepdims = node.value(0), bool(node.attribute("keepdims"))
    if not isinstance(x, Sizes) or x.elements.ndim != 1 or node.attribute("noop_with_empty_axes"):
        return None
    return sizes(np.prod(x.elements, keepdims=keepdims), x.dtype)


def _reduction(function: Callable[[Node, Expr, Sequence[int]], Expr]) -> Operator:
    """ONNX's reference takes an empty input."""
    convert = functools.partial(reduce, function)
    return Operator(convert, deciding=(1,), folds=lambda node, _: 0 in node.shape(0))


OPERATORS = {
    "ArgMax": Operator(arg_extreme),
    "ArgMin": Operator(arg_extreme),
    "Hardmax": Operator(hardmax),
    "ReduceL1": _reduction(lambda node, x, axes: reduced(node, te.sum, relax.op.abs(x), axes)),
    "ReduceL2": _reduction(lambda node, x, axes: relax.op.sqrt(_squares(node, x, axes))),
    "ReduceLogSum": _reduction(lambda node, x, axes: relax.op.log(reduced(node, te.sum, x, axes))),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMax": replace(_reduction(functools.partial(_extreme, largest)), folds=is_small),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": replace(_reduction(functools.partial(_extreme, smallest)), folds=is_small),
    "ReduceProd": Operator(stock.widened, deciding=(1,), folds=is_small, on_sizes=_of_sizes),
    "ReduceSum": Operator(stock.widened, deciding=(1,), folds=is_small),
    "ReduceSumSquare": _reduction(_squares),
}
