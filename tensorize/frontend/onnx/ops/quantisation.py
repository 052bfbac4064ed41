"""ONNX's quantisation operators. Each converter says what TVM's gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from tvm import relax, te, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    INTEGER_TYPES,
    NARROW_TYPES,
    Expr,
    Invalid,
    Node,
    Shape,
    Unsupported,
    Value,
    dtype_of,
    replaced,
    scalar,
    shape_of,
    wide_type,
)
from tensorize.frontend.onnx.ops.narrow_types import decoded, encoded
from tensorize.frontend.onnx.ops.reductions import reduced
from tensorize.frontend.quantised import Quantised
from tensorize.sizes import typical

_SHORTEST_ROW = 128


def zero_point(node: Node, index: int) -> Value | None:
    """Input number `index`, or None where it is absent or all zeros."""
    value = node.value(index)
    return None if isinstance(value, np.ndarray) and not value.any() else value


def _type_attribute(node: Node, name: str) -> str | None:
    code = node.attribute(name)
    return onnx.helper.tensor_dtype_to_np_dtype(code).name if code else None


def _table(node: Node, parameter: Value) -> Value:
    """A scale or a zero point, as a scalar or with the rank of the first input."""
    shape, given, block = node.shape(0), shape_of(parameter), node.attribute("block_size")
    node.attribute("axis")
    wanted: Shape = ()
    if given not in ((), (1,)):
        axis = node.axis(1)
        expected = replaced(shape, axis, -(-shape[axis] // block)) if block else (shape[axis],)
        node.needs.alike(expected, given)
        if given != expected:
            raise Invalid(f"its scale and zero point should have the shape {expected}")
        wanted = given if block else replaced((1,) * len(shape), axis, *given)
    table = decoded(node, node.emitter.known(parameter))
    return table.reshape(wanted) if isinstance(table, np.ndarray) else node.reshape(table, wanted)


def quantised_input(node: Node, dtype: str) -> Quantised:
    """The first input as codes, with the scale and the zero point that follow it."""
    zero, block = zero_point(node, 2), node.attribute("block_size")
    scales, zeros = _table(node, node.value(1)), None if zero is None else _table(node, zero)
    group = (1,) * len(node.shape(0))
    if block and any(shape_of(x) for x in (scales, zeros) if x is not None):
        group = replaced(group, node.axis(1), block)
    return Quantised(node.value(0), scales, zeros, group, np.dtype(dtype))


def _spread(node: Node, table: Value, x: Quantised) -> Expr:
    """One of the tables of `x`, shaped to broadcast over its codes."""
    if not shape_of(table) or set(x.group) == {1}:
        return node.emit(table)

    def element(index: Sequence[Any], source: Any) -> Any:
        return source(*(at // size for at, size in zip(index, x.group, strict=True)))

    return node.compute(shape_of(x.codes), element, table)


def dequantised(node: Node, x: Quantised) -> Expr:
    """Weights stay a record. Anything else becomes arithmetic."""
    if x.is_constant and x.codes.itemsize == 1:
        codes = decoded(node, x.codes) if "int" in dtype_of(x.codes) else x.codes
        return node.emit(replace(x, codes=codes))
    steps = decoded(node, x.codes)
    if x.zeros is not None:
        work = "int32" if dtype_of(steps) in INTEGER_TYPES else "float32"
        steps = node.cast(steps, work) - node.cast(_spread(node, x.zeros, x), work)
    scales = node.cast(_spread(node, x.scales, x), "float32")
    return node.cast(node.cast(steps, "float32") * scales, x.dtype.name)


def saturated(node: Node, steps: Expr, zero: Expr | None, dtype: str) -> Expr:
    """`steps` rounded to even, moved by the zero point, and clipped to an integer type."""
    steps = node.emit(steps)
    work, limits = dtype_of(steps), ml_dtypes.iinfo(dtype)
    result = node.elementwise(tirx.nearbyint, steps)
    if zero is not None:
        result = relax.op.add(result, node.cast(zero, work))
    result = relax.op.maximum(result, scalar(limits.min, work))
    result = node.emit(relax.op.minimum(result, scalar(limits.max, work)))
    return encoded(node, result, dtype) if dtype in NARROW_TYPES else node.cast(result, dtype)


def quantize_linear(node: Node) -> Expr:
    """TVM lacks blocked quantisation."""
    dtype = _type_attribute(node, "output_dtype") or (node.dtype(2) if node.has(2) else "uint8")
    if dtype not in (*INTEGER_TYPES, *NARROW_TYPES):
        raise Unsupported(f"it quantises to {dtype}", "Quantise to 8 or 16 bits")
    node.attribute("saturate")  # it concerns only float8
    precision = _type_attribute(node, "precision") or node.dtype(1)
    precision = precision if precision in FLOAT_TYPES else "float32"
    x = quantised_input(node, precision)
    scale = node.cast(_spread(node, x.scales, x), precision)
    steps = node.cast(relax.op.divide(node.tensor(0, precision), scale), wide_type(precision))
    zeros = None if x.zeros is None else _spread(node, x.zeros, x)
    if "int" in dtype:
        return saturated(node, steps, zeros, dtype)
    return encoded(
        node, steps if zeros is None else steps + node.cast(zeros, dtype_of(steps)), dtype
    )


def dequantize_linear(node: Node) -> Expr:
    """TVM lacks blocked quantisation, and weights of four bits."""
    dtype = _type_attribute(node, "output_dtype") or node.dtype(1)
    return dequantised(node, quantised_input(node, dtype))


def dynamically_quantised(node: Node, x: Expr, kept: int = 0) -> tuple[Expr, Expr, Expr]:
    """The codes, and a scale and a zero point for each position of the first `kept` axes."""
    shape, zero = shape_of(x), scalar(0, "float32")
    lows, highs, axes = x, x, range(kept, len(shape))
    if len(axes) > 1 and typical(shape[-1]) >= _SHORTEST_ROW:
        # Row by row first: threads can share that, and it joins a layer norm that made the rows.
        lows, highs = (reduced(node, extreme, x, axes[-1:]) for extreme in (te.min, te.max))
        highs = node.emit(relax.op.maximum(highs, lows))  # no change, but the two become one pass
    ends = shape[:kept] + (1,) * len(axes) if kept else ()
    low = node.reshape(relax.op.minimum(reduced(node, te.min, lows, axes), zero), ends)
    high = node.reshape(relax.op.maximum(reduced(node, te.max, highs, axes), zero), ends)
    scale = (high - low) / scalar(255, "float32")
    scale = node.emit(relax.op.where(relax.op.equal(high, low), scalar(1, "float32"), scale))
    point = saturated(node, relax.op.negative(low) / scale, None, "uint8")
    return saturated(node, x / scale, point, "uint8"), scale, point


def dynamic_quantize_linear(node: Node) -> tuple[Expr, Expr, Expr]:
    """On a tensor of zeros, TVM's scale is 0 and it divides by that."""
    return dynamically_quantised(node, node.tensor(0))


OPERATORS = {
    "DequantizeLinear": Operator(dequantize_linear),
    "DynamicQuantizeLinear": Operator(dynamic_quantize_linear),
    "QuantizeLinear": Operator(quantize_linear),
}
