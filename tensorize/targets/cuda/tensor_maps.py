"""Make a kernel's tensor maps its last parameters, and keep what an executor needs to fill them."""

import json
from typing import Any

from tvm import tirx
from tvm.ir import Call
from tvm.script import tirx as script

from tensorize.kernels.ring.ptx import TENSOR_MAP
from tensorize.tir.expressions import Expr, call_name, rewrite


def _is_map(call: Expr) -> bool:
    return call_name(call) == "call_extern" and call.args[0].value == TENSOR_MAP


def numbered(function: Any) -> tuple[Any, list[dict[str, Any]]]:
    """Before the lowering, while each tensor is still a parameter."""
    maps: list[dict[str, Any]] = []

    def number(call: Expr) -> Expr:
        if not _is_map(call):
            return call
        _, first, text = call.args
        argument = next(at for at, x in enumerate(function.params) if x.same_as(first.source))
        fields = {"argument": argument, **json.loads(text.value)}
        maps.extend([fields] * (fields not in maps))
        return tirx.call_extern("uint64", TENSOR_MAP, maps.index(fields))

    return function.with_body(rewrite(function.body, Call, number)), maps


def with_parameters(function: Any, count: int) -> Any:
    maps = [tirx.Var(f"map{number}", script.handle("tensormap").ty) for number in range(count)]

    def address(call: Expr) -> Expr:
        return tirx.address_of(maps[int(call.args[1])]) if _is_map(call) else call

    body = rewrite(function.body, Call, address)
    return tirx.PrimFunc([*function.params, *maps], body, attrs=function.attrs)
