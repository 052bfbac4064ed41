"""The values of 4-bit and 8-bit floats that travel as bytes."""

from functools import cache

import numpy as np
from tvm import tirx

from tensorize.sizes.tensors import E8M0, FLOAT4
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Expr, cast, constant

# Twice each size of a 4-bit float, a digit for each.
_TWICE = 0xC8643210


@cache
def values_of(dtype: str) -> np.ndarray:
    """For each byte. Of a 4-bit float only the low half counts."""
    every = np.arange(256, dtype="uint8") & (15 if dtype == FLOAT4 else 255)
    return every.view(dtype).astype("float32")


def _u32(value: int) -> Expr:
    return constant(value, "uint32")


def decoded(bits: Expr, dtype: str) -> Expr:
    """As float32."""
    wide = cast("uint32", bits)
    if dtype == FLOAT4:
        twice = _u32(_TWICE) >> (wide & _u32(7)) * _u32(4) & _u32(15)
        size = tirx.reinterpret("uint32", cast("float32", cast("int32", twice)) * f32(0.5))
        return tirx.reinterpret("float32", size | (wide & _u32(8)) << _u32(28))
    if dtype == E8M0:  # its least is a denormal, and its last NaN
        is_special = (wide + _u32(1) & _u32(255)) < _u32(2)
        return tirx.reinterpret(
            "float32", wide << _u32(23) | cast("uint32", is_special) << _u32(22)
        )
    return cast("float32", tirx.reinterpret(dtype, cast("uint8", bits)))
