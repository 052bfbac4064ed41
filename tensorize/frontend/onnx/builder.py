"""Assemble the Relax function of an imported model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tensorize.frontend.actions import MARKER, Action
from tensorize.frontend.dimensions import Dimensions
from tensorize.frontend.limits import check_tensor
from tensorize.frontend.onnx.node import (
    NARROW_TYPES,
    RUN_TIME_TYPES,
    Expr,
    Narrow,
    Shape,
    Sizes,
    Unsupported,
    Value,
    dtype_of,
    shape_of,
)
from tensorize.frontend.onnx.scope import Scope
from tensorize.frontend.quantised import Constant, Quantised
from tensorize.frontend.workload import Workload
from tensorize.sizes import is_fixed
from tensorize.sizes.tensors import TensorSpec
from tensorize.sizes.tir import to_expression

_LARGEST_INLINE_CONSTANT = 64


class Builder:
    """Holds the bindings, inputs and weights of `main` as converters make them.

    The body of a branch or a loop has a builder of its own, which takes what it reads of the
    outer ones as inputs.
    """

    def __init__(
        self, dimensions: Dimensions, outer: Builder | None = None, name: str = ""
    ) -> None:
        self.blocks, self.outer = relax.BlockBuilder(), outer
        self.scope: Scope = Scope(dimensions, self.act, name, outer.scope if outer else None)
        self.inputs: dict[Expr, TensorSpec] = {}
        # The outer builder's tensor behind each input that is one.
        self.captured: dict[Expr, Expr] = {}
        self.sources: dict[str, str] = {}
        self.source: str = outer.source if outer else ""  # of the node that is being converted
        # The ratio behind each 16-bit softmax. What no product uses is dropped later.
        self.ratios: dict[Expr, Any] = {}
        # For a small tensor of integers: what works its elements out as sizes, if it can.
        self.lineage: dict[Expr, Callable[[], Value | None]] = {}
        # The inputs that a decoder keeps from run to run.
        self.caches: dict[Expr, Any] = {}
        # Results that several nodes may ask for.
        self.shared: dict[Hashable, Any] = {}
        self._actions: dict[str, tuple[Action, tuple[Workload, ...]]] = {}
        self._bound: set[Expr] = set()
        self._adopted: dict[Expr, Expr] = {}
        self._weights: dict[Expr, Constant] = {}
        self._parameters: dict[int, tuple[weakref.ref[np.ndarray], Expr]] = {}
        self._body: Any = None

    @contextmanager
    def building(self) -> Iterator[Builder]:
        # The public scopes leave their block open on an error, and TVM then prints a warning.
        self.blocks._begin_binding_block()
        try:
            yield self
        finally:
            self._body = self.blocks._end_block()

    def body(self, role: str) -> Builder:
        """For the node that is being converted."""
        return Builder(self.scope.dimensions, self, f"{self.source} {role}")

    @property
    def outermost(self) -> Builder:
        return self.outer.outermost if self.outer else self

    def add_input(self, spec: TensorSpec) -> Value:
        check_tensor(f"The input '{spec.name}'", spec.shape, spec.dtype)
        held = "uint8" if spec.dtype in NARROW_TYPES else spec.dtype
        parameter = relax.Var(f"input{len(self.inputs)}", _type(spec.shape, held))
        self.inputs[parameter] = spec
        self._bound.add(parameter)
        return _unless_empty(parameter) if held == spec.dtype else Narrow(parameter, spec.dtype)

    def take(self, name: str, shape: Shape, dtype: str) -> Value:
        """An input of a body."""
        return self.add_input(TensorSpec(name, shape, dtype))

    def adopted(self, value: Value) -> Value:
        """A tensor of this builder or of an outer one, as one of this builder's."""
        if isinstance(value, Narrow):
            return replace(value, bits=self.adopted(value.bits))
        if not (self.outer and isinstance(value, tvm.ir.Var) and self.outer._sees(value)):
            return value
        if value not in self._adopted:
            outside = self.outer.adopted(value)
            if outside in self.outer._weights:
                own = self._weight(self.outer._weights[outside])
            else:
                own = relax.Var(f"input{len(self.inputs)}", outside.ty)
                self.inputs[own] = TensorSpec("", shape_of(outside), dtype_of(outside))
                self.captured[own] = outside
                self._bound.add(own)
            self._adopted[value] = own
        return self._adopted[value]

    def _sees(self, variable: Expr) -> bool:
        return variable in self._bound or bool(self.outer and self.outer._sees(variable))

    def emit(self, value: Value) -> Expr:
        if isinstance(value, Narrow):
            _check_type(value.dtype)
        if isinstance(value, Sizes):
            value = self.blocks.call_te(value.computed)
        if isinstance(value, Quantised):
            _check_type(value.dtype.name)
            return self._weight(value)
        if isinstance(value, np.ndarray):
            _check_type(value.dtype.name)
            return self._constant(value)
        if isinstance(value, tvm.ir.GenericConst):
            return value
        if isinstance(value, tvm.ir.Var):
            if self._sees(value):
                return self.adopted(value)
            value = self.blocks.lookup_binding(value)  # bound by a converter of TVM's, unnamed
        variable = self._named(value)
        _check_type(dtype_of(variable))
        shape_of(variable)  # TVM gives none where it cannot tell that sizes agree
        return variable

    def emit_all(self, value: Expr) -> Any:
        """A tensor, or for an expression that gives several a tuple of them."""
        if not isinstance((value := self.blocks.normalize(value)).ty, tvm.ir.TupleType):
            return self.emit(value)
        whole, count = self._named(value), len(value.ty.fields)
        return tuple(self.emit_all(relax.TupleGetItem(whole, at)) for at in range(count))

    def _named(self, value: Expr) -> Expr:
        variable = self.blocks.emit(value, name_hint=f"value{len(self.sources)}")
        self.sources[str(variable.name)] = self.source
        self._bound.add(variable)
        return variable

    def act(
        self,
        action: Action,
        arguments: Sequence[Value],
        results: Sequence[tuple[Shape, str]] = (),
        bodies: Sequence[Workload] = (),
    ) -> list[Value]:
        """`results` are shapes and types."""
        given, types = map(self.emit, arguments), [_type(*x) for x in results]
        marker = relax.ExternFunc(MARKER)
        call = self._named(tvm.ir.Call(marker, list(given), ty_args=[tvm.ir.TupleType(types)]))
        self._actions[str(call.name)] = action, tuple(bodies)
        return [_unless_empty(self.emit(relax.TupleGetItem(call, at))) for at in range(len(types))]

    def _constant(self, array: np.ndarray) -> Expr:
        if array.size <= _LARGEST_INLINE_CONSTANT:
            return relax.const(array.copy(), array.dtype.name)
        known, parameter = self._parameters.get(id(array), (None, None))
        if known is None or known() is not array:
            parameter = self._weight(np.ascontiguousarray(array))
            self._parameters[id(array)] = weakref.ref(array), parameter
        return parameter

    def known(self, value: Value) -> Value:
        """The floats of a quantised constant that was emitted. Anything else stays."""
        record = self._weights.get(value) if isinstance(value, relax.Var) else None
        return value if record is None else np.asarray(record)

    def _weight(self, constant: Constant) -> Expr:
        ty = relax.TensorType(constant.shape, constant.dtype.name)
        parameter = relax.Var(f"weight{len(self._weights)}", ty)
        self._weights[parameter] = constant
        self._bound.add(parameter)
        return parameter

    def finish(self, outputs: Mapping[str, Expr]) -> Workload:
        """Without what no output depends on."""
        results = self.blocks.normalize(relax.Tuple(list(outputs.values())))
        body = self.blocks.normalize(relax.SeqExpr([self._body], results))
        body = relax.analysis.remove_all_unused(body)
        used = set(relax.analysis.free_vars(body))
        weights = {parameter: x for parameter, x in self._weights.items() if parameter in used}
        self.inputs = {x: y for x, y in self.inputs.items() if x in used or not self.outer}
        main = relax.Function([*self.inputs, *weights], body, is_pure=not self._actions)
        self.blocks.add_func(main.with_attr("global_symbol", "main"), "main")
        return Workload(
            name="",
            module=relax.transform.DeadCodeElimination()(self.blocks.get()),
            inputs=tuple(self.inputs.values()),
            outputs=tuple(outputs),
            weights=tuple(weights.values()),
            sources=self.sources,
            actions=self._actions,
            caller=self.outer.source if self.outer else "",
        )


def _type(shape: Shape, dtype: str) -> Any:
    return relax.TensorType(list(map(to_expression, shape)), dtype)


def _unless_empty(tensor: Expr) -> Value:
    shape = shape_of(tensor)
    return np.empty(shape, dtype_of(tensor)) if 0 in shape and is_fixed(*shape) else tensor


def _check_type(dtype: str) -> None:
    if dtype not in RUN_TIME_TYPES:
        name = "string" if dtype == "object" else dtype
        only = ", but in casts and quantisers" * (dtype in NARROW_TYPES)
        raise Unsupported(f"tensors of type {name} are not supported at run time{only}")
