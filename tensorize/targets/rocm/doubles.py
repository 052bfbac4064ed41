"""The C library's functions of float64, from series. Each takes variables, and may repeat them."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce
from operator import add

from tvm import tirx

from tensorize.graph.expressions import Expr, cast, constant, shared
from tensorize.targets.rocm.dialect import intrinsic

# ln 2 in two parts; the first has so few bits that its multiples are exact.
LN2_HIGH, LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Whole exponents below 2 to this power are multiplied out, which is exact where it can be.
POWER_BITS = 6
select = tirx.Select


def with_each(values: Sequence[Expr], use: Callable[..., Expr]) -> Expr:
    """`use(*values)`, with each value computed once."""
    if not values:
        return use()
    return shared(values[0], lambda first: with_each(values[1:], lambda *rest: use(first, *rest)))


def _d(value: float) -> Expr:
    return constant(float(value), "float64")


def _i(value: int) -> Expr:
    return constant(value, "int64")


def _fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return intrinsic("float64", "fma", a, b, c)


def _signed(size: Expr, like: Expr) -> Expr:
    return intrinsic("float64", "copysign", size, like)


def _is(x: Expr, value: float) -> Expr:
    return tirx.EQ(x, _d(value))


def _is_negative(x: Expr) -> Expr:
    return tirx.reinterpret("int64", x) < _i(0)


def _series(coefficients: Sequence[float], x: Expr) -> Expr:
    terms = [_d(c) for c in reversed(coefficients)]
    return shared(x, lambda x: reduce(lambda total, term: _fma(total, x, term), terms))


def _of(function: Callable[..., Expr], *values: Expr) -> Expr:
    return with_each(values, function)


def _small_expm1(x: Expr) -> Expr:
    return x * _series([1 / math.factorial(n) for n in range(1, 15)], x)


def _exp(x: Expr, doublings: int = 0) -> Expr:
    """The power of two comes in two halves, so that the ends of the range are reached."""

    def scaled(n: Expr) -> Expr:
        whole = cast("int64", cast("int32", n)) + doublings
        low, high = (
            tirx.reinterpret("float64", (half + 1023) << _i(52))
            for half in (whole >> _i(1), whole - (whole >> _i(1)))
        )
        rest = _fma(n, _d(-LN2_LOW), _fma(n, _d(-LN2_HIGH), x))
        return (_of(_small_expm1, rest) + _d(1)) * low * high

    beyond = select(x > _d(0), _d(math.inf), select(x < _d(0), _d(0), x))
    inside = _of(scaled, tirx.nearbyint(x * _d(1 / math.log(2))))
    return tirx.if_then_else(tirx.abs(x) < _d(800), inside, beyond)


def _expm1(x: Expr) -> Expr:
    return tirx.if_then_else(tirx.abs(x) < _d(0.35), _small_expm1(x), _exp(x) - _d(1))


def _logarithm(x: Expr, join: Callable[[Expr, Expr], Expr]) -> Expr:
    """`join(n, ln m)`, for x = 2^n m with m within a factor of sqrt 2 of 1."""
    tiny = x < _d(2**-1022)

    def near_one(m: Expr) -> Expr:
        odd = [2 / n for n in range(1, 24, 2)]
        return shared((m - _d(1)) / (m + _d(1)), lambda s: s * _series(odd, s * s))

    def split(bits: Expr) -> Expr:
        n = (bits - _i(0x3FE6A09E667F3BCD)) >> _i(52)
        rest = _of(near_one, tirx.reinterpret("float64", bits - (n << _i(52))))
        return _of(join, cast("float64", cast("int32", n)) - select(tiny, _d(54), _d(0)), rest)

    finite = _of(split, tirx.reinterpret("int64", select(tiny, x * _d(2**54), x)))
    edge = select(_is(x, 0), _d(-math.inf), _d(math.nan))
    return select(x > _d(0), select(x < _d(math.inf), finite, x), edge)


def _log(x: Expr) -> Expr:
    return _logarithm(x, lambda n, rest: _fma(n, _d(LN2_HIGH), _fma(n, _d(LN2_LOW), rest)))


def _log1p(x: Expr) -> Expr:
    """The quotient makes up for the rounding of the sum."""

    def corrected(u: Expr) -> Expr:
        return select(tirx.Or(_is(u, 1), _is(u, math.inf)), x, _log(u) * (x / (u - _d(1))))

    return _of(corrected, x + _d(1))


def _pow(x: Expr, y: Expr) -> Expr:
    size, is_whole = tirx.abs(x), tirx.EQ(tirx.floor(y), y)
    is_odd = tirx.And(is_whole, tirx.floor(y * _d(0.5)) < y * _d(0.5))

    def multiplied(square: Expr, bit: int = 0) -> Expr:
        factor = select((cast("int32", tirx.abs(y)) & (1 << bit)) > 0, square, _d(1))
        if bit + 1 == POWER_BITS:
            return factor
        return factor * shared(square * square, lambda s: multiplied(s, bit + 1))

    exact = shared(multiplied(x), lambda power: select(y < _d(0), _d(1) / power, power))
    general = select(_is(size, 1), _d(1), _of(_exp, y * _of(_log, size)))
    general = general * select(tirx.And(is_odd, _is_negative(x)), _d(-1), _d(1))
    is_complex = tirx.And(tirx.And(x < _d(0), x > _d(-math.inf)), tirx.Not(is_whole))
    is_short = tirx.And(is_whole, tirx.abs(y) < _d(1 << POWER_BITS))
    return tirx.if_then_else(is_short, exact, select(is_complex, _d(math.nan), general))


@cache
def _half_pi() -> Fraction:
    """To 1,200 bits, by Machin's formula."""
    one = 1 << 1250

    def arccot(x: int) -> int:
        return sum((-1) ** n * (one // x ** (2 * n + 1) // (2 * n + 1)) for n in range(280))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


def _quarter_turns(x: Expr) -> Expr:
    """x / (pi / 2), less a multiple of 4. Every product is exact, however large x is."""
    digits = int((1 << 26 * 42) / _half_pi())
    # Both sides are scaled, so that the last pieces do not underflow.
    pieces = [math.ldexp(digits >> 26 * (41 - i) & (1 << 26) - 1, 72 - 26 * i) for i in range(42)]

    def fraction(turns: Expr) -> Expr:
        return turns - tirx.nearbyint(turns)

    def parts(whole: Expr, high: Expr) -> Expr:
        products = (half * _d(piece) for piece in pieces for half in (high, whole - high))
        return reduce(lambda total, p: _of(fraction, total + _of(fraction, p)), products, _d(0))

    def halves(whole: Expr) -> Expr:
        high = tirx.reinterpret("float64", tirx.reinterpret("int64", whole) & _i(-1 << 27))
        return _of(parts, whole, high)

    return _of(halves, x * _d(2**-100)) * _d(4)


def _circular(x: Expr, use: Callable[[Expr, Expr, Expr], Expr]) -> Expr:
    """`use(quadrant, sin r, cos r)`, where r is what is left of x in its quadrant."""
    is_small = tirx.abs(x) < _d(2**30)
    high = float(_half_pi())
    middle = float(_half_pi() - Fraction(high))
    low = float(_half_pi() - Fraction(high) - Fraction(middle))

    def of_rest(n: Expr, r: Expr) -> Expr:
        sine, cosine = (
            _series([(-1) ** i / math.factorial(2 * i + first) for i in range(9)], r * r)
            for first in (1, 0)
        )
        return _of(use, cast("int32", n), r * sine, cosine)

    def of_turns(turns: Expr) -> Expr:
        n = select(tirx.EQ(turns, turns), tirx.nearbyint(turns), _d(0))
        near = reduce(lambda r, part: _fma(n, _d(-part), r), (high, middle, low), x)
        return _of(of_rest, n, select(is_small, select(_is(n, 0), x, near), (turns - n) * _d(high)))

    return _of(of_turns, tirx.if_then_else(is_small, x * _d(1 / high), _quarter_turns(x)))


def _sine_in(quadrant: Expr, sine: Expr, cosine: Expr) -> Expr:
    return select((quadrant & 1) > 0, cosine, sine) * select((quadrant & 2) > 0, _d(-1), _d(1))


def _atan2(y: Expr, x: Expr) -> Expr:
    def halved(t: Expr) -> Expr:
        return t / (tirx.sqrt(_fma(t, t, _d(1))) + _d(1))

    def of_ratio(t: Expr) -> Expr:
        odd = [4 * (-1) ** n / (2 * n + 1) for n in range(12)]
        angle = shared(_of(halved, halved(t)), lambda s: s * _series(odd, s * s))
        return select(t < _d(2**-30), t, angle)

    def of_sizes(up: Expr, out: Expr) -> Expr:
        equal = select(_is(up, 0), up, _d(1))
        ratio = select(tirx.EQ(up, out), equal, select(up > out, out / up, up / out))
        angle = shared(_of(of_ratio, ratio), lambda a: select(up > out, _d(math.pi / 2) - a, a))
        return shared(angle, lambda a: select(_is_negative(x), _d(math.pi) - a, a))

    return _signed(_of(of_sizes, tirx.abs(y), tirx.abs(x)), y)


def _other_side(x: Expr) -> Expr:
    return tirx.sqrt((_d(1) - x) * (_d(1) + x))


def _cosh(x: Expr) -> Expr:
    return shared(_of(lambda s: _exp(s, -1), tirx.abs(x)), lambda half: half + _d(0.25) / half)


def _sinh(x: Expr) -> Expr:
    near = shared(_of(_expm1, tirx.abs(x)), lambda t: (t + t / (t + _d(1))) * _d(0.5))
    return _signed(tirx.if_then_else(tirx.abs(x) > _d(20), _cosh(x), near), x)


def _tanh(x: Expr) -> Expr:
    return _signed(shared(_of(_expm1, tirx.abs(x) * _d(-2)), lambda t: t / (t + _d(2))), x)


def _area(size: Expr, less_one: Expr) -> Expr:
    """ln(size + sqrt(size^2 +- 1)), given that sum less one."""
    is_large = size > _d(2**28)
    return _of(_log1p, select(is_large, size, less_one)) + select(
        is_large, _d(math.log(2)) - _d(1) / size, _d(0)
    )


def _asinh(x: Expr) -> Expr:
    size = tirx.abs(x)
    return _signed(_area(size, size + x * x / (tirx.sqrt(_fma(x, x, _d(1))) + _d(1))), x)


def _acosh(x: Expr) -> Expr:
    area = _area(x, x - _d(1) + tirx.sqrt((x - _d(1)) * (x + _d(1))))
    return select(x < _d(1), _d(math.nan), area)


def _atanh(x: Expr) -> Expr:
    return _signed(_of(_log1p, tirx.abs(x) * _d(2) / (_d(1) - tirx.abs(x))) * _d(0.5), x)


def _erf(x: Expr) -> Expr:
    """The series whose terms are all positive, in x^2 / 32 so that no coefficient underflows."""
    terms = [64**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(110)]

    def of_square(square: Expr) -> Expr:
        return x * _series(terms, square * _d(1 / 32)) * _of(_exp, _d(0) - square)

    near = _of(of_square, x * x) * _d(2 / math.sqrt(math.pi))
    return select(tirx.abs(x) > _d(5.8), _signed(_d(1), x), near)


def _hypot(x: Expr, y: Expr) -> Expr:
    def scaled(by: Expr) -> Expr:
        return tirx.sqrt(reduce(add, (shared(v * by, lambda v: v * v) for v in (x, y)))) / by

    size = tirx.abs(x) + tirx.abs(y)
    by = select(size > _d(2**500), _d(2**-600), select(size < _d(2**-500), _d(2**600), _d(1)))
    is_infinite = tirx.Or(*(_is(tirx.abs(v), math.inf) for v in (x, y)))
    return select(is_infinite, _d(math.inf), _of(scaled, by))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": lambda x: _of(_pow, _d(2), x),
    "exp10": lambda x: _of(_pow, _d(10), x),
    "log": _log,
    "log2": lambda x: _logarithm(x, lambda n, rest: _fma(rest, _d(1 / math.log(2)), n)),
    "log10": lambda x: _log(x) / _d(math.log(10)),
    "log1p": _log1p,
    "pow": _pow,
    "sin": lambda x: _circular(x, _sine_in),
    "cos": lambda x: _circular(x, lambda n, sine, cosine: _sine_in(n + 1, sine, cosine)),
    "tan": lambda x: _circular(x, lambda n, s, c: select((n & 1) > 0, c / s * _d(-1), s / c)),
    "asin": lambda x: _of(_atan2, x, _other_side(x)),
    "acos": lambda x: _of(_atan2, _other_side(x), x),
    "atan": lambda x: _atan2(x, _d(1)),
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erf": _erf,
    "hypot": _hypot,
}
