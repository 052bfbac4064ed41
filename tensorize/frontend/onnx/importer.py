"""Walk an ONNX graph: fold, convert or expand each node."""

from __future__ import annotations

import functools
import math
import re
from collections import ChainMap
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm

from tensorize.frontend import limits
from tensorize.frontend.dimensions import Impossible
from tensorize.frontend.onnx import converters, folding
from tensorize.frontend.onnx.builder import Builder
from tensorize.frontend.onnx.converters import Operator, Refusal
from tensorize.frontend.onnx.files import read_tensor
from tensorize.frontend.onnx.functions import by_definition, has_body, with_arguments, with_inputs
from tensorize.frontend.onnx.gaps import Gaps, Unknown, Unreachable, label
from tensorize.frontend.onnx.inference import (
    TensorType,
    attribute_defaults,
    attribute_value,
    describe,
    infer,
    is_random,
)
from tensorize.frontend.onnx.inputs import BoundInputs
from tensorize.frontend.onnx.names import (
    REFUSAL,
    TORCH,
    domain_of,
    module_path,
    node_name,
    notes_of,
)
from tensorize.frontend.onnx.needs import Needs
from tensorize.frontend.onnx.node import Invalid, Narrow, Node, Sizes, Unsupported, Value, dtype_of
from tensorize.frontend.onnx.ops.random import count_run
from tensorize.frontend.onnx.ops.table import OPERATORS
from tensorize.frontend.onnx.order import needed_in_order, reads
from tensorize.frontend.onnx.qdq import Dequantised
from tensorize.frontend.onnx.size_values import is_of_sizes, note_lineage
from tensorize.sizes import NotFixedError, symbols_in
from tensorize.support.errors import TensorizeError

# Its operators, such as FlexAttention, are defined by standard ones.
_PREVIEW = "ai.onnx.preview"
_LARGEST_COMPARED = 64
_standard_schema = functools.cache(onnx.defs.get_schema)


@dataclass(frozen=True)
class _Scope:
    builder: Builder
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
        self.builder = Builder(inputs.varying)
        self.dequantised = Dequantised()
        self.gaps = Gaps(self.builder, model.graph, inputs.dimensions)
        self.functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}

    def run(self, values: dict[str, Value]) -> list[Value]:
        """The values of the model's outputs, from those of its inputs."""
        opsets = {domain_of(opset): opset.version for opset in self.model.opset_import}
        results = self._graph(self.model.graph, _Scope(self.builder, values, opsets))
        count_run(self.builder)
        return results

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
        inputs = [scope.builder.adopted(scope.values[x]) if x else None for x in node.input]
        source = module_path(node) or "/".join(filter(None, (scope.caller, node_name(node))))
        source = scope.builder.source = scope.caller if scope.is_standard else source
        inferred: list[TensorType | None] = []
        try:
            return self._evaluate(node, inputs, scope, inferred)
        except NotFixedError as error:
            if not symbols_in([error.size]) & self.inputs.varying.roots.keys():
                raise NotFixedError(error.size, label(node, source)) from error
            why = Unsupported(f"its rank or its form depends on {error.size}, which a run computes")
        except (Unsupported, Invalid) as problem:
            if scope.is_standard:
                raise
            if isinstance(problem, Unsupported):
                why = problem
            elif self.gaps.first_guess:
                why = Unreachable(self.gaps.first_guess)
            else:
                raise self._inconsistent(label(node, source), problem, inputs) from None
        return self.gaps.skip(
            node, source, why, inputs, inferred, scope.builder is not self.builder
        )

    def _inconsistent(self, node: str, problem: Invalid, inputs: Sequence[Value]) -> TensorizeError:
        given = ", ".join(describe(value) for value in inputs if value is not None) or "none"
        assumed = ", ".join(f"{name}={size}" for name, size in self.inputs.assumed.items())
        return Impossible(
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
            return self._call(proto, scope, function, inputs, defaults)
        operator, schema = _look_up(proto, scope.opsets)
        node = self._view(proto, schema, inputs, scope)
        if unknown := [value for value in inputs if isinstance(value, Unknown)]:
            if isinstance(operator.convert, Refusal):  # that cause is the node's own
                operator.convert(node)
            raise Unreachable(unknown[0].cause)
        if is_of_sizes(node) and (found := operator.on_sizes(node)) is not None:
            return found if isinstance(found, tuple) else [found]
        # Exporters compute the same mask again and again, and each copy would get a count.
        shared, key = (
            scope.builder.shared,
            _identity(node) if schema and not is_random(schema) else None,
        )
        if key in shared:
            return shared[key]
        results = self._checked(node, operator, schema, scope, inferred)
        if operator.only_moves or operator.keeps_lineage:
            note_lineage(node, results, functools.partial(_worked_out, operator))
        if key and all(isinstance(x, tvm.ir.Var) and "float" not in dtype_of(x) for x in results):
            shared[key] = results
        return results

    def _checked(
        self,
        node: Node,
        operator: Operator,
        schema: onnx.defs.OpSchema | None,
        scope: _Scope,
        inferred: list[TensorType | None],
    ) -> list[Value]:
        if operator.only_moves and isinstance(first := next(iter(node.inputs), None), Narrow):
            node.inputs[:] = [x.bits if isinstance(x, Narrow) else x for x in node.inputs]
            return [Narrow(x, first.dtype) for x in converters.convert(node, operator.convert)]
        if not schema or schema.domain or operator.inferred == "nothing":
            return converters.convert(node, operator.convert)
        opset = max(scope.opsets["ai.onnx"], operator.first_opset)
        inferred += infer(schema, node.proto, node.inputs, {"": opset})
        _check_limits(node, inferred)
        if results := _empty_results(inferred):
            return results
        if folding.is_constant(node) and operator.folds(node, inferred[0]):
            results = list(folding.fold(node))
        else:
            results = self._converted(node, operator, schema)
        converters.check_results(node, operator, results, inferred)
        return results

    def _converted(self, node: Node, operator: Operator, schema: onnx.defs.OpSchema) -> list[Value]:
        """By its converter, or else by ONNX's definition, or else by ONNX's reference."""
        try:
            return converters.convert(node, self.dequantised.converter(node, operator.convert))
        except Unsupported:
            if has_body(schema) and operator.convert is not by_definition:
                with suppress(Unsupported):
                    return converters.convert(node, by_definition)
            if is_random(schema) or not folding.is_constant(node):
                raise
        return list(folding.fold(node))

    def _view(
        self,
        proto: onnx.NodeProto,
        schema: onnx.defs.OpSchema | None,
        inputs: list[Value | None],
        scope: _Scope,
    ) -> Node:
        formal = [parameter.name for parameter in schema.inputs] if schema else []
        defaults = attribute_defaults(schema) if schema else {}
        # A definition may import no opset, in a model that imports none of the standard's.
        opsets = {"ai.onnx": onnx.defs.onnx_opset_version(), **scope.opsets}
        builder = scope.builder
        hidden = replace(scope, opsets=opsets, caller=builder.source, is_standard=True)

        def run_graph(graph: onnx.GraphProto, given: Mapping[str, Value], to: Builder) -> list[Any]:
            source, values = to.source, ChainMap(dict(given), scope.values)
            results = self._graph(graph, replace(scope, builder=to, values=values))
            to.source = source
            return results

        return Node(
            proto.op_type,
            schema.since_version if schema else 1,
            inputs,
            (formal + formal[-1:] * len(inputs))[: max(len(formal), len(inputs))],
            [bool(name) for name in proto.output],
            {attribute.name: self._attribute(attribute) for attribute in proto.attribute},
            {name: attribute_value(value) for name, value in defaults.items()},
            builder,
            Needs(builder.scope, label(proto, builder.source)),
            with_inputs(proto, inputs),
            run_graph,
            functools.partial(self._call, proto, hidden),
        )

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = attribute_value(attribute)
        is_tensor = isinstance(value, onnx.TensorProto | onnx.SparseTensorProto)
        return read_tensor(value, self.path) if is_tensor else value

    def _call(
        self,
        node: onnx.NodeProto,
        scope: _Scope,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        defaults: Mapping[str, onnx.AttributeProto],
    ) -> list[Value]:
        if scope.depth == limits.MOST_DEPTH:
            raise Invalid("its function calls itself")
        if len(inputs) > len(function.input) or any(node.output[len(function.output) :]):
            raise Invalid("it has more inputs or outputs than its function")
        inner = _Scope(
            scope.builder,
            dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)),
            {**scope.opsets, **{domain_of(x): x.version for x in function.opset_import}},
            {**defaults, **{attribute.name: attribute for attribute in node.attribute}},
            scope.builder.source,
            scope.is_standard,
            scope.depth + 1,
        )
        wanted = [name for name, asked in zip(function.output, node.output, strict=False) if asked]
        results = iter(self._nodes(function.node, wanted, inner))
        return [next(results) if asked else None for asked in node.output]


def _identity(node: Node) -> Hashable | None:
    """Equal for nodes that give the same results. Products keep their places in the report."""

    def of(value: Value) -> Hashable:
        if isinstance(value, Sizes):
            return value.dtype, value.elements.shape, *value.elements.flat
        is_small = isinstance(value, np.ndarray) and value.size <= _LARGEST_COMPARED
        if is_small and value.dtype != object:
            return value.dtype, value.shape, value.tobytes()
        return value if isinstance(value, tvm.ir.Var | None) else object()

    attributes = [x for x in node.proto.attribute if not x.HasField("g")]
    if len(attributes) < len(node.proto.attribute) or re.search(
        "MatMul|Conv|Gemm|Einsum|Constant$", node.operator
    ):
        return None
    spelled = (x.SerializeToString() for x in attributes)
    return node.operator, *node.outputs, *spelled, *map(of, node.inputs)


def _worked_out(operator: Operator, node: Node) -> Sequence[Value]:
    """For a node whose inputs are sizes and constants."""
    found = operator.on_sizes(node) if is_of_sizes(node) else None
    if found is None:
        return converters.convert(node, operator.convert)
    return found if isinstance(found, tuple) else [found]


def _look_up(
    node: onnx.NodeProto, opsets: Mapping[str, int]
) -> tuple[Operator, onnx.defs.OpSchema | None]:
    """The operator, and what ONNX says of it."""
    if operator := OPERATORS.get((domain_of(node), node.op_type)):
        is_standard = domain_of(node) == "ai.onnx" and onnx.defs.has(str(node.op_type))
        return operator, _schema(node, opsets, operator.first_opset) if is_standard else None
    if node.domain == TORCH and REFUSAL in notes_of(node):
        fix = 'torch.compile(module, backend="tensorize") runs it in PyTorch, and the rest here'
        return Operator(Refusal(notes_of(node)[REFUSAL], fix)), None
    schema, refusal = _schema(node, opsets), f"the operator {node.op_type} is not supported"
    return Operator(by_definition if has_body(schema) else Refusal(refusal)), schema


def _schema(node: onnx.NodeProto, opsets: Mapping[str, int], first: int = 0) -> onnx.defs.OpSchema:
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
    opset, latest = max(opsets["ai.onnx"], first), onnx.defs.onnx_opset_version()
    if opset > latest:
        raise TensorizeError(
            f"The model uses opset {opset}, and the installed onnx package knows up to {latest}. "
            "Upgrade that package, or export the model for an earlier opset."
        )
    if not onnx.defs.has(str(node.op_type), opset, ""):
        raise Unsupported(
            f"opset {opset} has no such operator", "Export the model with standard operators"
        )
    return _standard_schema(node.op_type, opset, "")


def _check_limits(node: Node, inferred: Sequence[TensorType | None]) -> None:
    for ty in filter(None, inferred):
        if (shape := ty.static_shape) is not None:
            given = [x.size for x in node.inputs if isinstance(x, np.ndarray)]
            grows = folding.is_constant(node) and math.prod(shape) > sum(given)
            check = limits.check_computed if grows else limits.check_tensor
            check(f"{node.needs.source} has a result that", shape, ty.dtype)


def _empty_results(inferred: Sequence[TensorType | None]) -> list[np.ndarray]:
    """The results, if none has any elements."""
    shapes = [(ty.static_shape or (), ty.dtype) if ty else ((), "") for ty in inferred]
    if all(0 in shape for shape, _ in shapes):
        return [np.empty(shape, dtype) for shape, dtype in shapes]
    return []
