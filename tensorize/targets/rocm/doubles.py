"""The C library's functions of float64, from series."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce
from math import inf, nan

from tensorize.targets.rocm.scalars import Value, call, frexp, ldexp, only_if, where

# ln 2 in two parts; the first has so few bits that its multiples are exact.
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Whole exponents below 2 to this power are multiplied out, which is exact where it can be.
POWER_BITS = 6
# 1 / (2 pi) is cut into pieces of so few bits that their products with half a float64 are exact.
PIECE_BITS, PIECES = 26, 42


def _series(coefficients: Sequence[float], x: Value) -> Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = call("fma", total, x, coefficient)
    return total


def _signed(size: Value | float, like: Value) -> Value:
    return call("copysign", size, like)


def _is_odd(whole: Value) -> Value:
    return call("floor", whole * 0.5) < whole * 0.5


def _small_expm1(x: Value) -> Value:
    return x * _series([1 / math.factorial(n) for n in range(1, 15)], x)


def _scaled_exp(x: Value, doublings: int) -> Value:
    def inside() -> Value:
        n = call("rint", x * (1 / math.log(2)))
        rest = call("fma", n, -LN2_LOW, call("fma", n, -LN2_HIGH, x))
        return ldexp(_small_expm1(rest) + 1, n + doublings)

    return only_if(abs(x) < 800, inside, where(x < 0, 0, x * inf))


def _exp(x: Value) -> Value:
    return _scaled_exp(x, 0)


def _expm1(x: Value) -> Value:
    return only_if(abs(x) > 0.35, lambda: _exp(x) - 1, _small_expm1(x))


def _logarithm(x: Value, join: Callable[[Value, Value], Value]) -> Value:
    """`join(n, ln m)`, for x = 2^n m with m within a factor of sqrt 2 of 1."""
    m, n = frexp(x)
    is_low = m < math.sqrt(0.5)
    m, n = where(is_low, m * 2, m), where(is_low, n - 1, n)
    s = (m - 1) / (m + 1)
    finite = join(n, s * _series([2 / odd for odd in range(1, 24, 2)], s * s))
    return where(x > 0, where(x < inf, finite, x), where(x.equals(0), -inf, nan))


def _log(x: Value) -> Value:
    return _logarithm(x, lambda n, rest: call("fma", n, LN2_HIGH, call("fma", n, LN2_LOW, rest)))


def _log1p(x: Value) -> Value:
    u = x + 1  # the quotient makes up for its rounding
    return where(u.equals(1) | u.equals(inf), x, _log(u) * (x / (u - 1)))


def _pow(x: Value, y: Value) -> Value:
    floor, square, bits = call("floor", y), x, abs(y)
    power = where(_is_odd(bits), x, 1)
    for _ in range(POWER_BITS - 1):
        square, bits = square * square, call("floor", bits * 0.5)
        power = power * where(_is_odd(bits), square, 1)

    def general() -> Value:
        size = where(abs(x).equals(1), 1, _exp(y * _log(abs(x))))
        signed = where(floor.equals(y) & _is_odd(y), _signed(size, x), size)
        return where((x < 0) & (x > -inf) & (floor < y), nan, signed)

    is_long = (floor < y) | (abs(y) > (1 << POWER_BITS) - 1)
    result = only_if(is_long, general, where(y < 0, 1 / power, power))
    return where(y.equals(y) | x.equals(1), result, nan)


@cache
def _half_pi() -> Fraction:
    """To 1,200 bits, by Machin's formula."""
    one = 1 << 1250

    def arccot(x: int) -> int:
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in range(280))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


def _within_a_turn(x: Value) -> Value:
    """x less a multiple of 2 pi, however large x is."""
    digits = int((1 << PIECE_BITS * PIECES) / (4 * _half_pi()))
    # Both sides are scaled, so that the last pieces do not underflow.
    small = x * 2.0**-100
    fraction, exponent = frexp(small)
    high = ldexp(call("floor", fraction * 2.0**PIECE_BITS), exponent - PIECE_BITS)
    halves, turns = (high, small - high), x * 0
    for number in range(1, PIECES + 1):
        bits = digits >> PIECE_BITS * (PIECES - number) & (1 << PIECE_BITS) - 1
        for half in halves:
            product = half * math.ldexp(bits, 100 - PIECE_BITS * number)
            turns = turns + (product - call("rint", product))
    return (turns - call("rint", turns)) * math.tau


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    near = only_if(abs(x) > 2.0**40, lambda: _within_a_turn(x), x)
    n, r, rest = call("rint", near * (2 / math.pi)), near, _half_pi()
    for _ in range(3):
        r, rest = call("fma", n, -float(rest), r), rest - Fraction(float(rest))
    r = where(n.equals(0), near, r)
    sine, cosine = (
        _series([(-1) ** i / math.factorial(2 * i + first) for i in range(9)], r * r)
        for first in (1, 0)
    )
    sine, sign = r * sine, where(_is_odd(call("floor", n * 0.5)), -1, 1)
    return where(_is_odd(n), cosine, sine) * sign, where(_is_odd(n), -sine, cosine) * sign


def _atan2(y: Value, x: Value) -> Value:
    up, out = abs(y), abs(x)
    is_steep = up > out
    ratio = where(is_steep, out, up) / where(is_steep, up, out)
    t = ratio = where(up.equals(out), where(up > 0, 1, 0), ratio)
    for _ in range(2):  # halve the angle
        t = t / (call("sqrt", t * t + 1) + 1)
    angle = t * _series([4 * (-1) ** n / (2 * n + 1) for n in range(12)], t * t)
    angle = where(ratio < 2.0**-30, ratio, angle)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return _signed(where(_signed(1, x) < 0, math.pi - angle, angle), y)


def _other_side(x: Value) -> Value:
    return call("sqrt", (1 - x) * (1 + x))


def _cosh(x: Value) -> Value:
    half = _scaled_exp(abs(x), -1)
    return half + 0.25 / half


def _sinh(x: Value) -> Value:
    t = _expm1(abs(x))
    return _signed(only_if(abs(x) > 20, lambda: _cosh(x), (t + t / (t + 1)) * 0.5), x)


def _tanh(x: Value) -> Value:
    t = _expm1(abs(x) * -2)
    return _signed(t / (t + 2), x)


def _area(size: Value, less_one: Value) -> Value:
    """ln(size + sqrt(size^2 +- 1)), given that sum less one, which may have overflowed."""
    is_large = size > 2.0**28
    return _log1p(where(is_large, size - 1, less_one)) + where(is_large, math.log(2), 0)


def _erf(x: Value) -> Value:
    """The series whose terms are all positive, in x^2 / 32 so that no coefficient underflows."""
    terms = [64**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(110)]
    square = x * x
    near = x * _series(terms, square * (1 / 32)) * _exp(-square) * (2 / math.sqrt(math.pi))
    return where(abs(x) > 5.8, _signed(1, x), near)


def _hypot(x: Value, y: Value) -> Value:
    size = abs(x) + abs(y)
    by = where(size > 2.0**500, 2.0**-600, where(size < 2.0**-500, 2.0**600, 1))
    a, b = x * by, y * by
    return where(abs(x).equals(inf) | abs(y).equals(inf), inf, call("sqrt", a * a + b * b) / by)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "exp2": lambda x: _pow(x.constant(2), x),
    "exp10": lambda x: _pow(x.constant(10), x),
    "log": _log,
    "log2": lambda x: _logarithm(x, lambda n, rest: rest * (1 / math.log(2)) + n),
    "log10": lambda x: _log(x) / math.log(10),
    "log1p": _log1p,
    "pow": _pow,
    "sin": lambda x: _sine_and_cosine(x)[0],
    "cos": lambda x: _sine_and_cosine(x)[1],
    "tan": lambda x: reduce(Value.__truediv__, _sine_and_cosine(x)),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atan": lambda x: _atan2(x, x.constant(1)),
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": lambda x: _signed(_area(abs(x), abs(x) + x * x / (call("sqrt", x * x + 1) + 1)), x),
    "acosh": lambda x: where(x < 1, nan, _area(x, x - 1 + call("sqrt", (x - 1) * (x + 1)))),
    "atanh": lambda x: _signed(_log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x),
    "erf": _erf,
    "hypot": _hypot,
}
