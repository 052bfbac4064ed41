"""Mathematical functions, without AMD's device library.

LLVM's own `exp`, `log` and `sqrt` of float32 are accurate. Its `pow` is NaN for a negative base,
its `sin` and `cos` are rough, and it lacks the rest. Those are computed in float64.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import tirx
from tvm.ir import Call

from tensorize.kernels.cpu.functions import VECTORISED
from tensorize.targets.rocm import doubles
from tensorize.targets.rocm.dialect import intrinsic
from tensorize.targets.rocm.scalars import definition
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
from tensorize.workarounds.nan import keep_nan

PREFIX = "tensorize.math."
NATIVE = ("exp", "exp2", "exp10", "log", "log2", "log10")
SINGLES: dict[str, Callable[..., Expr]] = {
    **{name: partial(intrinsic, "float32", name) for name in NATIVE},
    **{name: VECTORISED[name] for name in ("erf", "tanh")},
}


def without_library_calls(body: Any) -> Any:
    return rewrite(keep_nan(body), Call, _lowered)


def with_definitions(ir: str) -> str:
    """Define the functions that `without_library_calls` left calls of."""
    declaration = rf"^declare double @({re.escape(PREFIX)}(\w+)).*"
    return re.sub(declaration, lambda x: definition(x[1], doubles.FUNCTIONS[x[2]]), ir, flags=re.M)


def _lowered(call: Expr) -> Expr:
    name = call_name(call) or ""
    if name == "round":
        return tirx.nearbyint(call.args[0])
    if name == "fmod":
        return tirx.Mod(*call.args)
    if name == "copysign":
        return intrinsic(dtype_of(call), name, *call.args)
    if name not in (*doubles.FUNCTIONS, "sigmoid", "nextafter") or not is_float(dtype_of(call)):
        return call
    dtype, _, lanes = dtype_of(call).partition("x")
    if not lanes:
        return _scalar(name, dtype, list(call.args))
    elements = [
        _scalar(name, dtype, [tirx.Shuffle([x], [lane]) for x in call.args])
        for lane in range(int(lanes))
    ]
    return tirx.Shuffle(elements, list(range(int(lanes))))


def _scalar(name: str, dtype: str, arguments: list[Expr]) -> Expr:
    one = constant(1, dtype)
    if name == "sigmoid":
        return tirx.Div(one, one + _scalar("exp", dtype, [-arguments[0]]))
    if name == "nextafter":
        return shared(arguments[0], lambda x: shared(arguments[1], lambda to: _next_after(x, to)))
    if dtype != "float64" and name in SINGLES:
        return cast(dtype, SINGLES[name](cast("float32", arguments[0])))
    wide = [cast("float64", x) for x in arguments]
    return cast(dtype, tirx.call_pure_extern("float64", PREFIX + name, *wide))


def _next_after(x: Expr, to: Expr) -> Expr:
    dtype = dtype_of(x)
    whole, zero = dtype.replace("float", "int"), constant(0, dtype)
    step = tirx.Select(tirx.EQ(x < to, x > zero), constant(1, whole), constant(-1, whole))
    moved = tirx.reinterpret(dtype, tirx.reinterpret(whole, x) + step)
    least = tirx.reinterpret(dtype, constant(1, whole))
    moved = tirx.Select(tirx.EQ(x, zero), intrinsic(dtype, "copysign", least, to), moved)
    return tirx.Select(tirx.Or(x < to, x > to), moved, tirx.Select(tirx.EQ(x, to), to, x + to))
