"""ONNX's Resize and Upsample.

TVM ignores `antialias`, `axes` and `keep_aspect_ratio_policy`, and takes a fractional scale from
the rounded output size. Resizing is separable, so here each axis gets a table of positions and
weights. It is worked out at import, or on each run if the axis varies: in whole numbers where the
scale is a ratio of such, and else in float32, as ONNX Runtime does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
    Value,
    checked_axis,
    dtype_of,
    is_tensor,
    reduce_axes,
    replaced,
    scalar,
    shape_of,
    sizes,
)
from tensorize.frontend.onnx.ops.movement import picked
from tensorize.frontend.onnx.ops.reductions import reduced
from tensorize.frontend.onnx.ops.tables import clipped, tabulated, where
from tensorize.sizes import LARGEST, Extent, is_fixed, typical
from tensorize.sizes.tir import to_expression
from tensorize.tir.expressions import constant

# A position this near to a whole or a half is one, but for the rounding of a float32 scale.
_RELATIVE_NOISE = 2.0**-23
# A scale that is a multiple of 1 over this gives the new size by a formula.
_FINEST_SCALE = 256


@dataclass(frozen=True)
class _Axis:
    number: int
    size: Extent
    new_size: Extent
    # The scale is their ratio.
    up: Extent
    down: Extent
    region: tuple[Any, Any]
    # A float32 tensor that stands for `up` and `down`, where only a run can work with the scale.
    scale: Expr | None = None

    @property
    def varies(self) -> bool:
        return not is_fixed(self.size, self.new_size) or self.scale is not None

    @property
    def is_unchanged(self) -> bool:
        if any(map(is_tensor, self.region)) or self.region != (0, 1):
            return False
        return (self.new_size, self.up) == (self.size, self.down)


def _optional(node: Node, index: int) -> list[Any]:
    """Numbers, or else tensors of rank 0."""
    if not node.has(index) or isinstance(given := node.value(index), np.ndarray):
        return node.value(index).reshape(-1).tolist() if node.has(index) else []
    listed = node.reshape(node.cast(given, "float32"), [count := int(math.prod(shape_of(given)))])
    return [picked(node, listed, 0, at) for at in range(count)]


def _real(node: Node, number: Any) -> Expr:
    """A float32 tensor of rank 0."""
    if isinstance(number, float):
        return scalar(number, "float32")
    return node.cast(number if is_tensor(number) else sizes(number), "float32")


def _transformation(node: Node) -> str:
    modes = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners tf_crop_and_resize"
    known = ("asymmetric", "tf_half_pixel_for_nn", *modes.split())
    return node.choice("coordinate_transformation_mode", *known)


def _axes(node: Node) -> list[_Axis]:
    shape = node.shape(0)
    numbers = [checked_axis(a, len(shape)) for a in node.attribute("axes") or range(len(shape))]
    old, count = [shape[number] for number in numbers], len(numbers)
    region: list[Any] = []
    for at in (1,) if node.version < 11 else (2, 3):
        node.expect_count(at, count if node.has(at) and node.shape(at) != (0,) else None)
    if node.version < 11:
        scales, wanted = node.attribute("scales") or _optional(node, 1), []
    else:
        scales, wanted = _optional(node, 2), node.extents_in("sizes", 3) or []
        node.value(1)  # the region counts in one mode only
        if _transformation(node) == "tf_crop_and_resize":
            node.expect_count(1, 2 * count)
            region = _optional(node, 1)
    region = region or [0.0] * count + [1.0] * count
    is_positive = all(x > 0 for x in scales + wanted if isinstance(x, int | float))
    if len(scales) + len(wanted) != count or len(region) != 2 * count or not is_positive:
        raise Invalid(f"it needs either scales or sizes, {count} positive numbers")
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    wanted = list(map(node.needs.size, wanted))
    if scales:
        found = [_scaled(node, *pair) for pair in zip(old, scales, strict=True)]
    elif policy == "stretch":
        pairs = zip(wanted, old, strict=True)
        found = [(new, new, n) if n == 0 or new % n else (new, new // n, 1) for new, n in pairs]
    else:
        found = _in_proportion(node, old, wanted, policy == "not_larger")
    regions = zip(region[:count], region[count:], strict=True)
    return [_axis(node, numbers[i], old[i], *found[i], pair) for i, pair in enumerate(regions)]


def _axis(
    node: Node, number: int, size: Extent, new: Extent, up: Any, down: Extent, region: Any
) -> _Axis:
    if is_tensor(up):
        return _Axis(number, size, new, 1, 1, region, up)
    axis = _Axis(number, size, new, up, down, region)
    is_cropped = _transformation(node) == "tf_crop_and_resize"
    is_smoothed = node.attribute("antialias") and not is_fixed(up, down)
    if any(map(is_tensor, region)) or (axis.varies and is_cropped) or is_smoothed:
        return replace(axis, scale=node.emit(_real(node, up) / _real(node, down)))
    return axis


def _scaled(node: Node, size: Extent, scale: Any) -> tuple[Extent, Any, int]:
    """The new size, and the scale as a ratio."""
    if not is_tensor(scale):
        up, down = float(scale).as_integer_ratio()
        if is_fixed(size):
            return int(np.float32(int(size)) * np.float32(scale)), scale, 1
        if down <= _FINEST_SCALE:
            return size * up // down, up, down
    usual = typical(size) * (1 if is_tensor(scale) else scale)
    scale = _real(node, scale)
    return _floor_of(node, _real(node, size) * scale, usual), scale, 1


def _floor_of(node: Node, size: Expr, usual: float) -> Extent:
    def whole(x: Any) -> Any:
        below_all = tirx.const(-1, "float32")
        return tirx.Select(x >= 0, tirx.min(x, tirx.const(2**31, "float32")), below_all)

    return node.counted(node.elementwise(whole, size), usual=max(round(usual), 1))


def _in_proportion(
    node: Node, old: Sequence[Extent], wanted: Sequence[Extent], is_within: bool
) -> list[tuple[Extent, Any, int]]:
    pairs = list(zip(wanted, old, strict=True))
    usual = (min if is_within else max)(typical(new) / max(typical(n), 1) for new, n in pairs)
    if is_fixed(*old, *wanted):
        return [(int(usual * n + 0.5), usual, 1) for n in old]
    ratios = (_real(node, new) / _real(node, n) for new, n in pairs)
    scale = node.emit(functools.reduce(relax.op.minimum if is_within else relax.op.maximum, ratios))
    rounded = (scale * _real(node, n) + scalar(0.5, "float32") for n in old)
    return [
        (_floor_of(node, x, usual * typical(n)), scale, 1)
        for x, n in zip(rounded, old, strict=True)
    ]


def _positions(node: Node, axis: _Axis) -> Expr:
    """For an axis with a `scale`: where each output element lies in the input."""
    mode, number = _transformation(node), functools.partial(constant, dtype="float32")
    size, new, half, one = map(number, (axis.size, axis.new_size, 0.5, 1))

    def element(index: Sequence[Any], *given: Any) -> Any:
        y, (scale, start, end) = index[0].astype("float32"), (x() for x in given)
        centred, span = (y + half) / scale - half, size - one
        cropped = start * span + y * (end - start) * span / (new - one)
        several, alone = {
            "asymmetric": (y / scale, None),
            "tf_half_pixel_for_nn": ((y + half) / scale, None),
            "half_pixel": (centred, None),
            "half_pixel_symmetric": (size * half * (one - new / (scale * size)) + centred, None),
            "pytorch_half_pixel": (centred, number(0)),
            "align_corners": (y * span / (new - one), number(0)),
            "tf_crop_and_resize": (cropped, half * (start + end) * span),
        }[mode]
        return several if alone is None else tirx.Select(new > one, several, alone)

    return node.compute(
        [axis.new_size], element, axis.scale, *(_real(node, x) for x in axis.region)
    )


def _table(
    node: Node, axis: _Axis, shape: Sequence[Extent], formula: Callable[..., Any], dtype: str
) -> Value:
    """`formula` takes the three parts of an output element's place, and the other indices."""
    if axis.scale is None:
        place = functools.partial(_place, _transformation(node), axis)
        return tabulated(node, shape, lambda y, *rest: formula(*place(y), *rest), dtype, axis.size)

    def element(index: Sequence[Any], positions: Any, scale: Any) -> Any:
        whole = tirx.floor(x := positions(index[0]))
        place = whole.astype("int64"), x - whole, tirx.const(1, "float32")
        return formula(*place, *index[1:], scale=scale()).astype(dtype)

    return node.compute(shape, element, _positions(node, axis), axis.scale)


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
        def row(whole: Any, rest: Any, unit: Any, scale: Any = None) -> Any:
            is_up = _ROUNDS_UP[rounding](rest, unit)
            if scale is not None and node.version < 11:
                is_up = tirx.all(scale < 1, rest > 0)
            return clipped(where(is_up, whole + 1, whole), 0, axis.size - 1)

        return _table(node, axis, [axis.new_size], row, "int64")

    # A whole scale treats all inner elements alike, so three show whether it only repeats them.
    is_periodic = axis.varies and is_fixed(axis.up) and axis.down == 1 and mode != "align_corners"
    is_periodic &= axis.scale is None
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
    radius, real = 1 if mode == "linear" else 2, dtype_of(x) if axis.varies else "float64"
    narrowing = min(axis.up / axis.down, 1) if is_smoothed and axis.scale is None else 1
    reach: Extent = math.ceil(radius / narrowing)
    if is_smoothed and axis.scale is not None:
        widest = relax.op.ceil(scalar(radius, "float32") / axis.scale)
        reach = _floor_of(node, relax.op.maximum(widest, scalar(radius, "float32")), 2 * radius)

    def row(whole: Any, rest: Any, unit: Any, tap: Any, scale: Any = None) -> Any:
        return whole + tap + (1 - reach)

    def share(whole: Any, rest: Any, unit: Any, tap: Any, scale: Any = None) -> Any:
        offset = tap + (1 - reach) if scale is None else (tap + (1 - reach)).astype("float32")
        d = (offset * unit - rest).astype(real) / unit.astype(real) * narrowing
        d = d * tirx.min(scale, 1).astype(real) if is_smoothed and scale is not None else d
        d, a = where(d < 0, -d, d), node.attribute("cubic_coeff_a")
        if mode == "linear":
            value = where(d < 1, 1 - d, 0)
        else:
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            value = where(d <= 1, near, where(d < 2, far, 0))
        at = row(whole, rest, unit, tap)
        return where(at < 0, 0, where(at < axis.size, value, 0)) if is_bounded else value

    def element(index: Sequence[Any], source: Any, rows: Any, weights: Any) -> Any:
        def term(tap: Any) -> Any:
            y = index[axis.number]
            return _read(source, index, axis, rows(y, tap)) * weights(y, tap)

        if reach == 1:  # two taps are no work for a matrix unit, and fuse with what follows
            return term(0) + term(1)
        (tap,) = reduce_axes([2 * reach])
        return te.sum(term(tap), axis=[tap])

    shape = axis.new_size, 2 * reach
    rows, weights = _table(node, axis, shape, row, "int64"), _table(node, axis, shape, share, real)
    if is_smoothed or is_bounded:
        weights = _normalised(node, weights)
    weights = weights if axis.varies else weights.astype(dtype_of(x))
    return node.compute(
        replaced(shape_of(x), axis.number, axis.new_size), element, x, rows, weights
    )


def _normalised(node: Node, weights: Value) -> Value:
    if isinstance(weights, np.ndarray):
        totals = weights.sum(1, keepdims=True)
        return weights / np.where(totals == 0, 1, totals)
    totals = reduced(node, te.sum, weights, [1])
    return node.elementwise(lambda x, total: tirx.Select(total == 0, x, x / total), weights, totals)


def _cropped(node: Node, x: Expr, axes: Sequence[_Axis]) -> Expr:
    """With the node's own value wherever the region leaves the input."""
    beyond = scalar(node.attribute("extrapolation_value"), dtype_of(x))
    for axis in axes:

        def is_outside(whole: Any, rest: Any, unit: Any, axis: _Axis = axis, **_: Any) -> Any:
            return where(whole < 0, 1, where(whole + where(rest > 0, 1, 0) < axis.size, 0, 1))

        outside = _table(node, axis, [axis.new_size], is_outside, "bool")
        if not isinstance(outside, np.ndarray) or outside.any():
            aligned = replaced((1,) * len(shape_of(x)), axis.number, axis.new_size)
            x = node.emit(relax.op.where(node.reshape(outside, aligned), beyond, x))
    return x


def resize(node: Node) -> Expr:
    dtype, mode = node.dtype(0), node.choice("mode", "nearest", "linear", "cubic")
    if mode != "nearest" and dtype not in FLOAT_TYPES:
        raise Unsupported(
            "ONNX does not say how interpolated integers round", "Cast the input to a float first"
        )
    # Each of these concerns some modes only.
    node.read_attributes |= {"cubic_coeff_a", "exclude_outside", "nearest_mode", "antialias"}
    node.attribute("extrapolation_value")
    x = node.tensor(0, dtype if mode == "nearest" else node.work_type)
    axes = [axis for axis in _axes(node) if not axis.is_unchanged]
    for axis in axes:
        for extent in axis.size, axis.new_size:
            node.needs.at_most(1, extent)
        x = _nearest(node, x, axis) if mode == "nearest" else _filtered(node, x, axis, mode)
    if _transformation(node) == "tf_crop_and_resize":
        x = _cropped(node, x, axes)
    return node.cast(x, dtype)


# ONNX's inference contradicts their definitions in corner cases.
OPERATORS = {
    "Resize": Operator(resize, inferred="types"),
    "Upsample": Operator(resize, inferred="types"),
}
