"""An If on a constant is inlined, and a Scan is unrolled over its static length."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from tvm import relax

from tensorize.frontend.limits import check_nodes
from tensorize.frontend.onnx.converters import Operator, Refusal
from tensorize.frontend.onnx.gaps import Unknown, Unreachable
from tensorize.frontend.onnx.node import (
    Invalid,
    Node,
    Unsupported,
    Value,
    checked_axis,
    dtype_of,
    shape_of,
)
from tensorize.frontend.onnx.ops.movement import picked


def if_(node: Node) -> tuple[Value, ...]:
    branches = node.attribute("else_branch"), node.attribute("then_branch")
    if len(node.inputs) != 1 or not all(isinstance(x, onnx.GraphProto) for x in branches):
        raise Invalid("it needs a condition and two branches")
    if not isinstance(condition := node.value(0), np.ndarray):
        raise Unsupported(
            "its condition depends on the data, and control flow is not supported",
            "Export the model with a constant condition, or with Where",
        )
    branch = branches[bool(condition.all())]
    if condition.size != 1 or len(branch.output) != len(node.outputs):
        raise Invalid("it needs one condition, and a result from its branch for each output")
    return tuple(node.run_branch(branch))


def scan(node: Node) -> tuple[Value, ...]:
    if node.version < 9:
        raise Unsupported("its form of opset 8 is not supported", "Export it for a later opset")
    graph, scanned = node.attribute("body"), node.attribute("num_scan_inputs", 0)
    if not isinstance(graph, onnx.GraphProto) or not 0 < scanned <= len(node.inputs):
        raise Invalid("it needs a body, and an input to scan")
    carried = len(node.inputs) - scanned
    made = len(node.outputs) - carried
    if made < 0 or (len(graph.input), len(graph.output)) != (len(node.inputs), made + carried):
        raise Invalid("its body has other inputs or outputs than it has")
    given = [_tensor(node.value(index)) for index in range(len(node.inputs))]
    state, sequences = given[:carried], given[carried:]
    ways = _ways(node, "input", [len(shape_of(x)) for x in sequences])
    lengths = {shape_of(x)[axis] for x, (axis, _) in zip(sequences, ways, strict=True)}
    if len(lengths) > 1:
        raise Invalid("the inputs that it scans differ in length")
    if not (steps := range(lengths.pop())):
        raise Unsupported("it has no steps")
    node.emitter.unrolled += len(steps) * (len(graph.node) + scanned)
    check_nodes("The model", node.emitter.unrolled)
    rows = []
    for step in steps:
        parts = [
            picked(node, x, axis, steps[~step] if backwards else step)
            for x, (axis, backwards) in zip(sequences, ways, strict=True)
        ]
        values = dict(zip((x.name for x in graph.input), state + parts, strict=True))
        try:
            results = [_tensor(x) for x in node.run_graph(graph, values)]
        except Unsupported as why:
            raise Unsupported(f"a node of its body fails: {why}", why.fix) from None
        state = results[:carried]
        rows.append(results[carried:])
    ways = _ways(node, "output", [len(shape_of(x)) + 1 for x in rows[0]])
    columns = zip(zip(*rows, strict=True), ways, strict=True)
    return *state, *(_stacked(node, x[::-1] if back else x, axis) for x, (axis, back) in columns)


def _tensor(value: Value) -> Value:
    if isinstance(value, Unknown):
        raise Unreachable(value.cause)
    if value is None or isinstance(value, list):
        raise Invalid("it takes and gives tensors only")
    return value


def _ways(node: Node, side: str, ranks: Sequence[int]) -> list[tuple[int, bool]]:
    """The axis of each sequence, and whether it goes backwards."""
    axes, directions = (
        node.attribute(f"scan_{side}_{name}") or [0] * len(ranks) for name in ("axes", "directions")
    )
    if not len(axes) == len(directions) == len(ranks):
        raise Invalid(f"it needs one axis and one direction for each {side} that it scans")
    return list(zip(map(checked_axis, axes, ranks), map(bool, directions), strict=True))


def _stacked(node: Node, parts: Sequence[Value], axis: int) -> Value:
    if len({(shape_of(x), dtype_of(x)) for x in parts}) > 1:
        raise Invalid("its steps give results of different shapes or types")
    if all(isinstance(x, np.ndarray) for x in parts):
        return np.stack(parts, axis)
    return node.emit(relax.op.stack(list(map(node.emit, parts)), axis))


_LOOP = Refusal("control flow is not supported", "Export the model with it unrolled")
# ONNX's inference would need the values that their graphs take from around them.
OPERATORS = {
    "If": Operator(if_, deciding=(0,), inferred="nothing"),
    "Loop": Operator(_LOOP, inferred="nothing"),
    "Scan": Operator(scan, inferred="nothing"),
    "SequenceMap": Operator(_LOOP, inferred="nothing"),
}
