"""Sequences inside a model. Their lengths are static, so they are lists of tensors."""

from __future__ import annotations

import numpy as np
from tvm import relax

from tensorize.frontend.limits import check_nodes
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Invalid, Node, Value, replaced
from tensorize.frontend.onnx.ops.movement import picked, pieces


def _position(node: Node, index: int, places: int) -> int:
    position, length = int(node.constant(index).reshape(())), len(node.value(0))
    if not -length <= position < places:
        raise Invalid(f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


def _split(node: Node) -> list[Value]:
    axis, keep = node.axis(), node.attribute("keepdims")
    extent = node.shape(0)[axis]
    if not node.has(1):
        check_nodes("A SplitToSequence", extent)
        if not keep:
            return [picked(node, node.value(0), axis, at) for at in range(extent)]
        return pieces(node, axis, [1] * extent)
    sizes = node.constant(1).tolist()
    if isinstance(sizes, int):
        check_nodes("A SplitToSequence", extent // max(1, sizes))
        sizes = [min(sizes, extent - start) for start in range(0, extent, sizes)]
    return pieces(node, axis, sizes)


def _insert(node: Node) -> list[Value]:
    items = node.value(0)
    position = _position(node, 2, len(items) + 1) if node.has(2) else len(items)
    return [*items[:position], node.value(1), *items[position:]]


def _erase(node: Node) -> list[Value]:
    items = node.value(0)
    return list(replaced(items, _position(node, 1, len(items)))) if node.has(1) else items[:-1]


def _empty(node: Node) -> list[Value]:
    node.attribute("dtype")
    return []


def _concat(node: Node) -> Value:
    join = relax.op.stack if node.attribute("new_axis") else relax.op.concat
    return join([node.emit(item) for item in node.value(0)], node.attribute("axis"))


OPERATORS = {
    "ConcatFromSequence": Operator(_concat),
    "SequenceAt": Operator(lambda node: node.value(0)[_position(node, 1, len(node.value(0)))]),
    "SequenceConstruct": Operator(lambda node: list(map(node.value, range(len(node.inputs))))),
    "SequenceEmpty": Operator(_empty),
    "SequenceErase": Operator(_erase),
    "SequenceInsert": Operator(_insert),
    "SequenceLength": Operator(lambda node: np.array(len(node.value(0)), "int64")),
    "SplitToSequence": Operator(_split, deciding=(1,)),
}
