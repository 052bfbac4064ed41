"""What ONNX's own definitions say about a node."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tensorize.frontend.onnx.node import Invalid, Shape, Stack, Value, dtype_of, is_tensor, shape_of
from tensorize.sizes import is_fixed
from tensorize.support.errors import cause_of

Dimension = int | str | None

_LARGEST_SHAPE_OPERAND = 1024
_NAMELESS = ("", "?", "None", "-1")


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[Dimension, ...] | None

    @property
    def static_shape(self) -> Shape | None:
        sizes = tuple(d for d in self.shape or () if isinstance(d, int))
        return sizes if sizes == self.shape else None

    def admits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            d == n
            for d, n in zip(self.shape, shape, strict=True)
            if isinstance(d, int) and is_fixed(n)
        )


def tensor_type(proto: onnx.TypeProto) -> TensorType | None:
    """An optional tensor is taken to be there."""
    is_optional = proto.HasField("optional_type")
    tensor = (proto.optional_type.elem_type if is_optional else proto).tensor_type
    if tensor.elem_type not in helper.get_all_tensor_dtypes():
        return None

    def dimension(d: Any) -> Dimension:
        if d.HasField("dim_value") and d.dim_value >= 0:
            return d.dim_value
        return None if d.dim_param in _NAMELESS else d.dim_param

    shape = tuple(map(dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorType(helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)


def type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        return helper.make_sequence_type_proto(type_proto(value[0] if value else None))
    dtype = value.dtype if isinstance(value, np.ndarray) else np.dtype(dtype_of(value))
    shape = [n if is_fixed(n) else None for n in shape_of(value)]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def declaration(name: str, like: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_proto(like))


def describe(value: Value) -> str:
    if not is_tensor(value):
        return "an empty optional" if value is None else "a sequence"
    dtype = dtype_of(value)
    return f"{'string' if dtype == 'object' else dtype}{list(shape_of(value))}"


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@functools.lru_cache(maxsize=1024)
def attribute_defaults(schema: onnx.defs.OpSchema) -> dict[str, onnx.AttributeProto]:
    return {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}


def is_random(schema: Any) -> bool:
    return schema.node_determinism == schema.NodeDeterminism.NonDeterministic


def _as_data(value: np.ndarray, name: str) -> onnx.TensorProto:
    """Axes of int32 are valid, but trip the inference."""
    return onnx.numpy_helper.from_array(value.astype("i8") if value.dtype == "i4" else value, name)


def infer(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    inputs: Sequence[Value | None],
    opsets: Mapping[str, int],
) -> list[TensorType | None]:
    """Checks the node against its definition. Gives its outputs' types, as far as known."""
    if schema.deprecated or any(isinstance(value, list | Stack) for value in inputs):
        return [None] * len(node.output)
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    data = {
        name: _as_data(value, name)
        for name, value in given.items()
        if isinstance(value, np.ndarray) and value.ndim < 2 and value.size <= _LARGEST_SHAPE_OPERAND
    }
    types = {name: type_proto(value) for name, value in given.items()}
    imports = [helper.make_opsetid(d.removeprefix("ai.onnx"), v) for d, v in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, imports)
    except Exception as error:  # besides its own two kinds, any that C++ throws
        raise Invalid(cause_of(error)) from None
    return [tensor_type(found[name]) if name in found else None for name in node.output]
