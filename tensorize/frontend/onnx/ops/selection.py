"""The operators that keep some of a tensor's elements, so that the data decides a shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorize.frontend.heaps import Heap, by_value, exceeds
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Value,
    checked_axis,
    replaced,
    shape_of,
)
from tensorize.frontend.onnx.ops.reductions import reduced
from tensorize.frontend.script import Array, Script
from tensorize.sizes import Extent, typical
from tensorize.sizes.tir import to_expression

# Flags are counted, and then listed, in blocks side by side. Each block adds up those before it.
_SHORTEST_BLOCK, _MOST_BLOCKS = 1024, 4096


def _blocks(size: Extent) -> tuple[Extent, Extent]:
    """How many there are, and their length."""
    length = _SHORTEST_BLOCK + size // _MOST_BLOCKS
    return size // length + 1, length


def sum_before(script: Script, counts: Array) -> Any:
    """A variable that starts as the sum of the earlier rows' counts."""
    total = script.variable(0)
    with script.loop(script.row) as earlier:
        total.value += counts[earlier]
    return total


@functools.cache
def _counting(size: Extent) -> Any:
    blocks, length = _blocks(size)
    script = Script(blocks)
    flags, counts, total = (
        script.parameter(size, "uint8"),
        script.parameter(blocks),
        script.variable(0),
    )
    with script.loop(tirx.min(size - script.row * length, length)) as at:
        total.value += flags[script.row * length + at].astype("int64")
    counts[script.row] = total.value
    return script.function()


@functools.cache
def _listing(size: Extent, count: Extent) -> Any:
    blocks, length = _blocks(size)
    script = Script(blocks)
    flags, counts = script.parameter(size, "uint8"), script.parameter(blocks)
    positions, done = script.parameter(count), sum_before(script, counts)
    with script.loop(tirx.min(size - script.row * length, length)) as at:
        with script.when(flags[script.row * length + at] != 0):
            positions[done.value] = script.row * length + at
            done.value += 1
    return script.function()


def positions_of(node: Node, x: Value) -> Value:
    """Of the elements that are not zero, counted through the whole tensor."""
    x, size = node.emit(x), math.prod(shape_of(x))
    if not size:
        return np.empty(0, "int64")
    if (key := ("positions", x)) not in node.emitter.shared:
        flags = node.cast(node.cast(x, "bool"), "uint8")
        (counts,) = node.routine(_counting(size), [flags], (_blocks(size)[:1], "int64"))
        count = node.counted(reduced(node, te.sum, counts, [0]), size, -(-typical(size) // 2))
        listed = node.routine(_listing(size, count), [flags, counts], ((count,), "int64"))
        node.emitter.shared[key] = listed[0]
    return node.emitter.shared[key]


def non_zero(node: Node) -> Value:
    """As in ONNX Runtime, a scalar counts as a list of one."""
    shape, positions = node.shape(0) or (1,), positions_of(node, node.value(0))

    def element(index: Sequence[Any], listed: Any) -> Any:
        rest, result = listed(index[1]), to_expression(0)
        for axis in reversed(range(1, len(shape))):
            extent = tirx.max(to_expression(shape[axis]), 1)
            rest, result = rest // extent, tirx.Select(index[0] == axis, rest % extent, result)
        return tirx.Select(index[0] == 0, rest, result)

    return node.compute((len(shape), *shape_of(positions)), element, positions)


def _along(node: Node) -> tuple[Expr, int]:
    """The first input and the axis, which is that of all its elements if none is given."""
    if (axis := node.attribute("axis")) is None:
        return node.reshape(node.value(0), [math.prod(node.shape(0))]), 0
    return node.tensor(0), checked_axis(axis, len(node.shape(0)))


def compress(node: Node) -> Expr:
    """As in ONNX Runtime, conditions beyond the axis are ignored."""
    (x, axis), flags = _along(node), node.shape(1)
    if len(flags) != 1:
        raise Invalid("its condition should be a list")
    used = node.viewed(node.value(1), [node.needs.least(flags[0], shape_of(x)[axis])])
    return relax.op.take(x, node.emit(positions_of(node, used)), axis, mode="fast")


@functools.cache
def _grouping(outer: Extent, extent: Extent, inner: Extent, dtype: str) -> Any:
    """Sorts the slices. For each it gives its first equal, and whether a new value starts there."""
    script = Script(1)
    x, width = script.parameter(outer * extent * inner, dtype), outer * inner
    order, firsts, starts = (script.parameter(extent) for _ in range(3))

    def element(position: Any, at: Any) -> Any:
        return x[(at // inner * extent + position) * inner + at % inner]

    def deciding(a: Any, b: Any) -> Any:
        """The first element in which they differ, or else the last."""
        if width == 1:
            return to_expression(0)
        at, end = script.variable(0), script.variable(width - 1)
        with script.while_(at.value < end.value):
            with script.when(differ(a, b, at.value)):
                end.value = at.value
            with script.otherwise():
                at.value += 1
        return at.value

    def differ(a: Any, b: Any, at: Any) -> Any:
        a, b = element(a, at), element(b, at)
        return tirx.any(exceeds(a, b), exceeds(b, a))

    def precedes(a: Any, b: Any) -> Any:
        at = deciding(a, b)
        return by_value(lambda position: element(position, at), is_descending=False)(a, b)

    Heap(script, order, lambda slot: slot, precedes).hold_first(extent, extent)
    first = script.variable(0)
    with script.loop(extent) as rank:
        own, before = order[rank], order[tirx.max(rank - 1, 0)]
        is_new = tirx.any(rank == 0, differ(own, before, deciding(own, before)))
        starts[rank] = is_new
        first.value = tirx.Select(starts[rank] > 0, own, first.value)
        firsts[own] = first.value
    return script.function()


@functools.cache
def _numbering(extent: Extent, count: Extent) -> Any:
    """For each slice the number of its value, and for each value how often it occurs."""
    script = Script(1)
    firsts, chosen = script.parameter(extent), script.parameter(count)
    inverse, counts = script.parameter(extent), script.parameter(count)
    with script.loop(count) as number:
        inverse[chosen[number]], counts[number] = number, 0
    with script.loop(extent) as at:
        inverse[at] = inverse[firsts[at]]
        counts[inverse[at]] += 1
    return script.function()


def unique(node: Node) -> tuple[Value, ...]:
    """All NaNs are one value, which comes last."""
    x, axis = _along(node)
    shape, work = shape_of(x), "uint8" if node.dtype(0) == "bool" else node.work_type
    outer, extent, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    node.needs.at_most(1, outer * inner)
    listed = (extent,), "int64"
    function = _grouping(outer, extent, inner, work)
    order, firsts, starts = node.routine(function, [node.cast(x, work)], listed, listed, listed)
    if node.attribute("sorted"):
        chosen = relax.op.take(node.emit(order), node.emit(positions_of(node, starts)), 0, "fast")
    else:
        chosen = positions_of(node, node.compute([extent], lambda i, at: at(*i) == i[0], firsts))
    (count,) = shape_of(chosen := node.emit(chosen))
    numbered = node.routine(
        _numbering(extent, count), [firsts, chosen], listed, ((count,), "int64")
    )
    values = node.compute(
        replaced(shape, axis, count), lambda i, v, at: v(*replaced(i, axis, at(i[axis]))), x, chosen
    )
    return values, chosen, *numbered


OPERATORS = {
    "Compress": Operator(compress, inferred="types"),
    "NonZero": Operator(non_zero, inferred="types"),
    "Unique": Operator(unique, inferred="types"),
}
