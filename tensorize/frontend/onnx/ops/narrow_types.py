"""Tensors of 8-bit and 4-bit floats and of integers below a byte, while a model runs.

Each element is a byte with the bits that NumPy gives it. A table decodes it.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx
from tvm import tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    NARROW_TYPES,
    Expr,
    Invalid,
    Narrow,
    Node,
    Value,
    dtype_of,
    shape_of,
)


def decoded(node: Node, value: Value) -> Value:
    """A narrow tensor or constant in a type that holds it exactly. Any other stays as it is."""
    if (dtype := dtype_of(value)) not in NARROW_TYPES:
        return value
    wide = "float32" if "float" in dtype else "uint8" if dtype.startswith("u") else "int8"
    if isinstance(value, np.ndarray):
        return value.astype(wide)
    table = np.arange(256, dtype="uint8").view(dtype).astype(wide)
    return node.compute(
        shape_of(value), lambda i, x, of: of(x(*i).astype("int64")), value.bits, table
    )


def encoded(node: Node, x: Value, dtype: str) -> Narrow:
    """As Cast does it, with the node's `saturate` and `round_mode`."""
    if "int" in dtype:
        limits = ml_dtypes.iinfo(dtype)
        if "float" in dtype_of(x):  # ONNX leaves one out of range undefined, and NumPy gives 0
            low, high = (tirx.const(n, "float32") for n in (limits.min - 1, limits.max + 1))
            x = node.elementwise(
                lambda v: tirx.Select(tirx.all(v > low, v < high), v, tirx.const(0, "float32")),
                node.cast(x, "float32"),
            )
        mask = tirx.const(2**limits.bits - 1, "int32")
        bits = node.elementwise(lambda v: v & mask, node.cast(x, "int32"))
        return Narrow(node.cast(bits, "uint8"), dtype)
    saturates, mode = node.attribute("saturate", 1), node.attribute("round_mode", "up")

    def code(value: Any) -> Any:
        is_scale = dtype == "float8_e8m0fnu"
        return (
            _power_of_two(value, saturates, mode) if is_scale else _float(value, dtype, saturates)
        )

    return Narrow(node.cast(node.elementwise(code, node.cast(x, "float32")), "uint8"), dtype)


def _code(number: Any, dtype: str) -> Any:
    return tirx.const(int(np.array(number, "float32").astype(dtype).view("uint8")), "int32")


def _float(x: Any, dtype: str, saturates: bool) -> Any:
    """To the nearest, and of two to the even one."""
    form = ml_dtypes.finfo(dtype)
    beyond, dropped = 2 * float(form.max), 23 - form.nmant
    size = tirx.min(tirx.abs(x), tirx.const(beyond, "float32"))
    bits = tirx.reinterpret("int32", size)
    rounded = (bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    units = tirx.nearbyint(size * tirx.const(1 / float(form.smallest_subnormal), "float32"))
    is_denormal = size < tirx.const(float(form.smallest_normal), "float32")
    normal = rounded - ((126 + form.minexp) << form.nmant)
    code, most = tirx.Select(is_denormal, units.astype("int32"), normal), _code(form.max, dtype)
    code = tirx.Select(code > most, most if saturates else _code(np.inf, dtype), code)
    is_negative = tirx.reinterpret("int32", x) < 0
    if "uz" in dtype:  # the code of -0 is its NaN
        is_negative = tirx.all(is_negative, code > 0)
    code |= tirx.Select(
        is_negative, tirx.const(1 << form.bits - 1, "int32"), tirx.const(0, "int32")
    )
    return tirx.Select(tirx.isnan(x), _code(np.nan, dtype), code)


def _power_of_two(x: Any, saturates: bool, mode: str) -> Any:
    """The code is the exponent's bits, and 255 is NaN."""
    bits = tirx.reinterpret("int32", tirx.abs(x))
    carry = {"up": 2**23 - 1, "nearest": 2**22, "down": 0}[mode]
    code = (tirx.min(bits, 255 << 23) + carry) >> 23
    is_least = bits <= 2**22  # a float32 holds 2 ** -127 as a denormal
    code = tirx.Select(is_least, tirx.const(0, "int32"), code)
    is_outside = tirx.isnan(x) if saturates else tirx.any(bits < 2**22, bits > 254 << 23)
    return tirx.Select(is_outside, tirx.const(255, "int32"), tirx.min(code, 254))


def bit_cast(node: Node) -> Expr | Narrow:
    x, to = node.value(0), onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to"))
    if to.itemsize != np.dtype(node.dtype(0)).itemsize:
        raise Invalid("its two types differ in width")
    if isinstance(x, np.ndarray):
        return x.view(to)
    x = x.bits if isinstance(x, Narrow) else node.cast(x, "uint8") if node.dtype(0) == "bool" else x
    held = "uint8" if to.name in (*NARROW_TYPES, "bool") else to.name
    bits = node.elementwise(lambda v: tirx.reinterpret(held, v), x)
    return Narrow(bits, to.name) if to.name in NARROW_TYPES else node.cast(bits, to.name)


OPERATORS = {"BitCast": Operator(bit_cast)}
