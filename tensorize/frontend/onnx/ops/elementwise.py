"""Element-wise ONNX operators that TVM converts wrongly. Each converter says how."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorize.frontend.onnx.node import (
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
from tensorize.workarounds import activations

_LARGEST_MULTIPLIED_POWER = 4
# A float32 holds every integer below this.
_EXACT_EXPONENTS = 1 << 24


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
        return node.elementwise(_root, x)
    return node.elementwise(tirx.pow, x, scalar(exponent, dtype_of(x)))


def _root(x: Any) -> Any:
    """As a power, which is positive for -0 and -inf too."""
    is_lowest = x == tirx.const(-math.inf, str(x.ty.dtype))
    return tirx.Select(is_lowest, tirx.abs(x), tirx.abs(tirx.sqrt(x)))


def power(node: Node) -> Expr:
    """TVM refuses integers, and an exponent whose type is not the base's."""
    dtype, exponent = node.dtype(0), node.value(1)
    if dtype not in FLOAT_TYPES:
        return _power_of_integers(node)
    x = node.tensor(0, wide_type(dtype))
    is_number = isinstance(exponent, np.ndarray) and exponent.size == 1
    if is_number and abs(float(exponent.item())) < _EXACT_EXPONENTS:
        result = node.cast(raised(node, x, float(exponent.item())), dtype)
        return node.reshape(result, broadcast_shapes(node.shape(0), exponent.shape))
    if node.dtype(1) in FLOAT_TYPES:
        return node.cast(node.elementwise(tirx.pow, x, node.tensor(1, dtype_of(x))), dtype)

    def to_an_integer(x: Any, n: Any) -> Any:
        """As a float, a large one is even."""
        size = tirx.pow(tirx.abs(x), n.astype(x.ty.dtype))
        return tirx.Select(_is_odd(n), tirx.copysign(size, x), size)

    return node.cast(node.elementwise(to_an_integer, x, node.tensor(1)), dtype)


def _is_odd(n: Any) -> Any:
    one = tirx.const(1, str(n.ty.dtype))
    return (n & one) == one


def _power_of_integers(node: Node) -> Expr:
    """Exact for whole exponents, where a float64 has only 53 bits."""
    dtype, given = node.dtype(0), node.value(1)
    zero, one = tirx.const(0, dtype), tirx.const(1, dtype)

    def whole(x: Any, n: Any) -> Any:
        is_unit = tirx.any(x == one, x == -one)
        inverse = tirx.Select(is_unit, tirx.Select(_is_odd(n), x, one), zero)
        is_inverse = n < tirx.const(0, str(n.ty.dtype))
        return tirx.Select(is_inverse, inverse, activations.whole_power(x, n))

    def any_power(x: Any, n: Any) -> Any:
        is_whole = tirx.all(n == tirx.floor(n), tirx.abs(n) < tirx.const(2**31, "float64"))
        rough = tirx.pow(x.astype("float64"), n).astype(dtype)
        return tirx.Select(is_whole, whole(x, n.astype("int32")), rough)

    if node.dtype(1) not in FLOAT_TYPES:
        return node.elementwise(whole, node.tensor(0), given)
    if isinstance(given, np.ndarray) and np.isin(given, range(64)).all():
        return node.elementwise(whole, node.tensor(0), given.astype("uint8"))
    return node.elementwise(any_power, node.tensor(0), node.tensor(1, "float64"))


def _widened(function: Callable[..., Any], *attributes: str) -> Converter:
    """For a function of each element and of some attributes, whose tail TVM rounds to nothing."""

    def convert(node: Node) -> Expr:
        work = wide_type(node.dtype(0))
        numbers = (scalar(node.attribute(name), work) for name in attributes)
        return node.cast(node.elementwise(function, node.tensor(0, work), *numbers), node.dtype(0))

    return convert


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
    "Elu": _widened(activations.elu, "alpha"),
    "Expm1": _widened(activations.expm1),
    "IsInf": is_inf,
    "Log1p": _widened(activations.log1p),
    "Max": extreme,
    "Mean": total,
    "Min": extreme,
    "Mish": _widened(activations.mish),
    "Mod": mod,
    "Pow": power,
    "Selu": _widened(lambda x, alpha, gamma: gamma * activations.elu(x, alpha), "alpha", "gamma"),
    "Softplus": _widened(activations.softplus),
    "Sum": total,
    "Swish": _widened(lambda x, alpha: x * tirx.sigmoid(alpha * x), "alpha"),
}
