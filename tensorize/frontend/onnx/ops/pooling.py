"""ONNX pools.

TVM's `auto_pad` is wrong with a dilation or with SAME_LOWER, its MaxPool has no second output,
its LRN has the wrong window for an even size, and its GlobalLpPool overflows float16.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Node, reduce_axes, replaced, scalar
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.elementwise import raised
from tensorize.frontend.onnx.ops.reductions import largest, lowest, lp_norm, reduced
from tensorize.frontend.onnx.ops.tables import clipped, tabulated
from tensorize.frontend.onnx.ops.window import Slide, output_extents, padded, slides, window_index
from tensorize.sizes.tir import to_expression


def _pooled(
    node: Node, reducer: Callable[..., Any], x: Expr, window: Sequence[Slide], fill: float
) -> Expr:
    def element(index: Sequence[Any], source: Any) -> Any:
        taps = reduce_axes([slide.kernel for slide in window])
        return reducer(source(*index[:2], *window_index(window, index[2:], taps)), axis=taps)

    shape = (*node.shape(0)[:2], *output_extents(window))
    return node.compute(shape, element, padded(node, node.emit(x), window, fill))


def _positions_of_maxima(node: Node, maxima: Expr, window: Sequence[Slide]) -> Expr:
    """Each window's first maximum, as an offset into the whole input."""
    shape = node.shape(0)
    plane, total = math.prod(shape[2:]), math.prod(shape)

    def element(index: Sequence[Any], source: Any, best: Any) -> Any:
        taps = reduce_axes([slide.kernel for slide in window])
        at = window_index(window, index[2:], taps)
        offset, found = index[0] * shape[1] + index[1], [source(*index[:2], *at) == best(*index)]
        for i, slide in zip(at, window, strict=True):
            offset = offset * slide.size + i - slide.before
            found += [i >= slide.before, i < slide.before + slide.size]
        none = to_expression(total)
        return te.min(tirx.Select(tirx.all(*found), offset.astype("int64"), none), axis=taps)

    def column_major(offset: Any) -> Any:
        result = offset // plane * plane
        for axis in range(2, len(shape)):
            i = offset // math.prod(shape[axis + 1 :]) % shape[axis]
            result += i * math.prod(shape[2:axis])
        return result

    x = padded(node, node.tensor(0), window, lowest(node.dtype(0)))
    offsets = node.compute((*shape[:2], *output_extents(window)), element, x, maxima)
    return node.elementwise(column_major, offsets) if node.attribute("storage_order") else offsets


def max_pool(node: Node) -> tuple[Expr, ...]:
    window = slides(node, node.attribute("kernel_shape"))
    maxima = _pooled(node, largest, node.tensor(0), window, lowest(node.dtype(0)))
    node.attribute("storage_order")  # it concerns only the second output
    return (maxima, _positions_of_maxima(node, maxima, window)) if node.wants(1) else (maxima,)


def average_pool(node: Node) -> Expr:
    window, dtype = slides(node, node.attribute("kernel_shape")), node.dtype(0)
    work, with_pads = node.work_type, node.attribute("count_include_pad", 0)

    def count(*steps: Any) -> Any:
        ends = [(-x.before, x.size + x.after) if with_pads else (0, x.size) for x in window]
        counts = [x.taps_between(y, *pair) for x, y, pair in zip(window, steps, ends, strict=True)]
        return clipped(math.prod(counts), 1, taps)

    taps = math.prod(slide.kernel for slide in window)
    if not any(slide.before or slide.overhang for slide in window):
        divisor = np.array(taps, work)
    else:
        divisor = tabulated(node, output_extents(window), count, work)
    if isinstance(divisor, np.ndarray) and (divisor == divisor.flat[0]).all():
        divisor = np.array(divisor.flat[0])
    sums = _pooled(node, te.sum, node.tensor(0, work), window, 0)
    return node.cast(relax.op.divide(sums, node.emit(divisor)), dtype)


def lp_pool(node: Node) -> Expr:
    window = slides(node, node.attribute("kernel_shape"))
    return node.cast(lp_norm(node, lambda x: _pooled(node, te.sum, x, window, 0)), node.dtype(0))


def global_max_pool(node: Node) -> Expr:
    """TVM's starts from the lowest finite number."""
    return reduced(node, largest, node.tensor(0), range(2, len(node.shape(0))))


def global_lp_pool(node: Node) -> Expr:
    axes = range(2, len(node.shape(0)))
    return node.cast(lp_norm(node, lambda x: reduced(node, te.sum, x, axes)), node.dtype(0))


def local_response_normalization(node: Node) -> Expr:
    shape, dtype, size = node.shape(0), node.dtype(0), node.attribute("size")
    work = node.work_type
    x = node.tensor(0, work)

    def element(index: Sequence[Any], squares: Any) -> Any:
        taps = reduce_axes([size])
        channel = index[1] + taps[0] - (size - 1) // 2
        inside = tirx.all(channel >= 0, channel < shape[1])
        value = squares(*replaced(index, 1, channel))
        return te.sum(tirx.if_then_else(inside, value, tirx.const(0, work)), axis=taps)

    sums = node.compute(shape, element, relax.op.square(x))
    base = sums * scalar(node.attribute("alpha") / size, work)
    base = base + scalar(node.attribute("bias"), work)
    return node.cast(x / raised(node, base, node.attribute("beta")), dtype)


OPERATORS = {
    "GlobalAveragePool": Operator(stock.widened),
    "GlobalLpPool": Operator(global_lp_pool),
    "GlobalMaxPool": Operator(global_max_pool),
    "LRN": Operator(local_response_normalization),
    # ONNX's inference contradicts their definitions in corner cases.
    "AveragePool": Operator(average_pool, inferred="types"),
    "LpPool": Operator(lp_pool, inferred="types"),
    "MaxPool": Operator(max_pool, inferred="types"),
}
