"""Mathematical functions as code that vectorises.

TVM calls libm lane by lane for `exp`, `erf`, `tanh`, `log` and `sin`, which takes longer than
the matrix product before them. The float32 forms here are within a few units in the last place;
fitted coefficients are minimax fits of the relative error. Other functions go to libm.
"""

import functools
import math
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.ir import Call

from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Expr,
    call_name,
    cast,
    constant,
    dtype_of,
    is_float,
    rewrite,
    shared,
)
from tensorize.tir.functions import polynomial
from tensorize.workarounds.nan import keep_nan

EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.0013814558)
# 1 - (1 + |x| P(|x|))^8, up to the point where that is 1 in float32.
ERF = (
    *(-0.14104739, -0.06963037, -0.0020890413, 0.0065892623),
    *(0.00018650023, -0.00051284063, 8.8873676e-05, -4.8005304e-06),
)
ERF_END = 4.0
# x * P(x^2) / Q(x^2), up to the point where the function is 1 in float32.
TANH = (
    (1.0, 0.13381028, 0.003495591, 2.0609126e-05, 1.3354717e-08),
    (1.0, 0.46714345, 0.025876993, 0.00032856394, 7.776582e-07),
    9.0,
)
# ln 2 in two parts; the first has so few bits that its multiples are exact.
LN2_HIGH = 0.693359375
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this leaves a float's nearest integer in its lowest bits.
ROUNDER = 1.5 * 2**23
# 1 / 2 pi, in parts of 29 bits, whose products with any float32 are exact in float64.
_TURN = 0x145F306DC9C882A53F84EAFA3EA69BB81B6C52B3278872083FC
TURN_PARTS = [(_TURN >> 203 - n) % 2**29 * 2.0**-n for n in range(29, 204, 29)]
SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
LIBM = """exp exp2 exp10 log log2 log10 erf sin cos tan sinh cosh tanh asin acos atan asinh
    acosh atanh atan2 hypot pow fmod nextafter""".split()  # noqa: SIM905


def _i(value: int) -> Expr:
    return constant(value, "int32")


def _bits(value: Expr) -> Expr:
    return tirx.reinterpret("int32", value)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.Max(f32(low), tirx.Min(f32(high), x))  # in this order, a NaN passes


def _exp(x: Expr) -> Expr:
    """2^n * exp(r). The power comes in two halves, so that the ends of the range are reached."""

    def scaled(x: Expr, shifted: Expr) -> Expr:
        n, whole = tirx.Sub(shifted, f32(ROUNDER)), _bits(shifted) - _i(0x4B400000)
        r = tirx.Add(tirx.Mul(n, f32(-LN2_LOW)), tirx.Add(tirx.Mul(n, f32(-LN2_HIGH)), x))
        low, high = (
            tirx.reinterpret("float32", (half + _i(127)) << _i(23))
            for half in (whole >> _i(1), whole - (whole >> _i(1)))
        )
        # A masked score must give 0 without an underflow, which many chips take slowly.
        high = tirx.Select(x > f32(-104), high, f32(0))
        return shared(r, lambda r: polynomial(EXP, r)) * low * high

    def reduced(x: Expr) -> Expr:
        return shared(tirx.Add(x * f32(math.log2(math.e)), f32(ROUNDER)), lambda s: scaled(x, s))

    return shared(_clamp(x, -104, 89), reduced)


def _saturating(above: Sequence[float], below: Sequence[float], end: float) -> Callable[..., Expr]:
    def ratio(x: Expr) -> Expr:
        return shared(x * x, lambda t: tirx.Div(x * polynomial(above, t), polynomial(below, t)))

    return lambda x: _clamp(shared(_clamp(x, -end, end), ratio), -1, 1)


def _erf(x: Expr) -> Expr:
    """Squares are taken of 1 + u without forming it, which keeps the last digits at both ends."""

    def size_bits(value: Expr) -> Expr:
        return _bits(value) & _i(0x7FFFFFFF)

    def of(x: Expr) -> Expr:
        size = tirx.Min(f32(ERF_END), tirx.reinterpret("float32", size_bits(x)))
        u = shared(size, lambda t: t * polynomial(ERF, t))
        for _ in range(3):
            u = shared(u, lambda u: tirx.Add(u * u, u + u))
        return tirx.reinterpret("float32", size_bits(u) | (_bits(x) & _i(-(1 << 31))))

    if isinstance(x, tirx.Div) and isinstance(x.b, tirx.FloatImm) and 2**-8 < x.b.value < 2**8:
        x = x.a * f32(1 / x.b.value)  # as in GELU; the product errs by less than the fit does
    return shared(x, of)


def _log(x: Expr) -> Expr:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), for x = 2^n m with m within a factor of sqrt 2 of 1."""

    def series(m: Expr) -> Expr:
        odd = [2 / n for n in range(1, 11, 2)]
        return shared((m - f32(1)) / (m + f32(1)), lambda s: s * polynomial(odd, s * s))

    def whole_range(x: Expr) -> Expr:
        tiny = x < f32(2**-126)

        def split(bits: Expr) -> Expr:
            n = (bits - _i(0x3F3504F3)) >> _i(23)
            power = cast("float32", n - tirx.Select(tiny, _i(23), _i(0)))
            rest = shared(tirx.reinterpret("float32", bits - (n << _i(23))), series)
            return power * f32(LN2_HIGH) + (power * f32(LN2_LOW) + rest)

        finite = shared(_bits(tirx.Select(tiny, x * f32(2**23), x)), split)
        edge = tirx.Select(tirx.EQ(x, f32(0)), f32(-math.inf), f32(math.nan))
        return tirx.Select(x > f32(0), tirx.Select(x < f32(math.inf), finite, x), edge)

    return shared(x, whole_range)


def _sine(x: Expr, lead: float = 0) -> Expr:
    """Of x and `lead` turns more. Whole turns are dropped exactly, however large x is."""

    def wide(number: float) -> Expr:
        return constant(number, "float64")

    def nearest(value: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin("float64", "llvm.nearbyint", value)

    def turns(x: Expr) -> Expr:
        parts = [shared(x * wide(part), lambda t: t - nearest(t)) for part in TURN_PARTS]
        return functools.reduce(tirx.Add, [wide(lead), *parts] if lead else parts)

    def folded(turns: Expr) -> Expr:
        def of(halves: Expr) -> Expr:
            angle = cast("float32", (turns - halves * wide(0.5)) * wide(2 * math.pi))
            sine = _clamp(shared(angle, lambda r: r * polynomial(SINE, r * r)), -1, 1)
            # Its sign is the parity of the half turns.
            parity = _bits(cast("float32", halves) + f32(ROUNDER)) << _i(31)
            return tirx.reinterpret("float32", _bits(sine) ^ parity)

        return shared(nearest(turns + turns), of)

    def whole(x: Expr) -> Expr:
        value = shared(shared(cast("float64", x), turns), folded)
        return value if lead else tirx.Select(tirx.EQ(x, f32(0)), x, value)

    return shared(x, whole)


VECTORISED: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "erf": _erf,
    "tanh": _saturating(*TANH),
    "log": _log,
    "sin": _sine,
    "cos": functools.partial(_sine, lead=0.25),
}


def _lower_call(call: Expr) -> Expr:
    name, arguments, dtype = call_name(call), list(call.args), dtype_of(call)
    if name == "nearbyint":  # TVM would take the whole statement lane by lane
        return tirx.call_llvm_pure_intrin(dtype, "llvm.nearbyint", arguments[0])
    if name == "round":
        return tirx.nearbyint(arguments[0])
    if name not in LIBM or not is_float(dtype):
        return call
    if dtype == "float32" and name in VECTORISED:
        return VECTORISED[name](*arguments)
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *arguments)


def _round_as_converted(value: Expr) -> Expr:
    """One instruction rounds and converts, and LLVM does not join the two."""
    types = dtype_of(value.value), dtype_of(value)
    if types == ("float32", "int32") and call_name(value.value) == "nearbyint":
        return tirx.call_llvm_pure_intrin("int32", "llvm.lrint", value.value.args[0])
    return value


def lower_functions(value: Expr) -> Expr:
    value = rewrite(value, tirx.Cast, _round_as_converted)
    return rewrite(keep_nan(value), Call, _lower_call)
