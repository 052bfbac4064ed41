"""The operators that cut, join, pad and reorder."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.functions import by_definition
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Value,
    checked_axis,
    dtype_of,
    replaced,
    shape_of,
)
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.tables import clipped
from tensorize.frontend.onnx.size_values import moved
from tensorize.sizes import LARGEST, Extent, is_fixed, proven
from tensorize.sizes.tir import to_expression


class Span(NamedTuple):
    """Evenly spaced positions along an axis."""

    start: Extent
    length: Extent
    step: int = 1

    @staticmethod
    def between(node: Node, start: Extent, end: Extent, step: int) -> Span:
        if not step:
            raise Invalid("its step is 0")
        distance = end - start if step > 0 else start - end
        node.needs.at_most(0, distance)
        distance = max(distance, 0) if is_fixed(distance) else distance
        return Span(start, -(-distance // abs(step)), step)


def sliced(node: Node, x: Value, spans: Mapping[int, Span]) -> Value:
    """`x`, with only the positions in `spans` on the axes that it names."""
    extents = shape_of(x)
    cut = {axis: span for axis, span in spans.items() if span != (0, extents[axis], 1)}
    every = [cut.get(axis, Span(0, extent)) for axis, extent in enumerate(extents)]
    shape = [span.length for span in every]
    if not cut:
        return x
    if 0 in shape and is_fixed(*shape):
        return np.empty(shape, dtype_of(x))
    if isinstance(x, np.ndarray) and is_fixed(*itertools.chain(*every)):
        return x[tuple(slice(s.start, None, s.step) for s in every)][tuple(map(slice, shape))]

    def element(index: Sequence[Any], source: Any) -> Any:
        at = list(index)
        for axis, (start, length, step) in cut.items():
            at[axis] = to_expression(start) if length == 1 else at[axis] * step + start
        return source(*at)

    return node.compute(shape, element, x)


def picked(node: Node, x: Value, axis: int, position: int) -> Value:
    """One position of an axis, without that axis."""
    part, shape = sliced(node, x, {axis: Span(position, 1)}), replaced(shape_of(x), axis)
    return part.reshape(shape) if isinstance(part, np.ndarray) else node.reshape(part, shape)


def _position(node: Node, given: Extent, extent: Extent, low: Extent, high: Extent) -> Extent:
    """An end of a slice, counted from the start. Sizes that vary must not cut it short."""
    if is_fixed(given, extent):
        return min(max(given + extent * (given < 0), low), high)
    if is_fixed(given) and abs(given) >= LARGEST:
        return high if given > 0 else low
    if proven(-given) and given != 0:
        node.needs.at_most(1, -given)
        given += extent
    if proven(given - high):
        return high
    node.needs.at_most(low, given)
    node.needs.at_most(given, high)
    return given


def slice_(node: Node) -> Value:
    """TVM lacks the form with attributes."""
    shape = node.shape(0)
    starts, ends = node.extents_in("starts", 1) or [], node.extents_in("ends", 2) or []
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.integers("steps", 4) or [1] * len(starts)
    spans = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis, back = checked_axis(axis, len(shape)), int(step < 0)
        # Unlike Python, ONNX clamps a start before the first element to it, going backwards too.
        start = _position(node, start, shape[axis], 0, shape[axis] - back)
        end = _position(node, end, shape[axis], -back, shape[axis] - back)
        spans[axis] = Span.between(node, start, end, step)
    return sliced(node, node.value(0), spans)


def pieces(node: Node, axis: int, sizes: Sequence[Extent]) -> list[Value]:
    """The first input, cut along `axis`."""
    extent = node.shape(0)[axis]
    node.needs.equal(sum(sizes), extent)
    if sum(sizes) != extent or any(is_fixed(size) and size < 0 for size in sizes):
        raise Invalid(f"the parts {list(sizes)} do not add up to the axis, {extent}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [sliced(node, node.value(0), {axis: Span.between(node, *pair, 1)}) for pair in edges]


def split(node: Node) -> tuple[Value, ...]:
    """TVM does not check the sizes: the last part is whatever is left."""
    axis, count = node.axis(), node.attribute("num_outputs", len(node.outputs))
    extent = node.shape(0)[axis]
    part, stated = -(-extent // count), node.extents_in("split", 1)
    if node.version < 18 and not stated:  # the parts must then be equal
        node.needs.at_most(extent % count, 0)
    sizes = stated or [part] * (count - 1) + [extent - part * (count - 1)]
    return tuple(pieces(node, axis, sizes))


def concat(node: Node) -> Value:
    """A part that is empty, as is a decoder's first cache, is left out."""
    axis = node.axis(1)
    node.needs.alike(*(replaced(shape, axis) for shape in node.shapes()))
    parts = [part for part in map(node.value, range(len(node.inputs))) if 0 not in shape_of(part)]
    return parts[0] if len(parts) == 1 else relax.op.concat(list(map(node.emit, parts)), axis)


def trilu(node: Node) -> Expr:
    node.needs.single(*node.shapes(1))
    return stock.convert(node)


def in_blocks(node: Node) -> Expr:
    block, x = max(node.attribute("blocksize", 1), 1), node.shape(0)
    extents, block = (x[1:2], block**2) if node.operator == "DepthToSpace" else (x[2:], block)
    for extent in extents:
        node.needs.at_most(extent % block, 0)
    return stock.convert(node)


def _repeated(node: Node, mode: str, i: Any, extent: Extent, pads: tuple[Extent, Extent]) -> Any:
    """The position that stands in for `i`, among those that negative pads leave."""
    for amount in pads:
        node.needs.at_most(0, amount)
    first, behind = (max(-amount, 0) if is_fixed(amount) else 0 for amount in pads)
    i, left = i - first, extent - first - behind
    node.needs.at_most(1, left)
    if is_fixed(left) and left < 1:
        raise Invalid(f"mode='{mode}' needs something to repeat")
    if mode == "edge" or left == 1:
        return clipped(i, 0, left - 1) + first
    if mode == "wrap":
        return i % left + first
    period = 2 * (left - 1) if is_fixed(left) else clipped(2 * (left - 1), 1, 2 * left)
    return tirx.min(i % period, period - i % period) + first


def pad(node: Node) -> Expr:
    """TVM needs a constant fill."""
    rank, dtype = len(node.shape(0)), node.dtype(0)
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    amounts = node.extents_in("pads", 1) or node.attribute("paddings", [])
    axes = [checked_axis(axis, rank) for axis in node.integers("axes", 3) or range(rank)]
    if len(amounts) != 2 * len(axes):
        raise Invalid(f"it has {len(amounts)} pads for {len(axes)} axes")
    pads = {axis: (amounts[i], amounts[len(axes) + i]) for i, axis in enumerate(axes)}
    fill = node.value(2)
    if fill is None or 0 in shape_of(fill):
        fill = np.array(node.attribute("value", 0)).astype(dtype)
    pads = {axis: pair for axis, pair in pads.items() if any(pair)}
    x, extents, is_literal = node.value(0), node.shape(0), isinstance(fill, np.ndarray)
    shape = [extent + sum(pads.get(axis, ())) for axis, extent in enumerate(extents)]
    for extent in shape:
        node.needs.at_most(0, extent)

    def element(index: Sequence[Any], source: Any, *filler: Any) -> Any:
        at, inside = list(index), []
        for axis, (before, after) in pads.items():
            at[axis] = index[axis] - before
            if mode != "constant":
                at[axis] = _repeated(node, mode, at[axis], extents[axis], (before, after))
                continue
            inside += [] if proven(-before) else [at[axis] >= 0]
            inside += [] if proven(-after) else [at[axis] < extents[axis]]
        if not inside:
            return source(*at)
        outside = tirx.const(fill.item(), dtype) if is_literal else filler[0]()
        return tirx.if_then_else(tirx.all(*inside), source(*at), outside)

    operands = [x] if is_literal else [x, node.reshape(fill, ())]
    return node.compute(shape, element, *operands) if pads else x


OPERATORS = {
    "CenterCropPad": Operator(by_definition, deciding=(1,)),
    "Concat": Operator(concat, folds=is_small, on_sizes=moved()),
    "DepthToSpace": Operator(in_blocks),
    "Pad": Operator(pad, deciding=(1, 3)),
    "Slice": Operator(slice_, deciding=(1, 2, 3, 4), on_sizes=moved(0)),
    "SpaceToDepth": Operator(in_blocks),
    "Split": Operator(split, deciding=(1,), on_sizes=moved(0)),
    "Transpose": Operator(stock.convert, folds=is_small, on_sizes=moved(0)),
    "Trilu": Operator(trilu, folds=is_small),
}
