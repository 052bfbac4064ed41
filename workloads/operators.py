"""Single operators in float16, one for each family of a GPU's kernels besides the large product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from tensorize.workloads.builder import GraphBuilder


def operator(
    name: str, *operands: Sequence[int] | np.ndarray, dtype: str = "float16", **attributes: Any
) -> onnx.ModelProto:
    """A shape stands for an input, and an array is a constant."""
    named = {f"x{at}": x for at, x in enumerate(operands)}
    shapes = {key: (dtype, x) for key, x in named.items() if not isinstance(x, np.ndarray)}
    graph = GraphBuilder(name, shapes)
    for key in named.keys() - shapes.keys():
        graph.constant(key, named[key], np.asarray(named[key]).dtype.name)
    graph.node("layer", name, *named, **attributes)
    model = graph.finish("y", (dtype, []))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.opset_import[0].version, model.ir_version = 23, 10
    return model


def _weights(*shape: int) -> np.ndarray:
    values = np.random.default_rng(0).integers(-2, 3, shape)
    return (values / 16).astype("float16")


def convolution(image: Sequence[int], filters: int, side: int, stride: int) -> onnx.ModelProto:
    weights = _weights(filters, image[1], side, side)
    return operator("Conv", image, weights, pads=[side // 2] * 4, strides=[stride] * 2)


_FIRST, _SECOND, _ONES = np.array([0]), np.array([1]), np.ones(768, "float16")
_CACHE = (1, 8, 2000, 128)

CASES: dict[str, Callable[[], onnx.ModelProto]] = {
    "transposition": partial(operator, "Transpose", (2040, 1000)),
    "full_sum": partial(operator, "ReduceSum", (2000, 1000), dtype="float32"),
    "row_sums": partial(operator, "ReduceSum", (1000, 2000), _SECOND),
    "column_sums": partial(operator, "ReduceSum", (2000, 1024), _FIRST),
    "running_sum": partial(operator, "CumSum", (1_000_000,), np.array(0), dtype="float32"),
    "softmax": partial(operator, "Softmax", (2000, 1008)),
    "layer_norm": partial(operator, "LayerNormalization", (2000, 768), _ONES, _ONES),
    "pool": partial(operator, "MaxPool", (4, 64, 112, 112), kernel_shape=[2, 2], strides=[2, 2]),
    "vector_by_rows": partial(operator, "Gemm", (1, 2048), (2000, 2048), transB=1),
    "vector_by_columns": partial(operator, "MatMul", (1, 2000), (2000, 2048)),
    "few_rows": partial(operator, "MatMul", (7, 2000), (2000, 2048)),
    "long_k": partial(operator, "MatMul", (60, 20000), (20000, 64)),
    "unaligned": partial(operator, "MatMul", (1001, 1003), (1003, 1005)),
    "convolution": partial(convolution, (16, 128, 28, 28), 128, 3, 1),
    "stem": partial(convolution, (2, 3, 224, 224), 64, 7, 2),
    "attention_step": partial(operator, "Attention", (1, 32, 1, 128), _CACHE, _CACHE),
}
