"""ONNX's Resize and Upsample.

TVM ignores `antialias`, `axes` and `keep_aspect_ratio_policy`, and takes a fractional scale from
the rounded output size. Resizing is separable and shapes are static, so here each axis gets a
table of positions and weights, worked out at import.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    Expr,
    Invalid,
    Node,
    Unsupported,
    checked_axis,
    dtype_of,
    reduce_axes,
    replaced,
    scalar,
    shape_of,
    wide_type,
)

# A position this near to a whole or a half is one, but for the rounding of a float32 scale.
_RELATIVE_NOISE = 2.0**-23


@dataclass(frozen=True)
class _Axis:
    number: int
    size: int
    new_size: int
    scale: float
    region: tuple[float, float]


def _optional(node: Node, index: int) -> list[Any]:
    return node.constant(index).reshape(-1).tolist() if node.has(index) else []


def _transformation(node: Node) -> str:
    modes = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners tf_crop_and_resize"
    known = ("asymmetric", "tf_half_pixel_for_nn", *modes.split())
    return node.choice("coordinate_transformation_mode", *known)


def _axes(node: Node) -> list[_Axis]:
    shape = node.shape(0)
    numbers = [checked_axis(a, len(shape)) for a in node.attribute("axes") or range(len(shape))]
    old, count = [shape[number] for number in numbers], len(numbers)
    region: list[float] = []
    if node.version < 11:
        scales, sizes = node.attribute("scales") or _optional(node, 1), []
    else:
        scales, sizes = _optional(node, 2), _optional(node, 3)
        node.value(1)  # the region counts in one mode only
        if _transformation(node) == "tf_crop_and_resize":
            region = _optional(node, 1)
    region = region or [0.0] * count + [1.0] * count
    if len(scales) + len(sizes) != count or len(region) != 2 * count or min(scales + sizes) <= 0:
        raise Invalid(f"it needs either scales or sizes, {count} positive numbers")
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if scales:
        sizes = [int(np.float32(n) * np.float32(s)) for n, s in zip(old, scales, strict=True)]
    else:
        scales = [new / n for new, n in zip(sizes, old, strict=True)]
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * count
            sizes = [int(scales[0] * n + 0.5) for n in old]
    return [
        _Axis(numbers[i], old[i], sizes[i], scales[i], (region[i], region[count + i]))
        for i in range(count)
    ]


def _positions(mode: str, axis: _Axis) -> np.ndarray:
    """Where each output element lies in the input."""
    y, last = np.arange(axis.new_size, dtype="float64"), axis.size - 1
    if mode == "asymmetric":
        x = y / axis.scale
    elif mode == "tf_half_pixel_for_nn":
        x = (y + 0.5) / axis.scale
    elif mode == "align_corners":
        x = y * last / max(axis.new_size - 1, 1)
    elif mode == "tf_crop_and_resize":
        start, end = axis.region
        share = y / (axis.new_size - 1) if axis.new_size > 1 else y + 0.5
        x = (start + share * (end - start)) * last
    elif mode == "pytorch_half_pixel" and axis.new_size == 1:
        x = y
    else:
        x = (y + 0.5) / axis.scale - 0.5
        if mode == "half_pixel_symmetric":
            x += (axis.size - axis.new_size / axis.scale) / 2
    halves = np.round(x * 2) / 2
    return np.where(abs(x - halves) <= _RELATIVE_NOISE * (abs(x) + 0.5), halves, x)


def _nearest(node: Node, x: Expr, axis: _Axis, positions: np.ndarray) -> Expr:
    rounded = {
        "floor": np.floor(positions),
        "ceil": np.ceil(positions),
        "round_prefer_floor": np.ceil(positions - 0.5),
        "round_prefer_ceil": np.floor(positions + 0.5),
    }
    mode = node.choice("nearest_mode", *rounded)
    if node.version < 11 and axis.scale < 1:
        mode = "ceil"
    rows = rounded[mode].clip(0, axis.size - 1).astype("int64")
    if np.array_equal(rows, np.arange(axis.size)):
        return x
    factor, number = max(axis.new_size // axis.size, 1), axis.number
    if np.array_equal(rows, np.arange(axis.new_size) // factor):
        shape = replaced(shape_of(x), number, axis.new_size)
        return node.compute(shape, lambda i, v: v(*replaced(i, number, i[number] // factor)), x)
    return node.emit(relax.op.take(x, node.emit(rows), number, mode="fast"))


def _filtered(node: Node, x: Expr, axis: _Axis, positions: np.ndarray, mode: str) -> Expr:
    narrowing = min(axis.scale, 1) if node.attribute("antialias") else 1
    reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
    rows = np.floor(positions).astype("int64")[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(rows - positions[:, None]) * narrowing
    if mode == "linear":
        weights = (1 - d).clip(0)
    else:
        a = node.attribute("cubic_coeff_a")
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
    if node.attribute("exclude_outside"):
        weights = np.where((rows >= 0) & (rows < axis.size), weights, 0)
    totals = weights.sum(axis=1, keepdims=True)
    weights = weights / np.where(totals == 0, 1, totals)

    def element(index: Sequence[Any], source: Any, row: Any, weight: Any) -> Any:
        def term(tap: Any) -> Any:
            y = index[axis.number]
            at = tirx.max(tirx.min(row(y, tap), axis.size - 1), 0)
            return source(*replaced(index, axis.number, at)) * weight(y, tap)

        if reach == 1:  # two taps are no work for a matrix unit, and fuse with what follows
            return term(0) + term(1)
        (tap,) = reduce_axes([2 * reach])
        return te.sum(term(tap), axis=[tap])

    shape = replaced(shape_of(x), axis.number, axis.new_size)
    return node.compute(shape, element, x, rows, weights.astype(dtype_of(x)))


def resize(node: Node) -> Expr:
    dtype, mode = node.dtype(0), node.choice("mode", "nearest", "linear", "cubic")
    if mode != "nearest" and dtype not in FLOAT_TYPES:
        raise Unsupported(
            "ONNX does not say how interpolated integers round", "Cast the input to a float first"
        )
    # Each of these concerns some modes only.
    node.read_attributes |= {"cubic_coeff_a", "exclude_outside", "nearest_mode", "antialias"}
    transformation, beyond = _transformation(node), node.attribute("extrapolation_value")
    work = dtype if mode == "nearest" else wide_type(dtype)
    x, outside = node.tensor(0, work), np.array(False)
    for axis in _axes(node):
        if (axis.new_size, axis.scale, axis.region) == (axis.size, 1, (0, 1)):
            continue
        positions = _positions(transformation, axis)
        if mode == "nearest":
            x = _nearest(node, x, axis, positions)
        else:
            x = _filtered(node, x, axis, positions, mode)
        if transformation == "tf_crop_and_resize":
            aligned = replaced((1,) * len(shape_of(x)), axis.number, -1)
            outside = outside | ((positions < 0) | (positions > axis.size - 1)).reshape(aligned)
    if outside.any():
        x = relax.op.where(node.emit(outside), scalar(beyond, work), x)
    return node.cast(x, dtype)


# ONNX's inference contradicts their definitions in corner cases.
OPERATORS = {
    "Resize": Operator(resize, deciding=(1, 2, 3), inferred="types"),
    "Upsample": Operator(resize, deciding=(1,), inferred="types"),
}
