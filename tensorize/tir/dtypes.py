"""Which types hold which values, and conversions that skip what cancels."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx

from tensorize.tir.expressions import (
    Expr,
    as_choice,
    cast,
    collect,
    conjuncts,
    constant,
    dtype_of,
    is_float,
    is_zero,
    rebuild,
)


def is_narrow_float(dtype: str) -> bool:
    return is_float(dtype) and dtype not in ("float32", "float64")


def is_quantised(dtype: str) -> bool:
    return dtype != "bool" and np.dtype(dtype).itemsize == 1


def computing_type(dtype: str) -> str:
    return "float32" if is_narrow_float(dtype) else dtype


def f32(value: float | np.floating) -> Expr:
    return constant(float(np.float32(value)), "float32")


def literal(value: np.generic | np.ndarray, dtype: str) -> Expr:
    """An array's one element. A narrow float is written as a float32 that is rounded."""
    return cast(dtype, constant(value.item(), computing_type(dtype)))


def _has_infinity(dtype: str) -> bool:
    return bool(np.isinf(np.float32(np.inf).astype(dtype).astype(np.float32)))


@functools.cache
def holds(wide: str, narrow: str) -> bool:
    """Whether every value of `narrow` is exactly a value of `wide`."""
    if wide == narrow or narrow == "bool":
        return True
    if wide == "tf32":
        return holds("float16", narrow) or holds("bfloat16", narrow)
    if wide == "bool" or (is_float(narrow) and not is_float(wide)):
        return False
    if is_float(narrow):
        big, small = ml_dtypes.finfo(np.dtype(wide)), ml_dtypes.finfo(np.dtype(narrow))
        return bool(
            big.nmant >= small.nmant
            and float(big.max) >= float(small.max)
            and float(big.smallest_subnormal) <= float(small.smallest_subnormal)
            and (_has_infinity(wide) or not _has_infinity(narrow))
        )
    values = ml_dtypes.iinfo(np.dtype(narrow))
    if is_float(wide):
        return bool(
            max(-values.min, values.max) <= 2 ** (ml_dtypes.finfo(np.dtype(wide)).nmant + 1)
        )
    limits = ml_dtypes.iinfo(np.dtype(wide))
    return bool(limits.min <= values.min and values.max <= limits.max)


def exact_type(value: Expr) -> str:
    """The narrowest type that a value is known to fit, seen through casts and zero padding."""
    if isinstance(value, tirx.Cast):
        inner = exact_type(value.value)
        return inner if holds(dtype_of(value), inner) else dtype_of(value)
    if choice := as_choice(value):
        kinds = {exact_type(branch) for branch in choice[1:] if not is_zero(branch)}
        if len(kinds) == 1:
            return kinds.pop()
    return dtype_of(value)


def unpadded(value: Expr) -> tuple[Expr, list[Expr]]:
    """What lies under a value's zero padding, and the conditions without which it is zero."""
    conditions: list[Expr] = []
    while (choice := as_choice(value)) and any(map(is_zero, choice[1:])):
        test, then, otherwise = choice
        conditions += conjuncts(test) if is_zero(otherwise) else [tirx.Not(test)]
        value = then if is_zero(otherwise) else otherwise
    return value, conditions


def converted(value: Expr, dtype: str) -> Expr:
    """`value` as `dtype`, with the conversion moved under zero padding and onto the source."""
    if is_zero(value):
        return constant(0, dtype)
    if isinstance(value, tirx.Cast):
        source = exact_type(value.value)
        # From an integer, a detour through a float would change how the result wraps.
        same_path = is_float(source) == is_float(dtype_of(value)) or holds(dtype, source)
        if holds(dtype_of(value), source) and same_path:
            return converted(value.value, dtype)
    if (choice := as_choice(value)) and any(map(is_zero, choice[1:])):
        return rebuild(value, [choice[0], *(converted(branch, dtype) for branch in choice[1:])])
    return cast(dtype, value)


def types_in(node: Any) -> set[str]:
    """The element type of every value in it."""
    types = {str(x.ty.dtype) for x in collect(node, tvm.ir.Expr) if hasattr(x.ty, "dtype")}
    return {dtype.partition("x")[0] for dtype in types}
