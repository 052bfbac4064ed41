"""TVM's own converters, for the operators that they get right."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tensorize.frontend.onnx.node import (
    HALF_TYPES,
    Converter,
    Expr,
    Invalid,
    Node,
    Value,
    scalar,
    shape_of,
    wide_type,
)

_PLAIN = (
    *("Abs", "Add", "And", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Cast"),
    *("DepthToSpace", "Div", "Equal", "Expand", "Flatten", "Greater", "GreaterOrEqual", "Less"),
    *("LessOrEqual", "MatMul", "Mul", "Neg", "Not", "Or", "Relu", "Reshape", "SpaceToDepth"),
    *("Squeeze", "Sub", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where", "Xor"),
)
# These take several steps, or exist for float32 only, so 16-bit floats are widened around them.
_WIDENED = (
    *("Acos", "Acosh", "AffineGrid", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh"),
    *("Erf", "Exp", "Floor", "Gelu", "GlobalAveragePool"),
    *("HardSigmoid", "HardSwish", "InstanceNormalization", "LeakyRelu", "Log"),
    *("Reciprocal", "ReduceProd", "ReduceSum", "Round"),
    *("Sigmoid", "Sign", "Sin", "Sinh", "Softmax", "Softsign", "Sqrt", "Tan", "Tanh"),
)
# The second input of these decides the result's shape.
_SHAPED_BY_INPUT = {
    *("AffineGrid", "Expand", "ReduceProd", "ReduceSum", "Reshape", "Squeeze"),
    *("Tile", "Unsqueeze"),
}
_TVM_CONVERTERS = onnx_frontend._get_convert_map()


class _Attributes(dict[str, Any]):
    """A node's attributes as TVM likes them, noting which are read."""

    def __init__(self, node: Node) -> None:
        super().__init__(
            (name, value.encode() if isinstance(value, str) else value)
            for name, value in (node.defaults | node.attributes).items()
        )
        self.read = node.read_attributes

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


def _operand(node: Node, index: int) -> Expr | None:
    if not node.has(index):
        return None
    if index == 1 and node.operator in _SHAPED_BY_INPUT:
        numbers = node.constant(1).reshape(-1)
        return relax.const(numbers, numbers.dtype.name)
    widen = node.operator in _WIDENED and node.dtype(index) in HALF_TYPES
    return node.tensor(index, "float32" if widen else None)


def convert(node: Node) -> Expr:
    operands = onnx_frontend.onnx_input(_operand(node, i) for i in range(len(node.inputs)))
    converter = _TVM_CONVERTERS[node.operator].get_converter(node.version)
    result = converter(node.emitter.blocks, operands, _Attributes(node), [{}, {}])
    return node.cast(result, node.dtype(0)) if node.operator in _WIDENED else result


def _softmax(node: Node) -> Expr:
    """On the last axis all opsets agree, and the latest needs no reshapes."""
    is_last = node.axis() == len(node.shape(0)) - 1
    return convert(dataclasses.replace(node, version=13) if is_last else node)


def _prelu(node: Node) -> Expr:
    """TVM's needs a fixed number of channels."""
    work = wide_type(node.dtype(0))
    x, slope = node.tensor(0, work), node.tensor(1, work)
    if node.version < 7 and len(node.shape(1)) == 1:  # one slope for each channel
        slope = node.reshape(slope, node.shape(1) + (1,) * (len(node.shape(0)) - 2))
    return node.cast(relax.op.where(relax.op.less(x, scalar(0, work)), x * slope, x), node.dtype(0))


def _concat(node: Node) -> Value:
    parts = [node.value(index) for index in range(len(node.inputs))]
    parts = [part for part in parts if 0 not in shape_of(part)]
    axis = node.attribute("axis", 1)
    return parts[0] if len(parts) == 1 else relax.op.concat(list(map(node.emit, parts)), axis)


def _matmul(node: Node) -> Value:
    if node.shape(0)[-1]:
        return convert(node)
    return np.matmul(node.constant(0), node.constant(1)).astype(node.dtype(0))


def _div(node: Node) -> Expr:
    divisor = node.value(1)
    if "int" in node.dtype(1) and isinstance(divisor, np.ndarray) and not divisor.all():
        raise Invalid("it divides integers by zero")
    return convert(node)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_PLAIN + _WIDENED, convert),
    "Concat": _concat,
    "Div": _div,
    "MatMul": _matmul,
    "PRelu": _prelu,
    "Softmax": _softmax,
}
