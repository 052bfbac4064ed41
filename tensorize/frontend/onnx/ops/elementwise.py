"""Arithmetic, comparisons, logic and casts, element by element."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    Converter,
    Expr,
    Invalid,
    Node,
    Sizes,
    Value,
    broadcast_shapes,
    dtype_of,
    scalar,
)
from tensorize.frontend.onnx.ops import softmax, stock
from tensorize.frontend.onnx.size_values import divided, each, moved
from tensorize.sizes import Extent, proven
from tensorize.workarounds import activations

_LARGEST_MULTIPLIED_POWER = 4
# A float32 holds every integer below this.
_EXACT_EXPONENTS = 1 << 24


def broadcasting(node: Node) -> Expr:
    node.needs.broadcast(*node.shapes())
    return stock.convert(node)


def _divides_by_zero(node: Node) -> bool:
    divisor = node.inputs[1]
    return "int" in node.dtype(1) and isinstance(divisor, np.ndarray) and not divisor.all()


def _division(convert: Converter, part: int) -> Operator:
    """For the quotient or the remainder."""

    def checked(node: Node) -> Expr:
        if _divides_by_zero(node):
            raise Invalid("it divides integers by zero")
        return convert(node)

    return Operator(
        checked,
        folds=lambda node, ty: is_small(node, ty) and not _divides_by_zero(node),
        on_sizes=each(lambda a, b: divided(a, b)[part]),
    )


def mod(node: Node) -> Expr:
    """TVM's floored remainder of floats loses all the digits of a large dividend."""
    dtype, floored = node.dtype(0), not node.attribute("fmod")
    work = node.work_type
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
    x = node.tensor(0, node.work_type)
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
    dtype = node.work_type
    x = node.tensor(0, dtype)
    tests = [
        relax.op.equal(x, scalar(infinity, dtype))
        for name, infinity in (("detect_negative", -np.inf), ("detect_positive", np.inf))
        if node.attribute(name)
    ]
    if not tests:
        return np.zeros(node.shape(0), bool)
    return functools.reduce(relax.op.logical_or, tests)


def is_nan(node: Node) -> Expr:
    return relax.op.isnan(node.tensor(0, node.work_type))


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

    operands = [node.tensor(index, node.work_type) for index in range(len(node.inputs))]
    return node.cast(functools.reduce(lambda a, b: node.elementwise(pick, a, b), operands), dtype)


def total(node: Node) -> Expr:
    """TVM's Sum and Mean copy their operands into one stack, which nothing can fuse through."""
    node.needs.broadcast(*node.shapes())
    dtype, count = node.dtype(0), len(node.inputs)
    work = node.work_type
    result = functools.reduce(relax.op.add, [node.tensor(index, work) for index in range(count)])
    if node.operator == "Mean":
        result = relax.op.divide(result, scalar(count, work))
    return node.cast(result, dtype)


def cast(node: Node) -> Expr:
    node.read_attributes |= {"saturate", "round_mode"}  # only for float8, which is refused
    return softmax.with_ratio(node, stock.convert(node), softmax.ratio_of(node, 0))


def _cast_sizes(node: Node) -> Value | None:
    dtype = {onnx.TensorProto.INT64: "int64", onnx.TensorProto.INT32: "int32"}
    to = dtype.get(node.attribute("to"))
    return Sizes(node.value(0).elements, to) if to else None


def where(node: Node) -> Expr:
    return softmax.with_ratio(node, broadcasting(node), softmax.without_masked_rows(node))


def _is_equal(a: Extent, b: Extent) -> bool:
    return a == b or not (proven(a - b - 1) or a < b or a > b)


def _of_shapes(convert: Converter, function: Callable[..., Any], dtype: str = "") -> Operator:
    """For what shapes are computed with. `function` does that for one element."""
    return Operator(convert, folds=is_small, on_sizes=each(function, dtype))


_WIDENED_OR_FOLDED = Operator(stock.widened, folds=is_small)
OPERATORS = {
    **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh"), Operator(stock.widened)),
    **dict.fromkeys(("Cos", "Cosh", "Erf", "Sin", "Sinh", "Tan"), Operator(stock.widened)),
    **dict.fromkeys(("Ceil", "Floor", "Round", "Sign"), _WIDENED_OR_FOLDED),
    **dict.fromkeys(("Exp", "Log", "Reciprocal", "Sqrt"), _WIDENED_OR_FOLDED),
    **dict.fromkeys(("And", "Not", "Or", "Xor"), Operator(broadcasting, folds=is_small)),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), Operator(broadcasting)),
    "Abs": _of_shapes(stock.convert, lambda a: max(a, -a)),
    "Add": _of_shapes(broadcasting, operator.add),
    "BitShift": Operator(bit_shift),
    "BitwiseNot": Operator(stock.convert),
    "Cast": Operator(cast, folds=is_small, on_sizes=_cast_sizes),
    "Clip": Operator(clip, folds=is_small),
    "Div": _division(broadcasting, 0),
    "Equal": _of_shapes(broadcasting, _is_equal, "bool"),
    "Greater": _of_shapes(broadcasting, operator.gt, "bool"),
    "GreaterOrEqual": _of_shapes(broadcasting, operator.ge, "bool"),
    "IsInf": Operator(is_inf, folds=is_small),
    "IsNaN": Operator(is_nan, folds=is_small),
    "Less": _of_shapes(broadcasting, operator.lt, "bool"),
    "LessOrEqual": _of_shapes(broadcasting, operator.le, "bool"),
    "Max": _of_shapes(extreme, lambda *all_of: max(all_of)),
    "Mean": Operator(total),
    "Min": _of_shapes(extreme, lambda *all_of: min(all_of)),
    "Mod": _division(mod, 1),
    "Mul": _of_shapes(broadcasting, operator.mul),
    "Neg": _of_shapes(stock.convert, operator.neg),
    "Pow": Operator(power, folds=is_small),
    "Sub": _of_shapes(broadcasting, operator.sub),
    "Sum": Operator(total, folds=is_small),
    "Where": Operator(where, folds=is_small, on_sizes=moved(1, 2)),
}
