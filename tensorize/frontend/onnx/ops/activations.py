"""Activations, and Dropout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.node import Expr, Node, Unsupported, Value, scalar
from tensorize.frontend.onnx.ops import stock
from tensorize.workarounds.activations import elu, expm1, log1p, mish, softplus


def _with_tail(function: Callable[..., Any], *attributes: str) -> Operator:
    """For a function of each element and of some attributes, whose tail TVM rounds to nothing."""

    def convert(node: Node) -> Expr:
        work = node.work_type
        numbers = (scalar(node.attribute(name), work) for name in attributes)
        return node.cast(node.elementwise(function, node.tensor(0, work), *numbers), node.dtype(0))

    return Operator(convert)


def prelu(node: Node) -> Expr:
    """TVM's needs a fixed number of channels."""
    work = node.work_type
    x, slope = node.tensor(0, work), node.tensor(1, work)
    if node.version < 7 and len(node.shape(1)) == 1:  # one slope for each channel
        slope = node.reshape(slope, node.shape(1) + (1,) * (len(node.shape(0)) - 2))
    slope = node.spread(slope, node.shape(0))
    return node.cast(relax.op.where(relax.op.less(x, scalar(0, work)), x * slope, x), node.dtype(0))


def dropout(node: Node) -> tuple[Value, ...]:
    """TVM ignores `training_mode`, and its mask is not boolean."""
    training = node.constant(2).any() if node.has(2) else not node.attribute("is_test", 1)
    ratio = node.value(1) if node.has(1) else np.array(node.attribute("ratio", 0.5))
    node.attribute("seed")
    if training and not (isinstance(ratio, np.ndarray) and ratio == 0):
        raise Unsupported("it drops values at random", "Export the model in evaluation mode")
    if not node.wants(1):
        return (node.value(0),)
    mask = np.ones((), bool if node.version >= 10 else node.dtype(0))
    return node.value(0), node.compute(node.shape(0), lambda _, x: x(), mask)


_TVMS = "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid", "Softsign", "Tanh"
OPERATORS = {
    **dict.fromkeys(_TVMS, Operator(stock.widened)),
    "Dropout": Operator(dropout, deciding=(1, 2)),
    "Elu": _with_tail(elu, "alpha"),
    "Expm1": _with_tail(expm1),
    "Log1p": _with_tail(log1p),
    "Mish": _with_tail(mish),
    "PRelu": Operator(prelu),
    "Relu": Operator(stock.convert, folds=is_small),
    "Selu": _with_tail(lambda x, alpha, gamma: gamma * elu(x, alpha), "alpha", "gamma"),
    "Softplus": _with_tail(softplus),
    "Swish": _with_tail(lambda x, alpha: x * tirx.sigmoid(alpha * x), "alpha"),
}
