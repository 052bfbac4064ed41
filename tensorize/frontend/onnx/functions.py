"""The bodies of operators that are defined by other operators."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import onnx

from tensorize.frontend.limits import check_inlined
from tensorize.frontend.onnx.inference import attribute_defaults, type_proto
from tensorize.frontend.onnx.names import domain_of
from tensorize.frontend.onnx.node import Node, Unsupported, Value


def check_size(model: onnx.ModelProto) -> None:
    """Count without inlining: a few functions that each call the next twice make billions."""
    bodies: dict[Hashable, Any] = {(domain_of(f), f.name, f.overload): f for f in model.functions}

    def contents(function: Hashable) -> tuple[int, list[Hashable]]:
        nodes = _nodes_in(bodies.get(function, model.graph))
        keys = [(domain_of(node), node.op_type, node.overload) for node in nodes]
        return len(keys), [key for key in keys if key in bodies]

    check_inlined("The model", "main", contents)


def _nodes_in(body: Any) -> Iterator[onnx.NodeProto]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _nodes_in(graph)


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def by_definition(node: Node) -> tuple[Value, ...]:
    """The converter of an operator that ONNX defines by others."""
    schema = onnx.defs.get_schema(node.operator, node.version, node.proto.domain)
    if not (body := _standard_body(schema, node.proto, node.inputs)):
        raise Unsupported(f"the operator {node.operator} is not supported")
    node.read_attributes.update(node.attributes)
    inputs = [node.value(index) for index in range(len(node.inputs))]
    try:
        return tuple(node.run_function(body, inputs, attribute_defaults(schema)))
    except Unsupported as why:
        raise Unsupported(f"a step of its definition fails: {why}") from None


def _standard_body(
    schema: Any, node: onnx.NodeProto, inputs: Sequence[Value | None]
) -> onnx.FunctionProto | None:
    if schema.has_context_dependent_function:
        version = max(schema.context_dependent_function_opset_versions)
        types = [type_proto(value).SerializeToString() for value in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            body = build(version, node.SerializeToString(), types)
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
            return None
    elif schema.has_function:
        version = max(schema.function_opset_versions)
        body = schema.get_function_with_opset_version(version)
    else:
        return None
    return onnx.FunctionProto.FromString(body) if body else None


def with_arguments(
    node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """A node of a function's body, with the caller's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        given = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound


def with_inputs(node: onnx.NodeProto, inputs: Sequence[Value | None]) -> onnx.NodeProto:
    """The node without the optional inputs that its function's caller left out."""
    names = [
        name if value is not None else "" for name, value in zip(node.input, inputs, strict=True)
    ]
    if names == node.input and node.domain != "ai.onnx":
        return node
    plain = onnx.NodeProto(op_type=node.op_type, input=names, output=node.output)
    plain.attribute.extend(node.attribute)
    plain.domain = "" if node.domain == "ai.onnx" else node.domain  # ONNX's tools know only this
    return plain
