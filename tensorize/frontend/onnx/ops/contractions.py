"""Products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import relax, te, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    Expr,
    Invalid,
    Node,
    Unsupported,
    Value,
    broadcast_shapes,
    reduce_axes,
    scalar,
    shape_of,
)
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.softmax import ratio_of
from tensorize.frontend.onnx.ops.window import (
    Slide,
    auto_pad,
    output_extents,
    padded,
    per_axis,
    slides,
    stated_slides,
)
from tensorize.sizes import is_fixed
from tensorize.sizes.tir import to_extent
from tensorize.workarounds.extents import as_looped

_CONVOLUTIONS = {1: relax.op.nn.conv1d, 2: relax.op.nn.conv2d, 3: relax.op.nn.conv3d}


def factors(node: Node, a: Value, b: Value) -> list[Value]:
    """The two operands of a product, made to agree."""
    node.needs.alike(shape_of(a)[-1:], shape_of(b)[-2:])
    return node.broadcast(a, b, kept=2)


def matmul(node: Node) -> Value:
    node.inputs[:] = factors(node, *node.inputs)
    if not node.shape(0)[-1]:
        a, b = map(node.tensor, (0, 1))
        shape = shape_of(node.emitter.blocks.normalize(relax.op.matmul(a, b)))
        return node.compute(shape, lambda _: tirx.const(0, node.dtype(0)))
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

    a, b = factors(node, operand(0, "transA"), operand(1, "transB"))
    return gemm_result(node, relax.op.matmul(a, b, out_dtype=node.work_type))


def gemm_result(node: Node, product: Expr) -> Expr:
    dtype = node.dtype(0)
    work = node.work_type

    def scaled(x: Expr, factor: float) -> Expr:
        if dtype not in FLOAT_TYPES and factor != int(factor):
            raise Unsupported(f"it scales integers by {factor}", "Cast its operands to a float")
        return x if factor == 1 else relax.op.multiply(x, scalar(factor, work))

    result = node.emit(scaled(product, node.attribute("alpha")))
    addend, beta = node.value(2), node.attribute("beta")
    if addend is not None and beta != 0:
        addend = node.spread(addend, shape_of(result))
        if broadcast_shapes(shape_of(addend), shape_of(result)) != shape_of(result):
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
        result = relax.op.add(result, node.cast(bias, node.work_type))
    return node.cast(result, dtype)


def conv(node: Node) -> Expr:
    """TVM sums float16 in float16."""
    node.needs.spread(node.shape(1)[:1], *node.shapes(2))
    window = conv_window(node, 1)
    pads = [slide.before for slide in window] + [slide.after for slide in window]
    x = node.tensor(0)
    if not is_fixed(*pads):  # TVM's take only numbers
        x, pads = padded(node, x, window, 0), [0] * len(pads)
    result = convolve(node, x, node.tensor(1), window, pads, node.work_type)
    return with_bias(node, result, node.shape(1)[0])


def _transposed_slides(node: Node) -> list[Slide]:
    """For each axis, `before` is what is cut from the full output and `steps` is what is left."""
    window, mode = stated_slides(node, node.shape(1)[2:]), auto_pad(node)
    extra, wanted = per_axis(node, "output_padding", len(window), 0), node.attribute("output_shape")
    for axis, slide in enumerate(window):
        full = slide.stride * (slide.size - 1) + slide.span + extra[axis]
        before, steps = slide.before, full - slide.before - slide.after
        if wanted or mode.startswith("SAME"):
            stretched = node.needs.least(slide.size * slide.stride, full)
            steps = wanted[axis - len(window)] if wanted else stretched
            cut = node.needs.most(full - steps, 0)  # a larger output grows at its end
            before = cut // 2 if mode == "SAME_UPPER" else cut - cut // 2
        node.needs.at_most(1, steps)
        if is_fixed(steps) and steps < 1:
            raise Invalid("its pads leave no output")
        window[axis] = replace(slide, before=before, steps=steps)
    return window


def conv_transpose(node: Node) -> Expr:
    """TVM ignores `output_shape`, and multiplies the zeros of a dilated kernel."""
    x, w, groups = node.shape(0), node.shape(1), node.attribute("group")
    node.needs.alike(x[1:], w[:1])
    if len(x) != len(w) or groups < 1 or x[1] != w[0] or w[0] % groups:
        raise Invalid(f"the input's channels do not fit the weight's, with group={groups}")
    window, dtype = _transposed_slides(node), node.dtype(0)
    work, depth, filters = node.work_type, x[1] // groups, w[1]

    def spread(index: Sequence[Any], source: Any) -> Any:
        inside, inner = [], []
        for i, slide in zip(index[2:], window, strict=True):
            position = i - (slide.span - 1 - slide.before)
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

    extents = [slide.steps + slide.span - 1 for slide in window]
    a = node.compute((*x[:2], *extents), spread, node.tensor(0))
    b = node.compute((filters * groups, depth, *w[2:]), flipped, node.tensor(1))
    sums = node.compute((x[0], filters * groups, *output_extents(window)), element, a, b)
    return with_bias(node, sums, filters * groups)


OPERATORS = {
    "Conv": Operator(conv),
    # ONNX's inference contradicts its definition in corner cases.
    "ConvTranspose": Operator(conv_transpose, inferred="types"),
    "Gemm": Operator(gemm),
    "MatMul": Operator(matmul),
}
