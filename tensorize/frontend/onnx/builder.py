"""Assemble the Relax function of an imported model."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tensorize.frontend.limits import check_tensor
from tensorize.frontend.onnx.node import (
    RUN_TIME_TYPES,
    Expr,
    Sizes,
    Unsupported,
    Value,
    dtype_of,
    shape_of,
)
from tensorize.frontend.quantised import Constant, Quantised
from tensorize.sizes import is_fixed
from tensorize.sizes.tensors import TensorSpec
from tensorize.sizes.tir import to_expression

_LARGEST_INLINE_CONSTANT = 64


class Builder:
    """Holds the bindings, inputs and weights of `main` as converters make them."""

    def __init__(self) -> None:
        self.blocks = relax.BlockBuilder()
        self.inputs: dict[Expr, TensorSpec] = {}
        self.sources: dict[str, str] = {}
        self.source = ""  # of the node that is being converted
        # The ratio behind each 16-bit softmax. What no product uses is dropped later.
        self.ratios: dict[Expr, Any] = {}
        self.unrolled = 0  # the nodes of all loops, since their limit holds for them together
        self._weights: dict[Expr, Constant] = {}
        self._parameters: dict[int, tuple[weakref.ref[np.ndarray], Expr]] = {}
        self._body: Any = None

    @contextmanager
    def building(self) -> Iterator[None]:
        # The public scopes leave their block open on an error, and TVM then prints a warning.
        self.blocks._begin_binding_block()
        try:
            yield
        finally:
            self._body = self.blocks._end_block()

    def add_input(self, spec: TensorSpec) -> Value:
        check_tensor(f"The input '{spec.name}'", spec.shape, spec.dtype)
        ty = relax.TensorType(list(map(to_expression, spec.shape)), spec.dtype)
        parameter = relax.Var(f"input{len(self.inputs)}", ty)
        self.inputs[parameter] = spec
        is_empty = 0 in spec.shape and is_fixed(*spec.shape)
        return np.empty(spec.shape, spec.dtype) if is_empty else parameter

    def emit(self, value: Value) -> Expr:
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
            if value in self.inputs or value in self._weights or value.name in self.sources:
                return value
            value = self.blocks.lookup_binding(value)  # bound by a converter of TVM's, unnamed
        variable = self.blocks.emit(value, name_hint=f"value{len(self.sources)}")
        self.sources[str(variable.name)] = self.source
        _check_type(dtype_of(variable))
        shape_of(variable)  # TVM gives none where it cannot tell that sizes agree
        return variable

    def _constant(self, array: np.ndarray) -> Expr:
        if array.size <= _LARGEST_INLINE_CONSTANT:
            return relax.const(array.copy(), array.dtype.name)
        known, parameter = self._parameters.get(id(array), (None, None))
        if known is None or known() is not array:
            parameter = self._weight(np.ascontiguousarray(array))
            self._parameters[id(array)] = weakref.ref(array), parameter
        return parameter

    def _weight(self, constant: Constant) -> Expr:
        ty = relax.TensorType(constant.shape, constant.dtype.name)
        parameter = relax.Var(f"weight{len(self._weights)}", ty)
        self._weights[parameter] = constant
        return parameter

    def finish(self, results: Sequence[Expr]) -> tuple[tvm.IRModule, tuple[Constant, ...]]:
        """The module and its weights, without what no result depends on."""
        body = relax.SeqExpr([self._body], self.blocks.normalize(relax.Tuple(list(results))))
        body = relax.analysis.remove_all_unused(self.blocks.normalize(body))
        used = set(relax.analysis.free_vars(body))
        weights = {parameter: x for parameter, x in self._weights.items() if parameter in used}
        main = relax.Function([*self.inputs, *weights], body).with_attr("global_symbol", "main")
        self.blocks.add_func(main, "main")
        module = relax.transform.DeadCodeElimination()(self.blocks.get())
        return module, tuple(weights.values())


def _check_type(dtype: str) -> None:
    if dtype not in RUN_TIME_TYPES:
        name = "string" if dtype == "object" else dtype
        raise Unsupported(f"tensors of type {name} are not supported at run time")
