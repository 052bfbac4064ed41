"""Arithmetic, comparisons, logic and casts, element by element."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.needs import Needs, matches, reaches
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    NARROW_TYPES,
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
from tensorize.frontend.onnx.ops.narrow_types import decoded, encoded
from tensorize.frontend.onnx.scope import LONGEST
from tensorize.frontend.onnx.size_values import divided, each, elements_of, moved
from tensorize.sizes import Extent, is_fixed, largest
from tensorize.workarounds import activations

_LARGEST_MULTIPLIED_POWER = 4
# A float32 holds every integer below this.
_EXACT_EXPONENTS = 1 << 24


def broadcasting(node: Node) -> Expr:
    return stock.convert(replace(node, inputs=node.broadcast(*node.inputs)))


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
        on_sizes=each(lambda needs, a, b: divided(needs, a, b)[part]),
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
        return node.compute(node.shape(0), lambda _: tirx.const(False, "bool"))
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
    dtype, count = node.dtype(0), len(node.inputs)
    work = node.work_type
    terms = node.broadcast(*(node.tensor(index, work) for index in range(count)))
    result = functools.reduce(relax.op.add, terms)
    if node.operator == "Mean":
        result = relax.op.divide(result, scalar(count, work))
    return node.cast(result, dtype)


def cast(node: Node) -> Expr:
    node.read_attributes |= {"saturate", "round_mode"}  # they concern only 8-bit floats
    code = node.attribute("to")
    to = onnx.helper.tensor_dtype_to_np_dtype(code).name if isinstance(code, int) else ""
    if to in NARROW_TYPES:
        return encoded(node, decoded(node, node.value(0)), to)
    if node.dtype(0) in NARROW_TYPES:
        return node.cast(decoded(node, node.value(0)), to)
    return softmax.with_ratio(node, stock.convert(node), softmax.ratio_of(node, 0))


def _cast_sizes(node: Node) -> Value | None:
    kinds = onnx.TensorProto
    to = {kinds.INT64: "int64", kinds.INT32: "int32", kinds.BOOL: "bool"}.get(node.attribute("to"))
    if to == "bool" and node.dtype(0) != "bool":
        return each(lambda needs, a: needs.flag(f"({a} != 0)", 1 - matches(a, 0)), to)(node)
    return Sizes(node.value(0).elements, to) if to else None


def where(node: Node) -> Expr:
    return softmax.with_ratio(node, broadcasting(node), softmax.without_masked_rows(node))


def _where_sizes(node: Node) -> Value | None:
    def chosen(needs: Needs, flag: Extent, a: Extent, b: Extent) -> Extent:
        if is_fixed(flag) or a == b:
            return a if flag else b
        ends = -max(largest(-a), largest(-b)), max(largest(a), largest(b))
        return needs.scope.named(f"({a} if {flag} else {b})", b + flag * (a - b), *ends)

    numbers = [x for value in node.inputs for x in elements_of(value).flat if is_fixed(x)]
    fits = "int" in node.dtype(1) and all(abs(x) <= LONGEST for x in numbers)
    return each(chosen)(node) if fits else moved(1, 2)(node)


def _of_shapes(convert: Converter, function: Callable[..., Any]) -> Operator:
    """For what shapes are computed with. `function` does that for one element."""
    return Operator(convert, folds=is_small, on_sizes=each(lambda _, *parts: function(*parts)))


def _extreme_of(pick: Callable[[Needs, Extent, Extent], Extent]) -> Operator:
    on_sizes = each(lambda needs, *all_of: functools.reduce(functools.partial(pick, needs), all_of))
    return Operator(extreme, folds=is_small, on_sizes=on_sizes)


def _test(name: str, formula: Callable[..., Extent]) -> Operator:
    """`formula` gives 0 or 1 for sizes, and `name` has a place for each of them."""
    on_sizes = each(lambda needs, *parts: needs.flag(name.format(*parts), formula(*parts)), "bool")
    return Operator(broadcasting, folds=is_small, on_sizes=on_sizes)


_WIDENED_OR_FOLDED = Operator(stock.widened, folds=is_small)
OPERATORS = {
    **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh"), Operator(stock.widened)),
    **dict.fromkeys(("Cos", "Cosh", "Erf", "Sin", "Sinh", "Tan"), Operator(stock.widened)),
    **dict.fromkeys(("Ceil", "Floor", "Round", "Sign"), _WIDENED_OR_FOLDED),
    **dict.fromkeys(("Exp", "Log", "Reciprocal", "Sqrt"), _WIDENED_OR_FOLDED),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), Operator(broadcasting)),
    "Abs": Operator(stock.convert, folds=is_small, on_sizes=each(lambda x, a: x.most(a, -a))),
    "Add": _of_shapes(broadcasting, operator.add),
    "And": _test("({} and {})", operator.mul),
    "BitShift": Operator(bit_shift),
    "BitwiseNot": Operator(stock.convert),
    "Cast": Operator(cast, folds=is_small, on_sizes=_cast_sizes, keeps_lineage=True),
    "Clip": Operator(clip, folds=is_small),
    "Div": _division(broadcasting, 0),
    "Equal": _test("({} == {})", matches),
    "Greater": _test("({} > {})", lambda a, b: reaches(a, b + 1)),
    "GreaterOrEqual": _test("({} >= {})", reaches),
    "IsInf": Operator(is_inf, folds=is_small),
    "IsNaN": Operator(is_nan, folds=is_small),
    "Less": _test("({} < {})", lambda a, b: reaches(b, a + 1)),
    "LessOrEqual": _test("({} <= {})", lambda a, b: reaches(b, a)),
    "Max": _extreme_of(Needs.most),
    "Mean": Operator(total),
    "Min": _extreme_of(Needs.least),
    "Mod": _division(mod, 1),
    "Mul": _of_shapes(broadcasting, operator.mul),
    "Neg": _of_shapes(stock.convert, operator.neg),
    "Not": _test("(not {})", lambda a: 1 - a),
    "Or": _test("({} or {})", lambda a, b: a + b - a * b),
    "Pow": Operator(power, folds=is_small),
    "Sub": _of_shapes(broadcasting, operator.sub),
    "Sum": Operator(total, folds=is_small),
    "Where": Operator(where, folds=is_small, on_sizes=_where_sizes),
    "Xor": _test("({} != {})", lambda a, b: a + b - 2 * a * b),
}
