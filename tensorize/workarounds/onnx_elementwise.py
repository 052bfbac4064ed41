"""Element-wise ONNX operators that TVM converts wrongly. Each converter says how."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorize.workarounds.onnx_node import (
    FLOAT_TYPES,
    Converter,
    Expr,
    Node,
    Unsupported,
    Value,
    broadcast_shapes,
    dtype_of,
    scalar,
    wide_type,
)

_LARGEST_MULTIPLIED_POWER = 4


def mod(node: Node) -> Expr:
    """TVM's floored remainder of floats loses all the digits of a large dividend."""
    dtype, floored = node.dtype(0), not node.attribute("fmod")
    work = wide_type(dtype)
    zero = tirx.const(0, work)

    def remainder(a: Any, b: Any) -> Any:
        rest = tirx.fmod(a, b) if dtype in FLOAT_TYPES else tirx.truncmod(a, b)
        if not floored or dtype.startswith("u"):
            return rest
        signs_differ = tirx.any(tirx.all(rest < zero, b > zero), tirx.all(rest > zero, b < zero))
        return tirx.Select(signs_differ, rest + b, rest)

    return node.cast(node.elementwise(remainder, node.tensor(0, work), node.tensor(1, work)), dtype)


def raised(node: Node, x: Expr, exponent: float) -> Expr:
    """`x` to a constant power. TVM's operator prints a warning for 3 and above."""
    x = node.emit(x)
    if exponent in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return functools.reduce(relax.op.multiply, [x] * int(exponent))
    if exponent == 0.5:
        return relax.op.sqrt(x)
    return node.elementwise(tirx.pow, x, scalar(exponent, dtype_of(x)))


def power(node: Node) -> Expr:
    """TVM refuses integers, and an exponent whose type is not the base's."""
    dtype, exponent = node.dtype(0), node.value(1)
    work = wide_type(dtype) if dtype in FLOAT_TYPES else "float64"
    if isinstance(exponent, np.ndarray) and exponent.size == 1:
        number = float(exponent.reshape(()))
        is_multiplied = number in range(1, _LARGEST_MULTIPLIED_POWER + 1)
        result = raised(node, node.tensor(0, wide_type(dtype) if is_multiplied else work), number)
        shape = broadcast_shapes(node.shape(0), exponent.shape)
        return node.reshape(node.cast(result, dtype), shape)
    return node.cast(node.elementwise(tirx.pow, node.tensor(0, work), node.tensor(1, work)), dtype)


def bit_shift(node: Node) -> Expr:
    """TVM leaves a shift by the type's width or more undefined."""
    dtype, left = node.dtype(0), node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    zero, last = tirx.const(0, dtype), tirx.const(np.dtype(dtype).itemsize * 8 - 1, dtype)

    def shifted(x: Any, count: Any) -> Any:
        in_range = tirx.all(count >= zero, count <= last)
        count = tirx.Select(in_range, count, last)
        if not left and not dtype.startswith("u"):
            return x >> count
        return tirx.Select(in_range, x << count if left else x >> count, zero)

    return node.elementwise(shifted, node.tensor(0), node.tensor(1))


def is_inf(node: Node) -> Expr:
    """TVM ignores `detect_negative` and `detect_positive`."""
    dtype = wide_type(node.dtype(0))
    x = node.tensor(0, dtype)
    tests = [
        relax.op.equal(x, scalar(infinity, dtype))
        for name, infinity in (("detect_negative", -np.inf), ("detect_positive", np.inf))
        if node.attribute(name)
    ]
    if not tests:
        return np.zeros(node.shape(0), bool)
    return functools.reduce(relax.op.logical_or, tests)


def clip(node: Node) -> Expr:
    """With bounds as attributes, TVM turns float16 into float32."""
    dtype, x = node.dtype(0), node.tensor(0)
    for index, name, limit in ((1, "min", relax.op.maximum), (2, "max", relax.op.minimum)):
        bound = node.value(index)
        if (attribute := node.attribute(name)) is not None:
            bound = np.array(attribute).astype(dtype)
        if bound is None or (isinstance(bound, np.ndarray) and np.isnan(bound).all()):
            continue
        x = limit(x, node.reshape(bound, ()))
    return x


def extreme(node: Node) -> Expr:
    """TVM's Max and Min drop a NaN, and turn an infinity into the largest finite number."""
    dtype = node.dtype(0)

    def pick(a: Any, b: Any) -> Any:
        wins = a > b if node.operator == "Max" else a < b
        return tirx.Select(tirx.any(wins, tirx.isnan(a)) if dtype in FLOAT_TYPES else wins, a, b)

    operands = [node.tensor(index, wide_type(dtype)) for index in range(len(node.inputs))]
    return node.cast(functools.reduce(lambda a, b: node.elementwise(pick, a, b), operands), dtype)


def total(node: Node) -> Expr:
    """TVM's Sum and Mean copy their operands into one stack, which nothing can fuse through."""
    dtype, count = node.dtype(0), len(node.inputs)
    work = wide_type(dtype)
    result = functools.reduce(relax.op.add, [node.tensor(index, work) for index in range(count)])
    if node.operator == "Mean":
        result = relax.op.divide(result, scalar(count, work))
    return node.cast(result, dtype)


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
    return node.value(0), np.broadcast_to(mask, node.shape(0))


CONVERTERS: dict[str, Converter] = {
    "BitShift": bit_shift,
    "Clip": clip,
    "Dropout": dropout,
    "IsInf": is_inf,
    "Max": extreme,
    "Mean": total,
    "Min": extreme,
    "Mod": mod,
    "Pow": power,
    "Sum": total,
}
