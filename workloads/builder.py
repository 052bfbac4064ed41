"""A small builder of ONNX graphs with seeded weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# A tensor's type and extents; a string is a symbolic extent.
Declaration = tuple[str, Sequence[int | str]]
_CLASSES = 1000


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

    def dense(self, scope: str, x: str, inputs: int, outputs: int) -> str:
        weight = self.weight(f"{scope}.weight", (inputs, outputs), inputs**-0.5)
        bias = self.weight(f"{scope}.bias", (outputs,), 0.05)
        return self.node(scope, "Add", self.node(scope, "MatMul", x, weight), bias)

    def conv(
        self, scope: str, x: str, shape: tuple[int, int, int], gain: float, stride: int, **more: Any
    ) -> str:
        """`gain` is the weights' variance, times the number of inputs to each sum."""
        filters, channels, size = shape
        deviation = math.sqrt(gain / (channels * size * size))
        weight = self.weight(f"{scope}.weight", (filters, channels, size, size), deviation)
        bias = self.weight(f"{scope}.bias", (filters,), 0.05)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.node(scope, "Conv", x, weight, bias, **window, **more)

    def classifier(self, x: str, channels: int) -> onnx.ModelProto:
        """The model, ending in the logits of the image `x`."""
        x = self.node("pool", "Flatten", self.node("pool", "GlobalAveragePool", x))
        weight = self.weight("classifier.weight", (_CLASSES, channels), channels**-0.5)
        bias = self.weight("classifier.bias", (_CLASSES,), 0.05)
        self.node("classifier", "Gemm", x, weight, bias, transB=1)
        return self.finish("logits", ("float32", ("batch_size", _CLASSES)))

    def finish(self, output: str, declaration: Declaration) -> onnx.ModelProto:
        """The model, with the last node's result as its output."""
        self._model.graph.node[-1].output[0] = output
        self._model.graph.output.append(_value_info(output, declaration))
        return self._model


def _value_info(name: str, declaration: Declaration) -> onnx.ValueInfoProto:
    dtype, shape = declaration
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)
