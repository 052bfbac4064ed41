"""A scatter of rows. TVM's own carries a pragma that makes its code generator print a warning."""

# No `from __future__ import annotations`: TVMScript evaluates a kernel's annotations.
from typing import Any

from tvm.script import tirx as T


def _combined(reduction: str, old: Any, new: Any, dtype: str) -> Any:
    if reduction == "none":
        return new
    if dtype == "bool":
        return T.Or(old, new) if reduction in ("add", "max") else T.And(old, new)
    if reduction in ("add", "mul"):
        return old + new if reduction == "add" else old * new
    wins = new > old if reduction == "max" else new < old
    return T.Select(T.Or(wins, T.isnan(new)) if "float" in dtype else wins, new, old)


def scatter_kernel(height: int, width: int, count: int, dtype: str, reduction: str) -> Any:
    @T.prim_func(private=True, s_tir=True)
    def scatter(  # type: ignore[no-untyped-def]
        data: T.Buffer((height, width), dtype),  # type: ignore[valid-type]
        rows: T.Buffer((count,), "int64"),  # type: ignore[valid-type]
        updates: T.Buffer((count, width), dtype),  # type: ignore[valid-type]
        result: T.Buffer((height, width), dtype),  # type: ignore[valid-type]
    ):
        for i, j in T.grid(height, width):
            result[i, j] = data[i, j]
        for k, j in T.grid(count, width):
            result[rows[k], j] = _combined(reduction, result[rows[k], j], updates[k, j], dtype)

    return scatter
