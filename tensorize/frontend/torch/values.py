"""ONNX values, as translations make them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset23 as op

from tensorize.frontend.torch.arrays import type_name
from tensorize.frontend.torch.operators import named

Value = Any


class Untranslated(Exception):
    """Its argument says why, of a form of an operator that is otherwise claimed."""


class Call(NamedTuple):
    """What a converter takes, before the operator's arguments in their order."""

    # What PyTorch makes, without the data.
    result: Any
    # Likewise its first argument, if that is a node.
    first: Any
    # By name, with the defaults.
    arguments: dict[str, Any]
    # PyTorch's own translation.
    stock: Any
    # Gives a shape of PyTorch's as a value.
    shape: Callable[[Sequence[Any]], Value]

    def as_stock(self, **changed: Any) -> Any:
        """The translations have PyTorch's order of arguments, and defaults of their own."""
        arguments = list((self.arguments | changed).values())
        while arguments and arguments[-1] is None:
            arguments.pop()
        return self.stock(*arguments)

    def reshaped(self, value: Value, fake: Any = None) -> Value:
        return op.Reshape(
            value, self.shape((self.result if fake is None else fake).shape), allowzero=1
        )


class Converters(dict[Any, Callable[..., Any]]):
    """By operator."""

    def add(self, names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def register(converter: Callable[..., Any]) -> Callable[..., Any]:
            self.update(dict.fromkeys(named(names), converter))
            return converter

        return register


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(type_name(dtype)))


def described(value: Value, dtype: ir.DataType, shape: Sequence[Any] | None) -> Value:
    """PyTorch's translations ask their operands for both."""
    value.dtype = dtype
    if shape is not None:
        value.shape = ir.Shape(
            [x if isinstance(x, int | ir.SymbolicDim) else str(x) for x in shape]
        )
    return value


def constant(number: Any, dtype: ir.DataType) -> Value:
    with np.errstate(over="ignore"):
        array = np.array(number).astype(dtype.numpy())
    return described(op.Constant(value=ir.tensor(array)), dtype, array.shape)


def cast(value: Any, dtype: ir.DataType) -> Value:
    """Of a number too."""
    if not isinstance(value, ir.Value):
        return constant(value, dtype)
    return (
        value if value.dtype == dtype else described(op.Cast(value, to=dtype), dtype, value.shape)
    )


def wide(dtype: ir.DataType) -> ir.DataType:
    is_half = dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return ir.DataType.FLOAT if is_half else dtype


def filled(number: Any, fake: torch.Tensor, call: Call) -> Value:
    return op.Expand(cast(number, onnx_type(fake.dtype)), call.shape(fake.shape))


def ranked(value: Value) -> Value:
    """PyTorch lets a scalar have an axis 0."""
    return value if value.shape.rank() else described(op.Reshape(value, [1]), value.dtype, [1])
