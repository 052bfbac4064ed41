"""Element-wise functions whose definitions in TVM lose a NaN, or every digit of a small result.

They are written with four further operators, which `tir/functions.py` defines for all targets.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
from tvm import tirx

SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _operator(name: str) -> Any:
    name = f"tensorize.{name}"
    tvm.ir.register_op_attr(name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    return lambda *x: tvm.ir.Call(tvm.ir.Op.get(name), list(x), ret_ty=x[0].ty)


expm1, log1p, normal_cdf, small_power = map(
    _operator, ("expm1", "log1p", "normal_cdf", "small_power")
)


def _like(x: Any, number: float) -> Any:
    return tirx.const(number, str(x.ty.dtype))


def sign(x: Any) -> Any:
    zero, is_unsigned = _like(x, 0), str(x.ty.dtype).startswith("u")
    below = x if is_unsigned else tirx.Select(x < zero, _like(x, -1), x)
    return tirx.Select(x > zero, _like(x, 1), below)


def softplus(x: Any) -> Any:
    return tirx.Max(x, _like(x, 0)) + log1p(tirx.exp(-tirx.abs(x)))


def mish(x: Any) -> Any:
    return x * tirx.tanh(softplus(x))


def elu(x: Any, alpha: Any) -> Any:
    return tirx.Select(x > _like(x, 0), x, alpha * expm1(x))


def selu(x: Any) -> Any:
    return _like(x, SELU_GAMMA) * elu(x, _like(x, SELU_ALPHA))


def leaky_relu(x: Any, alpha: Any) -> Any:
    return tirx.Select(x > _like(x, 0), x, x * alpha)


def gelu(x: Any) -> Any:
    return x * normal_cdf(x)


def gelu_tanh(x: Any) -> Any:
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    scale = 2 * math.sqrt(2 / math.pi)
    u = x * (x * x * _like(x, scale * 0.044715) + _like(x, scale))
    if str(x.ty.dtype) == "float32":  # denormal results would slow the next product
        u = tirx.Select(x < _like(x, -10.1), _like(x, -math.inf), u)
    return x * tirx.sigmoid(u)


def log_add_exp(x: Any, y: Any) -> Any:
    """Two equal infinities have no difference."""
    gap = tirx.Select(x == y, _like(x, 0), tirx.abs(x - y))
    return tirx.Max(x, y) + log1p(tirx.exp(-gap))


def whole_power(x: Any, n: Any) -> Any:
    """Of integers, four bits of `n` at a time: TVM would write out a longer chain of squares."""
    result = None
    for shift in reversed(range(0, n.ty.dtype.bits, 4)):
        factor = small_power(x, (n >> _like(n, shift)) & _like(n, 15))
        result = factor if result is None else small_power(result, _like(n, 16)) * factor
    return result
