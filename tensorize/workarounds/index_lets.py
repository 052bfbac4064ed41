"""TVM's LLVM back end fails on a division of a division, if it sees neither divisor's sign.

LowerIntrin binds each one's quotient in a `Let`. The back end reads a loop's start twice, and
takes a `Let` whose value holds another for a second, different binding. Sizes that vary give such
divisors, as `(h - 2) * (w - 2)` does.
"""

from typing import Any

from tvm import tirx

from tensorize.workarounds.walk import mapped


def _inlined(let: Any) -> Any:
    if str(let.var.ty.dtype) != "int64":
        return let
    return mapped(let.body, (tirx.Var, lambda x: let.value if x.same_as(let.var) else x))


def without_index_lets(function: Any) -> Any:
    """After LowerIntrin. LLVM still computes each repeated value once."""
    return function.with_body(mapped(function.body, (tirx.Let, _inlined)))
