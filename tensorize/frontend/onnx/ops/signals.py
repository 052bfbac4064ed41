"""Fourier transforms, as products with matrices of roots of unity.

A complex number is a last axis of two. A long transform is two shorter ones, as Cooley and Tukey's.

The sums are in float64. In float32 a quiet bin can cancel to exactly 0, and vocoders divide by it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorize.frontend.onnx.converters import Operator, Refusal
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Value,
    checked_axis,
    reduce_axes,
    replaced,
    shape_of,
    sizes,
)
from tensorize.frontend.onnx.ops.movement import Span, sliced
from tensorize.frontend.onnx.stacks import widened
from tensorize.sizes import Extent, is_fixed
from tensorize.sizes.tir import to_expression

# Up to these lengths one product is the faster, and its matrix is worth storing.
_LONGEST_UNCUT, _LONGEST_STORED = 256, 1024
_WORK, _NOISE = "float64", 1e-15
# A real signal's first and middle bins are real. They lean by far less than a rounding, so that
# a negative one has the phase +pi, as in PyTorch, though an exported atan2 asks for y > 0.
_LEAN = 2.0**-70


def _rotations(node: Node, length: Extent, sign: int) -> Value:
    """For each root of unity, the 2 by 2 matrix that multiplies a row of two by it."""
    if is_fixed(length):
        angles = sign * 2 * np.pi * np.arange(length) / length
        cos, sin = np.cos(angles), np.sin(angles)
        sin = np.where(abs(sin) < _NOISE, -_LEAN * cos, sin)
        return np.stack([cos, sin, -sin, cos], 1).reshape(length, 2, 2)

    def element(index: Sequence[Any]) -> Any:
        turns = index[0].astype(_WORK) / to_expression(length).astype(_WORK)
        angle = turns * tirx.const(sign * 2 * math.pi, _WORK)
        cos, sin = tirx.cos(angle), tirx.sin(angle)
        sin = tirx.Select(2 * index[0] % length == 0, cos * tirx.const(-_LEAN, _WORK), sin)
        return tirx.Select(index[1] == index[2], cos, sin * (index[2] - index[1]).astype(_WORK))

    return node.compute((length, 2, 2), element)


def _transformed(node: Node, x: Expr, bins: Extent, sign: int) -> Expr:
    """The first `bins` frequencies, along the last axis but one."""
    *outer, length, parts = shape_of(x)
    rotations = _rotations(node, length, sign)
    is_long = is_fixed(length) and length > _LONGEST_UNCUT
    factors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0] if is_long else []
    if factors:
        whole = _in_two_steps(node, x, factors[-1], rotations, sign)
        return sliced(node, whole, {len(outer): Span(0, bins)})

    def entry(index: Sequence[Any], table: Any) -> Any:
        return table(index[0] * index[2] % length, index[1], index[3])

    if is_fixed(length) and length <= _LONGEST_STORED:
        matrix = rotations[np.outer(range(length), range(bins)) % length].transpose(0, 2, 1, 3)
        matrix = matrix[:, :parts]
    else:
        matrix = node.compute((length, parts, bins, 2), entry, rotations)

    def element(index: Sequence[Any], signal: Any, roots: Any) -> Any:
        summed = reduce_axes([length, parts])
        return te.sum(signal(*index[:-2], *summed) * roots(*summed, *index[-2:]), axis=summed)

    return node.compute((*outer, bins, 2), element, x, matrix)


def _in_two_steps(node: Node, x: Expr, first: int, rotations: np.ndarray, sign: int) -> Expr:
    *outer, length, parts = shape_of(x)
    second = length // first

    def interleaved(index: Sequence[Any], source: Any) -> Any:
        return source(*index[:-3], index[-2] * second + index[-3], index[-1])

    def turned(index: Sequence[Any], source: Any, turns: Any) -> Any:
        *rest, k, n, part = index
        real, imaginary = (source(*rest, n, k, at) * turns(k, n, at, part) for at in range(2))
        return real + imaginary

    def joined(index: Sequence[Any], source: Any) -> Any:
        return source(*index[:-2], index[-2] % first, index[-2] // first, index[-1])

    x = _transformed(
        node, node.compute((*outer, second, first, parts), interleaved, x), first, sign
    )
    turns = rotations[np.outer(range(first), range(second))]
    x = _transformed(node, node.compute((*outer, first, second, 2), turned, x, turns), second, sign)
    return node.compute((*outer, length, 2), joined, x)


def _signal(node: Node, rank: int) -> Expr:
    shape = node.shape(0)
    if len(shape) < rank or (is_fixed(shape[-1]) and shape[-1] not in (1, 2)):
        raise Invalid("its input's last axis should hold one real part, or a complex number's two")
    node.needs.at_most(shape[-1], 2)
    return node.tensor(0, _WORK)


def _length(node: Node, index: int, default: Extent | None = None) -> Extent:
    (length,) = node.extents_in("", index) or [default]
    if length is None or (is_fixed(length) and length < 1):
        raise Invalid(f"it needs a positive {node.input_names[index]}")
    node.needs.at_most(1, length)
    return node.needs.most(length, 1)


def dft(node: Node) -> Expr:
    x, rank = _signal(node, 2), len(node.shape(0))
    (given,) = node.integers("", 2) or [node.attribute("axis", -2)]
    if (axis := checked_axis(given, rank)) == rank - 1:
        raise Invalid("its axis is that of the real and imaginary parts")
    is_inverse, is_halved = node.attribute("inverse"), node.attribute("onesided")
    order = [*replaced(range(rank - 1), axis), axis, rank - 1]
    x = node.emit(relax.op.permute_dims(x, order))
    *outer, extent, parts = shape_of(x)
    makes_real = is_inverse and is_halved
    length = _length(node, 1, 2 * (extent - 1) if makes_real else extent)
    x = widened(node, x, (*outer, length // 2 + 1 if makes_real else length, parts))

    def mirrored(index: Sequence[Any], half: Any) -> Any:
        *rest, at, part = index
        other = half(*rest, length - at, part) * (1 - 2 * part).astype(half.dtype)
        return tirx.if_then_else(at <= length // 2, half(*index), other)

    x = node.compute((*outer, length, parts), mirrored, x) if makes_real else x
    bins = length // 2 + 1 if is_halved and not is_inverse else length
    x = _transformed(node, x, bins, 1 if is_inverse else -1)
    x = x / node.cast(sizes(length), _WORK) if is_inverse else x
    x = sliced(node, node.emit(x), {rank - 1: Span(0, 1)}) if makes_real else x
    return node.cast(relax.op.permute_dims(x, np.argsort(order).tolist()), node.dtype(0))


def stft(node: Node) -> Expr:
    """As in ONNX Runtime, a real signal needs no last axis."""
    is_plain = len(node.shape(0)) == 2
    x = node.reshape(node.tensor(0, _WORK), (*node.shape(0), 1)) if is_plain else _signal(node, 3)
    (batch, extent, parts), step = shape_of(x), _length(node, 1)
    length = _length(node, 3, node.shape(2)[0] if node.has(2) else None)
    node.expect(2, (length,))
    if is_fixed(length, extent) and length > extent:
        raise Invalid(f"its frame of {length} is longer than the signal")
    node.needs.at_most(length, extent)
    shape = batch, node.needs.most(extent - length, 0) // step + 1, length, parts
    frames = node.compute(shape, lambda i, v: v(i[0], i[1] * step + i[2], i[3]), x)
    if node.has(2):
        frames = node.emit(frames * node.reshape(node.tensor(2, _WORK), (length, 1)))
    bins = length // 2 + 1 if node.attribute("onesided") else length
    return node.cast(_transformed(node, frames, bins, -1), node.dtype(0))


_OF_CONSTANTS = Refusal("its inputs are known only at run time", "Make them constants")
OPERATORS = {
    "DFT": Operator(dft, deciding=(2,), inferred="types"),
    "MelWeightMatrix": Operator(_OF_CONSTANTS, deciding=(0, 1, 2, 3, 4)),
    "STFT": Operator(stft, inferred="nothing"),
}
