"""Walk an ONNX graph: fold, convert or expand each node."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tensorize.frontend import limits
from tensorize.frontend.onnx import converters, folding
from tensorize.frontend.onnx.agreements import Needs, match_shapes
from tensorize.frontend.onnx.attention import Softmaxes
from tensorize.frontend.onnx.builder import Builder
from tensorize.frontend.onnx.files import read_tensor
from tensorize.frontend.onnx.functions import has_body, standard_body, with_arguments, with_inputs
from tensorize.frontend.onnx.gaps import Gaps, Unknown, label, unreachable
from tensorize.frontend.onnx.inference import (
    TensorType,
    attribute_defaults,
    attribute_value,
    describe,
    infer,
)
from tensorize.frontend.onnx.inputs import BoundInputs
from tensorize.frontend.onnx.names import domain_of, module_path, node_name
from tensorize.frontend.onnx.node import Invalid, Node, Unsupported, Value, shape_of
from tensorize.frontend.onnx.ops import body as microsoft
from tensorize.frontend.onnx.ops.microsoft_layers import LAYERS
from tensorize.frontend.onnx.ops.microsoft_quantised import OPERATORS
from tensorize.frontend.onnx.order import needed_in_order, reads
from tensorize.frontend.onnx.qdq import Dequantised
from tensorize.frontend.onnx.scan import Unroller
from tensorize.frontend.onnx.size_values import Sizes, worked_out
from tensorize.frontend.onnx.varying import Varying, varies
from tensorize.sizes import NotFixedError, Size
from tensorize.support.errors import TensorizeError

# Its operators, such as FlexAttention, are defined by standard ones.
_PREVIEW = "ai.onnx.preview"


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, Value | None]
    opsets: Mapping[str, int]
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    caller: str = ""
    # In the definition of a standard operator, whose nodes the user has never seen.
    is_standard: bool = False
    depth: int = 0


class Importer:
    def __init__(self, model: onnx.ModelProto, path: Path | None, inputs: BoundInputs) -> None:
        self.model, self.path, self.inputs = model, path, inputs
        self.builder = Builder()
        self.dequantised = Dequantised()
        self.softmaxes = Softmaxes()
        self.unroller = Unroller()
        self.gaps = Gaps(self.builder, model.graph, inputs.dimensions)
        self.functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}

    def run(self) -> list[Value]:
        """The values of the model's outputs."""
        values = {spec.name: self.builder.add_input(spec) for spec in self.inputs.specs}
        opsets = {domain_of(opset): opset.version for opset in self.model.opset_import}
        results = self._graph(self.model.graph, _Scope(values, opsets))
        maker = Node("Shape", 1, [], [], [], {}, {}, self.builder)
        return [maker.extents(x.elements, x.dtype) if isinstance(x, Sizes) else x for x in results]

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> list[Value]:
        own: dict[str, Value] = {t.name: read_tensor(t, self.path) for t in graph.initializer}
        own |= {t.values.name: read_tensor(t, self.path) for t in graph.sparse_initializer}
        inner = replace(scope, values=ChainMap(own, scope.values))
        return self._nodes(graph.node, [output.name for output in graph.output], inner)

    def _nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Value]:
        ordered = needed_in_order(nodes, outputs, scope.values)
        read = [list(reads(node)) for node in ordered]
        last_read = {name: number for number, names in enumerate(read) for name in names}
        made = {name for node in ordered for name in node.output} - set(outputs)
        for number, node in enumerate(ordered):
            results = self._node(with_arguments(node, scope.arguments), scope)
            scope.values.update(pair for pair in zip(node.output, results, strict=False) if pair[0])
            for name in made.intersection(read[number]):
                if last_read[name] == number:
                    del scope.values[name]  # it may be a large folded constant
        return [scope.values[name] for name in outputs]

    def _node(self, node: onnx.NodeProto, scope: _Scope) -> Sequence[Value]:
        inputs = [scope.values[name] if name else None for name in node.input]
        source = module_path(node) or "/".join(filter(None, (scope.caller, node_name(node))))
        source = self.builder.source = scope.caller if scope.is_standard else source
        inferred: list[TensorType | None] = []
        try:
            return self._evaluate(node, inputs, scope, inferred)
        except NotFixedError as error:
            raise NotFixedError(error.size, label(node, source)) from error
        except (Unsupported, Invalid) as problem:
            if scope.is_standard:
                raise
            if extents := [
                n for x in inputs if varies(x) for n in _extents(x) if isinstance(n, Size)
            ]:
                raise NotFixedError(math.prod(extents), label(node, source)) from problem
            if isinstance(problem, Unsupported):
                why = problem
            elif self.gaps.first_guess:
                why = unreachable(self.gaps.first_guess)
            else:
                raise self._inconsistent(label(node, source), problem, inputs) from None
        return self.gaps.skip(node, source, why, inputs, inferred)

    def _inconsistent(self, node: str, problem: Invalid, inputs: Sequence[Value]) -> TensorizeError:
        given = ", ".join(describe(value) for value in inputs if value is not None) or "none"
        assumed = ", ".join(f"{name}={size}" for name, size in self.inputs.assumed.items())
        return TensorizeError(
            f"{node} is inconsistent: {problem}. Its inputs are {given}. "
            + (f"The sizes {assumed} were assumed. " if assumed else "")
            + "Give --shape sizes that the model can take, or export it again."
        )

    def _evaluate(
        self,
        proto: onnx.NodeProto,
        inputs: list[Value | None],
        scope: _Scope,
        inferred: list[TensorType | None],
    ) -> Sequence[Value]:
        """Leaves what ONNX infers in `inferred`, for the case that the node then fails."""
        if function := self.functions.get((domain_of(proto), proto.op_type, proto.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(function, proto, inputs, defaults, scope)
        if proto.domain == microsoft.DOMAIN and (define := (LAYERS | OPERATORS).get(proto.op_type)):
            if unknown := [value for value in inputs if isinstance(value, Unknown)]:
                raise unreachable(unknown[0].cause)
            body = microsoft.Body(proto, inputs, self._needs(proto), define)
            return self._call(
                body.function, proto, body.values, {}, replace(scope, is_standard=True)
            )
        if proto.op_type == "LayerNormalization" and scope.opsets.get("ai.onnx", 17) < 17:
            # ONNX Runtime's optimiser writes it whatever the model's opset.
            scope = replace(scope, opsets={**scope.opsets, "ai.onnx": 17})
        schema = _schema(proto, scope.opsets)
        for value in inputs:
            if isinstance(value, Unknown):
                names = ("If", "Scan", *converters.CONVERTERS)
                is_known = proto.op_type in names or has_body(schema)
                raise (
                    unreachable(value.cause) if is_known else converters.no_converter(proto.op_type)
                )
        converters.refuse_outright(proto.op_type)
        if proto.op_type == "Constant":
            return [self._constant(proto)]
        if proto.op_type == "If":
            return self._graph(_branch(proto, inputs), scope)
        if proto.op_type == "Scan":
            return self._scan(_view(proto, schema, inputs, self.builder), scope)
        if schema.domain:
            return self._preview(schema, proto, inputs, scope)
        proto = with_inputs(proto, inputs)
        if any(map(varies, inputs)):
            view = _view(proto, schema, inputs, self.builder)
            if results := self._varying(view, proto, scope.opsets["ai.onnx"]):
                return results
        inferred += infer(schema, proto, inputs, {"": scope.opsets["ai.onnx"]})
        node = _view(proto, schema, inputs, self.builder)
        _check_limits(node, inferred, label(proto, self.builder.source))
        _check_reshape(node, inferred)
        results = _empty_results(inferred) or self._standard(node, proto, schema, scope, inferred)
        converters.check_results(node, results, inferred)
        return results

    def _scan(self, node: Node, scope: _Scope) -> Sequence[Value]:
        """A failure in its body is its own, and not one for each step."""
        inner = replace(scope, caller=self.builder.source, is_standard=True)

        def step(body: onnx.GraphProto, inputs: Mapping[str, Value]) -> list[Value]:
            return self._graph(body, replace(inner, values=ChainMap(dict(inputs), scope.values)))

        return self.unroller.scan(node, step)

    def _preview(
        self, schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: list[Value], scope: _Scope
    ) -> Sequence[Value]:
        if not (body := standard_body(schema, node, inputs)):
            raise converters.no_converter(node.op_type)
        opsets = {"ai.onnx": onnx.defs.onnx_opset_version(), **scope.opsets}
        inner = replace(scope, opsets=opsets, is_standard=True)
        return self._call(body, node, inputs, attribute_defaults(schema), inner)

    def _varying(self, node: Node, proto: onnx.NodeProto, opset: int) -> Sequence[Value] | None:
        """None if the usual converter serves. Sizes among its inputs have then become tensors."""
        if results := worked_out(node, proto, opset):
            return results
        varying = Varying(node, self._needs(proto))
        converter = varying.converter()
        for at, value in enumerate(node.inputs):
            if isinstance(value, Sizes) and not (converter and varying.takes_sizes(at)):
                node.inputs[at] = node.extents(value.elements, value.dtype)
        if converter:
            return converters.convert(node, lambda _: converter())
        match_shapes(node, varying.needs)
        return None

    def _needs(self, node: onnx.NodeProto) -> Needs:
        return Needs(self.inputs.varying, label(node, self.builder.source))

    def _standard(
        self,
        node: Node,
        proto: onnx.NodeProto,
        schema: onnx.defs.OpSchema,
        scope: _Scope,
        inferred: Sequence[TensorType | None],
    ) -> Sequence[Value]:
        is_constant, opset = folding.is_constant(node), scope.opsets["ai.onnx"]
        if is_constant and folding.is_worth_folding(node, inferred):
            return folding.fold(node, proto, opset)
        failure = None
        if node.operator in converters.CONVERTERS:
            usual = self.softmaxes.converter(node, converters.CONVERTERS[node.operator])
            try:
                return converters.convert(node, self.dequantised.converter(node, usual))
            except Unsupported as why:
                failure = why
        if body := standard_body(schema, proto, node.inputs):
            inner = replace(scope, is_standard=True)
            try:
                return self._call(body, proto, node.inputs, attribute_defaults(schema), inner)
            except Unsupported as why:
                failure = failure or Unsupported(f"a step of its definition fails: {why}")
        if is_constant and node.operator != "Dropout":  # which fails only when it is random
            return folding.fold(node, proto, opset)
        raise failure or converters.no_converter(node.operator)

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        defaults: Mapping[str, onnx.AttributeProto],
        scope: _Scope,
    ) -> list[Value]:
        if scope.depth == limits.MOST_DEPTH:
            raise Invalid("its function calls itself")
        if len(inputs) > len(function.input) or any(node.output[len(function.output) :]):
            raise Invalid("it has more inputs or outputs than its function")
        inner = _Scope(
            dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)),
            {**scope.opsets, **{domain_of(x): x.version for x in function.opset_import}},
            {**defaults, **{attribute.name: attribute for attribute in node.attribute}},
            self.builder.source,
            scope.is_standard,
            scope.depth + 1,
        )
        wanted = [name for name, asked in zip(function.output, node.output, strict=False) if asked]
        results = iter(self._nodes(function.node, wanted, inner))
        return [next(results) if asked else None for asked in node.output]

    def _constant(self, node: onnx.NodeProto) -> np.ndarray:
        if len(node.attribute) != 1:
            raise Invalid("it should have exactly one value")
        name, value = node.attribute[0].name, attribute_value(node.attribute[0])
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return read_tensor(value, self.path)
        return np.array(
            value, "float32" if "float" in name else "int64" if "int" in name else object
        )


def _extents(value: Value) -> list[Any]:
    return list(value.elements.flat if isinstance(value, Sizes) else shape_of(value))


def _schema(node: onnx.NodeProto, opsets: Mapping[str, int]) -> onnx.defs.OpSchema:
    preview = str(node.op_type), opsets.get(_PREVIEW, 0), _PREVIEW
    if node.domain == _PREVIEW and onnx.defs.has(*preview):
        return onnx.defs.get_schema(*preview)
    if domain_of(node) != "ai.onnx":
        raise Unsupported(
            "only standard ONNX operators and the model's own functions are supported",
            "Export the model without custom operators or a runtime's fusions",
        )
    if "ai.onnx" not in opsets:
        raise Invalid("the model imports no opset for it, so the file may be truncated")
    opset, latest = opsets["ai.onnx"], onnx.defs.onnx_opset_version()
    if opset > latest:
        raise TensorizeError(
            f"The model uses opset {opset}, and the installed onnx package knows up to {latest}. "
            "Upgrade that package, or export the model for an earlier opset."
        )
    if not onnx.defs.has(str(node.op_type), opset, ""):
        raise Unsupported(
            f"opset {opset} has no such operator", "Export the model with standard operators"
        )
    return onnx.defs.get_schema(node.op_type, opset, "")


def _branch(node: onnx.NodeProto, inputs: Sequence[Value]) -> onnx.GraphProto:
    graphs = {attribute.name: attribute.g for attribute in node.attribute}
    if len(inputs) != 1 or not {"then_branch", "else_branch"} <= set(graphs):
        raise Invalid("it needs a condition and two branches")
    if not isinstance(inputs[0], np.ndarray):
        raise Unsupported(
            "its condition depends on the data, and control flow is not supported",
            "Export the model with a constant condition, or with Where",
        )
    branch = graphs["then_branch" if inputs[0].all() else "else_branch"]
    if inputs[0].size != 1 or len(branch.output) != len(node.output):
        raise Invalid("it needs one condition, and a result from its branch for each output")
    return branch


def _view(
    node: onnx.NodeProto, schema: onnx.defs.OpSchema, inputs: list[Value | None], builder: Builder
) -> Node:
    formal = [parameter.name for parameter in schema.inputs]
    return Node(
        node.op_type,
        schema.since_version,
        inputs,
        (formal + formal[-1:] * len(inputs))[: max(len(formal), len(inputs))],
        [bool(name) for name in node.output],
        {attribute.name: attribute_value(attribute) for attribute in node.attribute},
        {name: attribute_value(value) for name, value in attribute_defaults(schema).items()},
        builder,
    )


def _check_limits(node: Node, inferred: Sequence[TensorType | None], name: str) -> None:
    for ty in filter(None, inferred):
        if (shape := ty.static_shape) is not None:
            given = [x.size for x in node.inputs if isinstance(x, np.ndarray)]
            grows = folding.is_constant(node) and math.prod(shape) > sum(given)
            check = limits.check_computed if grows else limits.check_tensor
            check(f"{name} has a result that", shape, ty.dtype)


def _check_reshape(node: Node, inferred: Sequence[TensorType | None]) -> None:
    """ONNX's inference lets this pass, and it is how a wrong --shape most often shows."""
    shape = inferred[0].static_shape if node.operator == "Reshape" and inferred[0] else None
    if shape is not None and math.prod(shape) != math.prod(node.shape(0)):
        raise Invalid(f"{list(node.shape(0))} cannot be reshaped to {list(shape)}")


def _empty_results(inferred: Sequence[TensorType | None]) -> list[np.ndarray]:
    """The results, if none has any elements."""
    shapes = [(ty.static_shape or (), ty.dtype) if ty else ((), "") for ty in inferred]
    if all(0 in shape for shape, _ in shapes):
        return [np.empty(shape, dtype) for shape, dtype in shapes]
    return []
