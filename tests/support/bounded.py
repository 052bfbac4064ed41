"""Arithmetic in float64 that also says how far a right answer in a narrower type may be from it."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

# A sum may be off by one rounding of the sum of its terms' sizes for every four terms, within
# these limits, since equal terms all round one way. A function, by so many of its result.
SUM_ROUNDINGS, FUNCTION_ROUNDINGS = (64, 256), 16
SINGLE = np.finfo("float32")


@dataclass(frozen=True)
class Bounded:
    """Each element is within `reach` of `middle`. An infinite reach says that nothing is known."""

    middle: np.ndarray
    reach: np.ndarray
    dtype: str

    @staticmethod
    def exactly(array):
        array = np.asarray(array)
        middle = array.astype("float64") if "float" in array.dtype.name else array
        return Bounded(middle, np.zeros(array.shape), array.dtype.name)

    @property
    def shape(self):
        return self.middle.shape

    @property
    def is_float(self):
        return "float" in self.dtype

    def moved(self, move):
        return Bounded(move(self.middle), move(self.reach), self.dtype)

    def widened(self):
        return Bounded(self.middle, self.reach, "float32")

    def faults_in(self, got):
        if not self.is_float:
            return (got != self.middle) & (self.reach == 0)
        got = got.astype("float64")
        is_same = (got == self.middle) | (np.isnan(got) & np.isnan(self.middle))
        return ~(is_same | (abs(got - self.middle) <= self.reach) | np.isinf(self.reach))


def rounded(middle, reach, dtype, roundings=1, overflows=False):
    """Unless it `overflows`, a value too large for the type may be used before it is rounded."""
    limits, middle = ml_dtypes.finfo(dtype), np.asarray(middle, "float64")
    size, most = abs(middle), float(limits.max)
    error = size * (roundings * float(SINGLE.eps) + float(limits.eps) * (dtype != "float32"))
    least = max(float(SINGLE.tiny), float(limits.smallest_subnormal))
    is_finite, reach = np.isfinite(middle), np.where(np.isnan(reach), np.inf, reach)
    reach = np.where(is_finite, reach + error + least * (middle != 0), np.where(reach, np.inf, 0))
    is_over = is_finite & (size - reach > most) & overflows
    is_unknown = is_finite & (size + reach > most) & ~is_over
    reach = np.where(is_over, 0, np.where(is_unknown, np.inf, reach))
    return Bounded(np.where(is_over, middle * np.inf, middle), reach, dtype)


def _spread(function, *operands):
    """Its value at the middles, and the furthest that it gets from there at the corners."""
    middle = function(*(x.middle for x in operands))
    reach = np.zeros(np.shape(middle))
    for signs in np.ndindex(*[2] * len(operands)):
        pairs = zip(operands, signs, strict=True)
        corner = function(*(x.middle + x.reach * (2 * sign - 1) for x, sign in pairs))
        is_same = (corner == middle) | (np.isnan(corner) & np.isnan(middle))
        gap = np.where(is_same, 0, abs(1.0 * corner - middle))
        reach = np.maximum(reach, np.where(np.isnan(gap), np.inf, gap))
    for x in operands:
        reach = np.where(np.isinf(x.reach), np.inf, reach)
    return middle, reach


def _unless(condition, x):
    return Bounded(x.middle, np.where(condition, np.inf, x.reach), x.dtype)


def function_of(function, x, roundings=FUNCTION_ROUNDINGS, is_monotonic=True):
    middle, reach = _spread(function, x)
    if not is_monotonic:  # its slope is under 2
        reach = np.where(np.isinf(reach), np.inf, 2 * x.reach)
    if not roundings:
        return Bounded(middle, reach, x.dtype)
    return rounded(middle, reach, x.dtype, roundings, overflows=True)


def arithmetic(function, a, b, is_exact=False):
    if not a.is_float:
        return Bounded(np.asarray(function(a.middle, b.middle)), a.reach + b.reach, a.dtype)
    middle, reach = _spread(function, a, b)
    result = Bounded(middle, reach, a.dtype) if is_exact else rounded(middle, reach, a.dtype)
    if function is np.multiply:  # a 0 within reach of one makes NaN of the other's infinity
        for x, y in (a, b), (b, a):
            result = _unless(
                np.isinf(x.middle) & (abs(y.middle) <= y.reach) & (y.reach > 0), result
            )
    return result


def quotient(a, b, knows_zeros=False):
    """A computed zero may have either sign."""
    is_doubtful = (abs(b.middle) <= b.reach) & ((b.reach > 0) | (not knows_zeros))
    return _unless(is_doubtful, arithmetic(np.divide, a, b))


def compared(function, a, b):
    is_near = ~(abs(1.0 * a.middle - b.middle) > a.reach + b.reach) & (a.reach + b.reach > 0)
    is_near &= np.isfinite(a.middle) & np.isfinite(b.middle) | np.isinf(a.reach + b.reach)
    return Bounded(np.asarray(function(a.middle, b.middle)), np.where(is_near, np.inf, 0), "bool")


def chosen(condition, a, b):
    middle, reach = (
        np.where(condition.middle, *x) for x in ((a.middle, b.middle), (a.reach, b.reach))
    )
    return Bounded(middle, reach + condition.reach, a.dtype)


def converted(x, dtype):
    if "float" in dtype:
        return rounded(x.middle, x.reach, dtype, overflows=True)
    if not x.is_float:
        return Bounded(x.middle.astype(dtype), x.reach, dtype)
    whole, reach = _spread(np.trunc, x)
    limits = np.iinfo(dtype)
    is_defined = (whole > limits.min) & (whole < limits.max) & (reach == 0)
    return Bounded(
        np.where(is_defined, whole, 0).astype(dtype), np.where(is_defined, 0, np.inf), dtype
    )


def summed(add, *factors):
    """`add` sums the products of its arguments' elements."""
    dtype = factors[0].dtype
    unknowns = [
        add(*(np.isinf(y.reach) * 1.0 if y is x else np.ones(y.shape) for y in factors))
        for x in factors
    ]
    if not factors[0].is_float:
        total = np.asarray(add(*(x.middle for x in factors))).astype(dtype)
        return Bounded(total, np.where(sum(unknowns), np.inf, 0), dtype)

    def finite(x):
        return np.where(np.isfinite(x), abs(x), 0)

    sizes = add(*(finite(x.middle) for x in factors))
    most = add(*(finite(x.middle) + finite(x.reach) for x in factors))
    middle = add(*(x.middle for x in factors))
    terms = add(*((x.middle != 0) * 1.0 for x in factors))
    reach = most - sizes + most * np.clip(terms / 4, *SUM_ROUNDINGS) * float(SINGLE.eps)
    reach += terms * float(SINGLE.tiny)
    result = rounded(middle, np.where(np.isfinite(middle), reach, 0), dtype)
    is_doubtful = (sum(unknowns) > 0) | (most > float(SINGLE.max) / 2)
    for x, y in (factors, factors[::-1]) if len(factors) > 1 else ():
        parts = np.isinf(x.middle) * 1.0, ((abs(y.middle) <= y.reach) & (y.reach > 0)) * 1.0
        is_doubtful |= add(*(parts if x is factors[0] else parts[::-1])) > 0
    return _unless(is_doubtful, result)


def extreme(reduce, x):
    """`reduce` takes the largest or the least along some axes."""
    if not x.is_float:
        doubts = np.maximum(reduce(x.reach), -reduce(-x.reach))
        return Bounded(np.asarray(reduce(x.middle)), doubts, x.dtype)
    middle = reduce(x.middle)
    ends = (reduce(x.middle + sign * np.where(np.isinf(x.reach), 0, x.reach)) for sign in (-1, 1))
    reach = np.max([np.where(np.isfinite(middle), abs(end - middle), 0) for end in ends], 0)
    doubts = np.maximum(reduce(x.reach), -reduce(-x.reach))
    return Bounded(np.asarray(middle), np.where(np.isinf(doubts), np.inf, reach), x.dtype)


def softmax(x, axis):
    wide = x.widened()
    below = arithmetic(np.subtract, wide, extreme(lambda y: y.max(axis, keepdims=True), wide))
    shares = function_of(np.exp, below)
    return converted(
        quotient(shares, summed(lambda y: y.sum(axis, keepdims=True), shares)), x.dtype
    )


def mean(x, axes):
    count = np.prod([x.shape[axis] for axis in axes], dtype="float32")
    total = summed(lambda y: y.sum(tuple(axes), keepdims=True), x.widened())
    return converted(arithmetic(np.divide, total, Bounded.exactly(count)), x.dtype)
