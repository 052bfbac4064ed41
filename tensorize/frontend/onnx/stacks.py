"""Sequences as tensors, for when their lengths or their positions are known only at run time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from tensorize.frontend.onnx.node import (
    Node,
    Shape,
    Stack,
    Unsupported,
    Value,
    dtype_of,
    shape_of,
    sizes,
)
from tensorize.sizes import Extent


def item_shape(stack: Stack) -> Shape:
    return shape_of(stack.items)[1:]


def length_of(sequence: list[Value] | Stack) -> Extent:
    return len(sequence) if isinstance(sequence, list) else shape_of(sequence.items)[0]


def zero_like(tensor: Any) -> Any:
    return tirx.const(0, "int32").astype(tensor.dtype)


def widened(node: Node, x: Value, shape: Shape) -> Value:
    """Padded with zeros at the ends of its axes."""
    old = shape_of(x)

    def element(index: Sequence[Any], source: Any) -> Any:
        inside = [i < n for i, n, new in zip(index, old, shape, strict=True) if n != new]
        return tirx.if_then_else(tirx.all(*inside), source(*index), zero_like(source))

    return x if old == shape else node.compute(shape, element, x)


def enclosing(node: Node, shapes: Sequence[Shape]) -> tuple[Shape, frozenset[int]]:
    """The least shape that holds each, and the axes along which they differ."""
    if len({len(shape) for shape in shapes}) > 1:
        raise Unsupported("a sequence that varies holds tensors of different ranks")
    axes = list(zip(*shapes, strict=True))
    ragged = frozenset(axis for axis, extents in enumerate(axes) if len(set(extents)) > 1)
    return tuple(functools.reduce(node.needs.most, extents) for extents in axes), ragged


def as_stack(
    node: Node, sequence: list[Value] | Stack, like: tuple[Shape, str] = ((), "")
) -> Stack:
    """`like` gives the shape and the type of the tensors, if it has none to show."""
    if isinstance(sequence, Stack):
        return sequence
    if not sequence:
        shape, dtype = like[0], like[1] or "float32"
        items = node.compute((0, *shape), lambda _: tirx.const(0, "int32").astype(dtype))
        return Stack(items, np.empty((0, len(shape) + 1), "int64"))
    shape, ragged = enclosing(node, [shape_of(x) for x in sequence])
    items = node.emit(relax.op.stack([node.emit(widened(node, x, shape)) for x in sequence]))
    return Stack(items, sizes([[*shape_of(x), 0] for x in sequence]), ragged)


def example_of(sequence: list[Value] | Stack) -> tuple[Shape, str]:
    if isinstance(sequence, Stack):
        return item_shape(sequence), dtype_of(sequence.items)
    return (shape_of(sequence[0]), dtype_of(sequence[0])) if sequence else ((), "")
