"""Integer products and convolutions. Operands stay 8 bits wide."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, te

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    INTEGER_TYPES,
    Expr,
    Node,
    Unsupported,
    Value,
    reduce_axes,
    replaced,
    shape_of,
    sizes,
)
from tensorize.frontend.onnx.ops.contractions import (
    conv_window,
    convolve,
    factors,
    per_channel,
)
from tensorize.frontend.onnx.ops.quantisation import saturated, zero_point
from tensorize.frontend.onnx.ops.reductions import reduced
from tensorize.frontend.onnx.ops.window import Slide, output_extents, padded, window_index


def per_row(node: Node, value: Value) -> Expr:
    """A zero point or a scale of a product's left operand, shaped to broadcast over the result."""
    shape = shape_of(value)
    if shape in ((), (1,)):
        return node.reshape(value, ())
    return node.reshape(value, (*shape, 1) if len(shape) == 1 else shape)


def integer_product(node: Node, a: Expr, b: Expr, a_zero: Value, b_zero: Value) -> Expr:
    """(a - a_zero) @ (b - b_zero) in int32, with the 8-bit operands multiplied as they are."""
    a, b = factors(node, a, b)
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
            depth = node.emit(sizes(a_shape[-1], "int32"))
            columns = relax.op.subtract(columns, relax.op.multiply(b_zero, depth))
        a_zero = node.cast(per_row(node, a_zero), "int32")
        node.needs.spread((*a_shape[:-1], 1), shape_of(a_zero))
        result = relax.op.subtract(result, relax.op.multiply(columns, a_zero))
    return result


def matmul_integer(node: Node) -> Expr:
    """TVM widens both operands to int32 first, so no 8-bit instruction fits."""
    zeros = zero_point(node, 2), zero_point(node, 3)
    return integer_product(node, node.tensor(0), node.tensor(1), *zeros)


def _window_sums(node: Node, x: Expr, window: Sequence[Slide], filters: int) -> Expr:
    """The sum of all that each output element reads from the padded `x`."""
    groups, extents = node.attribute("group"), output_extents(window)
    batch, depth = node.shape(0)[0], node.shape(0)[1] // groups

    def element(index: Sequence[Any], source: Any) -> Any:
        c, *taps = axes = reduce_axes([depth, *(slide.kernel for slide in window)])
        value = source(index[0], index[1] * depth + c, *window_index(window, index[2:], taps))
        return te.sum(value.astype("int32"), axis=axes)

    sums = node.compute((batch, groups, *extents), element, x)
    return node.compute(
        (batch, filters, *extents), lambda i, s: s(i[0], i[1] // (filters // groups), *i[2:]), sums
    )


def _convolution_of(node: Node, weight: int, input_zero: int, weight_zero: int) -> Expr:
    """The arguments are the numbers of the node's inputs."""
    zeros = zero_point(node, input_zero), zero_point(node, weight_zero)
    return integer_convolution(node, weight, node.tensor(0), node.tensor(weight), *zeros)


def integer_convolution(
    node: Node, weight: int, x: Expr, w: Expr, x_zero: Value | None, w_zero: Value | None
) -> Expr:
    """The sums in int32. `w` has the shape of the node's input number `weight`."""
    window, shape = conv_window(node, weight), node.shape(weight)
    filters = shape[0]
    # The padding is the real number 0, which is stored as the zero point.
    x = padded(node, x, window, 0 if x_zero is None else node.reshape(x_zero, ()))
    result = convolve(node, x, w, window, [0] * 2 * len(window), "int32")
    if w_zero is not None:
        w_zero = node.cast(per_channel(node, w_zero, filters), "int32")
        result = result - _window_sums(node, x, window, filters) * w_zero
    if x_zero is not None:
        sums = reduced(node, te.sum, w, range(1, len(shape)), "int32")
        sums = per_channel(node, node.reshape(sums, [filters]), filters)
        if w_zero is not None:
            sums = sums - w_zero * node.emit(sizes(math.prod(shape[1:]), "int32"))
        result = result - sums * node.cast(node.reshape(x_zero, ()), "int32")
    return result


def _requantized(node: Node, sums: Expr, left_scale: Expr, right_scale: Expr) -> Expr:
    scales = left_scale, right_scale, node.value(6)
    left, right, output = (node.cast(scale, "float32") for scale in scales)
    sums = node.cast(sums, "float32")
    node.needs.spread(shape_of(sums), shape_of(left), shape_of(right))
    steps = sums * (left * right / node.reshape(output, ()))
    return saturated(node, steps, node.reshape(node.value(7), ()), node.dtype(7))


def _qlinear_conv(node: Node) -> Expr:
    sums, filters = _convolution_of(node, 3, 2, 5), node.shape(3)[0]
    if node.has(8):
        sums = relax.op.add(sums, per_channel(node, node.value(8), filters))
    scales = node.reshape(node.value(1), ()), per_channel(node, node.value(4), filters)
    return _requantized(node, sums, *scales)


def _qlinear_matmul(node: Node) -> Expr:
    if any(node.dtype(index) not in INTEGER_TYPES for index in (0, 3, 7)):
        raise Unsupported("its operands are not integers", "Quantise to int8 or uint8")
    zeros = zero_point(node, 2), zero_point(node, 5)
    sums = integer_product(node, node.tensor(0), node.tensor(3), *zeros)
    right = node.reshape(node.value(4), ()) if shape_of(node.value(4)) == (1,) else node.value(4)
    return _requantized(node, sums, per_row(node, node.value(1)), right)


OPERATORS = {
    "ConvInteger": Operator(lambda node: _convolution_of(node, 1, 2, 3)),
    "MatMulInteger": Operator(matmul_integer),
    "QLinearConv": Operator(_qlinear_conv),
    "QLinearMatMul": Operator(_qlinear_matmul),
}
