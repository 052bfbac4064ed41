"""Operators between DequantizeLinear and QuantizeLinear, computed on the 8-bit codes.

A scale that is the same for all terms of a sum moves behind it, and the sum is then exact.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax

from tensorize.frontend.onnx.node import Converter, Expr, Node, Value, dtype_of, shape_of
from tensorize.frontend.onnx.ops.contractions import gemm_result, per_channel, with_bias
from tensorize.frontend.onnx.ops.integer_products import integer_convolution, integer_product
from tensorize.frontend.onnx.ops.pooling import max_pool
from tensorize.frontend.onnx.ops.quantisation import dequantised, quantised_input, zero_point
from tensorize.frontend.onnx.ops.window import slides
from tensorize.frontend.quantised import Quantised
from tensorize.sizes import is_fixed

# More products than this, each of up to 255 * 255, could overflow int32.
LONGEST_SUM = (2**31 - 1) // 255**2


class Dequantised:
    """Remembers the codes behind each dequantised tensor."""

    def __init__(self) -> None:
        self._known: dict[Expr, Quantised] = {}

    def converter(self, node: Node, usual: Converter) -> Converter:
        """One that works on the codes of the node's inputs, if it can, and else the usual one."""
        if node.operator == "DequantizeLinear":
            return functools.partial(self._dequantize, usual)
        known = [self._known.get(x) if isinstance(x, tvm.ir.Var) else None for x in node.inputs[:2]]
        on_codes: Callable[..., Value | None]
        if node.operator in _PRODUCTS and all(known):
            on_codes = _PRODUCTS[node.operator]
        elif node.operator in _UNARY and known[0]:
            on_codes, known = _UNARY[node.operator], known[:1]
        else:
            return usual

        def convert(node: Node) -> Value:
            result = on_codes(node, *filter(None, known))
            if result is None:
                return usual(node)
            node.read_inputs.update(range(len(known)))
            if isinstance(result, Quantised):
                is_weights = known[0] and known[0].is_constant  # which are to stay a record
                real = node.emit(usual(node)) if is_weights else dequantised(node, result)
                self._known[real] = result
                return real
            return result

        return convert

    def _dequantize(self, usual: Converter, node: Node) -> Expr:
        result = node.emit(usual(node))
        is_bytes = node.dtype(0) in ("int8", "uint8") and not node.attribute("block_size")
        if is_bytes and dtype_of(result) == node.dtype(1) == "float32":
            self._known[result] = quantised_input(node, "float32")
        return result


def _varies_along(x: Quantised) -> set[int]:
    """The dimensions along which its scale or its zero point does."""
    return {d for table in x.tables.values() for d, n in enumerate(shape_of(table)) if n != 1}


def _transposed(node: Node, x: Quantised, order: list[int]) -> Quantised:
    def permute(value: Value, order: list[int]) -> Value:
        if not shape_of(value):
            return value
        return node.emit(relax.op.permute_dims(node.emit(value), order))

    return x.transpose(order, permute)


def _is_short(terms: int) -> bool:
    return is_fixed(terms) and terms <= LONGEST_SUM


def _conv(node: Node, x: Quantised, w: Quantised) -> Expr | None:
    filters, *window = node.shape(1)
    if _varies_along(x) or _varies_along(w) - {0} or not _is_short(math.prod(window)):
        return None
    w_scale, w_zero = (
        None if table is None else node.reshape(table, shape_of(table)[:1])
        for table in (w.scales, w.zeros)
    )
    sums = integer_convolution(node, 1, node.emit(x.codes), node.emit(w.codes), x.zeros, w_zero)
    scale = node.emit(x.scales) * per_channel(node, w_scale, filters)
    return with_bias(node, node.cast(sums, "float32") * scale, filters)


def _matmul(node: Node, a: Quantised, b: Quantised) -> Expr | None:
    a_rank, b_rank = len(a.group), len(b.group)
    if min(a_rank, b_rank) < 2 or a_rank - 1 in _varies_along(a) or b_rank - 2 in _varies_along(b):
        return None
    if not _is_short(shape_of(a.codes)[-1]):
        return None
    sums = integer_product(node, node.emit(a.codes), node.emit(b.codes), a.zeros, b.zeros)
    return node.cast(sums, "float32") * (node.emit(a.scales) * node.emit(b.scales))


def _gemm(node: Node, a: Quantised, b: Quantised) -> Expr | None:
    if len(a.group) != 2 or len(b.group) != 2:
        return None
    a = _transposed(node, a, [1, 0]) if node.attribute("transA") else a
    b = _transposed(node, b, [1, 0]) if node.attribute("transB") else b
    product = _matmul(node, a, b)
    return None if product is None else gemm_result(node, product)


def _transpose(node: Node, x: Quantised) -> Quantised | None:
    dimensions = list(range(len(x.group)))
    order = list(node.attribute("perm", dimensions[::-1]))
    return _transposed(node, x, order) if sorted(order) == dimensions else None


def _has_plain_scale(x: Quantised) -> bool:
    """Whether it is one positive number, with which no code overflows or underflows."""
    is_number = not _varies_along(x) and isinstance(x.scales, np.ndarray)
    return is_number and 1e-30 < x.scales.item() < 1e30


def _max_pool(node: Node, x: Quantised) -> Quantised | None:
    if node.wants(1) or not _has_plain_scale(x):
        return None
    if any(slide.may_miss_the_input for slide in slides(node, node.attribute("kernel_shape"))):
        return None  # a window of padding alone has no code for its maximum
    return replace(x, codes=node.emit(max_pool(replace(node, inputs=[x.codes]))[0]))


def _quantize(node: Node, x: Quantised) -> Expr | None:
    """With the scale and the zero point that it had, a tensor gets its codes back."""
    pairs = (x.scales, node.value(1)), (x.zeros, zero_point(node, 2))
    is_same = all(
        np.array_equal(old.ravel(), new.ravel())
        if isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
        else old is new
        for old, new in pairs
    )
    is_plain = node.has(2) and node.dtype(1) == "float32" and set(node.attributes) <= {"axis"}
    if not (is_same and is_plain and _has_plain_scale(x) and node.dtype(2) == dtype_of(x.codes)):
        return None
    node.attribute("axis")
    return node.emit(x.codes)


_PRODUCTS = {"Conv": _conv, "Gemm": _gemm, "MatMul": _matmul}
_UNARY = {"MaxPool": _max_pool, "QuantizeLinear": _quantize, "Transpose": _transpose}
