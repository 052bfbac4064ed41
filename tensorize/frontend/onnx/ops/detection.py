"""What detectors end with: suppressing boxes that overlap, and pooling the others' regions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tensorize.frontend.heaps import Heap, by_value
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node, Value, reduce_axes
from tensorize.frontend.onnx.ops.reductions import largest, reduced
from tensorize.frontend.onnx.ops.selection import sum_before
from tensorize.frontend.onnx.ops.tables import clipped
from tensorize.frontend.script import Script
from tensorize.sizes import LARGEST, Extent
from tensorize.sizes.tir import to_expression

_USUAL_DETECTIONS, _USUAL_SAMPLES = 100, 2


@functools.cache
def _suppressing(batch: Extent, classes: Extent, count: Extent, has_floor: bool) -> Any:
    """Each class takes its boxes from a heap, best first, and keeps them at that heap's far end."""
    script = Script(rows := batch * classes)
    boxes, scores = (script.parameter(n, "float32") for n in (batch * count * 4, rows * count))
    most, limit, floor = script.parameter(1), *(script.parameter(1, "float32") for _ in range(2))
    slots, counts, start = (
        script.parameter(rows * count),
        script.parameter(rows),
        script.row * count,
    )
    best_first = by_value(lambda at: scores[start + at], is_descending=True)
    heap = Heap(script, slots, lambda slot: start + slot, lambda a, b: best_first(b, a))

    def overlap(a: Any, b: Any) -> Any:
        first = script.row // classes * count
        p, q = ([boxes[(first + at) * 4 + k] for k in range(4)] for at in (a, b))
        sides = [tirx.min(p[k + 2], q[k + 2]) - tirx.max(p[k], q[k]) for k in range(2)]
        shared, areas = sides[0] * sides[1], [(x[2] - x[0]) * (x[3] - x[1]) for x in (p, q)]
        is_over = shared / (areas[0] + areas[1] - shared) > limit[0]
        return tirx.all(sides[0] > 0, sides[1] > 0, is_over)

    size, kept = script.variable(0), script.variable(0)
    with script.loop(count) as at:
        with script.when(scores[start + at] > floor[0] if has_floor else at >= 0):
            heap[size.value] = at
            size.value += 1
    heap.arrange(size.value)
    with script.while_(tirx.all(size.value > 0, kept.value < most[0])):
        heap.pop(size.value)
        size.value -= 1
        box, other = script.variable(heap[size.value]), script.variable(0)
        with script.while_(other.value < kept.value):
            is_hidden = overlap(box.value, heap[count - 1 - other.value])
            other.value = tirx.Select(is_hidden, kept.value + 1, other.value + 1)
        with script.when(other.value == kept.value):
            heap[count - 1 - kept.value] = box.value
            kept.value += 1
    counts[script.row] = kept.value
    return script.function()


@functools.cache
def _listing(batch: Extent, classes: Extent, count: Extent, total: Extent) -> Any:
    script = Script(rows := batch * classes)
    slots, counts = script.parameter(rows * count), script.parameter(rows)
    result, done = script.parameter(total * 3), sum_before(script, counts)
    with script.loop(counts[script.row]) as at:
        found = (
            script.row // classes,
            script.row % classes,
            slots[(script.row + 1) * count - 1 - at],
        )
        for column, value in enumerate(found):
            result[(done.value + at) * 3 + column] = value
    return script.function()


def _corners(node: Node) -> Expr:
    """The two least coordinates of each box, and then the two greatest."""
    is_centred, half = node.attribute("center_point_box"), tirx.const(0.5, "float32")

    def element(index: Sequence[Any], boxes: Any) -> Any:
        a, b = (boxes(*index[:2], index[2] % 2 + at) for at in (0, 2))
        ends = (a - b * half, a + b * half) if is_centred else (tirx.min(a, b), tirx.max(a, b))
        return tirx.Select(index[2] < 2, *ends)

    return node.compute(node.shape(0), element, node.value(0))


def non_max_suppression(node: Node) -> Value:
    if len(node.shape(0)) != 3 or len(node.shape(1)) != 3:
        raise Invalid("its boxes and its scores should have three dimensions")
    batch, classes, count = node.shape(1)
    node.expect(0, (batch, count, 4))
    most, limit, floor = (
        node.reshape(node.value(at), ()) if node.has(at) else np.zeros((), dtype)
        for at, dtype in enumerate(("int64", "float32", "float32"), 2)
    )
    if isinstance(given := node.value(3), np.ndarray) and not 0 <= given.item() <= 1:
        raise Invalid("its iou_threshold should be from 0 to 1")
    if not isinstance(given, np.ndarray | None):
        is_share = node.elementwise(lambda x: tirx.all(x >= 0, x <= 1), limit)
        wording = "an iou_threshold from 0 to 1"
        node.needs.at_most(1, node.as_sizes(is_share, "is_in_range").item(), wording)
    rows = batch * classes
    slots, counts = node.routine(
        _suppressing(batch, classes, count, node.has(4)),
        [_corners(node), node.value(1), most, limit, floor],
        ((rows, count), "int64"),
        ((rows,), "int64"),
    )
    total = node.counted(reduced(node, te.sum, counts, [0]), rows * count, _USUAL_DETECTIONS)
    function = _listing(batch, classes, count, total)
    return node.routine(function, [slots, counts], ((total, 3), "int64"))[0]


def roi_align(node: Node) -> Expr:
    """With no `sampling_ratio`, each bin has as many samples as it has pixels."""
    (_, channels, *extents), count, work = node.shape(0), node.shape(1)[0], node.work_type
    node.expect(1, (count, 4))
    node.expect(2, (count,))
    for extent in extents:
        node.needs.at_most(1, extent)
    modes = ("output_half_pixel", "half_pixel")
    is_shifted = node.choice("coordinate_transformation_mode", *modes) == "half_pixel"
    bins, ratio = (
        [node.attribute(f"output_{x}") for x in ("height", "width")],
        node.attribute("sampling_ratio"),
    )
    is_mean, number = (
        node.choice("mode", "avg", "max") == "avg",
        functools.partial(tirx.const, dtype=work),
    )
    scale = number(node.attribute("spatial_scale"))

    def start(rois: Any, roi: Any, axis: int) -> Any:
        return rois(roi, 1 - axis) * scale - number(0.5 * is_shifted)

    def bin_size(rois: Any, roi: Any, axis: int) -> Any:
        size = rois(roi, 3 - axis) * scale - number(0.5 * is_shifted) - start(rois, roi, axis)
        return (size if is_shifted else tirx.max(size, number(1))) / number(bins[axis])

    def samples(rois: Any, roi: Any, axis: int) -> Any:
        wanted = tirx.min(tirx.ceil(bin_size(rois, roi, axis)), number(LARGEST))
        return to_expression(ratio) if ratio > 0 else tirx.max(wanted, number(0)).astype("int64")

    rois, most = node.tensor(1, work), [ratio, ratio]
    for axis in range(2) if ratio <= 0 else ():
        each = node.compute(
            [count + 1], lambda i, x, axis=axis: _or_zero(i[0], count, samples(x, i[0], axis)), rois
        )
        most[axis] = node.counted(reduced(node, te.max, each, [0]), usual=_USUAL_SAMPLES)

    def element(index: Sequence[Any], x: Any, rois: Any, images: Any) -> Any:
        (roi, channel, *bin_), taps = index, reduce_axes([*most, 2, 2])
        weight, place, is_sample = number(1), [], []
        for axis, extent in enumerate(extents):
            size, steps = bin_size(rois, roi, axis), samples(rois, roi, axis)
            at = start(rois, roi, axis) + bin_[axis].astype(work) * size
            at += (taps[axis].var.astype(work) + number(0.5)) * size / steps.astype(work)
            last = to_expression(extent - 1).astype(work)
            is_inside = tirx.all(at >= number(-1), at <= last + number(1))
            at = tirx.min(tirx.max(at, number(0)), last)
            rest, corner = at - tirx.floor(at), taps[axis + 2].var
            share = tirx.Select(corner == 1, rest, number(1) - rest)
            weight *= tirx.Select(is_inside, share, number(0))
            place.append(clipped(at.astype("int64") + corner, 0, extent - 1))
            is_sample.append(taps[axis].var < steps)
        term = weight * x(images(roi), channel, *place)
        term = tirx.if_then_else(tirx.all(*is_sample), term, number(0 if is_mean else -np.inf))
        return (te.sum if is_mean else largest)(term, axis=taps)

    def finished(index: Sequence[Any], pooled: Any, rois: Any) -> Any:
        total = samples(rois, index[0], 0) * samples(rois, index[0], 1)
        value = pooled(*index) / total.astype(work) if is_mean else pooled(*index)
        return tirx.Select(total > 0, value, number(0))

    shape = count, channels, *bins
    pooled = node.compute(shape, element, node.tensor(0, work), rois, node.value(2))
    return node.cast(node.compute(shape, finished, pooled, rois), node.dtype(0))


def _or_zero(at: Any, count: Extent, value: Any) -> Any:
    """One place past the end, so that a maximum over no regions is 0."""
    return tirx.if_then_else(at < count, value, to_expression(0))


OPERATORS = {
    "NonMaxSuppression": Operator(non_max_suppression),
    "RoiAlign": Operator(roi_align),
}
