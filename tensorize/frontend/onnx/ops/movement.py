"""ONNX operators that cut and pad, which TVM converts wrongly. Each converter says how."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tensorize.frontend.onnx.node import (
    Converter,
    Expr,
    Invalid,
    Node,
    Value,
    checked_axis,
    dtype_of,
    shape_of,
)


def sliced(node: Node, x: Value, ranges: Mapping[int, range]) -> Value:
    """`x`, with only the positions in `ranges` on the axes that it names."""
    extents = shape_of(x)
    cut = {a: r for a, r in ranges.items() if (r.start, len(r), r.step) != (0, extents[a], 1)}
    shape = [len(cut[axis]) if axis in cut else extent for axis, extent in enumerate(extents)]
    if not cut:
        return x
    if 0 in shape:
        return np.empty(shape, dtype_of(x))
    if isinstance(x, np.ndarray):
        kept = [cut.get(axis, range(extent)) for axis, extent in enumerate(extents)]
        return x[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in kept)]

    def element(index: Sequence[Any], source: Any) -> Any:
        at = list(index)
        for axis, r in cut.items():
            at[axis] = at[axis] * r.step + r.start if len(r) > 1 else r.start
        return source(*at)

    return node.compute(shape, element, x)


def slice_(node: Node) -> Value:
    """TVM lacks the form with attributes."""
    shape = node.shape(0)
    starts, ends = node.integers("starts", 1) or [], node.integers("ends", 2) or []
    axes = node.integers("axes", 3) or range(len(starts))
    steps = node.integers("steps", 4) or [1] * len(starts)
    ranges = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = checked_axis(axis, len(shape))
        extent = shape[axis]
        # Unlike Python, ONNX clamps a start before the first element to it, going backwards too.
        ranges[axis] = range(extent)[max(start, -extent) : end : step]
    return sliced(node, node.value(0), ranges)


def pieces(node: Node, axis: int, sizes: Sequence[int]) -> list[Value]:
    """The first input, cut along `axis`."""
    extent = node.shape(0)[axis]
    if sum(sizes) != extent or min(sizes, default=0) < 0:
        raise Invalid(f"the parts {list(sizes)} do not add up to the axis, {extent}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [sliced(node, node.value(0), {axis: range(*pair)}) for pair in edges]


def split(node: Node) -> tuple[Value, ...]:
    """TVM does not check the sizes: the last part is whatever is left."""
    axis, count = node.axis(), node.attribute("num_outputs", len(node.outputs))
    extent = node.shape(0)[axis]
    part = -(-extent // count)
    sizes = node.integers("split", 1) or [part] * (count - 1) + [extent - part * (count - 1)]
    return tuple(pieces(node, axis, sizes))


def _source_position(mode: str, i: Any, extent: int) -> Any:
    if mode == "edge" or extent == 1:
        return tirx.max(tirx.min(i, extent - 1), 0)
    if mode == "wrap":
        return i % extent
    period = 2 * (extent - 1)
    return tirx.min(i % period, period - i % period)


def pad(node: Node) -> Expr:
    """TVM needs a constant fill."""
    rank, dtype = len(node.shape(0)), node.dtype(0)
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    amounts = node.integers("pads", 1) or node.attribute("paddings", [])
    axes = [checked_axis(axis, rank) for axis in node.integers("axes", 3) or range(rank)]
    if len(amounts) != 2 * len(axes):
        raise Invalid(f"it has {len(amounts)} pads for {len(axes)} axes")
    pads = {axis: (amounts[i], amounts[len(axes) + i]) for i, axis in enumerate(axes)}
    fill = node.value(2)
    if fill is None or 0 in shape_of(fill):
        fill = np.array(node.attribute("value", 0)).astype(dtype)
    x, shape = node.value(0), list(node.shape(0))
    for axis, (before, after) in pads.items():
        shape[axis] += before + after
    if mode != "constant":
        crops = {a: range(-min(b, 0), node.shape(0)[a] + min(e, 0)) for a, (b, e) in pads.items()}
        x = sliced(node, x, crops)
        pads = {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in pads.items()}
        if 0 in shape_of(x):
            raise Invalid(f"mode='{mode}' needs something to repeat")
    pads = {axis: pair for axis, pair in pads.items() if any(pair)}
    extents, is_literal = shape_of(x), isinstance(fill, np.ndarray)

    def element(index: Sequence[Any], source: Any, *filler: Any) -> Any:
        at, inside = list(index), []
        for axis, (before, after) in pads.items():
            at[axis] = index[axis] - before
            if mode != "constant":
                at[axis] = _source_position(mode, at[axis], extents[axis])
                continue
            inside += [at[axis] >= 0] if before > 0 else []
            inside += [at[axis] < extents[axis]] if after > 0 else []
        if not inside:
            return source(*at)
        outside = tirx.const(fill.item(), dtype) if is_literal else filler[0]()
        return tirx.if_then_else(tirx.all(*inside), source(*at), outside)

    operands = [x] if is_literal else [x, node.reshape(fill, ())]
    return node.compute(shape, element, *operands) if pads else x


CONVERTERS: dict[str, Converter] = {"Pad": pad, "Slice": slice_, "Split": split}
