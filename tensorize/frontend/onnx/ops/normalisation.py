"""Normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tvm import relax, te

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Unsupported,
    checked_axis,
    dtype_of,
    scalar,
)
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.microsoft_fused import SIMPLIFIED_LAYER_NORMALIZATION
from tensorize.frontend.onnx.ops.reductions import lp_norm, reduced
from tensorize.sizes import is_fixed

_STASH_TYPES = {1: "float32", 11: "float64", 16: "bfloat16"}


def _work_type(node: Node) -> str:
    """At least as wide as `stash_type` asks."""
    stash = _STASH_TYPES.get(node.attribute("stash_type"))
    return "float64" if stash == "float64" else node.work_type


def _standardized(node: Node, x: Expr, axes: Sequence[int]) -> tuple[Expr, Expr, Expr]:
    """The standardised tensor, the mean, and the reciprocal of the standard deviation."""
    dtype = dtype_of(x)
    mean = node.emit(relax.op.mean(x, list(axes), keepdims=True))
    centred = node.emit(x - mean)
    variance = relax.op.mean(relax.op.square(centred), list(axes), keepdims=True)
    deviation = relax.op.sqrt(variance + scalar(node.attribute("epsilon"), dtype))
    reciprocal = node.emit(scalar(1, dtype) / deviation)
    return node.emit(centred * reciprocal), mean, reciprocal


def layer_normalization(node: Node) -> tuple[Expr, ...]:
    """TVM gives 0 for the mean and the deviation, and takes the axes from the scale's rank."""
    shape, dtype, axis, work = node.shape(0), node.dtype(0), node.axis(), _work_type(node)
    node.needs.spread(*node.shapes())
    axes, x, scale = list(range(axis, len(shape))), node.tensor(0, work), node.tensor(1, work)
    whole = all(node.shape(i) == shape[axis:] for i in (1, 2) if node.has(i))
    if whole and work == "float32" and not (node.wants(1) or node.wants(2)):
        bias = node.tensor(2, work) if node.has(2) else relax.op.zeros(shape[axis:], work)
        result = relax.op.nn.layer_norm(x, scale, bias, axes, node.attribute("epsilon"))
        return (node.cast(result, dtype),)
    result, mean, reciprocal = _standardized(node, x, axes)
    result = result * scale + node.tensor(2, work) if node.has(2) else result * scale
    stash = _STASH_TYPES.get(node.attribute("stash_type"), "float32")
    return node.cast(result, dtype), node.cast(mean, stash), node.cast(reciprocal, stash)


def group_normalization(node: Node) -> Expr:
    """TVM takes the variance as E[x^2] - E[x]^2, which cancels when the mean is large."""
    shape, groups, work = node.shape(0), node.attribute("num_groups"), _work_type(node)
    for index in 1, 2:
        node.expect(index, shape[1:2] if node.version >= 21 else (groups,))
    if groups < 1 or (is_fixed(shape[1]) and shape[1] % groups):
        raise Invalid(f"{shape[1]} channels do not divide into {groups} groups")
    node.needs.at_most(shape[1] % groups, 0, f"{shape[1]} to be a multiple of {groups}")
    grouped = (shape[0], groups, shape[1] // groups, math.prod(shape[2:]))
    result, _, _ = _standardized(node, node.reshape(node.tensor(0, work), grouped), [2, 3])
    affine = (groups, grouped[2] if node.version >= 21 else 1, 1)
    scale, bias = (node.reshape(node.tensor(i, work), affine) for i in (1, 2))
    return node.reshape(node.cast(result * scale + bias, node.dtype(0)), shape)


def batch_normalization(node: Node) -> Expr:
    """TVM takes the training form of opsets before 14 for the inference form."""
    trains = node.attribute("training_mode") or not node.attribute("is_test", 1)
    if trains or any(node.outputs[1:]):
        raise Unsupported("it is in training mode", "Export the model in evaluation mode")
    node.attribute("momentum")
    shape, dtype = node.shape(0), node.dtype(0)
    work, channels = node.work_type, shape[1:2] or (1,)
    if not node.attribute("spatial", 1) and len(node.shape(1)) > 1:
        channels = shape[1:]
    for index in range(1, 5):
        node.expect(index, channels)
    scale, bias, mean, variance = (node.tensor(i, work) for i in range(1, 5))
    factor = node.emit(scale / relax.op.sqrt(variance + scalar(node.attribute("epsilon"), work)))
    aligned = channels + (1,) * (len(shape) - 1 - len(channels))
    factor, shift = (node.reshape(v, aligned) for v in (factor, bias - mean * factor))
    return node.cast(node.tensor(0, work) * factor + shift, dtype)


def instance_normalization(node: Node) -> Expr:
    node.needs.alike(node.shape(0)[1:], *node.shapes(1))
    return stock.widened(node)


def lp_normalization(node: Node) -> Expr:
    x, zero = node.tensor(0, node.work_type), scalar(0, node.work_type)
    norm = lp_norm(node, lambda powers: reduced(node, te.sum, powers, [node.axis()]))
    return node.cast(relax.op.where(relax.op.equal(norm, zero), zero, x / norm), node.dtype(0))


def mean_variance_normalization(node: Node) -> Expr:
    """ONNX's own definition takes the variance as E[x^2] - E[x]^2. It has no epsilon to hide the
    rounding of a large mean, so what is left of the mean is taken away too.
    """
    rank, work = len(node.shape(0)), node.work_type
    axes, x = [checked_axis(axis, rank) for axis in node.attribute("axes")], node.tensor(0, work)
    for _ in range(2):
        x = node.emit(x - relax.op.mean(x, axes or None, keepdims=True))
    deviation = relax.op.sqrt(relax.op.mean(relax.op.square(x), axes or None, keepdims=True))
    return node.cast(x / (deviation + scalar(1e-9, work)), node.dtype(0))


OPERATORS = {
    "SimplifiedLayerNormalization": SIMPLIFIED_LAYER_NORMALIZATION,
    "BatchNormalization": Operator(batch_normalization),
    "GroupNormalization": Operator(group_normalization),
    "InstanceNormalization": Operator(instance_normalization),
    # ONNX Runtime's optimiser writes it whatever the model's opset.
    "LayerNormalization": Operator(layer_normalization, first_opset=17),
    "LpNormalization": Operator(lp_normalization),
    "MeanVarianceNormalization": Operator(mean_variance_normalization),
}
