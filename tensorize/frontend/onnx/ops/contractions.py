"""Products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    Expr,
    Invalid,
    Node,
    Shape,
    Unsupported,
    Value,
    broadcast_shapes,
    reduce_axes,
    replaced,
    scalar,
    shape_of,
    wide_type,
)
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.reductions import reduced
from tensorize.frontend.onnx.ops.softmax import ratio_of
from tensorize.frontend.onnx.ops.window import (
    Slide,
    auto_pad,
    check_kernel,
    explicit_pads,
    output_extents,
    padded,
    per_axis,
    slides,
)
from tensorize.sizes import is_fixed
from tensorize.sizes.tir import to_extent
from tensorize.workarounds.extents import as_looped

_CONVOLUTIONS = {1: relax.op.nn.conv1d, 2: relax.op.nn.conv2d, 3: relax.op.nn.conv3d}


def factors_agree(node: Node, a: Shape, b: Shape) -> None:
    node.needs.alike(a[-1:], b[-2:])
    node.needs.broadcast(a[:-2], b[:-2])


def matmul(node: Node) -> Value:
    factors_agree(node, *node.shapes())
    if not node.shape(0)[-1]:
        return np.matmul(node.constant(0), node.constant(1)).astype(node.dtype(0))
    if (ratio := ratio_of(node, 0)) and min(map(len, node.shapes())) > 1:
        node.read_inputs.add(0)
        total = relax.op.matmul(ratio.terms, node.tensor(1), out_dtype="float32")
        return node.cast(node.emit(total) / ratio.sums, node.dtype(1))
    return stock.convert(node)


def gemm(node: Node) -> Expr:
    """TVM scales A, not the product, which overflows float16; and it sums float16 in float16."""

    def operand(index: int, flag: str) -> Expr:
        rank = len(node.shape(index))
        if not node.attribute(flag) or rank < 2:
            return node.tensor(index)
        order = [*range(rank - 2), rank - 1, rank - 2]
        return node.emit(relax.op.permute_dims(node.tensor(index), order))

    a, b = operand(0, "transA"), operand(1, "transB")
    factors_agree(node, shape_of(a), shape_of(b))
    return gemm_result(node, relax.op.matmul(a, b, out_dtype=wide_type(node.dtype(0))))


def gemm_result(node: Node, product: Expr) -> Expr:
    dtype = node.dtype(0)
    work = wide_type(dtype)

    def scaled(x: Expr, factor: float) -> Expr:
        if dtype not in FLOAT_TYPES and factor != int(factor):
            raise Unsupported(f"it scales integers by {factor}", "Cast its operands to a float")
        return x if factor == 1 else relax.op.multiply(x, scalar(factor, work))

    result = node.emit(scaled(product, node.attribute("alpha")))
    addend, beta = node.value(2), node.attribute("beta")
    node.needs.spread(shape_of(result), *node.shapes(2))
    if addend is not None and beta != 0:
        if broadcast_shapes(node.shape(2), shape_of(result)) != shape_of(result):
            raise Invalid(f"C does not broadcast to the product, {shape_of(result)}")
        result = relax.op.add(result, scaled(node.cast(addend, work), beta))
    return node.cast(result, dtype)


def conv_window(node: Node, weight: int) -> list[Slide]:
    """The window of a convolution whose weight is input number `weight`."""
    x, w, groups = node.shape(0), node.shape(weight), node.attribute("group")
    node.needs.alike(x[1:], [n * groups for n in w[1:2]])
    if len(x) != len(w) or groups < 1 or x[1] != w[1] * groups or w[0] % groups:
        raise Invalid(f"the input's channels do not fit the weight's, with group={groups}")
    if len(x) - 2 not in _CONVOLUTIONS:
        raise Unsupported(f"it has {len(x) - 2} spatial axes, and 1 to 3 are supported")
    return slides(node, w[2:])


def convolve(
    node: Node, x: Expr, w: Expr, window: Sequence[Slide], pads: Sequence[int], dtype: str
) -> Expr:
    call = _CONVOLUTIONS[len(window)](
        x,
        w,
        strides=[slide.stride for slide in window],
        padding=list(pads),
        dilation=[slide.dilation for slide in window],
        groups=node.attribute("group"),
        out_dtype=dtype,
    )
    given = shape_of(result := node.emit(call))
    # TVM may reach another formula for the same extents.
    shape = (*given[:2], *map(to_extent, as_looped(output_extents(window))))
    return result if given == shape else node.compute(shape, lambda i, sums: sums(*i), result)


def per_channel(node: Node, value: Value, channels: int) -> Expr:
    """One number, or one for each channel, shaped to broadcast over a convolution's output."""
    if shape_of(value) in ((), (1,)):
        return node.reshape(value, ())
    node.needs.alike(shape_of(value), [channels])
    if shape_of(value) != (channels,):
        raise Invalid(f"an input of shape {shape_of(value)} should have {channels} values")
    return node.reshape(value, (1, channels) + (1,) * (len(node.shape(0)) - 2))


def with_bias(node: Node, result: Expr, channels: int) -> Expr:
    dtype = node.dtype(0)
    if node.has(2):
        bias = per_channel(node, node.value(2), channels)
        result = relax.op.add(result, node.cast(bias, wide_type(dtype)))
    return node.cast(result, dtype)


def conv(node: Node) -> Expr:
    """TVM sums float16 in float16."""
    window = conv_window(node, 1)
    pads = [slide.before for slide in window] + [slide.after for slide in window]
    x = node.tensor(0)
    if not is_fixed(*pads):  # TVM's take only numbers
        x, pads = padded(node, x, window, 0), [0] * len(pads)
    result = convolve(node, x, node.tensor(1), window, pads, wide_type(node.dtype(0)))
    return with_bias(node, result, node.shape(1)[0])


def _transposed_slides(node: Node) -> list[Slide]:
    """For each axis, `before` is what is cut from the full output and `steps` is what is left."""
    sizes, kernel = node.shape(0)[2:], node.shape(1)[2:]
    rank = len(sizes)
    check_kernel(node, kernel)
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    extra, mode = per_axis(node, "output_padding", rank, 0), auto_pad(node)
    pads, wanted = explicit_pads(node, rank), node.attribute("output_shape")
    result = []
    for axis, size in enumerate(sizes):
        stride, dilation = strides[axis], dilations[axis]
        full = stride * (size - 1) + (kernel[axis] - 1) * dilation + 1 + extra[axis]
        before, steps = pads[axis], full - pads[axis] - pads[rank + axis]
        if wanted or mode.startswith("SAME"):
            steps = wanted[axis - rank] if wanted else min(size * stride, full)
            cut = max(full - steps, 0)  # a larger output grows at its end
            before = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
        node.needs.at_most(1, steps)
        if is_fixed(steps) and steps < 1:
            raise Invalid("its pads leave no output")
        result.append(Slide(size, kernel[axis], stride, dilation, before, 0, steps))
    return result


def conv_transpose(node: Node) -> Expr:
    """TVM ignores `output_shape`, and multiplies the zeros of a dilated kernel."""
    x, w, groups = node.shape(0), node.shape(1), node.attribute("group")
    node.needs.alike(x[1:], w[:1])
    if len(x) != len(w) or groups < 1 or x[1] != w[0] or w[0] % groups:
        raise Invalid(f"the input's channels do not fit the weight's, with group={groups}")
    window, dtype = _transposed_slides(node), node.dtype(0)
    work, depth, filters = wide_type(dtype), x[1] // groups, w[1]
    spans = [(slide.kernel - 1) * slide.dilation for slide in window]

    def spread(index: Sequence[Any], source: Any) -> Any:
        inside, inner = [], []
        for i, slide, span in zip(index[2:], window, spans, strict=True):
            position = i - (span - slide.before)
            inside += [position >= 0, position <= (slide.size - 1) * slide.stride]
            inside += [position % slide.stride == 0] if slide.stride > 1 else []
            inner.append(position // slide.stride)
        zero = tirx.const(0, dtype)
        return tirx.if_then_else(tirx.all(*inside), source(*index[:2], *inner), zero)

    def flipped(index: Sequence[Any], weight: Any) -> Any:
        f, c, *taps = index
        taps = [slide.kernel - 1 - r for slide, r in zip(window, taps, strict=True)]
        return weight(c, f, *taps) if groups == 1 else weight(first(f) + c, f % filters, *taps)

    def first(f: Any) -> Any:
        return f // filters * depth

    def element(index: Sequence[Any], source: Any, weight: Any) -> Any:
        n, f, *steps = index
        c, *taps = axes = reduce_axes((depth, *w[2:]))
        at = [y + r * slide.dilation for y, r, slide in zip(steps, taps, window, strict=True)]
        value = source(n, c if groups == 1 else first(f) + c, *at)
        return te.sum(value.astype(work) * weight(f, c, *taps).astype(work), axis=axes)

    extents = [slide.steps + span for slide, span in zip(window, spans, strict=True)]
    a = node.compute((*x[:2], *extents), spread, node.tensor(0))
    b = node.compute((filters * groups, depth, *w[2:]), flipped, node.tensor(1))
    sums = node.compute((x[0], filters * groups, *output_extents(window)), element, a, b)
    return with_bias(node, sums, filters * groups)


def zero_point(node: Node, index: int) -> Value | None:
    """Input number `index`, or None where it is absent or all zeros."""
    value = node.value(index)
    return None if isinstance(value, np.ndarray) and not value.any() else value


def per_row(node: Node, value: Value) -> Expr:
    """A zero point or a scale of a product's left operand, shaped to broadcast over the result."""
    shape = shape_of(value)
    if shape in ((), (1,)):
        return node.reshape(value, ())
    return node.reshape(value, (*shape, 1) if len(shape) == 1 else shape)


def integer_product(node: Node, a: Expr, b: Expr, a_zero: Value, b_zero: Value) -> Expr:
    """(a - a_zero) @ (b - b_zero) in int32, with the 8-bit operands multiplied as they are."""
    factors_agree(node, shape_of(a), shape_of(b))
    result = node.emit(relax.op.matmul(a, b, out_dtype="int32"))
    if a_zero is None and b_zero is None:
        return result
    a_shape, b_shape, final = shape_of(a), shape_of(b), shape_of(result)
    if len(a_shape) == 1 or len(b_shape) == 1:
        a = node.reshape(a, (1, *a_shape) if len(a_shape) == 1 else a_shape)
        b = node.reshape(b, (*b_shape, 1) if len(b_shape) == 1 else b_shape)
        return node.reshape(integer_product(node, a, b, a_zero, b_zero), final)
    if b_zero is not None:
        b_zero = node.cast(b_zero, "int32")
        node.needs.spread(replaced(b_shape, len(b_shape) - 2, 1), shape_of(b_zero))
        rows = reduced(node, te.sum, a, [len(a_shape) - 1], dtype="int32")
        result = relax.op.subtract(result, relax.op.multiply(rows, b_zero))
    if a_zero is not None:
        columns = reduced(node, te.sum, b, [len(b_shape) - 2], dtype="int32")
        if b_zero is not None:
            depth = scalar(a_shape[-1], "int32")
            columns = relax.op.subtract(columns, relax.op.multiply(b_zero, depth))
        a_zero = node.cast(per_row(node, a_zero), "int32")
        node.needs.spread((*a_shape[:-1], 1), shape_of(a_zero))
        result = relax.op.subtract(result, relax.op.multiply(columns, a_zero))
    return result


def matmul_integer(node: Node) -> Expr:
    """TVM widens both operands to int32 first, so no 8-bit instruction fits."""
    zeros = zero_point(node, 2), zero_point(node, 3)
    return integer_product(node, node.tensor(0), node.tensor(1), *zeros)


OPERATORS = {
    "Conv": Operator(conv),
    # ONNX's inference contradicts its definition in corner cases.
    "ConvTranspose": Operator(conv_transpose, inferred="types"),
    "Gemm": Operator(gemm),
    "MatMul": Operator(matmul),
    "MatMulInteger": Operator(matmul_integer),
}
