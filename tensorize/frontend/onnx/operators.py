"""Small operators that TVM lacks, and those whose result follows from shapes alone."""

from __future__ import annotations

import math

import numpy as np
import onnx
from tvm import relax, te

from tensorize.frontend.onnx.node import Converter, Expr, Node, Value, scalar, wide_type
from tensorize.frontend.onnx.ops.elementwise import raised
from tensorize.frontend.onnx.ops.reductions import cumulative, reduced


def _shape(node: Node) -> np.ndarray:
    node.value(0)
    return np.array(node.shape(0)[node.attribute("start") : node.attribute("end")], "int64")


def _size(node: Node) -> np.ndarray:
    node.value(0)
    return np.array(math.prod(node.shape(0)), "int64")


def _eye_like(node: Node) -> np.ndarray:
    node.value(0)
    code, (rows, columns) = node.attribute("dtype"), node.shape(0)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code) if code else np.dtype(node.dtype(0))
    return np.eye(rows, columns, node.attribute("k")).astype(dtype)


def _constant_of_shape(node: Node) -> Value:
    given = node.attribute("value")
    value = np.zeros(1, "float32") if given is None else onnx.numpy_helper.to_array(given)
    return relax.op.broadcast_to(node.reshape(value, ()), node.constant(0).tolist())


def _range(node: Node) -> np.ndarray:
    node.attribute("stash_type")
    work = wide_type(node.dtype(0))
    start, limit, delta = (node.constant(index).astype(work).reshape(()) for index in range(3))
    if "int" in work:
        return np.arange(int(start), int(limit), int(delta)).astype(work)
    count = max(math.ceil(float(limit - start) / float(delta)), 0)
    return (np.arange(count, dtype=work) * delta + start).astype(node.dtype(0))


def _is_nan(node: Node) -> Expr:
    return relax.op.isnan(node.tensor(0, wide_type(node.dtype(0))))


def _lp_normalization(node: Node) -> Expr:
    work = wide_type(node.dtype(0))
    x, zero, p = node.tensor(0, work), scalar(0, work), node.attribute("p")
    sums = reduced(node, te.sum, raised(node, relax.op.abs(x), p), [node.axis()])
    norm = node.emit(raised(node, sums, 1 / p))
    return node.cast(relax.op.where(relax.op.equal(norm, zero), zero, x / norm), node.dtype(0))


CONVERTERS: dict[str, Converter] = {
    "ConstantOfShape": _constant_of_shape,
    "CumProd": cumulative,
    "EyeLike": _eye_like,
    "Identity": lambda node: node.value(0),
    "IsNaN": _is_nan,
    "LpNormalization": _lp_normalization,
    "Range": _range,
    "Shape": _shape,
    "Size": _size,
}
