"""If, Loop and Scan. An If on a constant is inlined."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tensorize.frontend.onnx.bodies import Side, Step, branched, repeated
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    Invalid,
    Node,
    Unsupported,
    Value,
    checked_axis,
    is_tensor,
    replaced,
    shape_of,
    sizes,
)
from tensorize.frontend.onnx.ops.movement import picked
from tensorize.sizes import LARGEST, Extent, is_fixed


def _number(node: Node, index: int, dtype: str) -> Extent:
    """An input of one element."""
    if not is_tensor(node.value(index)) or node.dtype(index) != dtype:
        raise Invalid(f"its input '{node.input_names[index]}' should be of the type {dtype}")
    node.needs.single(node.shape(index))
    if len(elements := node.extents_in("", index) or []) != 1:
        raise Invalid(f"its input '{node.input_names[index]}' should have one element")
    return elements[0] + 0


def body_of(node: Node, inputs: int, outputs: int, name: str = "body") -> onnx.GraphProto:
    graph = node.attribute(name)
    if not isinstance(graph, onnx.GraphProto):
        raise Invalid(f"it needs the graph '{name}'")
    if (len(graph.input), len(graph.output)) != (inputs, outputs):
        raise Invalid(f"its graph '{name}' should have {inputs} inputs and {outputs} outputs")
    return graph


def run_body(node: Node, graph: onnx.GraphProto, given: Sequence[Value]) -> list[Value]:
    values = dict(zip((x.name for x in graph.input), given, strict=True))
    return node.run_graph(graph, values, node.emitter)


def if_(node: Node) -> tuple[Value, ...]:
    def side(name: str) -> Side:
        graph = body_of(node, 0, len(node.outputs), name)
        return lambda inner: run_body(inner, graph, [])

    if len(node.inputs) != 1:
        raise Invalid("it needs one condition")
    sides, condition = (side("then_branch"), side("else_branch")), _number(node, 0, "bool")
    if is_fixed(condition):
        return tuple(sides[not condition](node))
    return tuple(branched(node, condition, *sides))


def loop(node: Node) -> tuple[Value, ...]:
    """As in ONNX Runtime, the body's condition counts even if the node is given none."""
    initial = [node.value(index) for index in range(2, len(node.inputs))]
    if len(node.outputs) < len(initial):
        raise Invalid("it should have an output for each value that it carries")
    graph = body_of(node, 2 + len(initial), 1 + len(node.outputs))
    count = _number(node, 0, "int64") if node.has(0) else LARGEST
    starts = _number(node, 1, "bool") if node.has(1) else 1
    if is_fixed(count):
        count = None if count >= LARGEST else max(count, 0)
    # Their ranks are the declared ones, where there are any.
    counter, flag = ((1,) * len(x.type.tensor_type.shape.dim) for x in graph.input[:2])

    def step(inner: Node, iteration: Extent, carried: list[Value]) -> Step:
        given = [sizes(np.full(counter, iteration, object)), np.ones(flag, bool), *carried]
        goes_on, *results = run_body(inner, graph, given)
        if is_tensor(goes_on):
            inner.needs.single(shape_of(goes_on))
            return Step(results[: len(carried)], results[len(carried) :], goes_on)
        return Step([goes_on] * len(carried), [goes_on])  # what is wrong with it is said there

    return tuple(repeated(node, step, initial, count, starts))


def scan(node: Node) -> tuple[Value, ...]:
    given = [node.value(index) for index in range(node.version < 9, len(node.inputs))]
    if not all(map(is_tensor, given)):
        raise Invalid("it takes and gives tensors only")
    carried = len(given) - node.attribute("num_scan_inputs", 0)
    if not 0 <= carried < len(given) or carried > len(node.outputs):
        raise Invalid("it needs an input to scan, and an output for each state")
    if node.version >= 9:
        return _scanned(node, given, carried, "scan_input_directions")
    if node.has(0):
        raise Unsupported("its sequences differ in length", "Export it for opset 9 or later")

    def sample(inner: Node, number: Extent, _: list[Value]) -> Step:
        own = [picked(inner, x, 0, number) for x in given]
        return Step((), _scanned(inner, own, carried, "directions"))

    node.needs.equal(*(shape_of(x)[0] for x in given))  # in opset 8, each has a batch
    return tuple(repeated(node, sample, (), shape_of(given[0])[0]))


def _scanned(node: Node, given: list[Value], carried: int, directions: str) -> tuple[Value, ...]:
    graph, sequences = body_of(node, len(given), len(node.outputs)), given[carried:]
    ways = _ways(node, "scan_input_axes", directions, sequences)
    lengths = [shape_of(x)[axis] for x, (axis, _) in zip(sequences, ways, strict=True)]
    node.needs.equal(*lengths)
    if len(set(lengths)) > 1:
        raise Invalid("the inputs that it scans differ in length")

    def step(inner: Node, at: Extent, state: list[Value]) -> Step:
        parts = [
            picked(inner, x, axis, lengths[0] - 1 - at if is_backwards else at)
            for x, (axis, is_backwards) in zip(sequences, ways, strict=True)
        ]
        results = run_body(inner, graph, state + parts)
        return Step(results[:carried], results[carried:])

    results = repeated(node, step, given[:carried], lengths[0])
    ways = _ways(node, "scan_output_axes", "scan_output_directions", stacks := results[carried:])
    return *results[:carried], *(placed(node, x, *way) for x, way in zip(stacks, ways, strict=True))


def _ways(node: Node, axes: str, directions: str, tensors: list[Value]) -> list[tuple[int, bool]]:
    """The axis of each sequence, and whether it goes backwards."""
    listed = [node.attribute(name) or [0] * len(tensors) for name in (axes, directions)]
    if any(len(x) != len(tensors) for x in listed):
        raise Invalid(f"its {axes} and {directions} should each have the length {len(tensors)}")
    triples = zip(*listed, tensors, strict=True)
    return [(checked_axis(axis, len(shape_of(x))), bool(back)) for axis, back, x in triples]


def placed(node: Node, stack: Value, axis: int, is_backwards: bool = False) -> Value:
    """With its first axis moved to another place."""
    length, *shape = shape_of(stack)

    def element(index: Sequence[Any], rows: Any) -> Any:
        at = length - 1 - index[axis] if is_backwards else index[axis]
        return rows(at, *replaced(index, axis))

    is_placed = not axis and not is_backwards
    return (
        stack if is_placed else node.compute([*shape[:axis], length, *shape[axis:]], element, stack)
    )


def _optional(node: Node) -> tuple[Value]:
    """One that is there is its value, and an empty one is None."""
    node.attribute("type")
    return (node.value(0),)


def _element(node: Node) -> Value:
    if not node.has(0):
        raise Invalid("its optional value is empty")
    return node.value(0)


# ONNX's inference would need the values that their graphs take from around them.
OPERATORS = {
    name: Operator(convert, inferred="nothing")
    for name, convert in {
        "If": if_,
        "Loop": loop,
        "Scan": scan,
        "Optional": _optional,
        "OptionalGetElement": _element,
        "OptionalHasElement": lambda node: np.array(node.value(0) is not None),
    }.items()
}
