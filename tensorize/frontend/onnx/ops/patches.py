"""Col2Im and DeformConv, each as a gather, so that nothing is written twice."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node, reduce_axes
from tensorize.frontend.onnx.ops.contractions import conv_window, per_channel
from tensorize.frontend.onnx.ops.tables import clipped
from tensorize.frontend.onnx.ops.window import output_extents, per_axis
from tensorize.sizes.tir import to_expression
from tensorize.tir.expressions import ravel


def col2im(node: Node) -> Expr:
    needs, work = node.needs, node.work_type
    needs.alike(*node.shapes(1))
    image, block = ([needs.size(n) for n in node.extents_in("", at) or ()] for at in (1, 2))
    rank = len(image)
    strides, dilations = (per_axis(node, name, rank, 1) for name in ("strides", "dilations"))
    pads, block = per_axis(node, "pads", 2 * rank, 0), [needs.most(n, 1) for n in block]
    steps = [
        needs.size((n + before + after - (k - 1) * dilation - 1) // stride + 1)
        for n, k, before, after, stride, dilation in zip(
            image, block, pads[:rank], pads[rank:], strides, dilations, strict=True
        )
    ]
    channels = needs.size(node.shape(0)[1] // math.prod(block))
    for given, due in zip(
        node.shape(0)[1:], (channels * math.prod(block), math.prod(steps)), strict=True
    ):
        if isinstance(given - due, int) and given != due:
            raise Invalid("its columns do not fit its image and its block")
        needs.zero(given - due, "columns that fit its image and its block")

    def element(index: Sequence[Any], columns: Any) -> Any:
        taps = reduce_axes(block)
        spans = zip(index[2:], pads, taps, dilations, strict=False)
        starts = [at + before - tap * dilation for at, before, tap, dilation in spans]
        places = [start // stride for start, stride in zip(starts, strides, strict=True)]
        is_hit = (
            tirx.all(start >= 0, start % stride == 0, place < count)
            for start, stride, place, count in zip(starts, strides, places, steps, strict=True)
        )
        row = ravel([index[1], *(tap.var for tap in taps)], [channels, *block])
        term = columns(index[0], row, ravel(places, steps))
        return te.sum(tirx.if_then_else(tirx.all(*is_hit), term, tirx.const(0, work)), axis=taps)

    shape = node.shape(0)[0], channels, *image
    return node.cast(node.compute(shape, element, node.tensor(0, work)), node.dtype(0))


def deform_conv(node: Node) -> Expr:
    """The windows are sampled first, and their product with the weights is an ordinary one."""
    window, work = conv_window(node, 1), node.work_type
    (batch, channels, *_), (filters, depth, *kernel) = node.shape(0), node.shape(1)
    groups, offset_groups = node.attribute("group"), node.attribute("offset_group")
    taps, extents, rank = math.prod(kernel), output_extents(window), len(kernel)
    node.expect(2, (batch, offset_groups * taps * rank, *extents))
    node.expect(4, (batch, offset_groups * taps, *extents))
    zero, one = tirx.const(0, work), tirx.const(1, work)

    def sampled(index: Sequence[Any], x: Any, offsets: Any, *mask: Any) -> Any:
        n, channel, tap, *steps = index
        corners: list[list[Any]] = []
        own = channel // (channels // offset_groups) * taps + tap
        for axis, (slide, step) in enumerate(zip(window, steps, strict=True)):
            within = tap // math.prod(kernel[axis + 1 :]) % slide.kernel
            at = (step * slide.stride - slide.before + within * slide.dilation).astype(work)
            at += offsets(n, own * rank + axis, *steps)
            last = to_expression(slide.size - 1).astype(work)
            corners.append([])
            for place in (tirx.floor(at), tirx.floor(at) + one):
                is_inside = tirx.all(place >= zero, place <= last)
                row = clipped(
                    tirx.Select(is_inside, place, zero).astype("int64"), 0, slide.size - 1
                )
                corners[-1].append((row, is_inside, one - tirx.abs(at - place)))
        total = zero
        for corner in itertools.product(*corners):
            rows, insides, shares = zip(*corner, strict=True)
            term = functools.reduce(operator.mul, shares, x(n, channel, *rows))
            total += tirx.Select(tirx.all(*insides), term, zero)
        return total * mask[0](n, own, *steps) if mask else total

    def element(index: Sequence[Any], columns: Any, weights: Any) -> Any:
        n, f, *steps = index
        c, tap = summed = reduce_axes([depth, taps])
        channel = c if groups == 1 else f // (filters // groups) * depth + c
        return te.sum(columns(n, channel, tap, *steps) * weights(f, c, tap), axis=summed)

    operands = [node.tensor(at, work) for at in (0, 2, 4) if node.has(at)]
    columns = node.compute((batch, channels, taps, *extents), sampled, *operands)
    weights = node.reshape(node.tensor(1, work), (filters, depth, taps))
    result = node.compute((batch, filters, *extents), element, columns, weights)
    if node.has(3):
        result = result + node.cast(per_channel(node, node.value(3), filters), work)
    return node.cast(result, node.dtype(0))


OPERATORS = {"Col2Im": Operator(col2im), "DeformConv": Operator(deform_conv)}
