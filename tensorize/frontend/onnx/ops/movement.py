"""The operators that cut, join, pad and reorder."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.functions import by_definition
from tensorize.frontend.onnx.needs import Needs, matches, reaches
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
from tensorize.frontend.onnx.scope import LONGEST
from tensorize.frontend.onnx.size_values import moved
from tensorize.sizes import LARGEST, Extent, is_fixed, largest, proven
from tensorize.sizes.tir import to_expression


class Span(NamedTuple):
    """Evenly spaced positions along an axis."""

    start: Extent
    length: Extent
    step: Extent = 1

    @staticmethod
    def between(node: Node, start: Extent, end: Extent, step: int) -> Span:
        if not step:
            raise Invalid("its step is 0")
        distance = node.needs.most(end - start if step > 0 else start - end, 0)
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


def picked(node: Node, x: Value, axis: int, position: Extent) -> Value:
    """One position of an axis, without that axis."""
    part, shape = sliced(node, x, {axis: Span(position, 1)}), replaced(shape_of(x), axis)
    return part.reshape(shape) if isinstance(part, np.ndarray) else node.reshape(part, shape)


def _from_start(needs: Needs, given: Extent, extent: Extent) -> Extent:
    """An end of a slice, which may still lie outside the axis."""
    if is_fixed(given) and abs(given) >= LARGEST:
        return extent if given > 0 else -1
    if not is_fixed(given) and proven(-given):  # a 0 would count from the start
        needs.at_most(1, -given)
        return given + extent
    return given + extent * needs.flag(f"({given} < 0)", 1 - reaches(given, 0))


def _span(node: Node, start: Extent, end: Extent, step: Extent, extent: Extent) -> Span:
    needs = node.needs
    first, last = (_from_start(needs, x, extent) for x in (start, end))
    is_an_end = (last - first, step) == (1, 1) and (first == 0 or last == extent)
    if is_an_end and not is_fixed(extent) and not needs.scope.dimensions.has_data(extent):
        needs.at_most(
            1, extent
        )  # so that a last token is known to be one, and no other is computed
        return Span(first, 1)
    if is_fixed(step) and step > 0:
        if is_fixed(start) and start < 0:  # as a length, it has the better bounds
            first = extent - needs.least(-start, extent)
        elif not proven(first):
            first = needs.most(first, 0)
        return Span.between(node, first, needs.least(last, extent), step)
    # Unlike Python, ONNX clamps a start before the first element to it, going backwards too.
    back = needs.flag(f"({step} < 0)", 1 - reaches(step, 0))
    first = needs.least(needs.most(first, 0), extent - back)
    last = needs.least(needs.most(last, -back), extent - back)
    if is_fixed(step):
        return Span.between(node, first, last, step)
    stride = needs.most(needs.most(step, -step), 1)
    needs.zero(matches(step, 0), "a step other than 0")
    distance = needs.most((last - first) * (1 - 2 * back), 0)
    length = needs.scope.named(f"len({start}:{end}:{step})", -(-distance // stride), 0, LARGEST)
    return Span(first, length, step)


def slice_(node: Node) -> Value:
    """TVM lacks the form with attributes."""
    shape = node.shape(0)
    node.needs.alike(*node.shapes(1) or [()])
    starts, ends = node.extents_in("starts", 1) or [], node.extents_in("ends", 2) or []
    axes = [checked_axis(x, len(shape)) for x in node.integers("axes", 3) or range(len(starts))]
    steps = node.extents_in("steps", 4) or [1] * len(starts)
    listed = zip(axes, starts, ends, steps, strict=True)
    spans = {axis: _span(node, start, end, by, shape[axis]) for axis, start, end, by in listed}
    return sliced(node, node.value(0), spans)


def pieces(node: Node, axis: int, sizes: Sequence[Extent]) -> list[Value]:
    """The first input, cut along `axis`."""
    extent, sizes = node.shape(0)[axis], list(map(node.needs.size, sizes))
    node.needs.equal(sum(sizes), extent)
    if sum(sizes) != extent or any(is_fixed(size) and size < 0 for size in sizes):
        raise Invalid(f"the parts {list(sizes)} do not add up to the axis, {extent}")
    spans = map(Span, itertools.accumulate(sizes, initial=0), sizes)
    return [sliced(node, node.value(0), {axis: span}) for span in spans]


def split(node: Node) -> tuple[Value, ...]:
    """TVM does not check the sizes: the last part is whatever is left."""
    axis, count = node.axis(), node.attribute("num_outputs", len(node.outputs))
    extent = node.shape(0)[axis]
    part, stated = -(-extent // count), node.extents_in("split", 1, count)
    if node.version < 18 and not stated:  # the parts must then be equal
        node.needs.at_most(extent % count, 0)
    sizes = stated or [part] * (count - 1) + [extent - part * (count - 1)]
    return tuple(pieces(node, axis, sizes))


def concat(node: Node) -> Value:
    """A part that is empty, as is a decoder's first cache, is left out."""
    axis = node.axis(1)
    node.needs.alike(*(replaced(shape, axis) for shape in node.shapes()))
    parts = list(map(node.value, range(len(node.inputs))))
    cache = node.emitter.caches.get(parts[0]) if isinstance(parts[0], tvm.ir.Var) else None
    if cache and cache.axis == axis and len(parts) == 2 and cache.present is None:
        return cache.extended(node.emitter, parts[1])
    parts = [part for part in parts if shape_of(part)[axis] != 0] or parts[:1]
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
    first, behind = (node.needs.most(-amount, 0) for amount in pads)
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
    axes = [checked_axis(axis, rank) for axis in node.integers("axes", 3) or range(rank)]
    amounts = node.extents_in("pads", 1, 2 * len(axes)) or node.attribute("paddings", [])
    if len(amounts) != 2 * len(axes):
        raise Invalid(f"it has {len(amounts)} pads for {len(axes)} axes")
    pads = {axis: (amounts[i], amounts[len(axes) + i]) for i, axis in enumerate(axes)}
    fill = node.value(2)
    if fill is None or 0 in shape_of(fill):
        fill = np.array(node.attribute("value", 0)).astype(dtype)
    pads = {axis: pair for axis, pair in pads.items() if any(pair)}
    x, extents, is_literal = node.value(0), node.shape(0), isinstance(fill, np.ndarray)
    for amount in amounts:  # one from the data may have been cut to this
        if not is_fixed(amount) and largest(-amount) == LARGEST:
            node.needs.at_most(-LONGEST, amount)
    shape = [node.needs.size(n + sum(pads.get(axis, ()))) for axis, n in enumerate(extents)]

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


def reverse_sequence(node: Node) -> Expr:
    time, batch = node.attribute("time_axis"), node.attribute("batch_axis")
    if {time, batch} != {0, 1}:
        raise Invalid("one of its axes should be 0, and the other 1")
    node.expect(1, (node.shape(0)[batch],))
    return reversed_within(node, node.value(0), node.value(1), time)


def reversed_within(node: Node, x: Value, lengths: Value, time: int) -> Expr:
    """The first so many steps of each sequence, backwards. The other first axis is the batch's."""

    def element(index: Sequence[Any], source: Any, length: Any) -> Any:
        at, count = index[time], length(index[1 - time]).astype("int64")
        # A negative length gives an index that the run refuses.
        position = tirx.Select(tirx.any(at < count, count < 0), count - 1 - at, at)
        return source(*replaced(index, time, position))

    return node.compute(shape_of(x), element, x, lengths)


_PICKING = Operator(stock.convert, folds=is_small, on_sizes=moved(0), only_moves=True)
OPERATORS = {
    "CenterCropPad": Operator(by_definition),
    "Concat": replace(_PICKING, convert=concat, on_sizes=moved()),
    "DepthToSpace": Operator(in_blocks),
    "Pad": Operator(pad, deciding=(3,)),
    "ReverseSequence": Operator(reverse_sequence),
    "Slice": Operator(slice_, deciding=(3,), on_sizes=moved(0), only_moves=True),
    "SpaceToDepth": Operator(in_blocks),
    "Split": Operator(split, on_sizes=moved(0), only_moves=True),
    "Transpose": _PICKING,
    "Trilu": Operator(trilu, folds=is_small),
}
