"""The sliding window of ONNX's convolutions and pools.

For pools, TVM works out `auto_pad` without the dilation, and rounds SAME_LOWER's size down.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import tirx

from tensorize.frontend.onnx.node import Expr, Invalid, Node, Shape, dtype_of, shape_of
from tensorize.frontend.onnx.ops.tables import clipped
from tensorize.sizes import Extent, is_fixed, largest


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of its input."""

    size: Extent
    kernel: int
    stride: int
    dilation: int
    before: Extent
    after: Extent
    steps: Extent = 0
    # How far the last window reaches past the input, or may where that varies.
    overhang: Extent = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def taps_between(self, step: Any, low: Extent, high: Extent) -> Any:
        """How many of a step's taps lie at `low` or later in the input, and before `high`."""
        start = step * self.stride - self.before
        first, end = (clipped(-((start - x) // self.dilation), 0, self.kernel) for x in (low, high))
        return end - first

    @property
    def may_miss_the_input(self) -> bool:
        """Whether a window may hold padding alone."""
        if not is_fixed(self.size):
            return bool(self.before or self.overhang)
        return not self.taps_between(np.arange(self.steps), 0, self.size).all()


def per_axis(node: Node, name: str, count: int, default: int) -> list[int]:
    values = node.attribute(name) or [default] * count
    if len(values) != count or min(values) < default:
        raise Invalid(f"{name}={values} should be {count} numbers of at least {default}")
    return values


def auto_pad(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


def stated_slides(node: Node, kernel: Sequence[int]) -> list[Slide]:
    """As the attributes give them, before `auto_pad` and with no steps."""
    sizes, rank, stated = node.shape(0)[2:], len(kernel), node.attribute("kernel_shape", kernel)
    node.needs.alike(kernel, stated)
    if len(sizes) != rank or list(stated) != list(kernel):
        raise Invalid(f"its kernel {list(kernel)} does not fit kernel_shape or the input's rank")
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    pads = per_axis(node, "pads", 2 * rank, 0)
    if auto_pad(node) != "NOTSET" and any(pads):
        raise Invalid(f"it has both pads={pads} and auto_pad={auto_pad(node)}")
    return list(map(Slide, sizes, kernel, strides, dilations, pads[:rank], pads[rank:]))


def slides(node: Node, kernel: Sequence[int]) -> list[Slide]:
    mode, round_up = auto_pad(node), node.attribute("ceil_mode", 0)
    result = []
    for slide in stated_slides(node, kernel):
        size, stride, span = slide.size, slide.stride, slide.span
        before, after = slide.before, slide.after
        if mode.startswith("SAME"):
            padding = node.needs.most(span - 1 - (size - 1) % stride, 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
            after = overhang = padding - before
            steps = (size - 1) // stride + 1
        else:
            # Rounding up lets the last window reach further, but not start past the input.
            slack = max(min(stride - 1, span - after - 1), -1) if round_up else 0
            node.needs.at_most(span - before - after - slack, size)
            last, unused = divmod(size + before + after + slack - span, stride)
            steps, overhang = last + 1, max(largest(after + slack - unused), 0)
        if is_fixed(steps) and steps < 1:
            raise Invalid(f"its window of {span} is larger than the padded input")
        result.append(replace(slide, before=before, after=after, steps=steps, overhang=overhang))
    return result


def output_extents(window: Sequence[Slide]) -> Shape:
    return tuple(slide.steps for slide in window)


def window_index(window: Sequence[Slide], step: Sequence[Any], tap: Sequence[Any]) -> list[Any]:
    """The position in the padded input."""
    return [y * s.stride + r * s.dilation for s, y, r in zip(window, step, tap, strict=True)]


def padded(node: Node, x: Expr, window: Sequence[Slide], fill: float | Expr) -> Expr:
    """`x` with room for every window. `fill` is a number, or a tensor of rank 0."""
    if not any(slide.before or slide.overhang for slide in window):
        return x
    fill_tensor = [] if isinstance(fill, int | float) else [fill]

    def element(index: Sequence[Any], source: Any, *filler: Any) -> Any:
        inner = [i - slide.before for i, slide in zip(index[2:], window, strict=True)]
        inside = [i >= 0 for i, slide in zip(inner, window, strict=True) if slide.before]
        inside += [i < slide.size for i, slide in zip(inner, window, strict=True) if slide.overhang]
        outside = filler[0]() if filler else tirx.const(fill, dtype_of(x))
        return tirx.if_then_else(tirx.all(*inside), source(*index[:2], *inner), outside)

    extents = [slide.before + slide.size + slide.overhang for slide in window]
    return node.compute((*shape_of(x)[:2], *extents), element, x, *fill_tensor)
