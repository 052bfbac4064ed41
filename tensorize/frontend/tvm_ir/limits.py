"""Hold a module of TVM's to the limits."""

from collections.abc import Hashable
from typing import Any

import tvm
from tvm import IRModule, relax, tirx

from tensorize.frontend.limits import check_inlined, check_tensor
from tensorize.workarounds.walk import collect


def check_calls(function: Any, module: IRModule, name: str) -> None:
    def contents(caller: Hashable) -> tuple[int, list[Any]]:
        body = (module[caller] if isinstance(caller, tvm.ir.GlobalVar) else function).body
        values = [x.value for block in body.blocks for x in block.bindings]
        called = (getattr(value, "op", None) for value in values)
        named = (x for x in called if isinstance(x, tvm.ir.GlobalVar))
        return len(values), [x for x in named if isinstance(module[x], relax.Function)]

    check_inlined(name, "entry", contents)


def check_tensors(module: IRModule) -> None:
    """Those whose shapes are known: the others are refused later, by name."""
    for function in module.functions.values():
        for var in set(collect(function, tvm.ir.Var)):
            if isinstance(var.ty, relax.TensorType | tirx.BufferType):
                extents = getattr(var.ty.shape, "values", var.ty.shape)
                is_listed = extents is not None and not isinstance(extents, tvm.ir.Var)
                if is_listed and all(isinstance(n, tirx.IntImm) for n in extents):
                    shape = [int(n) for n in extents]
                    check_tensor(f"The tensor {var.name}", shape, str(var.ty.dtype))
