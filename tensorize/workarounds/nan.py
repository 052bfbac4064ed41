"""TVM's LLVM back end loses NaN: its `max` and `min` drop one, and `NaN != x` is false."""

from typing import Any

import tvm
from tvm import tirx

from tensorize.workarounds.walk import mapped


def _is_float(expr: Any) -> bool:
    return "float" in str(expr.ty.dtype)


def _extreme(node: Any) -> Any:
    """`max(a, b)` is `a > b ? a : b`, so only a NaN in `b` gets through."""
    if not _is_float(node) or isinstance(node.a, tirx.FloatImm):
        return node
    if isinstance(node.b, tirx.FloatImm):
        return type(node)(node.b, node.a)
    a = tirx.Var("a", node.ty)
    return tirx.Let(a, node.a, tirx.Select(tirx.EQ(a, a), type(node)(a, node.b), a))


def _unequal(node: Any) -> Any:
    return tirx.Not(tirx.EQ(node.a, node.b)) if _is_float(node.a) else node


def _test(node: Any) -> Any:
    is_test = getattr(node.op, "name", "") == "tirx.isnan"
    return tirx.Not(tirx.EQ(node.args[0], node.args[0])) if is_test else node


def keep_nan(value: Any) -> Any:
    rules = ((tirx.Max, tirx.Min), _extreme), (tirx.NE, _unequal), (tvm.ir.Call, _test)
    return mapped(value, *rules)
