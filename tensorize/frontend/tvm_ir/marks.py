"""What `tensor_core` and `pipeline` leave in a module, so that any target can build it.

A directive is `if True: CODE else: LOOPS`. TVM builds the code, which is for one target. We
keep the loops, which say what it computes, and write the code again for the target at hand.
"""

import json
from typing import Any

import numpy as np
import tvm
from tvm import IRModule, relax, tirx

from tensorize.workarounds.walk import collect, mapped

# On a loop of one pass around a directive's loops: its settings, as JSON.
DIRECTIVE = "tensorize.tensor_core"
# On each of those loops: "m", "n" or "k".
ROLE = "tensorize.role"
# On a PrimFunc: its loops are the user's choice.
AS_WRITTEN = "tensorize.as_written"
# On a Relax function that calls compiled kernels: their source, as `as_tensors` gives it.
ORIGINAL = "tensorize.original"
# On a module: tuned configurations by contraction key, as JSON.
CONFIGS = "tensorize.configs"


def is_directive(statement: Any) -> bool:
    return isinstance(statement, tirx.For) and DIRECTIVE in statement.annotations


def directives_in(node: Any) -> list[Any]:
    return list(filter(is_directive, collect(node, tirx.For)))


def without_generated_code(function: Any) -> Any:
    def loops(branch: Any) -> Any:
        return branch.else_case if is_directive(branch.else_case) else branch

    if not isinstance(function, tirx.PrimFunc) or not directives_in(function.body):
        return function
    return function.with_body(mapped(function.body, (tirx.IfThenElse, loops)))


def portable(module: IRModule) -> IRModule:
    """The module with what its generated code computes in place of that code."""
    builder = relax.BlockBuilder(module.clone())
    for var, function in module.functions_items():
        if ORIGINAL in function.attrs:
            builder.update_func(var, _merged(_from_tensors(*function.attrs[ORIGINAL]), builder))
        elif isinstance(function, tirx.PrimFunc):
            builder.update_func(var, without_generated_code(function))
    return builder.get()


def as_tensors(module: IRModule) -> list[Any]:
    """Its JSON, then its weights, not copied. TVM cannot print a module inside an attribute."""
    main, module = module["main"], module.clone()
    constants = collect(main.body, tvm.ir.GenericConst)
    weights = {
        x: relax.Var("weight", x.ty) for x in constants if isinstance(x.ty, relax.TensorType)
    }
    body = mapped(main.body, (tvm.ir.GenericConst, lambda x: weights.get(x, x)))
    module["main"] = relax.Function([*main.params, *weights.values()], body, main.ret_ty)
    text = np.frombuffer(tvm.ir.save_json(module).encode(), np.uint8)
    return [tvm.runtime.tensor(text), *(weight.value for weight in weights)]


def _from_tensors(text: Any, *weights: Any) -> IRModule:
    module = tvm.ir.load_json(text.numpy().tobytes().decode())
    parameters = reversed(module["main"].params)
    values = zip(parameters, map(relax.const, reversed(weights)), strict=False)
    module["main"] = module["main"].bind_params(dict(values))
    return module


def _merged(original: IRModule, builder: Any) -> Any:
    """Its `main`, once the builder has the functions that it calls."""
    functions = (x for x in original.functions_items() if x[0].name_hint != "main")
    names = {var.name_hint: builder.add_func(f, var.name_hint) for var, f in functions}
    renamed = (relax.GlobalVar, lambda var: names[var.name_hint])
    return mapped(original["main"].without_attr("global_symbol"), renamed)


def configs_in(module: IRModule) -> dict[str, list[Any]]:
    return dict(json.loads(str(module.attrs[CONFIGS]))) if CONFIGS in module.attrs else {}
