"""Two kinds of `Let` that TVM gets wrong. Each is replaced by its value, written out."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.workarounds.walk import collect, mapped


def _inlined(node: Any, is_at_risk: Callable[[Any], bool]) -> Any:
    def change(let: Any) -> Any:
        rule = tirx.Var, lambda var: let.value if var.same_as(let.var) else var
        return mapped(let.body, rule) if is_at_risk(let) else let

    return mapped(node, (tirx.Let, change))


def without_lets_of_bfloat16(node: Any) -> Any:
    """TVM widens no bfloat16 load in a `Let`'s value, and then reads its bits as an integer."""
    return _inlined(
        node, lambda let: any(str(x.ty.dtype) == "bfloat16" for x in collect(let.value, TensorLoad))
    )


def without_index_lets(function: Any) -> Any:
    """The LLVM back end fails on a division of a division, if it sees neither divisor's sign.

    LowerIntrin, after which this runs, binds each one's quotient in a `Let`. The back end reads a
    loop's start twice, and takes a `Let` whose value holds another for a second, different
    binding. Sizes that vary give such divisors, as `(h - 2) * (w - 2)` does. LLVM still computes
    each repeated value once.
    """
    return function.with_body(_inlined(function.body, lambda x: str(x.var.ty.dtype) == "int64"))
