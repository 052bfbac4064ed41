"""Products, attention, norms and pools, in the forms that our rules find."""

import math
from typing import Any

import onnx_ir as ir
from onnxscript import opset23 as op

from tensorize.frontend.torch.operators import ATTENTIONS
from tensorize.frontend.torch.values import Call, Converters, Untranslated, Value, cast, wide

CONVERTERS = Converters()


@CONVERTERS.add("addmm")
def _addmm(call: Call, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    """With a `beta` of 0, even NaN in the bias is ignored."""
    dtype = wide(a.dtype)
    product = op.Cast(op.MatMul(a, b), to=dtype)
    product = product if alpha == 1 else op.Mul(product, cast(alpha, dtype))
    bias = cast(bias, dtype) if beta == 1 else op.Mul(cast(bias, dtype), cast(beta, dtype))
    return product if beta == 0 else op.Add(product, bias)


def _each(numbers: Any, rank: int) -> list[int]:
    """One stands for all axes."""
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * (rank // len(listed))


@CONVERTERS.add("convolution")
def _convolution(call: Call, x: Value, filters: Value, bias: Value | None, *_: Any) -> Value:
    given, rank = call.arguments, x.shape.rank() - 2
    names = "stride", "padding", "dilation", "output_padding"
    strides, pads, dilations, extra = (_each(given[name], rank) for name in names)
    options = {
        "strides": strides,
        "pads": pads * 2,
        "dilations": dilations,
        "group": given["groups"],
    }
    if given["transposed"]:
        return op.ConvTranspose(x, filters, bias, output_padding=extra, **options)
    return op.Conv(x, filters, bias, **options)


def _attention(call: Call, q: Value, k: Value, v: Value, *__: Any) -> Value:
    """ONNX's own would round the scores to 16 bits, where PyTorch keeps them in float32."""
    given, dtype, (batch, heads, _, depth) = call.arguments, wide(q.dtype), call.first.shape
    if given["dropout_p"]:
        raise Untranslated("it has dropout, as after `train()`")

    def for_each_head(x: Value) -> Value:
        if x.shape[1] == q.shape[1]:
            return x
        ones, own = call.shape([1, 1]), op.Shape(x, start=1, end=2)
        group = op.Concat(ones, op.Div(call.shape([heads]), own), ones, axis=0)
        whole = op.Concat(call.shape([batch, heads]), op.Shape(x, start=2), axis=0)
        return op.Reshape(op.Expand(op.Unsqueeze(x, [2]), group), whole)

    keys = op.Cast(op.Transpose(for_each_head(k), perm=[0, 1, 3, 2]), to=dtype)
    usual = op.Reciprocal(op.Sqrt(op.Cast(op.Squeeze(call.shape([depth])), to=dtype)))
    scale = usual if given["scale"] is None else cast(given["scale"], dtype)
    scores = op.Mul(op.MatMul(cast(q, dtype), keys), scale)
    zero, hidden = cast(0, dtype), cast(-math.inf, dtype)
    mask = given.get("attn_mask", given.get("attn_bias"))
    bias = None if mask is None else cast(mask, dtype)
    if given["is_causal"]:
        rows, columns = (op.Range(0, op.Gather(op.Shape(x), 2), 1) for x in (q, k))
        later = op.Where(op.Less(op.Unsqueeze(rows, [1]), columns), hidden, zero)
        bias = later if bias is None else op.Add(bias, later)
    shares = op.Softmax(scores if bias is None else op.Add(scores, bias), axis=-1)
    if mask is not None:
        shares = op.Where(op.Equal(op.ReduceMax(bias, [-1]), hidden), zero, shares)
    return op.MatMul(op.Cast(shares, to=v.dtype), for_each_head(v))


CONVERTERS.update(dict.fromkeys(ATTENTIONS, _attention))


@CONVERTERS.add("native_layer_norm")
def _layer_norm(call: Call, x: Value, shape: Any, scale: Any, shift: Any, epsilon: float) -> Any:
    dtype, axis = wide(x.dtype), -len(shape)
    scale = (
        op.Expand(cast(1, dtype), op.Shape(x, start=axis)) if scale is None else cast(scale, dtype)
    )
    shift = None if shift is None else cast(shift, dtype)
    options = {"axis": axis, "epsilon": epsilon, "stash_type": int(dtype)}
    return op.LayerNormalization(cast(x, dtype), scale, shift, **options)


@CONVERTERS.add("_native_batch_norm_legit_no_training")
def _batch_norm(call: Call, x: Value, *others: Any) -> Value:
    dtype, (scale, shift, mean, variance, _, epsilon) = wide(x.dtype), others
    factor = op.Reciprocal(op.Sqrt(op.Add(cast(variance, dtype), cast(epsilon, dtype))))
    factor = factor if scale is None else op.Mul(factor, cast(scale, dtype))
    offset = op.Sub(cast(0 if shift is None else shift, dtype), op.Mul(cast(mean, dtype), factor))
    by_channel = [-1, *[1] * (x.shape.rank() - 2)]
    return op.Add(
        op.Mul(cast(x, dtype), op.Reshape(factor, by_channel)), op.Reshape(offset, by_channel)
    )


def _pooled(call: Call, pool: Any, x: Value, rank: int, **options: Any) -> Any:
    given = call.arguments
    window = _each(given["kernel_size"], rank)
    strides, pads = _each(given["stride"] or window, rank), _each(given["padding"], rank)
    batch = op.Unsqueeze(x, [0]) if x.shape.rank() == rank + 1 else x
    options |= {"strides": strides, "pads": pads * 2, "ceil_mode": int(given["ceil_mode"])}
    return pool(batch, kernel_shape=window, **options)


def _max_pool(rank: int) -> Any:
    def convert(call: Call, x: Value, *_: Any) -> Value:
        if not x.dtype.is_floating_point():
            raise Untranslated("only floats can be pooled")
        dilations = _each(call.arguments["dilation"], rank)
        return call.reshaped(
            _pooled(call, op.MaxPool, x, rank, dilations=dilations)[0], call.result[0]
        )

    return convert


def _average_pool(rank: int) -> Any:
    def convert(call: Call, x: Value, *_: Any) -> Value:
        if call.arguments["divisor_override"] or not x.dtype.is_floating_point():
            raise Untranslated("only the plain average of floats is supported")
        counts_pads = int(call.arguments["count_include_pad"])
        return call.reshaped(_pooled(call, op.AveragePool, x, rank, count_include_pad=counts_pads))

    return convert


for _rank in (2, 3):
    CONVERTERS.add(f"max_pool{_rank}d_with_indices")(_max_pool(_rank))
    CONVERTERS.add(f"avg_pool{_rank}d")(_average_pool(_rank))


def _factors(call: Call) -> list[float | None]:
    given = call.arguments
    return given.get("scale_factors") or [given.get("scales_h"), given.get("scales_w")]


def _scales(call: Call, x: Value) -> list[float | None]:
    """Of the two last axes, where they are numbers. PyTorch ignores one that changes no size."""
    sizes = zip(x.shape[2:], call.result.shape[2:], strict=True)
    are_fixed = [(isinstance(a, int) and isinstance(b, int), a, b) for a, b in sizes]
    return [
        b / a if is_fixed and (a == b or not scale) else scale
        for (is_fixed, a, b), scale in zip(are_fixed, _factors(call), strict=True)
    ]


@CONVERTERS.add("upsample_nearest2d upsample_nearest2d.vec")
def _nearest(call: Call, x: Value, *_: Any) -> Value:
    """Where a scale is not whole, float32's rounding decides which element is taken."""
    single, wanted = ir.DataType.FLOAT, call.shape(call.result.shape)
    if all(scale and scale % 1 == 0 for scale in _scales(call, x)):
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(x, None, None, wanted, mode="nearest", **modes)
    for axis, scale in enumerate(_factors(call), 2):
        old, new = op.Gather(op.Shape(x), axis), op.Gather(wanted, axis)
        ratio = op.Div(op.Cast(old, to=single), op.Cast(new, to=single))
        step = cast(1 / scale, single) if scale else ratio
        step = op.Where(op.Or(op.Equal(new, old), op.Equal(new, op.Mul(old, 2))), ratio, step)
        places = op.Mul(op.Cast(op.Range(0, new, 1), to=single), step)
        x = op.Gather(x, op.Min(op.Cast(places, to=ir.DataType.INT64), op.Sub(old, 1)), axis=axis)
    return x


def _interpolating(mode: str) -> Any:
    def convert(call: Call, x: Value, _: Any, aligns: bool, *__: Any) -> Value:
        if not x.dtype.is_floating_point():
            raise Untranslated("only floats can be interpolated")
        kind = {"coordinate_transformation_mode": "align_corners" if aligns else "half_pixel"}
        if aligns or not any(_factors(call)):
            return op.Resize(x, None, None, call.shape(call.result.shape), mode=mode, **kind)
        scales = cast([1, 1, *_scales(call, x)], ir.DataType.FLOAT)
        return call.reshaped(op.Resize(x, None, scales, mode=mode, **kind))

    return convert


CONVERTERS.add("upsample_bilinear2d upsample_bilinear2d.vec")(_interpolating("linear"))
CONVERTERS.add("upsample_bicubic2d")(_interpolating("cubic"))


@CONVERTERS.add("grid_sampler_2d")
def _sample(call: Call, x: Value, grid: Value, mode: int, padding: int, aligns: bool) -> Value:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return op.GridSample(x, grid, mode=names[0], padding_mode=names[1], align_corners=int(aligns))
