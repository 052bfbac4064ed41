"""Turn nodes of an ATen graph into ONNX nodes."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset23 as op
from torch.fx import Node
from torch.onnx._internal.exporter import _building, _registration, _tensors
from torch.utils._pytree import tree_leaves

from tensorize.frontend.onnx.names import REFUSAL, SOURCE, TORCH
from tensorize.frontend.torch import calls
from tensorize.frontend.torch.arrays import TYPES, as_array, type_name
from tensorize.frontend.torch.operators import POINTWISE, why_not
from tensorize.frontend.torch.quiet import quietly
from tensorize.frontend.torch.sources import source_of
from tensorize.frontend.torch.symbols import NoFormula, evaluated, expression_of, extent_of
from tensorize.frontend.torch.traced import Input, Traced
from tensorize.frontend.torch.values import Untranslated, Value, cast, described, onnx_type
from tensorize.sizes import Extent, Symbol
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import cause_of

OPSET = 23
_INT64 = ir.DataType.INT64
_OF_VALUES = {
    **{"Add": op.Add, "Mul": op.Mul, "Mod": op.Mod, "Max": op.Max, "Min": op.Min},
    "FloorDiv": lambda a, b: op.Div(op.Sub(a, op.Mod(a, b)), b),
    **{"Equality": op.Equal, "Unequality": lambda a, b: op.Not(op.Equal(a, b))},
    **{"LessThan": op.LessOrEqual, "StrictLessThan": op.Less, "And": op.And, "Or": op.Or},
    **{"GreaterThan": op.GreaterOrEqual, "StrictGreaterThan": op.Greater},
}
_SIZES = int, bool, float, torch.SymInt, torch.SymBool, torch.SymFloat
_NAMED = re.compile(r"Node (\w+)#")


@functools.cache
def _registry() -> Any:
    with quietly():
        return _registration.ONNXRegistry.from_torchlib(OPSET)


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _SIZES)


def nodes_blamed(message: str) -> set[str]:
    """The names of PyTorch's nodes in a message about their translations."""
    return set(_NAMED.findall(message))


class Translator:
    """A node that cannot be translated becomes one that the importer refuses."""

    def __init__(self, symbols: Mapping[Any, Symbol]) -> None:
        self._symbols, self._opset = symbols, onnxscript.values.Opset("", OPSET)
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, TORCH: 1})
        self._model, self._constants = ir.Model(self._graph, ir_version=10), dict[Any, Any]()
        self.values: dict[Node, Any] = {}
        self.refused: set[str] = set()
        # Those that the data gives, by PyTorch's symbols; and the others, by their formulas.
        self._sizes: dict[Any, Value] = {}
        self._formulas: dict[str, Value] = {}
        self._inputs: list[Input] = []
        self._outputs: list[TensorSpec] = []
        self._weights: dict[Any, tuple[Value, np.ndarray]] = {}
        self._extents: dict[str, Extent] = {}

    def _outside(self, name: str, dtype: ir.DataType, shape: Sequence[Any]) -> Value:
        self._model.graph.inputs.append(value := _tensors.SymbolicTensor(self._opset, name=name))
        return described(value, dtype, shape)

    def add_input(self, node: Node | None, spec: TensorSpec, **layout: Any) -> None:
        """It lies with its axes in an `order`, or flat with `strides`. Some only carry a size."""
        name = f"input {len(self._inputs)}"
        fake: Any = node and node.meta["val"]
        view = (tuple(fake.shape), layout["strides"]) if "strides" in layout else None
        self._inputs.append(Input(spec, name, view))
        if node is None:
            return
        dtype, shape = ir.DataType.from_numpy(np.dtype(spec.dtype)), getattr(fake, "shape", ())
        self.values[node] = value = self._outside(name, dtype, shape)
        if is_size(node):
            self._sizes[expression_of(fake)] = value
        elif (order := layout.get("order")) and order != sorted(order):
            with self._recording(node):
                inverse = np.argsort(order).tolist()
                self.values[node] = described(op.Transpose(value, perm=inverse), dtype, shape)

    def add_weight(self, node: Node, tensor: torch.Tensor) -> None:
        if tensor.dtype not in TYPES or tensor.layout != torch.strided:
            return self._refuse(node, [], f"a weight of type {type_name(tensor.dtype)}")
        layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if (key := (torch._C._storage_id(tensor), *layout)) not in self._weights:
            value = self._outside(f"weight {node.name}", onnx_type(tensor.dtype), tensor.shape)
            self._weights[key] = value, as_array(tensor)
        self.values[node] = self._weights[key][0]

    def add_output(self, node: Node, name: str, order: Sequence[int] | None = None) -> None:
        fake = node.meta["val"]
        with self._recording(node):
            value = self._value(node)
            is_permuted = order and order != sorted(order)
            value = op.Transpose(value, perm=order) if is_permuted else op.Identity(value)
        self._graph.outputs.append(value)
        if is_size(node):
            fake = torch.empty(
                (), dtype=torch.bool if isinstance(fake, torch.SymBool) else torch.int64
            )
        shape = tuple(self._extent(fake.shape[at]) for at in order or range(fake.ndim))
        self._outputs.append(TensorSpec(name, shape, type_name(fake.dtype)))

    def _extent(self, size: Any) -> Extent:
        """One that follows from the data gets a symbol that nothing binds."""
        try:
            return extent_of(size, self._symbols)
        except NoFormula:
            return Symbol(str(size)).size

    def add(self, nodes: Iterable[Node]) -> None:
        for node in (x for x in nodes if x.op == "call_function"):
            if node.target is operator.getitem:
                self.values[node] = self.values[node.args[0]][node.args[1]]
            elif not is_size(node) or self._brings_a_size(node):
                try:
                    with self._recording(node):
                        self.values[node] = self._translated(node)
                except Untranslated as why:
                    given = [self.values.get(x) for x in node.all_input_nodes if not is_size(x)]
                    self._refuse(node, tree_leaves(given), str(why))

    def _brings_a_size(self, node: Node) -> bool:
        """From the data. Other sizes are worked out where they are used."""
        expression = expression_of(node.meta["val"])
        is_read = node.target in (
            torch.ops.aten.sym_size.int,
            torch.ops.aten._local_scalar_dense.default,
        )
        return is_read and not expression.free_symbols <= {*self._sizes, *self._symbols}

    def _translated(self, node: Node) -> Any:
        fake = node.meta.get("val")
        if is_size(node):
            tensor = self._value(node.args[0])
            size = (
                op.Gather(op.Shape(tensor), node.args[1])
                if node.args[1:]
                else op.Reshape(tensor, [])
            )
            is_float = isinstance(fake, torch.SymFloat)
            dtype = ir.DataType.DOUBLE if is_float else _INT64
            self._sizes[expression_of(fake)] = size = described(op.Cast(size, to=dtype), dtype, ())
            return size
        if node.target is torch.ops.higher_order.cond:
            return self._branched(node)
        if why := why_not(node):
            raise Untranslated(why)
        try:
            # Its numbers have become tensors by then.
            is_scalar = node.target in POINTWISE and node.target._overloadname == "Scalar"
            target = (
                getattr(node.target.overloadpacket, "Tensor", node.target)
                if is_scalar
                else node.target
            )
            found = _registry().get_decomps(target)
            stock = next((x.onnx_function for x in found if not x.is_complex), None)
            return calls.translated(node, self._value, stock, self._shape)
        except Untranslated:
            raise
        except Exception as error:  # the translations' errors share no narrower base
            raise Untranslated(f"its translation failed ({cause_of(error)})") from None

    def _branched(self, node: Node) -> list[Value]:
        condition, *branches, operands = node.args
        flag = op.Reshape(cast(self._value(condition), ir.DataType.BOOL), [])
        given, graphs = [self._value(x) for x in operands], []
        for branch in branches:
            inner = getattr(node.graph.owning_module, branch.target).graph
            outer = self._graph, self._constants, dict(self._sizes)
            self._graph, self._constants = ir.Graph([], [], nodes=[], name=branch.name), {}
            self.values |= dict(zip(inner.find_nodes(op="placeholder"), given, strict=True))
            self.add(inner.nodes)
            with self._recording(node):
                results = tree_leaves(inner.output_node().args)
                made = [op.Identity(self._value(x)) for x in results]
            self._graph.outputs.extend(made)
            graphs.append(self._graph)
            self._graph, self._constants, self._sizes = outer
        attributes = [*map(ir.AttrGraph, ("then_branch", "else_branch"), graphs)]
        made = self._results(node)
        onnxscript.evaluator.default().nodes.append(
            ir.Node("", "If", [flag], attributes, outputs=made)
        )
        return made

    def _results(self, node: Node) -> list[Value]:
        made = []
        for fake in tree_leaves([node.meta.get("val")]):
            made.append(value := _tensors.SymbolicTensor(self._opset))
            if isinstance(fake, torch.Tensor) and fake.dtype in TYPES:
                described(value, onnx_type(fake.dtype), fake.shape)
                self._extents |= {
                    str(n): self._extent(n) for n in fake.shape if self._is_formula(n)
                }
        return made

    def _refuse(self, node: Node, inputs: Sequence[Value], why: str) -> None:
        name = str(
            getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.target))
        )
        made = self._results(node)
        refused = ir.Node(TORCH, name, [x for x in inputs if x is not None], outputs=made)
        refused.metadata_props[REFUSAL] = why
        self._keep([refused], node)
        self.refused.add(node.name)
        self.values[node] = made if isinstance(node.meta.get("val"), list | tuple) else made[0]

    def _value(self, argument: Any) -> Any:
        if not isinstance(argument, Node) or not is_size(argument):
            return self.values[argument] if isinstance(argument, Node) else argument
        return self._size(argument.meta["val"])

    def _size(self, size: Any) -> Any:
        """A number stays one."""
        if (expression := expression_of(size)).is_number or expression in (True, False):
            kind = bool if isinstance(size, bool | torch.SymBool) else int
            return (
                float(expression) if isinstance(size, float | torch.SymFloat) else kind(expression)
            )

        if self._is_formula(size):
            return self._formula(expression)

        def leaf(x: Any) -> Value:
            if isinstance(x, int):
                return cast(x, _INT64)
            return self._sizes[x] if x in self._sizes else self._formula(x)

        try:
            value = evaluated(expression, leaf, _OF_VALUES)
        except NoFormula:
            raise Untranslated(f"the size {expression} is not supported") from None
        dtype = ir.DataType.BOOL if isinstance(size, torch.SymBool) else _INT64
        return value if expression.is_Symbol else described(value, dtype, ())

    def _is_formula(self, size: Any) -> bool:
        """Of the inputs' sizes."""
        try:
            return not isinstance(extent_of(size, self._symbols), int)
        except NoFormula:
            return False

    def _formula(self, expression: Any) -> Value:
        if (name := str(expression)) not in self._formulas:
            self._extents[name] = extent_of(expression, self._symbols)
            self._formulas[name] = self._outside(name, _INT64, ())
        return self._formulas[name]

    def _shape(self, shape: Sequence[Any]) -> Value:
        extents = [self._size(n) for n in shape]
        if all(isinstance(n, int) for n in extents):
            return cast(np.array(extents), _INT64)
        return op.Concat(*(op.Reshape(cast(n, _INT64), [1]) for n in extents), axis=0)

    @contextmanager
    def _recording(self, node: Node) -> Iterator[None]:
        """What a failed translation has made stays too, since later ones share its constants."""
        recorder = _building.OpRecorder(self._opset, self._constants)
        try:
            with onnxscript.evaluator.default_as(recorder):
                yield
        finally:
            self._keep(recorder.nodes, node)
            for name, function in recorder.functions.items():
                is_ready = isinstance(function, ir.Function)
                made = (
                    function
                    if is_ready
                    else ir.serde.deserialize_function(function.to_function_proto())
                )
                self._model.functions.setdefault(name, made)

    def _keep(self, made: Sequence[ir.Node], node: Node) -> None:
        source = source_of(node)
        for one in made:
            one.name = f"{node.name}#{len(self._graph)}"
            one.metadata_props[SOURCE] = source
            for at, value in enumerate(one.outputs):
                value.name = f"{self._graph.name or ''}{one.name}.{at}"
            self._graph.append(one)

    def finish(self, name: str, **more: Any) -> Traced:
        passes.RemoveUnusedNodesPass()(self._model)  # and so the results that nothing reads
        model = ir.serde.serialize_model(self._model)
        del model.graph.input[:]
        return Traced(
            name,
            model.SerializeToString(),
            tuple(self._inputs),
            tuple(self._outputs),
            {value.name: array for value, array in self._weights.values()},
            tuple(self._symbols.values()),
            self._extents,
            **more,
        )
