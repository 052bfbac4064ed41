"""TVM widens no bfloat16 load in the value of a `Let`, and then reads its bits as an integer."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tensorize.workarounds.walk import collect


def without_lets_of_bfloat16(node: Any) -> Any:
    def inlined(let: Any) -> Any:
        if all(str(x.ty.dtype) != "bfloat16" for x in collect(let.value, tvm.ir.TensorLoad)):
            return let
        rule = tirx.Var, lambda var: let.value if var.same_as(let.var) else var
        return tvm_ffi.structural_map(let.body, rule)

    return tvm_ffi.structural_map(node, (tirx.Let, inlined))
