"""A Relax function as a workload: one `main`, with static shapes and its weights apart."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import IRModule, relax, tirx

from tensorize.frontend.shapes import ShapeBindings
from tensorize.frontend.tvm_ir.signature import bind, evaluate, unique_names
from tensorize.frontend.tvm_ir.static_calls import with_static_calls
from tensorize.frontend.workload import Workload
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.workarounds.inline import inline_calls
from tensorize.workarounds.walk import collect

_GENERATED_NAME = re.compile(r"([gl]v[0-9_]*)?")
_KEEP_VALUES = {
    f"relax.{name}"
    for name in ("reshape", "flatten", "squeeze", "expand_dims", "permute_dims", "astype")
}
_OF_DATA = {f"relax.{x}" for x in ("unique", "nonzero", "dynamic_strided_slice", "tensor_to_shape")}


def load_relax(
    function: relax.Function,
    module: IRModule,
    name: str,
    shapes: ShapeBindings,
    arrays: Mapping[str, tuple[int, ...]],
) -> Workload:
    outputs = _output_names(function, name)
    weights = tuple(tensor.numpy() for tensor in function.attrs.get("params", ()))
    for parameter in function.params:
        _check_parameter(parameter, name)
    sizes = [p for p in function.params if isinstance(p.ty, relax.ShapeType)]
    tensors = [p for p in function.params if isinstance(p.ty, relax.TensorType)]
    count = len(tensors) - len(weights)
    if count < 0:
        raise TensorizeError(f"{name} has more `params` attached than parameters. Remove some.")
    inputs = dict(zip(unique_names([p.name for p in tensors[:count]]), tensors, strict=False))
    signature = bind(
        {key: _extents(parameter.ty) for key, parameter in inputs.items()},
        [extent for parameter in sizes for extent in parameter.ty.values],
        shapes,
        arrays,
    )
    static = [*signature.shapes.values(), *(weight.shape for weight in weights)]
    parameters = [
        relax.Var(p.name, relax.TensorType(shape, str(p.ty.dtype)))
        for p, shape in zip(tensors, static, strict=True)
    ]
    for parameter, weight in zip(parameters[count:], weights, strict=True):
        if str(parameter.ty.dtype) != weight.dtype.name:
            raise TensorizeError(
                f"The weight attached for {parameter.name} is {weight.dtype.name}, not "
                f"{parameter.ty.dtype}. Attach `params` in the order of the last parameters."
            )
    arguments = dict(zip(tensors, parameters, strict=True))
    arguments |= {p: relax.ShapeExpr(evaluate(p.ty.values, signature.values)) for p in sizes}
    result = _with_parameters(function, module, parameters, arguments)
    if _has_control(result):
        from tensorize.frontend.tvm_ir.control import load_with_control

        pairs = zip(inputs, parameters, static, strict=False)
        specs = [TensorSpec(key, shape, str(p.ty.dtype)) for key, p, shape in pairs]
        workload = load_with_control(result, specs, weights, outputs)
        return replace(workload, name=name, assumed=signature.assumed, original=(result, weights))
    result = _straightened(result)
    limits = _index_limits(result["main"])
    return Workload(
        name=name,
        module=result,
        inputs=tuple(
            TensorSpec(key, shape, str(p.ty.dtype), limits.get(p))
            for key, shape, p in zip(inputs, static, result["main"].params, strict=False)
        ),
        outputs=outputs,
        weights=weights,
        assumed=signature.assumed,
    )


def _bindings(function: relax.Function) -> list[Any]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _extents(ty: relax.TensorType) -> list[Any] | int:
    return list(ty.shape.values) if isinstance(ty.shape, relax.ShapeExpr) else int(ty.ndim)


def _check_parameter(parameter: Any, name: str) -> None:
    ty = parameter.ty
    is_tensor = isinstance(ty, relax.TensorType) and ty.dtype is not None
    if not is_tensor and not (isinstance(ty, relax.ShapeType) and ty.values is not None):
        raise TensorizeError(
            f"The parameter {parameter.name} of {name} is not a tensor of a known type. "
            'Declare it like R.Tensor((1, 128), "float32"), one parameter for each tensor.'
        )


def _with_parameters(
    function: relax.Function, module: IRModule, parameters: list[Any], arguments: dict[Any, Any]
) -> IRModule:
    """Pass static parameters for the declared ones, so that TVM infers every shape again."""
    bound = function.bind_params(arguments)
    main = relax.Function(parameters, bound.body, is_pure=function.is_pure)
    others = {var: f for var, f in module.functions_items() if var.name_hint != "main"}
    result = IRModule(others, global_infos=module.global_infos)
    result["main"] = main.with_attr("global_symbol", "main")
    return result


def _has_control(module: IRModule) -> bool:
    """Whether it branches or loops, or the data decides one of its shapes."""
    called, pending = {}, [module.get_global_var("main")]
    while pending:
        if (
            isinstance(function := module[var := pending.pop()], relax.Function)
            and var not in called
        ):
            called[var] = function
            pending.extend(relax.analysis.all_global_vars(function))
    bodies = [function.body for function in called.values()]
    operators = {getattr(x.op, "name", "") for x in collect(bodies, tvm.ir.Call)}
    is_recursive = any(
        x in called for group in relax.analysis.detect_recursion(module) for x in group
    )
    return bool(is_recursive or operators & _OF_DATA or collect(bodies, relax.If))


def _straightened(module: IRModule) -> IRModule:
    main = inline_calls(module)
    kernels = {var: module[var] for var in relax.analysis.all_global_vars(main)}
    result = IRModule(kernels, global_infos=module.global_infos)
    result["main"] = main.with_attr("global_symbol", "main")
    if any(isinstance(binding, relax.MatchCast) for binding in _bindings(main)):
        result = relax.transform.CanonicalizeBindings()(result)
    return with_static_calls(result)


def _output_names(function: relax.Function, name: str) -> tuple[str, ...]:
    values = {binding.var: binding.value for binding in _bindings(function)}

    def leaves(expr: Any, ty: Any) -> Iterator[str]:
        if isinstance(ty, relax.TensorType):
            yield str(expr.name) if isinstance(expr, tvm.ir.Var) else ""
        elif isinstance(ty, tvm.ir.TupleType):
            while isinstance(expr, tvm.ir.Var) and expr in values:
                expr = values[expr]
            fields = expr.fields if isinstance(expr, tvm.ir.Tuple) else [None] * len(ty.fields)
            for field, field_type in zip(fields, ty.fields, strict=True):
                yield from leaves(field, field_type)
        else:
            raise TensorizeError(f"{name} returns something that is no tensor. Return tensors.")

    names = list(leaves(function.body.body, function.body.body.ty))
    if not names:
        raise TensorizeError(f"{name} returns nothing. Return the tensors to compute.")
    numbered = ["out"] if len(names) == 1 else [f"out{i}" for i in range(len(names))]
    chosen = [
        b if _GENERATED_NAME.fullmatch(a) else a for a, b in zip(names, numbered, strict=True)
    ]
    return tuple(unique_names(chosen))


def _index_limits(function: relax.Function) -> dict[Any, int]:
    """For each parameter that `take` uses as indices, the length of the shortest axis."""
    origins = {parameter: parameter for parameter in function.params}
    limits: dict[Any, int] = {}
    for binding in _bindings(function):
        call = binding.value
        operator = getattr(getattr(call, "op", None), "name", None)
        if operator in _KEEP_VALUES and call.args[0] in origins:
            origins[binding.var] = origins[call.args[0]]
        elif operator == "relax.take" and call.args[1] in origins and call.attrs.mode == "fast":
            extents = _extents(call.args[0].ty)
            rows = None if isinstance(extents, int) else extents[int(call.attrs.axis or 0)]
            if isinstance(rows, tirx.IntImm):
                parameter = origins[call.args[1]]
                limits[parameter] = min(int(rows), limits.get(parameter, int(rows)))
    return limits
