"""A small builder of ONNX graphs with seeded weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# A tensor's type and extents; a string is a symbolic extent.
Declaration = tuple[str, Sequence[int | str]]


class GraphBuilder:
    def __init__(self, name: str, inputs: Mapping[str, Declaration]) -> None:
        self._random = np.random.default_rng(0)
        graph = helper.make_graph([], name, [_value_info(*x) for x in inputs.items()], [])
        opsets = [helper.make_opsetid("", 17)]
        self._model = helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def constant(self, name: str, value: Any, dtype: str) -> str:
        tensor = numpy_helper.from_array(np.asarray(value, dtype), name)
        self._model.graph.initializer.append(tensor)
        return name

    def weight(self, name: str, shape: Sequence[int], deviation: float, mean: float = 0) -> str:
        values = self._random.standard_normal(shape, dtype=np.float32)
        return self.constant(name, values * np.float32(deviation) + np.float32(mean), "float32")

    def node(self, scope: str, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node named as PyTorch would, `/scope/Operator`, and return its result."""
        name = f"/{scope}/{operator}"
        node = helper.make_node(operator, inputs, [f"{name}_output"], name, **attributes)
        self._model.graph.node.append(node)
        return node.output[0]

    def finish(self, output: str, declaration: Declaration) -> onnx.ModelProto:
        """The model, with the last node's result as its output."""
        self._model.graph.node[-1].output[0] = output
        self._model.graph.output.append(_value_info(output, declaration))
        return self._model


def _value_info(name: str, declaration: Declaration) -> onnx.ValueInfoProto:
    dtype, shape = declaration
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)
