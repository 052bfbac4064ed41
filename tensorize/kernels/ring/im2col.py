"""Feed an operand whose rows are the pixels of an image, through TMA's im2col mode.

The copy engine then steps through the pixels by itself, across the ends of lines and of images,
shifts them by a filter's tap, and gives zeros for those in the padding.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np

from tensorize.graph.evaluate import evaluate
from tensorize.kernels.ring.feeds import Access, Dimension, Feed, UnfedError
from tensorize.tir.expressions import Axis, Expr, Var, index, vars_in

# The bits of a corner and of a tap's offset, by the number of spatial dimensions.
BITS = {1: 16, 2: 8, 3: 5}
LONGEST_STEP = 8


class Slide(NamedTuple):
    """One spatial dimension: its coordinate is `pixel * step + tap * dilation + lower`."""

    pixels: Dimension
    taps: Dimension
    step: int
    dilation: int
    lower: int
    # Of the image, whose stride is in elements.
    extent: int
    stride: int

    @property
    def upper(self) -> int:
        """From the image's last coordinate to the last pixel's."""
        return self.lower + (self.pixels.extent - 1) * self.step - (self.extent - 1)


@dataclass(frozen=True, eq=False)
class ImageFeed(Feed):
    """Its dimensions are only the channels and the images; the slides come between them."""

    slides: Sequence[Slide] = ()

    @property
    def across(self) -> bool:
        return False

    def fields(self, rows: int, depth: int) -> dict[str, Any]:
        return {
            **self.geometry,
            "steps": [1, *(x.step for x in self.slides), 1],
            "lower": [x.lower for x in self.slides],
            "upper": [x.upper for x in self.slides],
            "channels": depth,
            "pixels": rows,
        }

    def corner(self, point: Mapping[Var, Expr]) -> tuple[list[Expr], list[Expr]]:
        (channel, image), _ = super().corner(point)
        pixel = [x.pixels.at(point) * x.step + x.lower for x in self.slides]
        return [channel, *pixel, image], [index(x.taps.at(point) * x.dilation) for x in self.slides]


def image_feed(
    access: Access, batch: Sequence[Axis], rows: Sequence[Axis], k: Sequence[Sequence[Axis]]
) -> ImageFeed:
    """A flat address does not say which tap slides along which pixels, so each pairing is tried."""
    channels, taps = access.merged(k[1]), access.merged(k[0])
    if len(channels) != 1 or channels[0].stride != 1:
        raise UnfedError("is an image without its channels last")
    if any(access.strides[axis.var] for axis in batch):
        raise UnfedError("is an image whose channels are in groups")
    nothing, refusals = Dimension((), 0), []
    # An image whose lines are read whole is one long line, unless a filter slides down it.
    for pixels in (access.merged(rows), [Dimension((x,), access.strides[x.var]) for x in rows]):
        for images, spatial in ((pixels[:1], pixels[1:]), ([nothing], pixels)):
            if not max(len(taps), 1) <= len(spatial) <= max(BITS):
                continue
            pairings = permutations(taps + [nothing] * (len(spatial) - len(taps)))
            for paired, skip in product(pairings, range(1, LONGEST_STEP + 1)):
                pairs = list(zip(spatial, paired, strict=True))[::-1]
                try:
                    if slides := _slides(access, pairs, skip):
                        return _feed(access, channels[0], slides, images[0])
                except UnfedError as error:
                    refusals.append(error)
    raise refusals[0] if refusals else UnfedError("has windows of a kind that TMA cannot slide")


def _slides(access: Access, pairs: Sequence[tuple[Dimension, Dimension]], skip: int) -> list[Slide]:
    """Empty unless they say exactly what the conditions do, and fit the map's fields.

    Without taps, the address does not tell the step either, so `skip` guesses it.
    """
    slides, unused, bits = [], list(access.conditions), BITS[len(pairs)]
    for pixels, taps in pairs:
        if pixels.stride < 1 or taps.stride < 0:
            return []
        stride = math.gcd(pixels.stride, taps.stride)
        if not taps.axes and stride % skip == 0:
            stride //= skip
        step, dilation = pixels.stride // stride, taps.stride // stride
        if step > LONGEST_STEP or (taps.extent - 1) * dilation >= 1 << bits:
            return []
        axes = [*pixels.axes, *taps.axes]
        own = [vars_in(x) <= {axis.var for axis in axes} for x in unused]
        positions = np.add.outer(np.arange(pixels.extent) * step, np.arange(taps.extent) * dilation)
        is_inside = np.ones(positions.shape, bool)
        for condition in (x for x, is_own in zip(unused, own, strict=True) if is_own):
            is_inside &= evaluate(condition, axes, {}).reshape(positions.shape)
        unused = [x for x, is_own in zip(unused, own, strict=True) if not is_own]
        if not is_inside.any():
            return []
        first, last = int(positions[is_inside].min()), int(positions[is_inside].max())
        slide = Slide(pixels, taps, step, dilation, -first, last - first + 1, stride)
        is_a_range = np.array_equal(is_inside, (first <= positions) & (positions <= last))
        if not is_a_range or max(first, abs(slide.upper)) >= 1 << bits - 1:
            return []
        slides.append(slide)
    return [] if unused else slides


def _feed(access: Access, depth: Dimension, slides: list[Slide], images: Dimension) -> ImageFeed:
    start = access.start - sum(x.lower * x.stride for x in slides)
    apart = images.stride if images.axes else slides[-1].stride * slides[-1].extent
    extents = [depth.extent, *(x.extent for x in slides), images.extent]
    geometry = access.geometry(start, extents, [1, *(x.stride for x in slides), apart])
    return ImageFeed(access, (depth, images), images, depth, geometry, slides=slides)
