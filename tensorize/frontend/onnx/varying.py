"""Convert the nodes that make or cut tensors whose shapes vary."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorize.frontend.onnx.agreements import Needs
from tensorize.frontend.onnx.files import read_tensor
from tensorize.frontend.onnx.gaps import Unknown
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Value,
    broadcast_index,
    broadcast_shapes,
    checked_axis,
    shape_of,
    wide_type,
)
from tensorize.frontend.onnx.running_sums import running_sums
from tensorize.frontend.onnx.size_values import Sizes, elements_of
from tensorize.sizes import LARGEST, Extent, is_fixed, proven


def varies(value: Value | None) -> bool:
    if value is None or isinstance(value, np.ndarray | list | Unknown):
        return False
    return isinstance(value, Sizes) or not is_fixed(*shape_of(value))


class Varying:
    """A dimension that varies is taken to be broadcast against no other, and no slice to be cut
    short by it. What that needs of the sizes is checked on every run.
    """

    def __init__(self, node: Node, needs: Needs) -> None:
        self.node, self.needs = node, needs

    def converter(self) -> Callable[[], Any] | None:
        own = {
            "ConstantOfShape": self._constant_of_shape,
            "CumSum": self._cumulative_sum,
            "Expand": self._expand,
            "Flatten": self._flatten,
            "Range": self._range,
            "Reshape": self._reshape,
            "Slice": self._slice,
            "Split": self._split,
            "Tile": self._tile,
        }
        return own.get(self.node.operator)

    def takes_sizes(self, index: int) -> bool:
        """Whether that input says what shape to make, and is no data."""
        return index > 0 or self.node.operator in ("ConstantOfShape", "Range")

    def _numbers(self, name: str, index: int) -> list[Extent] | None:
        if self.node.has(index) and isinstance(self.node.inputs[index], Sizes):
            return list(elements_of(self.node.value(index)).flat)
        return self.node.integers(name, index)

    def _shape(self, index: int) -> list[Extent]:
        shape = self._numbers("shape", index) or []
        for extent in shape:
            self.needs.at_most(0, extent)
        return shape

    def _reshape(self) -> Expr:
        node, shape, old = self.node, self._shape(1), self.node.shape(0)
        if not node.attribute("allowzero"):
            for axis, extent in enumerate(shape):
                if extent == 0 or (axis < len(old) and extent == old[axis]):
                    shape[axis] = old[axis]
                else:  # a 0 would stand for the old extent
                    self.needs.at_most(1, extent)
        count = math.prod(old)
        if -1 in shape:
            whole, rest = divmod(count, -math.prod(shape))
            self.needs.at_most(rest, 0)
            shape[shape.index(-1)] = whole
        elif count != math.prod(shape):
            before, after = Counter(old), Counter(shape)
            self.needs.equal(*(math.prod(x.elements()) for x in (before - after, after - before)))
            raise Invalid(f"{list(node.shape(0))} cannot be reshaped to {self._shape(1)}")
        return node.reshape(node.tensor(0), shape)

    def _flatten(self) -> Expr:
        shape, axis = self.node.shape(0), self.node.attribute("axis")
        return self.node.reshape(self.node.tensor(0), map(math.prod, (shape[:axis], shape[axis:])))

    def _expand(self) -> Expr:
        old, asked = self.node.shape(0), self._shape(1)
        self.needs.broadcast(old, asked)
        shape = broadcast_shapes(old, asked)
        return self.node.compute(
            shape, lambda i, x: x(*broadcast_index(i, old)), self.node.tensor(0)
        )

    def _tile(self) -> Expr:
        old = self.node.shape(0)
        shape = [n * times for n, times in zip(old, self._shape(1), strict=True)]

        def element(index: Sequence[Any], x: Any) -> Any:
            return x(*(i % n for i, n in zip(index, old, strict=True)))

        return self.node.compute(shape, element, self.node.tensor(0))

    def _constant_of_shape(self) -> Expr:
        given = self.node.attribute("value")
        value = np.zeros(1, np.float32) if given is None else read_tensor(given, None)
        return self.node.compute(self._shape(0), lambda _, x: x(), np.reshape(value, ()))

    def _range(self) -> Expr:
        (start,), (limit,), (step,) = (self._numbers("", at) or [0] for at in range(3))
        dtype = next(x.dtype for x in self.node.inputs if isinstance(x, Sizes))
        count = self._count(start, limit, int(step))
        return self.node.compute([count], lambda i: (i[0] * step + start).astype(dtype))

    def _count(self, start: Extent, end: Extent, step: int) -> Extent:
        if not step:
            raise Invalid("its step is 0")
        distance = end - start if step > 0 else start - end
        self.needs.at_most(0, distance)
        return -(-(max(distance, 0) if is_fixed(distance) else distance) // abs(step))

    def _slice(self) -> Expr:
        shape, starts = self.node.shape(0), self._numbers("starts", 1) or []
        axes = self.node.integers("axes", 3) or range(len(starts))
        steps = self.node.integers("steps", 4) or [1] * len(starts)
        spans = {}
        for axis, *ends, step in zip(
            axes, starts, self._numbers("ends", 2) or [], steps, strict=True
        ):
            axis, back = checked_axis(axis, len(shape)), int(step < 0)
            start = self._position(ends[0], shape[axis], 0, shape[axis] - back)
            end = self._position(ends[1], shape[axis], -back, shape[axis] - back)
            spans[axis] = start, self._count(start, end, step), step
        return self._cut(spans)

    def _position(self, given: Extent, extent: Extent, low: Extent, high: Extent) -> Extent:
        if is_fixed(given) and abs(given) >= LARGEST:
            return high if given > 0 else low
        if is_fixed(given, extent):
            return min(max(given + extent * (given < 0), low), high)
        if proven(-given) and given != 0:
            self.needs.at_most(1, -given)
            given += extent
        if proven(given - high):
            return high
        self.needs.at_most(low, given)
        self.needs.at_most(given, high)
        return given

    def _split(self) -> tuple[Expr, ...]:
        node = self.node
        axis, count = node.axis(), node.attribute("num_outputs", len(node.outputs))
        extent = node.shape(0)[axis]
        part = -(-extent // count)
        parts = self._numbers("split", 1) or [part] * (count - 1) + [extent - part * (count - 1)]
        self.needs.equal(sum(parts), extent)
        if sum(parts) != extent or not all(proven(x) for x in parts):
            raise Invalid(f"the parts {parts} do not add up to the axis, {extent}")
        return tuple(self._cut({axis: (sum(parts[:at]), x, 1)}) for at, x in enumerate(parts))

    def _cut(self, spans: dict[int, tuple[Extent, Extent, int]]) -> Expr:
        """Each span is a start, a count and a step."""
        every = [spans.get(axis, (0, n, 1)) for axis, n in enumerate(self.node.shape(0))]

        def element(index: Sequence[Any], x: Any) -> Any:
            return x(*(i * step + start for i, (start, _, step) in zip(index, every, strict=True)))

        return self.node.compute([count for _, count, _ in every], element, self.node.tensor(0))

    def _cumulative_sum(self) -> Expr:
        node = self.node
        axis = checked_axis(int(node.constant(1).item()), len(node.shape(0)))
        x, sign = node.tensor(0, wide_type(node.dtype(0))), -1 if node.attribute("reverse") else 1
        sums = running_sums(node, x, axis, sign, bool(node.attribute("exclusive")))
        return node.cast(sums, node.dtype(0))
