"""Sequences inside a model: lists of tensors while their lengths are known, and else stacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import relax, te, tirx

from tensorize.frontend.limits import check_nodes
from tensorize.frontend.onnx.bodies import Step, repeated
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.needs import reaches
from tensorize.frontend.onnx.node import (
    Invalid,
    Node,
    Stack,
    Value,
    checked_axis,
    is_tensor,
    replaced,
    shape_of,
    sizes,
)
from tensorize.frontend.onnx.ops.control_flow import body_of, placed, run_body
from tensorize.frontend.onnx.ops.movement import picked, pieces
from tensorize.frontend.onnx.ops.reductions import reduced
from tensorize.frontend.onnx.ops.running import scanned
from tensorize.frontend.onnx.ops.selection import positions_of
from tensorize.frontend.onnx.ops.tables import clipped, tabulated
from tensorize.frontend.onnx.stacks import (
    as_stack,
    enclosing,
    item_shape,
    length_of,
    widened,
    zero_like,
)
from tensorize.sizes import Extent, is_fixed, typical
from tensorize.sizes.tir import to_expression

Items = list[Value] | Stack


def _sequence(node: Node) -> Items:
    if not isinstance(items := node.value(0), list | Stack):
        raise Invalid("its first input should be a sequence")
    return items


def _position(node: Node, index: int, beyond: int = 0) -> Extent:
    """From the start. It may lie so far `beyond` the last tensor, and does if it is not given."""
    length, needs = length_of(_sequence(node)), node.needs
    (given,) = node.extents_in("", index) or [length - 1 + beyond]
    if is_fixed(given, length) and not -length <= given < length + beyond:
        raise Invalid(f"position {given} is out of range for a sequence of {length}")
    wording = f"its position, {given}, to lie within a sequence of {length}"
    needs.at_most(-length if node.has(index) else 0, given, wording)
    needs.at_most(given, length - 1 + beyond, wording)
    if not node.has(index):
        return given
    return given + length * needs.flag(f"({given} < 0)", 1 - reaches(given, 0))


def _item(node: Node, items: Items, at: Extent) -> Value:
    if isinstance(items, list) and is_fixed(at):
        return items[at]
    stack = as_stack(node, items)
    shape, extents = list(item_shape(stack)), picked(node, stack.shapes, 0, at)
    for axis in sorted(stack.ragged):
        shape[axis] = node.counted(
            picked(node, extents, 0, axis), shape[axis], typical(shape[axis])
        )
    return node.compute(shape, lambda i, x: x(to_expression(at), *i), stack.items)


def _inserted(node: Node, items: Items, at: Extent, item: Value) -> Items:
    if isinstance(items, list) and (is_fixed(at) or not items):
        return [*items[:at], item, *items[at:]] if items else [item]
    old, new, length = as_stack(node, items), as_stack(node, [item]), length_of(items)
    if length == 0:
        return new
    shape, ragged = enclosing(node, [item_shape(old), item_shape(new)])

    def element(index: Sequence[Any], others: Any, own: Any) -> Any:
        number, *inner = index
        result = own(0, *inner)
        if at != length:
            result = tirx.if_then_else(number > at, others(number - 1, *inner), result)
        return tirx.if_then_else(number < at, others(*index), result)

    tensors = (widened(node, x.items, (length_of(x), *shape)) for x in (old, new))
    return Stack(
        node.compute((length + 1, *shape), element, *tensors),
        node.compute((length + 1, len(shape) + 1), element, old.shapes, new.shapes),
        old.ragged | ragged,
    )


def _erase(node: Node) -> Items:
    items, at = _sequence(node), _position(node, 1)
    if isinstance(items, list) and is_fixed(at):
        return list(replaced(items, at))

    def element(index: Sequence[Any], x: Any) -> Any:
        return tirx.if_then_else(index[0] < at, x(*index), x(index[0] + 1, *index[1:]))

    stack, length = as_stack(node, items), node.needs.most(length_of(items) - 1, 0)
    rows, shapes = (
        node.compute((length, *shape_of(x)[1:]), element, x) for x in (stack.items, stack.shapes)
    )
    return Stack(rows, shapes, stack.ragged)


def _split(node: Node) -> Items:
    axis, keeps = node.axis(), node.attribute("keepdims") or node.has(1)
    x, extent, needs = node.value(0), node.shape(0)[axis], node.needs
    if node.has(1) and node.shape(1):
        if is_fixed(*node.shape(1)):
            return pieces(node, axis, node.extents_in("", 1) or [])
        lengths = node.tensor(1, "int64")
        node.counted(_over(node, te.min, lengths))  # none may be negative
        wording = f"its parts to add up to the axis, {extent}"
        needs.zero(node.counted(_over(node, te.sum, lengths)) - extent, wording)
        longest = needs.most(node.as_sizes(_over(node, te.max, lengths), "longest").item(), 0)
        return _cut(node, axis, lengths, longest)
    (chunk,) = node.extents_in("", 1) or [1]
    if is_fixed(chunk) and chunk < 1:
        raise Invalid(f"it cannot make parts of {chunk}")
    needs.at_most(1, chunk)
    if is_fixed(extent, chunk):
        check_nodes("A SplitToSequence", extent // chunk)
        if not keeps:
            return [picked(node, x, axis, at) for at in range(extent)]
        return pieces(node, axis, [min(chunk, extent - at) for at in range(0, extent, chunk)])
    chunk = needs.most(chunk, 1)
    count, longest = -(-extent // chunk), 1 if chunk == 1 else needs.least(chunk, extent)
    lengths = tabulated(node, [count], lambda i: clipped(extent - i * chunk, 0, chunk), "int64")
    stack = _cut(node, axis, lengths, longest)
    if keeps:
        return replace(stack, ragged=frozenset()) if chunk == 1 else stack
    shape = replaced(item_shape(stack), axis)
    shapes = node.compute((count, len(shape) + 1), lambda i, x: x(i[1]), sizes([*shape, 0]))
    return Stack(node.reshape(stack.items, (count, *shape)), shapes)


def _cut(node: Node, axis: int, lengths: Value, longest: Extent) -> Stack:
    (count,), shape = shape_of(lengths), node.shape(0)

    def item(index: Sequence[Any], x: Any, length: Any, start: Any) -> Any:
        number, *inner = index
        at = clipped(start(number) + inner[axis], 0, shape[axis] - 1)
        is_inside = inner[axis] < length(number)
        return tirx.if_then_else(is_inside, x(*replaced(inner, axis, at)), zero_like(x))

    def extent(index: Sequence[Any], length: Any, whole: Any) -> Any:
        return tirx.if_then_else(index[1] == axis, length(index[0]), whole(index[1]))

    starts = scanned(node, node.emit(lengths), 0, is_exclusive=True)
    padded = count, *replaced(shape, axis, longest)
    return Stack(
        node.compute(padded, item, node.value(0), lengths, starts),
        node.compute((count, len(shape) + 1), extent, lengths, sizes([*shape, 0])),
        frozenset([axis]),
    )


def _over(node: Node, reducer: Callable[..., Any], x: Value) -> Value:
    return node.reshape(reduced(node, reducer, x, [0]), ())


def _concat(node: Node) -> Value:
    items, is_new = _sequence(node), bool(node.attribute("new_axis"))
    if not items:
        raise Invalid("its sequence is empty")
    shapes = [item_shape(items)] if isinstance(items, Stack) else list(map(shape_of, items))
    axis = checked_axis(node.attribute("axis"), len(shapes[0]) + is_new)
    if len({x if is_new else replaced(x, axis) for x in shapes}) == 1 and isinstance(items, list):
        return (relax.op.stack if is_new else relax.op.concat)(list(map(node.emit, items)), axis)
    stack, length = as_stack(node, items), length_of(items)
    node.needs.at_most(1, length, "a sequence that is not empty")
    shape = list(item_shape(stack))
    for other in sorted(stack.ragged if is_new else stack.ragged - {axis}):
        extents, most = picked(node, stack.shapes, 1, other), shape[other]
        low, high = (node.counted(_over(node, x, extents), most) for x in (te.min, te.max))
        node.needs.at_most(high, low, f"tensors of one extent along axis {other}")
        shape[other] = high
    rows = placed(node, node.viewed(stack.items, (length, *shape)), axis)
    if is_new:
        return rows
    joined = node.reshape(rows, replaced(shape, axis, length * shape[axis]))
    if axis not in stack.ragged:
        return joined
    used = node.compute((length, shape[axis]), lambda i, x: i[1] < x(i[0], axis), stack.shapes)
    return relax.op.take(joined, node.emit(positions_of(node, used)), axis, mode="fast")


def _map(node: Node) -> tuple[Items, ...]:
    given = [_sequence(node), *map(node.value, range(1, len(node.inputs)))]
    graph, length = body_of(node, len(given), len(node.outputs)), length_of(given[0])
    for other in (length_of(x) for x in given if not is_tensor(x)):
        if is_fixed(length, other) and length != other:
            raise Invalid("its sequences differ in length")
        node.needs.zero(length - other, "sequences of one length")

    def mapped(inner: Node, at: Extent) -> list[Value]:
        return run_body(inner, graph, [x if is_tensor(x) else _item(inner, x, at) for x in given])

    def step(inner: Node, at: Extent, made: list[Items]) -> Step:
        pairs = zip(made, mapped(inner, at), strict=True)
        return Step([_inserted(inner, items, length_of(items), x) for items, x in pairs])

    if not is_fixed(length):
        return tuple(repeated(node, step, [[] for _ in node.outputs], length))
    rows = [mapped(node, at) for at in range(length)]
    return tuple([row[at] for row in rows] for at in range(len(node.outputs)))


def _empty(node: Node) -> Items:
    node.attribute("dtype")
    return []


def _insert(node: Node) -> Items:
    return _inserted(node, _sequence(node), _position(node, 2, beyond=1), node.value(1))


OPERATORS = {
    "ConcatFromSequence": Operator(_concat),
    "SequenceAt": Operator(lambda node: _item(node, _sequence(node), _position(node, 1))),
    "SequenceConstruct": Operator(lambda node: list(map(node.value, range(len(node.inputs))))),
    "SequenceEmpty": Operator(_empty),
    "SequenceErase": Operator(_erase),
    "SequenceInsert": Operator(_insert),
    "SequenceLength": Operator(lambda node: sizes(length_of(_sequence(node)))),
    "SequenceMap": Operator(_map, inferred="nothing"),
    "SplitToSequence": Operator(_split),
}
