"""The sliding window of ONNX's convolutions and pools.

For pools, TVM works out `auto_pad` without the dilation, and rounds SAME_LOWER's size down.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tensorize.frontend.onnx.node import Expr, Invalid, Node, Shape, dtype_of, shape_of


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of its input."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input."""
        reach = (self.steps - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(reach - self.before - self.size, 0)

    def positions(self) -> np.ndarray:
        """The input position of each step and tap."""
        steps, taps = np.ogrid[: self.steps, : self.kernel]
        return steps * self.stride + taps * self.dilation - self.before


def per_axis(node: Node, name: str, count: int, default: int) -> list[int]:
    values = node.attribute(name) or [default] * count
    if len(values) != count or min(values) < default:
        raise Invalid(f"{name}={values} should be {count} numbers of at least {default}")
    return values


def auto_pad(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


def explicit_pads(node: Node, rank: int) -> list[int]:
    pads = per_axis(node, "pads", 2 * rank, 0)
    if any(pads) and auto_pad(node) != "NOTSET":
        raise Invalid(f"it has both pads={pads} and auto_pad={auto_pad(node)}")
    return pads


def check_kernel(node: Node, kernel: Sequence[int]) -> None:
    stated = node.attribute("kernel_shape", kernel)
    node.needs.alike(kernel, stated)
    if len(kernel) != len(node.shape(0)) - 2 or list(stated) != list(kernel):
        raise Invalid(f"its kernel {list(kernel)} does not fit kernel_shape or the input's rank")


def slides(node: Node, kernel: Sequence[int]) -> list[Slide]:
    check_kernel(node, kernel)
    sizes, rank = node.shape(0)[2:], len(kernel)
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    pads, mode = explicit_pads(node, rank), auto_pad(node)
    round_up = node.attribute("ceil_mode", 0)
    result = []
    for axis, size in enumerate(sizes):
        stride, span = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[rank + axis]
        if mode.startswith("SAME"):
            padding = max((-(-size // stride) - 1) * stride + span - size, 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
            after = padding - before
        room = size + before + after - span
        steps = (-(-room // stride) if round_up else room // stride) + 1
        if round_up and (steps - 1) * stride >= size + before:
            steps -= 1  # no window starts past the input
        if steps < 1:
            raise Invalid(f"its window of {span} is larger than the padded input")
        result.append(Slide(size, kernel[axis], stride, dilations[axis], before, after, steps))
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
