"""Relax operators to TensorIR, with other definitions where TVM's are unsound."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, te, tirx, topi

from tensorize.support.errors import TensorizeError
from tensorize.workarounds import activations
from tensorize.workarounds.scans import legalized_cumsum
from tensorize.workarounds.walk import collect

_OF_TWO_VALUES = {
    f"relax.{name}"
    for name in (
        *("add", "subtract", "multiply", "divide", "floor_divide", "mod", "floor_mod", "power"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "atan2"),
        *("maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"),
        *("left_shift", "right_shift"),
    )
}
# Each part of a concatenation is a test for the elements after it, and an argument of its kernel.
_MOST_PARTS = 16


def legalize(module: Any) -> Any:
    own = {
        "relax.nn.layer_norm": _layer_norm,
        "relax.nn.group_norm": _group_norm,
        "relax.nn.instance_norm": _instance_norm,
        "relax.take": _take,
        "relax.concat": _concat,
        "relax.stack": _stack,
        "relax.cumsum": legalized_cumsum,
        "relax.sign": _elementwise(activations.sign),
        "relax.isfinite": _widened_test(topi.isfinite),
        "relax.isinf": _widened_test(topi.isinf),
        "relax.isnan": _widened_test(topi.isnan),
        "relax.log_add_exp": _log_add_exp,
        "relax.nn.gelu": _elementwise(activations.gelu),
        "relax.nn.gelu_tanh": _elementwise(activations.gelu_tanh),
        "relax.nn.leakyrelu": _leaky_relu,
        "relax.nn.selu": _elementwise(activations.selu),
        "relax.nn.softplus": _softplus,
    }
    try:
        with tvm.target.Target("llvm"):  # sorts and scans are lowered by target
            module = relax.transform.DecomposeOpsForInference()(module)
            module = relax.transform.LegalizeOps(_remembering(module, own))(module)
            return relax.backend.DispatchSortScan()(module)
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise TensorizeError(
            f"TVM cannot lower an operator of this model: {cause}. "
            "Rewrite that operator with simpler ones."
        ) from error


def _remembering(module: Any, own: dict[str, Any]) -> dict[str, Any]:
    """TVM builds a function anew for every call, though a model's layers repeat."""
    bodies = [x.body for x in module.functions.values() if isinstance(x, relax.Function)]
    operators = {x.op for x in collect(bodies, tvm.ir.Call) if isinstance(x.op, tvm.ir.Op)}
    rules = {str(x.name): x.get_attr("FLegalize") for x in operators} | own
    made: dict[int, tuple[Any, Any, dict[Any, int]]] = {}

    def legalized(builder: Any, call: Any) -> Any:
        if call.op.name in _OF_TWO_VALUES:
            call = _with_constants_named(builder, call)
        rule, arguments = rules[call.op.name], list(call.args)
        # A rule may look into a tuple or a shape, but it knows a tensor only by its type.
        tensors = [
            x for x in arguments if isinstance(x, tvm.ir.Var) and isinstance(x.ty, relax.TensorType)
        ]
        places = {x: at for at, x in enumerate(tensors)}
        kinds = [[places[x], x.ty] if x in places else x for x in arguments]
        key = tvm_ffi.Array([call.op, call.attrs, call.ty, kinds])
        known, first, order = made.get(number := tvm_ffi.structural_hash(key), (None, None, {}))
        if known is not None and tvm_ffi.structural_equal(known, key):
            given = [tensors[order[x]] if x in order else x for x in first.args[1].fields]
            return relax.call_tir(first.args[0], given, first.ty_args[0])
        result = rule(builder, call)
        is_call = isinstance(result, tvm.ir.Call) and result.op == tvm.ir.Op.get("relax.call_tir")
        # Beside the tensors it may be passed sizes, which follow from their types.
        passed = result.args[1].fields if is_call and len(result.args) == 2 else [None]
        if all(x in places or tvm.ir.is_prim_expr(x) for x in passed):
            made[number] = key, result, places
        return result

    return {name: legalized for name, rule in rules.items() if rule is not None}


def _with_constants_named(builder: Any, call: Any) -> Any:
    """TVM would write a scalar into the function, and simplify it as it does an index."""
    named = [builder.emit(x) if isinstance(x, tvm.ir.GenericConst) else x for x in call.args]
    return builder.normalize(tvm.ir.Call(call.op, named, call.attrs))


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for a function of one tensor's elements, and of numbers that TVM does not see."""

    def compute(x: Any, *numbers: Any) -> Any:
        def element(*at: Any) -> Any:
            value = x(*at).astype(_wide(x)) if "float" in str(x.dtype) else x(*at)
            return function(value, *(number() for number in numbers)).astype(x.dtype)

        return te.compute(x.shape, element, name=function.__name__)

    def rule(builder: Any, call: Any, *numbers: float) -> Any:
        (x,) = call.args
        scalars = [relax.const(number, _wide(x.ty)) for number in numbers]
        return builder.call_te(compute, x, *scalars, primfunc_name_hint=function.__name__)

    return rule


def _wide(tensor: Any) -> str:
    return "float64" if str(tensor.dtype) == "float64" else "float32"


def _widened_test(test: Callable[[Any], Any]) -> Callable[..., Any]:
    """TVM's do not take bfloat16."""
    return lambda builder, call: builder.call_te(lambda x: test(topi.cast(x, _wide(x))), *call.args)


def _leaky_relu(builder: Any, call: Any) -> Any:
    return _elementwise(activations.leaky_relu)(builder, call, call.attrs.alpha)


def _softplus(builder: Any, call: Any) -> Any:
    def softplus(x: Any, beta: Any, threshold: Any) -> Any:
        return tirx.Select(x * beta > threshold, x, activations.softplus(x * beta) / beta)

    return _elementwise(softplus)(builder, call, call.attrs.beta, call.attrs.threshold)


def _log_add_exp(builder: Any, call: Any) -> Any:
    def compute(*pair: Any) -> Any:
        x, y = (topi.broadcast_to(topi.cast(x, _wide(x)), call.ty.shape.values) for x in pair)
        wide = te.compute(x.shape, lambda *at: activations.log_add_exp(x(*at), y(*at)))
        return topi.cast(wide, pair[0].dtype)

    return builder.call_te(compute, *call.args, primfunc_name_hint="log_add_exp")


def _parts(builder: Any, call: Any) -> list[Any]:
    (parts,) = call.args
    if isinstance(parts, tvm.ir.Tuple):
        return list(parts.fields)
    return [builder.emit(relax.TupleGetItem(parts, at)) for at in range(len(parts.ty.fields))]


def _joined(builder: Any, parts: list[Any], axis: int) -> Any:
    """A few at a time. TVM's takes a time that is quadratic in their number."""
    while len(parts) > _MOST_PARTS:
        groups = (parts[at : at + _MOST_PARTS] for at in range(0, len(parts), _MOST_PARTS))
        parts = [builder.emit_te(topi.concatenate, group, axis) for group in groups]
    return builder.call_te(topi.concatenate, parts, axis)


def _concat(builder: Any, call: Any) -> Any:
    return _joined(builder, _parts(builder, call), call.attrs.axis)


def _stack(builder: Any, call: Any) -> Any:
    axis = int(call.attrs.axis or 0) % call.ty.ndim
    parts = [builder.emit(relax.op.expand_dims(x, axis)) for x in _parts(builder, call)]
    return relax.op.concat(parts, axis)


def _normalized(x: Any, axes: Sequence[int], epsilon: float) -> Any:
    """In two passes. TVM takes the variance as E[x^2] - E[x]^2, which a large mean wipes out."""
    wide = _wide(x)
    count = tirx.Cast(wide, math.prod(x.shape[axis] for axis in axes))
    x = topi.cast(x, wide)
    centred = x - topi.sum(x, axes, keepdims=True) / count
    variance = topi.sum(centred * centred, axes, keepdims=True) / count
    return centred * topi.rsqrt(variance + te.const(epsilon, wide))


def _norm(
    builder: Any, call: Any, normalize: Callable[[Any], Any], affine_axes: Sequence[int]
) -> Any:
    def compute(x: Any, gamma: Any, beta: Any) -> Any:
        y = normalize(x)

        def element(*at: Any) -> Any:
            where = tuple(at[axis] for axis in affine_axes)
            value = y[at] * gamma[where].astype(y.dtype) if call.attrs.scale else y[at]
            value = value + beta[where].astype(y.dtype) if call.attrs.center else value
            return value.astype(x.dtype)

        return te.compute(x.shape, element, name="norm")

    return builder.call_te(compute, *call.args, primfunc_name_hint="norm")


def _positive(call: Any, axes: Sequence[Any]) -> list[int]:
    return [int(axis) % call.args[0].ty.ndim for axis in axes]


def _layer_norm(builder: Any, call: Any) -> Any:
    """TVM's own does not take bfloat16."""
    axes = _positive(call, call.attrs.axes)
    return _norm(builder, call, lambda x: _normalized(x, axes, call.attrs.epsilon), axes)


def _instance_norm(builder: Any, call: Any) -> Any:
    axes, channel = _positive(call, call.attrs.axes), _positive(call, [call.attrs.channel_axis])
    return _norm(builder, call, lambda x: _normalized(x, axes, call.attrs.epsilon), channel)


def _group_norm(builder: Any, call: Any) -> Any:
    (channel,), groups = _positive(call, [call.attrs.channel_axis]), int(call.attrs.num_groups)
    axes = [channel + 1] + [axis + (axis > channel) for axis in _positive(call, call.attrs.axes)]

    def normalize(x: Any) -> Any:
        shape = list(x.shape)
        split = [*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :]]
        return topi.reshape(_normalized(topi.reshape(x, split), axes, call.attrs.epsilon), shape)

    return _norm(builder, call, normalize, [channel])


def _take(builder: Any, call: Any) -> Any:
    """TVM's default mode writes a warning to stderr for every use. Our graph checks the indices."""
    table, indices = call.args
    if call.attrs.mode != "fast" or not isinstance(indices.ty, relax.TensorType):
        return builder.call_te(topi.take, table, indices, call.attrs.axis, mode=call.attrs.mode)

    def take(x: Any, at: Any) -> Any:
        if call.attrs.axis is None:
            x = topi.reshape(x, [math.prod(x.shape)])
        axis = int(call.attrs.axis or 0) % len(x.shape)
        end = axis + len(at.shape)
        shape = [*x.shape[:axis], *at.shape, *x.shape[axis + 1 :]]
        return te.compute(shape, lambda *i: x(*i[:axis], at(*i[axis:end]), *i[end:]), name="take")

    return builder.call_te(take, table, indices)
