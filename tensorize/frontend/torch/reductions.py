"""Reductions, with PyTorch's types, its scalars and its empty lists of axes."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnxscript import opset23 as op

from tensorize.frontend.torch.values import (
    Call,
    Converters,
    Untranslated,
    Value,
    cast,
    onnx_type,
    ranked,
    wide,
)

CONVERTERS = Converters()
_BOOL = ir.DataType.BOOL


def _axes(call: Call) -> list[int] | None:
    axes = call.arguments.get("dim")
    return [axes] if isinstance(axes, int) else list(axes) if axes else None


def _as_number(x: Value, dtype: ir.DataType | None = None) -> Value:
    """With an axis, in a type that ONNX reduces."""
    x = cast(x, dtype or x.dtype)
    is_narrow = x.dtype.is_integer() and x.dtype.bitwidth < 32
    return ranked(cast(x, ir.DataType.INT32 if is_narrow or x.dtype == _BOOL else wide(x.dtype)))


def _reducing(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def convert(call: Call, x: Value, *_: Any) -> Value:
        return call.reshaped(reduce(_as_number(x, onnx_type(call.result.dtype)), _axes(call)))

    return convert


CONVERTERS.add("sum.dim_IntList")(_reducing(op.ReduceSum))
CONVERTERS.add("prod prod.dim_int")(_reducing(op.ReduceProd))
CONVERTERS.add("amax max")(_reducing(op.ReduceMax))
CONVERTERS.add("amin min")(_reducing(op.ReduceMin))


@CONVERTERS.add("mean mean.dim")
def _mean(call: Call, x: Value, *_: Any) -> Value:
    if 0 in x.shape:
        raise Untranslated("its input is empty")
    return _reducing(op.ReduceMean)(call, x)


@CONVERTERS.add("any any.dim any.dims")
def _any(call: Call, x: Value, *_: Any) -> Value:
    if call.arguments.get("dim") in ([], ()):  # which here means none
        return cast(x, _BOOL)
    largest = op.ReduceMax(_as_number(x, _BOOL), _axes(call))
    return call.reshaped(op.Greater(largest, cast(0, ir.DataType.INT32)))


@CONVERTERS.add("var.correction")
def _variance(call: Call, x: Value, _: Any, correction: Any, __: Any) -> Value:
    if 0 in x.shape:
        raise Untranslated("its input is empty")
    x, axes = _as_number(x), _axes(call)
    deviation = op.Sub(x, op.ReduceMean(x, axes))
    count = op.ReduceProd(op.Gather(op.Shape(x), axes) if axes else op.Shape(x), keepdims=0)
    free = op.Sub(
        op.Cast(count, to=x.dtype), cast(1 if correction is None else correction, x.dtype)
    )
    return call.reshaped(op.Div(op.ReduceSum(op.Mul(deviation, deviation), axes), op.Relu(free)))


def _position(choose: Callable[..., Value], x: Value, axis: int) -> Value:
    """That of the first NaN, if there is one."""
    place = choose(x, axis=axis)
    if not x.dtype.is_floating_point():
        return place
    is_nan = op.Cast(op.IsNaN(x), to=ir.DataType.INT32)
    has_nan = op.Cast(op.ReduceMax(is_nan, [axis]), to=_BOOL)
    return op.Where(has_nan, op.ArgMax(is_nan, axis=axis), place)


def _choosing(choose: Callable[..., Value], reduce: Callable[..., Value]) -> Callable[..., Any]:
    def convert(call: Call, x: Value, axis: int | None, _: Any) -> Any:
        x = _as_number(x)
        if axis is None:
            dtype, x = x.dtype, op.Reshape(x, [-1])
            x.dtype = dtype
        place = _position(choose, x, axis or 0)
        if not isinstance(call.result, tuple | list):
            return call.reshaped(place)
        return [call.reshaped(y, call.result[0]) for y in (reduce(x, [axis]), place)]

    return convert


CONVERTERS.add("argmax max.dim")(_choosing(op.ArgMax, op.ReduceMax))
CONVERTERS.add("argmin min.dim")(_choosing(op.ArgMin, op.ReduceMin))


@CONVERTERS.add("cumsum")
def _cumsum(call: Call, x: Value, axis: int, _: Any) -> Value:
    return call.reshaped(op.CumSum(_as_number(x, onnx_type(call.result.dtype)), axis))


@CONVERTERS.add("_softmax")
def _softmax(call: Call, x: Value, axis: int, _: Any) -> Value:
    return call.reshaped(op.Softmax(ranked(cast(x, onnx_type(call.result.dtype))), axis=axis))


@CONVERTERS.add("_log_softmax")
def _log_softmax(call: Call, x: Value, axis: int, _: Any) -> Value:
    return call.reshaped(op.LogSoftmax(_as_number(x), axis=axis))


@CONVERTERS.add("topk")
def _top(call: Call, x: Value, _: Any, axis: int, largest: bool, __: Any) -> list[Value]:
    count = call.shape([call.result[0].shape[axis] if x.shape.rank() else 1])
    if x.dtype == ir.DataType.DOUBLE:
        raise Untranslated("float64 cannot be sorted")
    keys = x = _as_number(x)
    if x.dtype.is_floating_point():  # NaN counts as above infinity
        keys = cast(x, ir.DataType.DOUBLE)
        top, beyond = (cast(n, keys.dtype) for n in (1e300, 2e300))
        keys = op.Where(op.IsNaN(keys), beyond, op.Min(keys, top))
    places = op.TopK(keys, count, axis=axis, largest=int(largest))[1]
    values = op.GatherElements(x, places, axis=axis)
    return [call.reshaped(y, call.result[0]) for y in (values, places)]


@CONVERTERS.add("sort sort.stable")
def _sort(call: Call, x: Value, *_: Any) -> list[Value]:
    return _top(call, x, None, call.arguments["dim"], call.arguments["descending"], True)
