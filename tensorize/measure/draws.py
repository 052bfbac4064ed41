"""Engines draw different random numbers. To compare them, each draw becomes one fixed value."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from tensorize.frontend.actions import Recall
from tensorize.frontend.load import load_workload
from tensorize.frontend.workload import Workload
from tensorize.measure.reference import whole_model

FIXED_DRAWS = "It draws random numbers, so it was compared with a fixed value for each draw."
# ONNX Runtime aborts on a normal distribution whose scale is 0.
_NO_SPREAD = 1e-30


def with_fixed_draws(workload: Workload, **loading: Any) -> Workload | None:
    """None if it has no draws, or is too large to copy."""
    draws = any(isinstance(action, Recall) for action, _ in workload.actions.values())
    if not draws or (whole := whole_model(workload)) is None:
        return None
    model = onnx.ModelProto()
    model.CopyFrom(whole)
    for body in (model.graph, *model.functions):
        _fix_draws(body)
    return replace(load_workload(model, **loading), name=workload.name)


def _fix_draws(body: onnx.GraphProto | onnx.FunctionProto) -> None:
    for at in reversed(range(len(body.node))):
        for attribute in (x for x in body.node[at].attribute if x.HasField("g")):
            _fix_draws(attribute.g)
        if fixed := list(_fixed(body.node[at])):
            del body.node[at]
            for node in reversed(fixed):
                body.node.insert(at, node)


def _fixed(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """What stands for it, if it draws."""
    if not node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
        return
    given = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    first, second = (f"{node.output[0]} {part}" for part in ("first", "second"))

    def made(operator: str, inputs: Iterable[str], output: str, **named: Any) -> onnx.NodeProto:
        return helper.make_node(operator, list(inputs), [output], node.name, **named)

    if node.op_type == "Multinomial":
        yield helper.make_node("ArgMax", node.input, [first], axis=1)
        yield helper.make_node("Concat", [first] * given.get("sample_size", 1), [second], axis=1)
        yield made("Cast", [second], node.output[0], to=given.get("dtype", onnx.TensorProto.INT32))
    elif node.op_type == "Bernoulli" and "dtype" in given:
        yield helper.make_node("Round", node.input, [first])
        yield made("Cast", [first], node.output[0], to=given["dtype"])
    elif node.op_type == "Bernoulli":
        yield made("Round", node.input, node.output[0])
    elif "Normal" in node.op_type:
        fixed = {"mean": given.get("mean", 0) + given.get("scale", 1) / 2, "scale": _NO_SPREAD}
        yield made(node.op_type, node.input, node.output[0], **given | fixed)
    else:
        fixed = dict.fromkeys(("low", "high"), (given.get("low", 0) + given.get("high", 1)) / 2)
        yield made(node.op_type, node.input, node.output[0], **given | fixed)
