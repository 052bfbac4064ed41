"""Give each call of a TensorIR function with symbolic sizes a copy made for its own sizes."""

from typing import Any

import tvm
from tvm import IRModule, relax, tirx

from tensorize.frontend.tvm_ir.signature import specialized, variables_in


def with_static_calls(module: IRModule) -> IRModule:
    specializer = _Specializer(module)
    main = specializer.visit_expr(module["main"])
    specializer.builder_.update_func(module.get_global_var("main"), main)
    used = set(relax.analysis.all_global_vars(main))
    functions = specializer.builder_.get().functions_items()
    kept = {var: f for var, f in functions if var in used or var.name_hint == "main"}
    return IRModule(kept, global_infos=module.global_infos)


@relax.expr_functor.mutator
class _Specializer(relax.PyExprMutator):
    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        if getattr(call.op, "name", "") not in ("relax.call_tir", "relax.call_tir_inplace"):
            return call
        function, arguments = self.builder_.get()[call.args[0]], list(call.args[1].fields)
        results = list(call.ty.fields) if isinstance(call.ty, tvm.ir.TupleType) else [call.ty]
        places = [int(i) for i in getattr(call.attrs, "inplace_indices", [-1] * len(results))]
        passed = [x.ty if isinstance(x.ty, relax.TensorType) else x for x in arguments]
        passed += [ty for ty, place in zip(results, places, strict=True) if place < 0]
        values = _values(function, passed)
        if not values:
            return call
        copy = specialized(function, values).without_attr("global_symbol")
        kernel = self.builder_.add_func(copy, call.args[0].name_hint)
        kept = [i for i in range(len(arguments)) if function.params[i] not in values]
        tensors = relax.Tuple([arguments[i] for i in kept])
        if call.op.name == "relax.call_tir":
            return relax.call_tir(kernel, tensors, results)
        places = [kept.index(place) if place >= 0 else place for place in places]
        return relax.op.call_tir_inplace(kernel, tensors, places, results)


def _values(function: Any, passed: list[Any]) -> dict[Any, Any]:
    """What a call makes of the function's variables; nothing if it leaves a size unknown."""
    pairs, extents = [], []
    for parameter, argument in zip(function.params, passed, strict=False):
        if not tirx.is_buffer_var(parameter):
            pairs.append((parameter, argument))
            continue
        extents += parameter.shape
        shape = getattr(getattr(argument, "shape", None), "values", ())
        pairs += zip(parameter.shape, shape, strict=False)
    analyzer = tvm.sym.Analyzer()
    values: dict[Any, Any] = {}
    for declared, actual in pairs:
        if isinstance(declared, tvm.ir.Var) and tvm.ir.is_prim_expr(actual):
            number = analyzer.simplify(actual)
            if isinstance(number, tirx.IntImm | tirx.FloatImm):
                values.setdefault(declared, tirx.const(number.value, str(declared.ty.dtype)))
    return values if set(variables_in(extents)) <= set(values) else {}
