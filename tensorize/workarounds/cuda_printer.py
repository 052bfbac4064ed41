"""Rewrite what TVM's CUDA printer would get wrong."""

import re
import struct
from itertools import count
from typing import Any

from tvm import tirx
from tvm.ir import Call

from tensorize.workarounds.walk import mapped

ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.LShift, tirx.BitwiseNot)
NARROW_INTEGERS = ("int8", "uint8", "int16", "uint16")


def with_plain_names(function: Any) -> Any:
    """Names are printed as they stand, be they `1 b/c`, `int` or `threadIdx`."""
    numbers, renamed = count(), {}

    def rename(var: Any) -> Any:
        if var not in renamed:
            name = re.sub(r"[^A-Za-z]", "", var.name)[:16].lower() or "v"
            renamed[var] = tirx.Var(f"{name}_{next(numbers)}", var.ty)
            renamed[renamed[var]] = renamed[var]
        return renamed[var]

    parameters = [rename(var) for var in function.params]
    body = mapped(function.body, (tirx.Var, rename))
    return tirx.PrimFunc(parameters, body, attrs=function.attrs)


def printable(function: Any) -> Any:
    rules = [
        (tirx.FloatImm, _exact_double),
        (tirx.IntImm, _typed),
        (Call, _addressable),
        (ARITHMETIC, _wrapped),
        ((tirx.Min, tirx.Max), _keeping_nan),
    ]
    return function.with_body(mapped(function.body, *rules))


def _exact_double(number: Any) -> Any:
    """A float64 is printed with 15 decimals, so 1e-20 would become 0."""
    if str(number.ty.dtype) != "float64" or float(f"{number.value:.15f}") == number.value:
        return number
    (bits,) = struct.unpack("q", struct.pack("d", number.value))
    return tirx.reinterpret("float64", tirx.IntImm("int64", bits))


def _typed(number: Any) -> Any:
    """C reads -2147483648 as a `long`, which makes `max` and OpenCL's `select` ambiguous."""
    if str(number.ty.dtype) != "int32" or number.value != -(1 << 31):
        return number
    return tirx.call_pure_extern("int32", "(int)", number)


def _addressable(call: Any) -> Any:
    """A reinterpretation is printed through its argument's address, even that of a literal."""
    is_reinterpretation = getattr(call.op, "name", "").endswith(".reinterpret")
    if not is_reinterpretation or not isinstance(call.args[0], tirx.FloatImm | tirx.IntImm):
        return call
    literal = tirx.Var("literal", call.args[0].ty)
    return tirx.Let(literal, call.args[0], tirx.reinterpret(call.ty, literal))


def _wrapped(operation: Any) -> Any:
    """C computes on narrow integers as `int`, and nothing cuts the result back."""
    dtype = str(operation.ty.dtype)
    if dtype not in NARROW_INTEGERS:
        return operation
    parts = (tirx.Cast("int32", getattr(operation, x)) for x in "ab" if hasattr(operation, x))
    return tirx.Cast(dtype, type(operation)(*parts))


def _keeping_nan(operation: Any) -> Any:
    """CUDA's `max` and `min` pass over a NaN, which would hide it behind a ReLU."""
    dtype = str(operation.ty.dtype)
    if dtype not in ("float32", "float64"):
        return operation
    a, b = tirx.Var("lhs", dtype), tirx.Var("rhs", dtype)
    wins = tirx.GT(a, b) if isinstance(operation, tirx.Max) else tirx.LT(a, b)
    chosen = tirx.Select(tirx.Or(wins, tirx.NE(a, a)), a, b)
    return tirx.Let(a, operation.a, tirx.Let(b, operation.b, chosen))
