"""Find the runs of a Relax function's bindings that tensorize may compile as one model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import IRModule, relax, s_tir, tirx

from tensorize.frontend.tvm_ir.marks import AS_WRITTEN
from tensorize.frontend.tvm_ir.signature import variables_in
from tensorize.tir.expressions import collect, substitute


def is_scheduled(function: Any) -> bool:
    """Whether it says so, or its loops are other than one plain nest for each block."""
    if function.attrs.get("tirx.is_scheduled") or AS_WRITTEN in function.attrs:
        return True
    loops = collect(function.body, tirx.For)
    if any(loop.kind != tirx.ForKind.SERIAL or loop.annotations for loop in loops):
        return True
    root = getattr(function.body, "block", None)
    if root is None:
        return False
    if any(buffer.scope() != "global" for buffer in root.alloc_buffers):
        return True
    return not all(map(_is_plain_nest, getattr(root.body, "seq", [root.body])))


def _is_plain_nest(nest: Any) -> bool:
    counters = []
    while isinstance(nest, tirx.For):
        counters.append(nest.loop_var)
        nest = nest.body
    if not isinstance(nest, s_tir.SBlockRealize):
        return not collect(nest, s_tir.SBlock)
    bindings = [x for x in nest.iter_values if not isinstance(x, tirx.IntImm)]
    in_order = [x for x in counters if x in set(bindings)]
    is_direct = list(map(hash, bindings)) == list(map(hash, in_order))
    return is_direct and not collect(nest.block.body, tirx.For)


def _is_static(ty: Any) -> bool:
    if isinstance(ty, tvm.ir.TupleType):
        return all(map(_is_static, ty.fields))
    if not isinstance(ty, relax.TensorType) or ty.dtype is None:
        return False
    extents = getattr(ty.shape, "values", None)
    is_on_host = ty.vdevice is None or str(ty.vdevice.target.kind.name) == "llvm"
    is_known = extents is not None and all(isinstance(n, tirx.IntImm) and n.value for n in extents)
    return is_on_host and is_known


def is_eligible(binding: Any, module: IRModule) -> bool:
    """Whether it is a pure operation on tensors of known shapes that nobody has scheduled."""
    if not isinstance(binding, relax.VarBinding):
        return False
    value = binding.value
    if not all(_is_static(var.ty) for var in (binding.var, *variables_in(value))):
        return False
    if not isinstance(value, tvm.ir.Call):
        return isinstance(value, tvm.ir.Var | tvm.ir.Tuple | tvm.ir.TupleGetItem)
    if not isinstance(value.op, tvm.ir.Op):
        return False
    if value.op.name == "relax.call_tir":
        return not is_scheduled(module[value.args[0]])
    is_training = getattr(value.attrs, "training", False) or value.op.name == "relax.nn.dropout"
    return value.op.get_attr("FLegalize") is not None and not is_training


@dataclass(frozen=True, eq=False)
class Region:
    inputs: list[Any]
    outputs: list[Any]
    # Its `main` takes the inputs, and returns a tuple of the outputs.
    module: IRModule


def region_of(bindings: Sequence[Any], used_later: set[Any], module: IRModule) -> Region | None:
    """None if a tuple would cross its border, or if nothing uses it."""
    made = {binding.var for binding in bindings}
    inputs = [x for x in variables_in([b.value for b in bindings]) if x not in made]
    outputs = [binding.var for binding in bindings if binding.var in used_later]
    if not outputs or not all(isinstance(x.ty, relax.TensorType) for x in inputs + outputs):
        return None
    names = {var: relax.Var(var.name, var.ty) for var in inputs}
    called = {x for binding in bindings for x in relax.analysis.all_global_vars(binding.value)}
    builder = relax.BlockBuilder(IRModule({var: module[var] for var in called}))
    with builder.function("main", list(names.values()), private=True):
        for binding in bindings:
            names[binding.var] = builder.emit(substitute(binding.value, names), binding.var.name)
        builder.emit_func_output(relax.Tuple([names[var] for var in outputs]))
    return Region(inputs, outputs, builder.get())
