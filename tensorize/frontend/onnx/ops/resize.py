"""ONNX's Resize and Upsample.

TVM ignores `antialias`, `axes` and `keep_aspect_ratio_policy`, and takes a fractional scale from
the rounded output size. Resizing is separable, so here each axis gets a table of positions and
weights. It is worked out at import, or in whole numbers on each run if the axis varies.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax, te

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    FLOAT_TYPES,
    Expr,
    Invalid,
    Node,
    Unsupported,
    Value,
    checked_axis,
    dtype_of,
    reduce_axes,
    replaced,
    scalar,
    shape_of,
)
from tensorize.frontend.onnx.ops.tables import clipped, tabulated, where
from tensorize.sizes import LARGEST, Extent, is_fixed
from tensorize.sizes.tir import to_expression

# A position this near to a whole or a half is one, but for the rounding of a float32 scale.
_RELATIVE_NOISE = 2.0**-23
# An axis that varies needs a scale which a float32 holds exactly: a multiple of 1 over this.
_FINEST_SCALE = 256


@dataclass(frozen=True)
class _Axis:
    number: int
    size: Extent
    new_size: Extent
    # The scale is their ratio.
    up: Extent
    down: Extent
    region: tuple[float, float]

    @property
    def varies(self) -> bool:
        return not is_fixed(self.size, self.new_size)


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
        scales, sizes = _optional(node, 2), node.extents_in("sizes", 3) or []
        node.value(1)  # the region counts in one mode only
        if _transformation(node) == "tf_crop_and_resize":
            region = _optional(node, 1)
    region = region or [0.0] * count + [1.0] * count
    is_positive = all(x > 0 for x in scales + sizes if is_fixed(x))
    if len(scales) + len(sizes) != count or len(region) != 2 * count or not is_positive:
        raise Invalid(f"it needs either scales or sizes, {count} positive numbers")
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if scales:
        found = list(map(_scaled, old, scales))
    elif policy == "stretch":
        pairs = zip(sizes, old, strict=True)
        found = [(new, new, n) if new % n else (new, new // n, 1) for new, n in pairs]
    else:
        scale = (min if policy == "not_larger" else max)(map(operator.truediv, sizes, old))
        found = [(int(scale * n + 0.5), scale, 1) for n in old]
    regions = zip(region[:count], region[count:], strict=True)
    return [_Axis(numbers[i], old[i], *found[i], pair) for i, pair in enumerate(regions)]


def _scaled(size: Extent, scale: float) -> tuple[Extent, float, int]:
    """The new size, and the scale as a ratio."""
    up, down = float(scale).as_integer_ratio()
    if is_fixed(size) or down > _FINEST_SCALE:
        return int(np.float32(int(size)) * np.float32(scale)), scale, 1
    return size * up // down, up, down


def _place(mode: str, axis: _Axis, y: Any) -> tuple[Any, Any, Any]:
    """Where an output element lies in the input: at `whole + rest / unit`."""
    up, down, gaps = axis.up, axis.down, axis.new_size - 1
    if mode == "asymmetric":
        x, unit = y * down, up
    elif mode == "tf_half_pixel_for_nn":
        x, unit = (2 * y + 1) * down, 2 * up
    elif mode == "align_corners":
        x, unit = y * (axis.size - 1), clipped(gaps, 1, LARGEST)
    elif mode == "tf_crop_and_resize":
        start, end = axis.region
        share = y / gaps if int(gaps) else y + 0.5
        x, unit = (start + share * (end - start)) * int(axis.size - 1), 1
    else:
        x, unit = (2 * y + 1) * down - up, 2 * up
        if mode == "half_pixel_symmetric":
            x += axis.size * up - axis.new_size * down
        if mode == "pytorch_half_pixel":  # a lone element lies at 0
            x *= clipped(gaps, 0, 1)
    if axis.varies:
        return x // unit, x % unit, to_expression(0) + unit
    x = x / unit
    halves = np.round(x * 2) / 2
    x = np.where(abs(x - halves) <= _RELATIVE_NOISE * (abs(x) + 0.5), halves, x)
    return np.floor(x).astype("int64"), x - np.floor(x), np.float64(1)


_ROUNDS_UP: dict[str, Callable[[Any, Any], Any]] = {
    "floor": lambda rest, unit: rest < 0,
    "ceil": lambda rest, unit: rest > 0,
    "round_prefer_floor": lambda rest, unit: 2 * rest > unit,
    "round_prefer_ceil": lambda rest, unit: 2 * rest >= unit,
}


def _nearest(node: Node, x: Expr, axis: _Axis) -> Expr:
    mode, number = _transformation(node), axis.number
    rounding = node.choice("nearest_mode", *_ROUNDS_UP)
    rounding = "ceil" if node.version < 11 and axis.up < axis.down else rounding

    def rows_of(axis: _Axis) -> Value:
        def row(y: Any) -> Any:
            whole, rest, unit = _place(mode, axis, y)
            nearest = where(_ROUNDS_UP[rounding](rest, unit), whole + 1, whole)
            return clipped(nearest, 0, axis.size - 1)

        return tabulated(node, [axis.new_size], row, "int64", axis.size)

    # A whole scale treats all inner elements alike, so three show whether it only repeats them.
    is_periodic = axis.varies and is_fixed(axis.up) and axis.down == 1 and mode != "align_corners"
    sample = replace(axis, size=3, new_size=3 * axis.up) if is_periodic else axis
    shape = replaced(shape_of(x), number, axis.new_size)
    if not sample.varies:
        factor = max(sample.new_size // sample.size, 1)
        if np.array_equal(rows_of(sample), np.arange(sample.new_size) // factor):
            return node.compute(shape, lambda i, v: v(*replaced(i, number, i[number] // factor)), x)
    rows = rows_of(axis)
    return node.compute(shape, lambda i, v, row: _read(v, i, axis, row(i[number])), x, rows)


def _read(source: Any, index: Sequence[Any], axis: _Axis, row: Any) -> Any:
    """Clipping here spares a check at run time."""
    return source(*replaced(index, axis.number, clipped(row, 0, axis.size - 1)))


def _filtered(node: Node, x: Expr, axis: _Axis, mode: str) -> Expr:
    is_smoothed, is_bounded = node.attribute("antialias"), node.attribute("exclude_outside")
    narrowing = min(axis.up / axis.down, 1) if is_smoothed else 1
    reach = math.ceil((1 if mode == "linear" else 2) / narrowing)
    place = functools.partial(_place, _transformation(node), axis)
    real = dtype_of(x) if axis.varies else "float64"

    def row(y: Any, tap: Any) -> Any:
        return place(y)[0] + tap + (1 - reach)

    def share(y: Any, tap: Any) -> Any:
        _, rest, unit = place(y)
        d = ((tap + (1 - reach)) * unit - rest).astype(real) / unit.astype(real) * narrowing
        d, a = where(d < 0, -d, d), node.attribute("cubic_coeff_a")
        if mode == "linear":
            value = where(d < 1, 1 - d, 0)
        else:
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            value = where(d <= 1, near, where(d < 2, far, 0))
        at = row(y, tap)
        return where(at < 0, 0, where(at < axis.size, value, 0)) if is_bounded else value

    def weight(y: Any, tap: Any) -> Any:
        if not (is_smoothed or is_bounded):
            return share(y, tap)
        total = sum(share(y, other) for other in range(2 * reach))
        return share(y, tap) / where(total == 0, 1, total)

    def element(index: Sequence[Any], source: Any, rows: Any, weights: Any) -> Any:
        def term(tap: Any) -> Any:
            y = index[axis.number]
            return _read(source, index, axis, rows(y, tap)) * weights(y, tap)

        if reach == 1:  # two taps are no work for a matrix unit, and fuse with what follows
            return term(0) + term(1)
        (tap,) = reduce_axes([2 * reach])
        return te.sum(term(tap), axis=[tap])

    tables = (
        tabulated(node, (axis.new_size, 2 * reach), formula, dtype, axis.size)
        for formula, dtype in ((row, "int64"), (weight, dtype_of(x)))
    )
    return node.compute(replaced(shape_of(x), axis.number, axis.new_size), element, x, *tables)


def resize(node: Node) -> Expr:
    dtype, mode = node.dtype(0), node.choice("mode", "nearest", "linear", "cubic")
    if mode != "nearest" and dtype not in FLOAT_TYPES:
        raise Unsupported(
            "ONNX does not say how interpolated integers round", "Cast the input to a float first"
        )
    # Each of these concerns some modes only.
    node.read_attributes |= {"cubic_coeff_a", "exclude_outside", "nearest_mode", "antialias"}
    transformation, beyond = _transformation(node), node.attribute("extrapolation_value")
    work = dtype if mode == "nearest" else node.work_type
    x, outside = node.tensor(0, work), np.array(False)
    for axis in _axes(node):
        if (axis.new_size, axis.up, axis.region) == (axis.size, axis.down, (0, 1)):
            continue
        for extent in axis.size, axis.new_size:
            node.needs.at_most(1, extent)
        x = _nearest(node, x, axis) if mode == "nearest" else _filtered(node, x, axis, mode)
        if transformation == "tf_crop_and_resize":
            whole, rest, _ = _place(transformation, axis, np.arange(axis.new_size))
            aligned = replaced((1,) * len(shape_of(x)), axis.number, -1)
            outside = outside | ((whole < 0) | (whole + rest > axis.size - 1)).reshape(aligned)
    if outside.any():
        x = relax.op.where(node.emit(outside), scalar(beyond, work), x)
    return node.cast(x, dtype)


# ONNX's inference contradicts their definitions in corner cases.
OPERATORS = {
    "Resize": Operator(resize, deciding=(1, 2, 3), inferred="types"),
    "Upsample": Operator(resize, deciding=(1,), inferred="types"),
}
