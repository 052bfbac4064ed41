"""Conversions of 8-bit floats as integer arithmetic, with NumPy's results on every chip.

A chip's own conversions saturate, and most chips have none.
"""

from typing import Any

import ml_dtypes
import numpy as np
from tvm import tirx
from tvm.ir import Call

from tensorize.support.errors import TensorizeError
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Expr,
    as_choice,
    call_name,
    cast,
    constant,
    dtype_of,
    rebuild,
    rewrite,
    shared,
)

SIGN = 0x80


def is_float8(value: Any) -> bool:
    return str(getattr(value.ty, "dtype", "")).startswith("float8")


def without_float8(body: Any) -> Any:
    """Rewrite each use of an 8-bit float, which is a cast or a reinterpretation."""

    def use(node: Expr) -> Expr:
        if isinstance(node, tirx.Cast) and is_float8(node.value) and not is_float8(node):
            return cast(dtype_of(node), _widened(node.value))
        if call_name(node) == "reinterpret" and is_float8(node.args[0]):
            return cast(dtype_of(node), _bits(node.args[0]))
        return node

    return rewrite(body, (tirx.Cast, Call), use)


def _widened(value: Expr) -> Expr:
    return shared(cast("uint32", _bits(value)), _Format(dtype_of(value)).decode)


def _bits(value: Expr) -> Expr:
    form = _Format(dtype_of(value))
    if isinstance(value, tirx.FloatImm):
        return constant(form.code_of(value.value), "uint8")
    if isinstance(value, tirx.Cast):
        source = _widened(value.value) if is_float8(value.value) else cast("float32", value.value)
        return cast("uint8", shared(source, form.encode))
    if choice := as_choice(value):
        return rebuild(value, [choice[0], *map(_bits, choice[1:])])
    if call_name(value) == "reinterpret":
        return cast("uint8", value.args[0])
    raise TensorizeError(f"Cannot compute in {form.dtype}. Cast its values to float32 first.")


def _u32(value: int) -> Expr:
    return constant(value, "uint32")


class _Format:
    def __init__(self, dtype: str) -> None:
        self.dtype, self.facts = dtype, ml_dtypes.finfo(np.dtype(dtype))
        if not self.facts.nmant:
            raise TensorizeError(f"{dtype} is not supported. Convert those tensors to float32.")
        self.shift = 23 - self.facts.nmant
        # float32's exponent bias, less this type's.
        self.rebias = 126 + self.facts.minexp
        self.largest, self.overflow, self.nan = map(self.code_of, (self.facts.max, np.inf, np.nan))

    def code_of(self, value: Any) -> int:
        return int(np.array(value, np.float32).astype(self.dtype).view(np.uint8))

    def decode(self, bits: Expr) -> Expr:
        size = bits & _u32(SIGN - 1)
        value = tirx.reinterpret("float32", size << _u32(self.shift)) * f32(2.0**self.rebias)
        is_nan = tirx.EQ(bits, _u32(SIGN)) if self.nan == SIGN else size > _u32(self.largest)
        value = tirx.Select(is_nan, f32(np.nan), value)
        if self.overflow != self.nan:
            value = tirx.Select(tirx.EQ(size, _u32(self.overflow)), f32(np.inf), value)
        return value * tirx.Select(bits >= _u32(SIGN), f32(-1), f32(1))

    def encode(self, value: Expr) -> Expr:
        bits, shift = tirx.reinterpret("uint32", value), _u32(self.shift)
        size = bits & _u32(0x7FFFFFFF)
        nearest_even = (size + _u32((1 << self.shift - 1) - 1) + (size >> shift & _u32(1))) >> shift
        steps = tirx.nearbyint(tirx.abs(value) / f32(self.facts.smallest_subnormal))
        rounded = tirx.if_then_else(
            tirx.abs(value) < f32(self.facts.smallest_normal),
            cast("uint32", steps),
            nearest_even - _u32(self.rebias << self.facts.nmant),
        )

        def signed(code: Expr) -> Expr:
            limited = tirx.Select(code > _u32(self.largest), _u32(self.overflow), code)
            result = tirx.Select(tirx.isnan(value), _u32(self.nan), limited)
            result = result | (bits >> _u32(24) & _u32(SIGN))
            # Where the code of -0 is the NaN, a zero has no sign.
            return tirx.Select(tirx.EQ(code, _u32(0)), code, result) if self.nan == SIGN else result

        return shared(rounded, signed)
