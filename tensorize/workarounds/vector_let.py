"""TVM's LLVM back end fails on a vector `Let` whose value converts a comparison to a number."""

from typing import Any

from tvm import tirx

from tensorize.workarounds.walk import mapped


def _as_select(cast: Any) -> Any:
    if str(cast.value.ty.dtype) != "bool":
        return cast
    dtype = str(cast.ty.dtype)
    return tirx.Select(cast.value, tirx.const(1, dtype), tirx.const(0, dtype))


def _safe(let: Any) -> Any:
    """It bounds the value, and cannot bound a vector of truths. A select's are not looked at."""
    return tirx.Let(let.var, mapped(let.value, (tirx.Cast, _as_select)), let.body)


def with_safe_lets(value: Any) -> Any:
    return mapped(value, (tirx.Let, _safe))
