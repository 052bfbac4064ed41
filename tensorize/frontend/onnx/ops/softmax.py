"""Softmax, its logarithm, and the losses.

Rounded to 16 bits one by one, a softmax's shares no longer add up to 1, and those of a long row
underflow. So a product takes the rounded exponentials, which suit the same instructions, and is
divided by their own sum afterwards.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tvm import relax

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.functions import by_definition
from tensorize.frontend.onnx.node import HALF_TYPES, Expr, Node, Value, dtype_of, scalar, shape_of
from tensorize.frontend.onnx.ops import stock
from tensorize.workarounds.activations import log1p


class Ratio(NamedTuple):
    terms: Expr
    # In float32, one for each row.
    sums: Expr


def ratio_of(node: Node, index: int) -> Ratio | None:
    value = node.inputs[index]
    return None if isinstance(value, np.ndarray) else node.emitter.ratios.get(value)


def with_ratio(node: Node, result: Expr, ratio: Ratio | None) -> Expr:
    """Notes that `result` is that ratio too, if it has the same type."""
    result = node.emit(result)
    if ratio and len({(dtype_of(x), shape_of(x)) for x in (result, ratio.terms)}) == 1:
        node.emitter.ratios[result] = ratio
    return result


def softmax(node: Node) -> Expr:
    if node.axis() != len(node.shape(0)) - 1:
        return stock.widened(node)
    # On the last axis all opsets agree, and the latest needs no reshapes.
    result = stock.widened(replace(node, version=13))
    if node.dtype(0) not in HALF_TYPES:
        return result
    x = node.tensor(0, "float32")
    terms = node.cast(relax.op.exp(x - relax.op.max(x, -1, keepdims=True)), node.dtype(0))
    sums = node.emit(relax.op.sum(node.cast(terms, "float32"), -1, keepdims=True))
    return with_ratio(node, result, Ratio(terms, sums))


def without_masked_rows(node: Node) -> Ratio | None:
    """Attention's Where sets a row to 0 if all of it is masked, and its sum is then NaN."""
    fill, ratio = node.value(1), ratio_of(node, 2)
    is_zero = ratio and isinstance(fill, np.ndarray) and not fill.any()
    if not (ratio and is_zero) or node.shape(0)[-1:] not in ((), (1,)):
        return None
    fills = scalar(0, node.dtype(1)), scalar(1, "float32")
    masked = (relax.op.where(node.tensor(0), *pair) for pair in zip(fills, ratio, strict=True))
    return Ratio(*map(node.emit, masked))


def log_softmax(node: Node) -> Expr:
    """TVM's sum starts from the largest term, 1, so the log of a share near 1 has no digits."""
    work, axis = node.work_type, node.axis()
    axes = [axis] if node.version >= 13 else list(range(axis, len(node.shape(0))))
    x, zero, one = node.tensor(0, work), scalar(0, work), scalar(1, work)
    below = node.emit(x - relax.op.max(x, axes, keepdims=True))
    is_largest = node.emit(relax.op.equal(below, zero))
    ties, others = (
        relax.op.sum(relax.op.where(is_largest, *terms), axes, keepdims=True)
        for terms in ((one, zero), (zero, relax.op.exp(below)))
    )
    return node.cast(below - node.elementwise(log1p, others + (ties - one)), node.dtype(0))


def loss(node: Node) -> tuple[Value, ...]:
    scores = node.shape(0)
    node.needs.alike(scores[:1] + scores[2:], node.shape(1))
    node.needs.alike(scores[1:2], *node.shapes(2))
    return by_definition(node)


OPERATORS = {
    "LogSoftmax": Operator(log_softmax),
    "NegativeLogLikelihoodLoss": Operator(loss),
    "Softmax": Operator(softmax),
    "SoftmaxCrossEntropyLoss": Operator(loss),
}
