"""Pointwise operators whose translation in PyTorch loses digits, or differs at an edge.

Their operands have one type already.
"""

import math
from typing import Any

import onnx_ir as ir
from onnxscript import opset23 as op

from tensorize.frontend.torch.values import Call, Converters, Untranslated, Value, cast

CONVERTERS = Converters()


def _is_float(x: Value) -> bool:
    return x.dtype.is_floating_point()


@CONVERTERS.add("add*")
def _add(call: Call, x: Value, y: Value, alpha: Any) -> Value:
    return op.Add(
        x, y if isinstance(alpha, int | float) and alpha == 1 else y * cast(alpha, y.dtype)
    )


@CONVERTERS.add("sub*")
def _sub(call: Call, x: Value, y: Value, alpha: Any) -> Value:
    return op.Sub(
        x, y if isinstance(alpha, int | float) and alpha == 1 else y * cast(alpha, y.dtype)
    )


@CONVERTERS.add("fmod*")
def _fmod(call: Call, x: Value, y: Value) -> Value:
    return op.Mod(x, y, fmod=1)


@CONVERTERS.add("remainder*")
def _remainder(call: Call, x: Value, y: Value) -> Value:
    if not _is_float(x):
        return op.Mod(x, y)
    rest = op.Mod(x, y, fmod=1)
    return op.Where(_is_opposed(rest, y), op.Add(rest, y), rest)


def _is_opposed(rest: Value, y: Value) -> Value:
    zero = cast(0, y.dtype)
    return op.And(op.Not(op.Equal(rest, zero)), op.Xor(op.Less(rest, zero), op.Less(y, zero)))


@CONVERTERS.add("div.Tensor_mode div.Scalar_mode")
def _rounded_quotient(call: Call, x: Value, y: Value, mode: str | None) -> Value:
    quotient = op.Div(x, y)
    if mode != "floor":
        return _toward_zero(quotient, x.dtype) if mode and _is_float(x) else quotient
    rest = op.Mod(x, y, fmod=1)
    lower = op.Cast(_is_opposed(rest, y), to=x.dtype)
    if not _is_float(x):
        return op.Sub(quotient, lower)
    # The rounded quotient may be a whole number that the exact one is just below.
    whole = op.Round(op.Sub(op.Div(op.Sub(x, rest), y), lower))
    return op.Where(op.Equal(y, cast(0, y.dtype)), quotient, whole)


def _toward_zero(x: Value, dtype: ir.DataType) -> Value:
    return op.Where(op.Less(x, cast(0, dtype)), op.Ceil(x), op.Floor(x))


@CONVERTERS.add("ceil floor round")
def _rounded(call: Call, x: Value) -> Value:
    return call.as_stock() if _is_float(x) else x


@CONVERTERS.add("trunc")
def _trunc(call: Call, x: Value) -> Value:
    return _toward_zero(x, x.dtype) if _is_float(x) else x


@CONVERTERS.add("sign")
def _sign(call: Call, x: Value) -> Value:
    """That of NaN is 0."""
    zero = cast(0, x.dtype)
    return op.Sub(op.Cast(op.Greater(x, zero), to=x.dtype), op.Cast(op.Less(x, zero), to=x.dtype))


@CONVERTERS.add("neg")
def _neg(call: Call, x: Value) -> Value:
    return op.Neg(x) if x.dtype.is_signed() else op.Sub(cast(0, x.dtype), x)


@CONVERTERS.add("pow.Tensor_Scalar")
def _power(call: Call, x: Value, exponent: Value) -> Value:
    """PyTorch takes roots as `sqrt` does, which differs at minus infinity."""
    number = exponent.producer() and exponent.producer().attributes.get("value")
    if number and _is_float(x) and abs(value := number.value.numpy()) == 0.5:
        return op.Sqrt(x) if value > 0 else op.Reciprocal(op.Sqrt(x))
    return op.Pow(x, exponent)


@CONVERTERS.add("pow.Tensor_Tensor pow.Scalar")
def _power_of_tensors(call: Call, x: Value, exponent: Value) -> Value:
    if not _is_float(x):
        raise Untranslated("powers of integers need a constant exponent")
    return op.Pow(x, exponent)


@CONVERTERS.add("expm1")
def _expm1(call: Call, x: Value) -> Value:
    one, half = cast(1, x.dtype), op.Tanh(op.Mul(x, cast(0.5, x.dtype)))
    near = op.Div(op.Add(half, half), op.Sub(one, half))
    return op.Where(op.Less(op.Abs(x), one), near, op.Sub(op.Exp(x), one))


@CONVERTERS.add("log1p")
def _log1p(call: Call, x: Value) -> Value:
    near = op.Atanh(op.Div(x, op.Add(x, two := cast(2, x.dtype))))
    far = op.Log(op.Add(x, cast(1, x.dtype)))
    return op.Where(op.Less(op.Abs(x), cast(0.5, x.dtype)), op.Mul(near, two), far)


@CONVERTERS.add("clamp clamp.Tensor hardtanh")
def _clamp(call: Call, x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@CONVERTERS.add("relu")
def _relu(call: Call, x: Value) -> Value:
    return op.Relu(x) if _is_float(x) else op.Max(x, cast(0, x.dtype))


@CONVERTERS.add("elu")
def _elu(call: Call, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    below = op.Elu(op.Mul(x, cast(input_scale, x.dtype)), alpha=1.0)
    is_above = op.Greater(x, cast(0, x.dtype))
    return op.Mul(op.Where(is_above, x, op.Mul(below, cast(alpha, x.dtype))), cast(scale, x.dtype))


@CONVERTERS.add("log2")
def _log2(call: Call, x: Value, base: int = 2) -> Value:
    """In float64, so that a power of the base gives a whole number."""
    x = cast(x, ir.DataType.DOUBLE)
    return op.Div(op.Log(x), cast(math.log(base), x.dtype))


CONVERTERS.add("log10")(lambda call, x: _log2(call, x, 10))
CONVERTERS.add("isinf")(lambda call, x: op.IsInf(x))
