"""Make TVM's own pipeline a sound reference.

It sums 16-bit floats in 16 bits, which is several percent off after a few thousand terms. It
drops a sum of no terms together with its zeros, so the output holds what was in memory. Its
first parallel loop pins the calling thread to one core for good. It cannot normalise bfloat16,
and it warns of a crash at every `take`, though our own run has checked the indices by then.
"""

from typing import Any

import tvm
from tvm import IRModule, relax, s_tir, tirx, topi

from tensorize.workarounds.narrow_floats import types_to_widen, widened
from tensorize.workarounds.walk import collect, mapped


def for_reference(module: IRModule) -> IRModule:
    norms = (f"relax.nn.{kind}_norm" for kind in ("layer", "group", "instance", "rms"))
    own = {"relax.take": _take} | dict.fromkeys(norms, _norm)
    module = _rewritten(module, _OutputClearer)
    with tvm.target.Target("llvm"):  # sorts and scans are lowered by target
        module = relax.transform.DecomposeOpsForInference()(module)
        module = relax.backend.DispatchSortScan()(module)
        module = relax.transform.LegalizeOps(own)(module).clone()
    for var, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[var] = function.with_body(_serial(_with_empty_sums(function.body)))
    return relax.transform.DeadCodeElimination()(_rewritten(module, _Widener))


def _rewritten(module: IRModule, mutator_type: Any) -> IRModule:
    mutator = mutator_type(module.clone())
    mutator.builder_.update_func(module.get_global_var("main"), mutator.visit_expr(module["main"]))
    return mutator.builder_.get()


def _take(builder: Any, call: Any) -> Any:
    mode = "clip" if call.attrs.mode == "fast" else call.attrs.mode
    return builder.call_te(topi.take, *call.args, call.attrs.axis, mode=mode)


def _norm(builder: Any, call: Any) -> Any:
    if str(call.ty.dtype) != "bfloat16":
        return call.op.get_attr("FLegalize")(builder, call)
    arguments = [builder.emit(relax.op.astype(x, "float32")) for x in call.args]
    return relax.op.astype(builder.emit(tvm.ir.Call(call.op, arguments, call.attrs)), "bfloat16")


def _serial(body: Any) -> Any:
    def rewrite(loop: Any) -> Any:
        if loop.kind not in (tirx.ForKind.PARALLEL, tirx.ForKind.THREAD_BINDING):
            return loop
        kind = tirx.ForKind.SERIAL
        return tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, step=loop.step)

    return mapped(body, (tirx.For, rewrite))


def _with_empty_sums(body: Any) -> Any:
    """Run a reduction over nothing once, as its `init` alone."""
    empty_loops = set()

    def initialize(realize: Any) -> Any:
        block, pairs = realize.block, zip(realize.block.iter_vars, realize.iter_values, strict=True)
        axes = [(it, value, it.iter_type == tirx.IterVar.CommReduce) for it, value in pairs]
        empty = [value for it, value, sums in axes if sums and _is_zero(it.dom.extent)]
        if block.init is None or not empty:
            return realize
        empty_loops.update(collect(empty, tvm.ir.Var))
        kept = [(it, value) for it, value, sums in axes if not sums]
        only_init = s_tir.SBlock(
            [it for it, _ in kept], [], block.writes, block.name_hint, block.init
        )
        return s_tir.SBlockRealize([value for _, value in kept], realize.predicate, only_init)

    def once(loop: Any) -> Any:
        if loop.loop_var not in empty_loops or not _is_zero(loop.extent):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent + 1, loop.kind, loop.body)

    body = mapped(body, (s_tir.SBlockRealize, initialize))
    return mapped(body, (tirx.For, once))


def _is_zero(extent: Any) -> bool:
    return isinstance(extent, tirx.IntImm) and int(extent) == 0


@relax.expr_functor.mutator
class _OutputClearer(relax.PyExprMutator):
    """A user's function may write part of its output. The rest is zero, as in our own code."""

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if getattr(call.op, "name", "") != "relax.call_tir":
            return call
        types = list(call.ty.fields) if isinstance(call.ty, tvm.ir.TupleType) else [call.ty]
        inputs = list(call.args[1].fields)
        zeros = [self.builder_.emit(relax.op.zeros(ty.shape, str(ty.dtype))) for ty in types]
        places = list(range(len(inputs), len(inputs) + len(zeros)))
        return relax.op.call_tir_inplace(call.args[0], relax.Tuple(inputs + zeros), places, types)


@relax.expr_functor.mutator
class _Widener(relax.PyExprMutator):
    """Call a float32 copy of each function that accumulates in a narrow float."""

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if getattr(call.op, "name", "") not in ("relax.call_tir", "relax.call_tir_inplace"):
            return call
        function = self.builder_.get()[call.args[0]]
        narrow = types_to_widen(function)
        if not narrow:
            return call

        def wide(ty: Any) -> str:
            return "float32" if str(ty.dtype) in narrow else str(ty.dtype)

        emit = self.builder_.emit
        is_tuple = isinstance(call.ty, tvm.ir.TupleType)
        types = list(call.ty.fields) if is_tuple else [call.ty]
        wide_types = [relax.TensorType(ty.shape, wide(ty)) for ty in types]
        copy = self.builder_.add_func(widened(function, narrow), f"{call.args[0].name_hint}_wide")
        arguments = relax.Tuple([emit(relax.op.astype(x, wide(x.ty))) for x in call.args[1].fields])
        if call.op.name == "relax.call_tir":
            result = emit(relax.call_tir(copy, arguments, wide_types))
        else:
            places = [int(i) for i in call.attrs.inplace_indices]
            result = emit(relax.op.call_tir_inplace(copy, arguments, places, wide_types))
        if not is_tuple:
            return relax.op.astype(result, str(call.ty.dtype))
        parts = [relax.TupleGetItem(result, i) for i in range(len(types))]
        return relax.Tuple(
            [emit(relax.op.astype(x, str(ty.dtype))) for x, ty in zip(parts, types, strict=True)]
        )
