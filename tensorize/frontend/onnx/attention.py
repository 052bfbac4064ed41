"""A product with a 16-bit softmax, divided by the softmax's sum only afterwards.

Rounded one by one, the shares no longer add up to 1, and those of a long row underflow. So the
product takes the rounded exponentials, which suit the same instructions, and is divided by their
own sum.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from tvm import relax

from tensorize.frontend.onnx.node import (
    HALF_TYPES,
    Converter,
    Expr,
    Node,
    Value,
    dtype_of,
    scalar,
    shape_of,
)


class _Ratio(NamedTuple):
    terms: Expr
    # In float32, one for each row.
    sums: Expr


class Softmaxes:
    """Remembers the ratio behind each such softmax. What no product uses is dropped later."""

    def __init__(self) -> None:
        self._known: dict[Expr, _Ratio] = {}

    def converter(self, node: Node, usual: Converter) -> Converter:
        at = 2 if node.operator == "Where" else 0
        ratio = self._ratio_of(node.inputs[at]) if node.has(at) else None
        if node.operator == "Softmax" or (ratio and node.operator in ("Cast", "Where")):
            return functools.partial(self._remember, usual, ratio)
        if ratio and node.operator == "MatMul" and min(map(len, map(node.shape, (0, 1)))) > 1:
            return functools.partial(_product, ratio)
        return usual

    def _ratio_of(self, value: Value) -> _Ratio | None:
        return None if isinstance(value, np.ndarray | list) else self._known.get(value)

    def _remember(self, usual: Converter, ratio: _Ratio | None, node: Node) -> Expr:
        result = node.emit(usual(node))
        if node.operator == "Softmax":
            ratio = _softmax(node)
        elif ratio and node.operator == "Where":
            ratio = _without_rows(node, ratio)
        if ratio and (dtype_of(result), shape_of(result)) == _type(ratio.terms):
            self._known[result] = ratio
        return result


def _type(value: Value) -> tuple[str, tuple[object, ...]]:
    return dtype_of(value), shape_of(value)


def _softmax(node: Node) -> _Ratio | None:
    if node.dtype(0) not in HALF_TYPES or node.axis() != len(node.shape(0)) - 1:
        return None
    x = node.tensor(0, "float32")
    terms = node.cast(relax.op.exp(x - relax.op.max(x, -1, keepdims=True)), node.dtype(0))
    return _Ratio(terms, node.emit(relax.op.sum(node.cast(terms, "float32"), -1, keepdims=True)))


def _without_rows(node: Node, ratio: _Ratio) -> _Ratio | None:
    """Attention sets a row to 0 if all of it is masked, and its sum is then NaN."""
    fill = node.value(1)
    is_zero = isinstance(fill, np.ndarray) and not fill.any()
    if not is_zero or node.shape(0)[-1:] not in ((), (1,)):
        return None
    fills = scalar(0, node.dtype(1)), scalar(1, "float32")
    masked = (relax.op.where(node.tensor(0), *pair) for pair in zip(fills, ratio, strict=True))
    return _Ratio(*map(node.emit, masked))


def _product(ratio: _Ratio, node: Node) -> Expr:
    node.read_inputs.add(0)
    total = relax.op.matmul(ratio.terms, node.tensor(1), out_dtype="float32")
    return node.cast(node.emit(total) / ratio.sums, node.dtype(1))
