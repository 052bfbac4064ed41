"""From a workload's Relax module to a graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tvm
from tvm import relax, tirx

from tensorize.frontend.actions import Action, Routine, argument, result
from tensorize.frontend.quantised import Constant
from tensorize.frontend.tvm_ir.signature import specialized
from tensorize.frontend.workload import Workload
from tensorize.graph.fold import with_scalars_in_place
from tensorize.graph.ir import Control, Graph, Node, Opaque, Stage
from tensorize.graph.pieces import nodes_of
from tensorize.sizes import Extent, NotFixedError, is_fixed
from tensorize.sizes.tir import to_extent
from tensorize.support.errors import TensorizeError
from tensorize.tir.expressions import (
    Buffer,
    buffer_like,
    cast,
    constant,
    dtype_of,
    index,
    new_buffer,
    shape_of,
    size_of,
    vars_in,
)
from tensorize.workarounds.legalize import legalize

Value = Any  # a buffer, or a tuple of values


def lift(workload: Workload) -> Graph:
    return _Lifter(workload).graph


class _Call(NamedTuple):
    inputs: list[Buffer]
    nodes: list[Node]
    results: list[Buffer]


class _Lifter:
    def __init__(self, workload: Workload) -> None:
        self.module = legalize(workload.module)
        self.graph = Graph({}, {}, {}, [])
        self.values: dict[Any, Value] = {}
        # A model's layers repeat, and reading a function takes longer than copying its stages.
        self.calls: dict[Hashable, _Call] = {}
        main = self.module["main"]
        for parameter, spec in zip(main.params, workload.inputs, strict=False):
            buffer = new_buffer(spec.shape, str(parameter.ty.dtype), spec.name)
            self.values[parameter] = self.graph.inputs[spec.name] = buffer
        weights = list(main.params)[len(workload.inputs) :]
        for parameter, array in zip(weights, workload.weights, strict=True):
            self.values[parameter] = self._constant(array)
        bindings = [binding for block in main.body.blocks for binding in block.bindings]
        for binding, source in zip(bindings, _sources(bindings, workload), strict=True):
            if listed := workload.actions.get(str(binding.var.name)):
                self.values[binding.var] = self._action(*listed, binding.value, source)
            else:
                self.values[binding.var] = self._value(binding.value, source)
        results = _flatten(self._value(main.body.body, "the result"))
        for name, value in zip(workload.outputs, results, strict=True):
            copy = Stage.copy(_tensor(value, name), name, workload.caller or name)
            self.graph.outputs[name] = copy.output
            self.graph.nodes += [copy] if size_of(copy.output) else []

    def _constant(self, array: Constant) -> Buffer:
        buffer = new_buffer(array.shape, array.dtype.name, "constant")
        self.graph.constants[buffer] = array
        return buffer

    def _value(self, expr: Any, source: str) -> Value:
        if isinstance(expr, tvm.ir.Var):
            return self.values.get(expr)
        if isinstance(expr, tvm.ir.Tuple):
            return tuple(self._value(field, source) for field in expr.fields)
        if isinstance(expr, tvm.ir.TupleGetItem):
            return self._value(expr.tuple_value, source)[expr.index]
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            return self._constant(expr.value.numpy())
        if isinstance(expr, relax.ShapeExpr):
            return None
        operator = getattr(getattr(expr, "op", None), "name", type(expr).__name__)
        if operator in ("relax.call_tir", "relax.call_tir_inplace"):
            return self._call(expr, source)
        if operator == "relax.shape_of":
            return None
        raise TensorizeError(
            f"{source} uses {operator}, which tensorize cannot compile. "
            "Write that step with Relax's operators or in TensorIR, or move it out of the model."
        )

    def _action(self, action: Action, bodies: Sequence[Workload], call: Any, source: str) -> Value:
        given = [_tensor(self._value(x, source), source) for x in call.args]
        made = [new_buffer(*_declared(ty, source), source) for ty in call.ty.fields]
        if isinstance(action, Routine):
            initial, count = dict(zip(made[: action.updated], given, strict=False)), action.updated
            node: Node = Opaque(
                action.function,
                (*given[count:], *made),
                made,
                source,
                initial,
                is_routine=True,
                scan=action.scan,
            )
        else:
            arguments = {argument(at): x for at, x in enumerate(given)}
            results = {result(at): x for at, x in enumerate(made)}
            node = Control(action, source, arguments, results, tuple(map(lift, bodies)))
        self.graph.nodes.append(node)
        return tuple(made)

    def _call(self, call: Any, source: str) -> Value:
        passed = [
            x if tvm.ir.is_prim_expr(x) else _tensor(self._value(x, source), source)
            for x in call.args[1].fields
        ]
        inputs = list(filter(tirx.is_buffer_var, passed))
        is_tuple = isinstance(call.ty, tvm.ir.TupleType)
        types = list(call.ty.fields) if is_tuple else [call.ty]
        places = [int(i) for i in getattr(call.attrs, "inplace_indices", [-1] * len(types))]
        declared = [_declared(ty, source) for ty, at in zip(types, places, strict=True) if at < 0]
        # Each tensor has a place of its own among these, unless it is passed twice.
        numbers = {x: at for at, x in enumerate(inputs)}
        kinds = (
            (numbers[x], shape_of(x), dtype_of(x)) if tirx.is_buffer_var(x) else to_extent(x)
            for x in passed
        )
        key = call.args[0], *places, *kinds, *declared
        if key in self.calls:
            made = _repeated(self.calls[key], inputs, source)
        else:
            fresh = [new_buffer(shape, dtype, source) for shape, dtype in declared]
            function = _with_our_sizes(self.module[call.args[0]], passed + fresh)
            _check_fit(function, inputs + fresh, source)
            made = _read(function, inputs, places, source)
            if not any(isinstance(node, Opaque) for node in made.nodes):
                self.calls[key] = made
        self.graph.nodes += [
            with_scalars_in_place(x, self.graph) if isinstance(x, Stage) else x for x in made.nodes
        ]
        return tuple(made.results) if is_tuple else made.results[0]


def _read(function: Any, inputs: list[Buffer], places: list[int], source: str) -> _Call:
    """`places` has, for each result, the input that it updates, or -1."""
    later = iter(range(len(inputs), len(function.params)))
    written = [function.params[next(later) if at < 0 else at] for at in places]
    given = dict(zip(function.params, inputs, strict=False))
    nodes, holds = nodes_of(function, given, written, source)
    for extent in (n for x in function.params for n in shape_of(x)):
        if not is_fixed(extent) and any(isinstance(node, Opaque) for node in nodes):
            raise NotFixedError(extent, source)
    # TVM drops a nest that sums over nothing, and its zeros with it.
    for parameter in (x for x in written if x not in holds):
        holds[parameter] = output = buffer_like(parameter)
        if size_of(output):
            nodes.append(_zeros(output, source))
    return _Call(inputs, nodes, [holds[x] for x in written])


def _repeated(call: _Call, inputs: list[Buffer], source: str) -> _Call:
    """The same stages on other inputs, with tensors, axes and origins of their own."""
    new: dict[Any, Any] = dict(zip(call.inputs, inputs, strict=True))
    nodes: list[Node] = []
    for stage in call.nodes:
        assert isinstance(stage, Stage)
        new[stage.output] = output = buffer_like(stage.output)
        if stage.reduction:
            new[stage.total] = total = tirx.Var("total", dtype_of(stage.total))
            stage = stage.with_reduction(total=total, origin=stage.origin and replace(stage.origin))
        nodes.append(replace(stage, output=output, source=source).on_new_axes(new))
    return _Call(inputs, nodes, [new.get(x, x) for x in call.results])


def _zeros(output: Buffer, source: str) -> Stage:
    return Stage.over(output, lambda _: constant(0, dtype_of(output)), source)


def _sources(bindings: list[Any], workload: Workload) -> list[str]:
    """A binding that has no source of its own was made on the way to the next that has."""
    original = workload.module["main"].body.blocks
    written = {binding.var.name for block in original for binding in block.bindings}
    sources, listed, named = [], None, None
    for name in (str(binding.var.name) for binding in reversed(bindings)):
        listed = workload.sources.get(name, listed)
        named = name if name in written else named
        sources.append(listed or named or name)
    return sources[::-1]


def _flatten(value: Value) -> list[Value]:
    return [x for part in value for x in _flatten(part)] if isinstance(value, tuple) else [value]


def _tensor(value: Value, source: str) -> Buffer:
    if value is None or isinstance(value, tuple):
        raise TensorizeError(
            f"{source} needs a value that is no tensor, such as a shape, at run time. "
            "Make it a constant, or move that step out of the model."
        )
    return value


def _declared(ty: Any, source: str) -> tuple[tuple[Extent, ...], str]:
    extents = getattr(getattr(ty, "shape", None), "values", None)
    if extents is None or None in (shape := tuple(map(to_extent, extents))):
        raise TensorizeError(
            f"The shape of {source} is not known at compile time. Bind the model's symbolic "
            "sizes with --shape, or say with R.match_cast what its shape is."
        )
    return shape, str(ty.dtype)


def _with_our_sizes(function: Any, passed: list[Any]) -> Any:
    """A function has its own variables for the sizes that vary, and takes some as scalars."""
    pairs: list[tuple[Any, Any]] = []
    for parameter, given in zip(function.params, passed, strict=False):
        if tirx.is_buffer_var(parameter) and tirx.is_buffer_var(given):
            pairs += zip(parameter.ty.shape, given.ty.shape, strict=False)
        elif not tirx.is_buffer_var(parameter) and not tirx.is_buffer_var(given):
            pairs.append((parameter, given))
    extents = {var: to_extent(x) for var, x in reversed(pairs) if isinstance(var, tirx.Var)}
    values = {var: cast(dtype_of(var), index(x)) for var, x in extents.items() if x is not None}
    ours = specialized(function, {var: x for var, x in values.items() if not var.same_as(x)})
    if len(ours.params) > sum(map(tirx.is_buffer_var, ours.params)):
        kept = [x for x in ours.params if x not in values]
        ours = tirx.PrimFunc(kept, ours.body, attrs=ours.attrs)
    return ours


def _check_fit(function: Any, arguments: list[Buffer], source: str) -> None:
    def kind(buffer: Buffer) -> tuple[Any, ...] | None:
        is_static = isinstance(buffer.ty, tirx.BufferType) and not vars_in(buffer.ty.shape)
        return (shape_of(buffer), dtype_of(buffer)) if is_static else None

    if list(map(kind, function.params)) != list(map(kind, arguments)):
        passed = ", ".join(f"{dtype_of(a)}{list(shape_of(a))}" for a in arguments)
        raise TensorizeError(
            f"{source} passes ({passed}) to a TensorIR function that takes something else. "
            "Make the call's tensors match the function's buffers; scalars are not supported."
        )
