"""Operators between DequantizeLinear and QuantizeLinear, computed on the 8-bit codes.

A scale that is the same for all terms of a sum moves behind it, and the sum is then exact.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from tensorize.frontend.onnx.node import Converter, Expr, Node, Value, dtype_of, shape_of
from tensorize.frontend.onnx.ops.contractions import (
    gemm_result,
    integer_product,
    per_channel,
    with_bias,
    zero_point,
)
from tensorize.frontend.onnx.ops.integer_products import integer_convolution
from tensorize.frontend.onnx.ops.pooling import max_pool
from tensorize.frontend.onnx.ops.window import slides
from tensorize.sizes import is_fixed

# More products than this, each of up to 255 * 255, could overflow int32.
LONGEST_SUM = (2**31 - 1) // 255**2


@dataclass(frozen=True, eq=False)
class _Quantised:
    """The float32 tensor `(codes - zero) * scale`."""

    codes: Value
    scale: Value
    zero: Value | None
    # The axis along which the scale and the zero point vary.
    axis: int | None

    @property
    def rank(self) -> int:
        return len(shape_of(self.codes))

    def spread(self, node: Node, parameter: Value | None) -> Expr:
        """The scale or the zero point, shaped to broadcast over the codes."""
        if parameter is None:
            return None
        if self.axis is None:
            return node.reshape(parameter, ())
        return node.reshape(parameter, shape_of(parameter) + (1,) * (self.rank - self.axis - 1))

    def transposed(self, node: Node, order: list[int]) -> _Quantised:
        codes = node.emit(relax.op.permute_dims(node.emit(self.codes), order))
        return replace(
            self, codes=codes, axis=None if self.axis is None else order.index(self.axis)
        )

    def real(self, node: Node) -> Expr:
        steps = node.cast(self.codes, "int32")
        if self.zero is not None:
            steps = steps - node.cast(self.spread(node, self.zero), "int32")
        return node.emit(node.cast(steps, "float32") * self.spread(node, self.scale))


class Dequantised:
    """Remembers the codes behind each dequantised tensor."""

    def __init__(self) -> None:
        self._known: dict[Expr, _Quantised] = {}

    def converter(self, node: Node, usual: Converter) -> Converter:
        """One that works on the codes of the node's inputs, if it can, and else the usual one."""
        if node.operator == "DequantizeLinear":
            return functools.partial(self._dequantize, usual)
        known = [
            None if x is None or isinstance(x, np.ndarray | list) else self._known.get(x)
            for x in node.inputs[:2]
        ]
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
            if isinstance(result, _Quantised):
                real = result.real(node)
                self._known[real] = result
                return real
            return result

        return convert

    def _dequantize(self, usual: Converter, node: Node) -> Expr:
        result, zero = node.emit(usual(node)), zero_point(node, 2)
        is_bytes = node.dtype(0) in ("int8", "uint8") and not node.attribute("block_size")
        if is_bytes and dtype_of(result) == node.dtype(1) == "float32":
            sizes = {math.prod(shape_of(x)) for x in (node.value(1), zero) if x is not None}
            if len(sizes) == 1:
                axis = None if sizes == {1} else node.axis(1)
                self._known[result] = _Quantised(node.value(0), node.value(1), zero, axis)
        return result


def _is_short(terms: int) -> bool:
    return is_fixed(terms) and terms <= LONGEST_SUM


def _conv(node: Node, x: _Quantised, w: _Quantised) -> Expr | None:
    filters, *window = node.shape(1)
    if x.axis is not None or w.axis or not _is_short(math.prod(window)):
        return None
    sums = integer_convolution(node, 1, node.emit(x.codes), node.emit(w.codes), x.zero, w.zero)
    scale = x.spread(node, x.scale) * per_channel(node, w.scale, filters)
    return with_bias(node, node.cast(sums, "float32") * scale, filters)


def _matmul(node: Node, a: _Quantised, b: _Quantised) -> Expr | None:
    if min(a.rank, b.rank) < 2 or a.axis == a.rank - 1 or b.axis == b.rank - 2:
        return None
    if not _is_short(shape_of(a.codes)[-1]):
        return None
    zeros = a.spread(node, a.zero), b.spread(node, b.zero)
    sums = integer_product(node, node.emit(a.codes), node.emit(b.codes), *zeros)
    return node.cast(sums, "float32") * (a.spread(node, a.scale) * b.spread(node, b.scale))


def _gemm(node: Node, a: _Quantised, b: _Quantised) -> Expr | None:
    if a.rank != 2 or b.rank != 2:
        return None
    a = a.transposed(node, [1, 0]) if node.attribute("transA") else a
    b = b.transposed(node, [1, 0]) if node.attribute("transB") else b
    product = _matmul(node, a, b)
    return None if product is None else gemm_result(node, product)


def _transpose(node: Node, x: _Quantised) -> _Quantised | None:
    order = list(node.attribute("perm", range(x.rank)[::-1]))
    return x.transposed(node, order) if sorted(order) == list(range(x.rank)) else None


def _has_plain_scale(x: _Quantised) -> bool:
    """Whether it is one positive number, with which no code overflows or underflows."""
    return x.axis is None and isinstance(x.scale, np.ndarray) and 1e-30 < x.scale.item() < 1e30


def _max_pool(node: Node, x: _Quantised) -> _Quantised | None:
    if node.wants(1) or not _has_plain_scale(x):
        return None
    for slide in slides(node, node.attribute("kernel_shape")):
        positions = slide.positions()
        if not ((positions >= 0) & (positions < slide.size)).any(axis=1).all():
            return None  # a window of padding alone has no code for its maximum
    return replace(x, codes=node.emit(max_pool(replace(node, inputs=[x.codes]))[0]))


def _quantize(node: Node, x: _Quantised) -> Expr | None:
    """With the scale and the zero point that it had, a tensor gets its codes back."""
    pairs = (x.scale, node.value(1)), (x.zero, zero_point(node, 2))
    is_same = all(
        old is new or (isinstance(old, np.ndarray) and new is not None and np.array_equal(old, new))
        for old, new in pairs
    )
    is_plain = node.has(2) and node.dtype(1) == "float32" and set(node.attributes) <= {"axis"}
    if not (is_same and is_plain and _has_plain_scale(x) and node.dtype(2) == dtype_of(x.codes)):
        return None
    node.attribute("axis")
    return node.emit(x.codes)


_PRODUCTS = {"Conv": _conv, "Gemm": _gemm, "MatMul": _matmul}
_UNARY = {"MaxPool": _max_pool, "QuantizeLinear": _quantize, "Transpose": _transpose}
