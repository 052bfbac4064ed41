"""Functions that some target lacks or computes poorly, in terms of those that all have."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import tirx
from tvm.ir import Call

from tensorize.tir.expressions import Expr, call_name, constant, dtype_of, rewrite, shared

# exp(-t^2 / 2) P(t) / Q(t) is the normal distribution's tail, by a minimax fit. It is 0 where
# GELU would be a denormal, since those slow the next product severalfold.
TAIL = (
    (0.5, 0.3467848, 0.1108079, 0.014982251),
    (1.0, 1.4914498, 0.9116691, 0.27741903, 0.03756451),
)
TAIL_END = 13.14
# In float64, from where 1 + erf has lost two digits, a fraction of so many terms has them all.
FAR, FRACTION_TERMS = 3, 40
# From here the sigmoid is 1 in every type.
SIGMOID_END = 40
# The terms of exp's series that reach a type's last digit, for arguments under a half.
SERIES_TERMS = {"float32": 8, "float64": 15}
SHORT_POWERS = range(-8, 9)


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    """The constant term comes first."""
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = tirx.Add(tirx.Mul(total, x), _like(x, coefficient))
    return total


def _like(x: Expr, number: float) -> Expr:
    return constant(np.array(number, dtype_of(x)).item(), dtype_of(x))


def _expm1(x: Expr) -> Expr:
    series = [1 / math.factorial(n + 1) for n in range(SERIES_TERMS[dtype_of(x)])]
    near_zero = x * polynomial(series, x)
    return tirx.Select(tirx.abs(x) < _like(x, 0.5), near_zero, tirx.exp(x) - _like(x, 1))


def _log1p(x: Expr) -> Expr:
    """The quotient makes up for the rounding of 1 + x."""
    one = _like(x, 1)

    def of(rounded: Expr) -> Expr:
        is_itself = tirx.Or(tirx.EQ(rounded, one), tirx.EQ(x, _like(x, math.inf)))
        return tirx.Select(is_itself, x, tirx.log(rounded) * (x / (rounded - one)))

    return shared(x + one, of)


def _far_tail(t: Expr) -> Expr:
    """The density over t + 1 / (t + 2 / (t + ...)), which is Laplace's continued fraction."""

    def of(t: Expr) -> Expr:
        fraction = t
        for n in range(FRACTION_TERMS, 0, -1):
            fraction = t + _like(t, n) / fraction
        return tirx.exp(t * _like(t, -0.5) * t) / (fraction * _like(t, math.sqrt(2 * math.pi)))

    return shared(t, of)


def _normal_cdf(x: Expr) -> Expr:
    half = _like(x, 0.5)
    if dtype_of(x) == "float64":
        near = half + half * tirx.erf(x * _like(x, math.sqrt(0.5)))
        return tirx.Select(x < _like(x, -FAR), _far_tail(-x), near)

    def tail(t: Expr) -> Expr:
        above, below = (polynomial(coefficients, t) for coefficients in TAIL)
        ratio = tirx.Select(t < _like(x, TAIL_END), above / below, _like(x, 0))
        return tirx.exp(t * _like(x, -0.5) * t) * ratio

    small = shared(tirx.Min(_like(x, TAIL_END), tirx.abs(x)), tail)
    return shared(small, lambda small: tirx.Select(x > _like(x, 0), _like(x, 1) - small, small))


def _sigmoid(x: Expr) -> Expr:
    """In 1 / (1 + exp(-x)), the exponential overflows before the result is 0."""
    one, size = _like(x, 1), tirx.abs(tirx.Min(_like(x, SIGMOID_END), x))
    return shared(tirx.exp(-size), lambda e: tirx.Select(x < 0, e, one) / (one + e))


def _power(base: Expr, exponent: Expr) -> Expr:
    if not isinstance(exponent, tirx.FloatImm) or exponent.value not in SHORT_POWERS:
        # TVM's own constructor prints a warning for some exponents.
        return Call(tvm.ir.Op.get("tirx.pow"), [base, exponent], ret_ty=base.ty)
    one, count = _like(base, 1), int(exponent.value)
    factor = base if count >= 0 else tirx.Div(one, base)
    return shared(factor, lambda x: functools.reduce(tirx.Mul, [x] * abs(count) or [one]))


def _small_power(base: Expr, exponent: Expr, bit: int = 1) -> Expr:
    """Of integers, by squaring, for an exponent under 16 or a literal one. The result wraps."""
    is_set = tirx.NE(tirx.BitwiseAnd(exponent, _like(exponent, bit)), _like(exponent, 0))
    factor = tirx.Select(is_set, base, _like(base, 1))
    if 2 * bit > (int(exponent) if isinstance(exponent, tirx.IntImm) else 15):
        return factor
    return factor * shared(base * base, lambda square: _small_power(square, exponent, 2 * bit))


DEFINITIONS: dict[str | None, Callable[..., Expr]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "normal_cdf": _normal_cdf,
    "pow": _power,
    "sigmoid": _sigmoid,
    "small_power": _small_power,
}


def with_functions_defined(value: Expr) -> Expr:
    def named(define: Callable[..., Expr], arguments: list[Expr], *names: Expr) -> Expr:
        if not arguments:
            return define(*names)
        return shared(arguments[0], lambda name: named(define, arguments[1:], *names, name))

    def defined(call: Expr) -> Expr:
        define = DEFINITIONS.get(call_name(call))
        return named(define, list(call.args)) if define else call

    return rewrite(value, Call, defined)
