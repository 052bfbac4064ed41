"""Small integer tensors that are computed from shapes which vary, and arithmetic on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from tensorize.frontend.onnx import folding
from tensorize.frontend.onnx.node import Node, Value, shape_of
from tensorize.sizes import Extent, NotFixedError, is_fixed, proven

_MOST_ELEMENTS = 64
# The inputs that each of these only moves; None for all.
_MOVED = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"), (0,)),
    **dict.fromkeys(("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"), (0,)),
    **{"Concat": None, "Where": (1, 2), "ScatterND": (0, 2)},
}
_INDEX_TYPES = {onnx.TensorProto.INT64: "int64", onnx.TensorProto.INT32: "int32"}


@dataclass(frozen=True, eq=False)
class Sizes:
    """Some element is no number."""

    elements: np.ndarray
    dtype: str = "int64"


def sizes(elements: Any, dtype: str = "int64") -> Sizes | np.ndarray:
    array = np.array(elements, object)
    return array.astype(dtype) if is_fixed(*array.flat) else Sizes(array, dtype)


def elements_of(value: Value) -> np.ndarray:
    return value.elements if isinstance(value, Sizes) else value.astype(object)


def _divided(a: Extent, b: Extent) -> tuple[Extent, Extent]:
    """ONNX rounds a quotient towards zero, and Python down."""
    if not (proven(a) and proven(b - 1)):
        raise NotFixedError(a + b * b)
    return divmod(a, b)


def _is_equal(a: Extent, b: Extent) -> bool:
    return a == b or not (proven(a - b - 1) or a < b or a > b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda a: max(a, -a),
    "Div": lambda a, b: _divided(a, b)[0],
    "Mod": lambda a, b: _divided(a, b)[1],
    "Min": lambda *all_of: min(all_of),
    "Max": lambda *all_of: max(all_of),
}
_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": _is_equal,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def worked_out(node: Node, proto: onnx.NodeProto, opset: int) -> Sequence[Value] | None:
    """The node's results, if they follow from shapes and constants alone."""
    given = [value for value in node.inputs if value is not None]
    if node.operator in ("Shape", "Size"):
        shape = given[0].elements.shape if isinstance(given[0], Sizes) else shape_of(given[0])
        if node.operator == "Size":
            return [sizes(np.prod(shape, dtype=object))]
        return [sizes(shape[node.attribute("start", 0) : node.attribute("end")])]
    varying = [value for value in given if isinstance(value, Sizes)]
    if not varying or not all(isinstance(x, Sizes | np.ndarray) for x in given):
        return None
    if any(isinstance(x, np.ndarray) and x.size > _MOST_ELEMENTS for x in given):
        return None
    dtype, arrays = varying[0].dtype, [elements_of(x) for x in given]
    if node.operator in _MOVED:
        return _moved(node, proto, opset, dtype)
    if node.operator == "Cast" and node.attribute("to") in _INDEX_TYPES:
        return [sizes(arrays[0], _INDEX_TYPES[node.attribute("to")])]
    if (
        node.operator == "ReduceProd"
        and arrays[0].ndim == 1
        and not node.attribute("noop_with_empty_axes")
    ):
        return [sizes(np.prod(arrays[0], keepdims=bool(node.attribute("keepdims"))), dtype)]
    if function := _ARITHMETIC.get(node.operator) or _TESTS.get(node.operator):
        try:
            results = np.frompyfunc(function, len(arrays), 1)(*arrays)
        except NotFixedError:
            return None
        return [sizes(results, "bool" if node.operator in _TESTS else dtype)]
    return None


def _moved(node: Node, proto: onnx.NodeProto, opset: int, dtype: str) -> Sequence[Value] | None:
    """ONNX's reference moves the elements' numbers, in place of the elements."""
    moved, inputs = _MOVED[node.operator], list(node.inputs)
    table: list[Extent] = []
    if node.attributes.get("reduction", "none") != "none":
        return None
    for at, value in enumerate(inputs):
        if moved is None or at in moved:
            elements = elements_of(value)
            inputs[at] = (len(table) + np.arange(elements.size)).reshape(elements.shape)
            table += elements.reshape(-1).tolist()
        elif isinstance(value, Sizes):
            return None
    renamed = onnx.NodeProto()
    renamed.CopyFrom(proto)
    renamed.input[:] = [name and f"{at} {name}" for at, name in enumerate(proto.input)]
    results = folding.fold(replace(node, inputs=inputs), renamed, opset)
    return [sizes(np.array(table, object)[numbers], dtype) for numbers in results]
