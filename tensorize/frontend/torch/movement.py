"""Operators that make, move or pick elements. PyTorch has worked their results' shapes out."""

from typing import Any

import onnx_ir as ir
from onnxscript import opset23 as op
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorize.frontend.torch.strides import is_dense, memory_order
from tensorize.frontend.torch.values import (
    Call,
    Converters,
    Untranslated,
    Value,
    cast,
    filled,
    onnx_type,
    ranked,
    wide,
)

CONVERTERS = Converters()
_INT64 = ir.DataType.INT64


@CONVERTERS.add("view _unsafe_view squeeze.dims unsqueeze")
def _view(call: Call, x: Value, *_: Any) -> Value:
    return call.reshaped(x)


@CONVERTERS.add("as_strided")
def _restrided(call: Call, x: Value, *_: Any) -> Value:
    """Decompositions write one to reshape, or to mark a result as channels-last."""
    old, new = call.first, call.result
    pairs = (old.numel(), new.numel()), (old.storage_offset(), new.storage_offset())
    if not (
        is_dense(old) and is_dense(new) and all(statically_known_true(a == b) for a, b in pairs)
    ):
        raise Untranslated("it reads other elements than its input has, or some twice")
    order = memory_order(new)
    stored = op.Transpose(x, perm=memory_order(old)) if old.ndim else x
    stored = op.Reshape(stored, call.shape([new.shape[axis] for axis in order]))
    return (
        op.Transpose(stored, perm=sorted(range(new.ndim), key=order.__getitem__))
        if order
        else stored
    )


@CONVERTERS.add("clone alias _to_copy lift_fresh_copy prims:convert_element_type")
def _same(call: Call, x: Value, *_: Any) -> Value:
    return x


@CONVERTERS.add("slice.Tensor")
def _slice(call: Call, *_: Any) -> Value:
    """PyTorch may know that an end is within reach, where the importer would wait for the run."""
    is_fixed = all(isinstance(n, int) for n in call.result.shape)
    return call.as_stock() if is_fixed else call.reshaped(call.as_stock())


@CONVERTERS.add("expand")
def _expand(call: Call, x: Value, *_: Any) -> Value:
    return op.Expand(x, call.shape(call.result.shape))


@CONVERTERS.add("copy")
def _copy(call: Call, _: Value, source: Any, *__: Any) -> Value:
    return call.reshaped(filled(source, call.result, call))


@CONVERTERS.add("full full_like")
def _full(call: Call, _: Any, number: Any, *__: Any) -> Value:
    return filled(number, call.result, call)


@CONVERTERS.add("scalar_tensor empty.memory_format empty_permuted empty_strided")
def _scalar(call: Call, *_: Any) -> Value:
    return filled(call.arguments.get("s", 0), call.result, call)


@CONVERTERS.add("arange.start_step")
def _arange(call: Call, start: Any, _: Any, step: Any, *__: Any) -> Value:
    count = op.Reshape(call.shape(call.result.shape), cast([], _INT64))
    dtype = ir.DataType.DOUBLE if call.result.dtype.is_floating_point else _INT64
    places = op.Cast(op.Range(cast(0, _INT64), count, cast(1, _INT64)), to=dtype)
    is_plain = not isinstance(start, ir.Value) and not isinstance(step, ir.Value)
    if is_plain and (start, step) == (0, 1):
        return places
    return op.Add(op.Mul(places, cast(step, dtype)), cast(start, dtype))


@CONVERTERS.add("cat")
def _cat(call: Call, tensors: list[Value], axis: int) -> Value:
    """An empty tensor may have another rank."""
    dtype = onnx_type(call.result.dtype)
    return op.Concat(*(cast(x, dtype) for x in tensors if 0 not in x.shape), axis=axis)


@CONVERTERS.add("split_with_sizes")
def _split(call: Call, x: Value, _: Any, axis: int) -> list[Value]:
    parts, start = [], 0
    for fake in call.result:
        ends = call.shape([start]), call.shape([start := start + fake.shape[axis]])
        parts.append(op.Slice(x, *ends, [axis]))
    return parts


@CONVERTERS.add("flip")
def _flip(call: Call, x: Value, axes: list[int]) -> Value:
    return call.as_stock() if axes and x.shape.rank() else x


@CONVERTERS.add("constant_pad_nd")
def _pad(call: Call, x: Value, pads: list[Any], number: Any) -> Value:
    ends = [op.Reshape(cast(n, _INT64), [1]) for n in (*pads[::2], *pads[1::2])]
    axes = [-1 - at for at in range(len(pads) // 2)]
    return op.Pad(x, op.Concat(*ends, axis=0), cast(number, x.dtype), axes) if pads else x


@CONVERTERS.add("diagonal")
def _diagonal(call: Call, x: Value, offset: int, first: int, second: int) -> Value:
    rank = x.shape.rank()
    pair = [first % rank, second % rank]
    moved = op.Transpose(x, perm=[*(at for at in range(rank) if at not in pair), *pair])
    flat = op.Reshape(moved, [*[0] * (rank - 2), -1])
    width, count = op.Gather(op.Shape(x), pair[1]), op.Squeeze(call.shape(call.result.shape[-1:]))
    start = op.Add(op.Mul(width, max(-offset, 0)), max(offset, 0))
    places = op.Mul(op.Range(cast(0, _INT64), count, cast(1, _INT64)), op.Add(width, 1))
    return op.Gather(flat, op.Add(places, start), axis=-1)


def _from_zero(indices: Value, x: Value, axis: int) -> Value:
    """ONNX counts a negative index from the end, and PyTorch refuses it."""
    indices, length = cast(indices, _INT64), op.Gather(op.Shape(x), axis)
    return op.Where(op.Less(indices, cast(0, _INT64)), op.Sub(indices, length), indices)


@CONVERTERS.add("embedding")
def _embedding(call: Call, table: Value, indices: Value, *_: Any) -> Value:
    return op.Gather(table, _from_zero(indices, table, 0))


@CONVERTERS.add("index_select")
def _index_select(call: Call, x: Value, axis: int, indices: Value) -> Value:
    x = ranked(x)
    return call.reshaped(op.Gather(x, _from_zero(indices, x, axis), axis=axis))


@CONVERTERS.add("gather")
def _gather(call: Call, x: Value, axis: int, indices: Value, _: Any) -> Value:
    x = ranked(x)
    return call.reshaped(op.GatherElements(x, _from_zero(ranked(indices), x, axis), axis=axis))


@CONVERTERS.add("scatter.src scatter.value")
def _scatter(
    call: Call, x: Value, axis: int, indices: Value, source: Any, how: str = "none"
) -> Value:
    if 0 in indices.shape:
        return x
    x, indices = ranked(x), ranked(indices)
    if isinstance(source, ir.Value) and source.shape.rank():  # it may be larger than the indices
        source = op.Slice(source, [0] * x.shape.rank(), op.Shape(indices))
    else:
        source = op.Expand(cast(source, x.dtype), op.Shape(indices))
    places = _from_zero(indices, x, axis)
    return call.reshaped(op.ScatterElements(x, places, source, axis=axis, reduction=how))


@CONVERTERS.add("scatter_add")
def _scatter_add(call: Call, x: Value, axis: int, indices: Value, source: Value) -> Value:
    dtype = ir.DataType.INT32 if x.dtype == ir.DataType.BOOL else wide(x.dtype)
    return _scatter(call, cast(x, dtype), axis, indices, cast(source, dtype), "add")


@CONVERTERS.add("index.Tensor")
def _index(call: Call, x: Value, indices: list[Value | None]) -> Value:
    given = [(axis, x) for axis, x in enumerate(indices) if x is not None]
    if any(x.dtype in (ir.DataType.BOOL, ir.DataType.UINT8) for _, x in given):
        raise Untranslated("a mask as an index is not supported")
    if len(given) == 1:
        return op.Gather(x, given[0][1], axis=given[0][0])
    return call.as_stock(indices=[None if x is None else cast(x, _INT64) for x in indices])


@CONVERTERS.add("index_put")
def _index_put(call: Call, x: Value, indices: list[Any], values: Value, adds: bool) -> Value:
    """The axes that are indexed go first, as ScatterND has them."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given, rank = [indices[axis] for axis in axes], x.shape.rank()
    if any(index.dtype in (ir.DataType.BOOL, ir.DataType.UINT8) for index in given):
        if len(given) > 1 or adds or values.shape.rank():
            raise Untranslated("a mask as an index is supported only with one value")
        after = rank - axes[0] - given[0].shape.rank()
        mask = op.Cast(given[0], to=ir.DataType.BOOL)
        return op.Where(op.Unsqueeze(mask, list(range(-after, 0))) if after else mask, values, x)
    if adds and x.dtype == ir.DataType.BOOL:
        raise Untranslated("booleans cannot be accumulated")
    count = max(index.shape.rank() for index in given)
    shape = op.Shape(op.Max(*(cast(index, _INT64) for index in given)))
    places = [op.Unsqueeze(op.Expand(cast(index, _INT64), shape), [-1]) for index in given]
    order = [*axes, *(axis for axis in range(rank) if axis not in axes)]
    moved = op.Transpose(x, perm=order)
    # Where those axes are neighbours, the values have the indices' axes in their place.
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    rest = op.Shape(moved, start=len(axes))
    parts = op.Slice(rest, [0], [before]), shape, op.Slice(rest, [before], [rank])
    values = op.Reshape(op.Expand(values, whole := op.Concat(*parts, axis=0)), whole, allowzero=1)
    if before:
        last = range(before + count, rank - len(axes) + count)
        values = op.Transpose(values, perm=[*range(before, before + count), *range(before), *last])
    how = "add" if adds else "none"
    made = op.ScatterND(moved, op.Concat(*places, axis=-1), values, reduction=how)
    return op.Transpose(made, perm=sorted(range(rank), key=order.__getitem__))
