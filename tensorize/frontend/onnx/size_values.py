"""Arithmetic on the small integer tensors that are computed from shapes which vary."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tensorize.frontend.onnx import folding
from tensorize.frontend.onnx.node import Converter, Node, Sizes, Value, sizes
from tensorize.sizes import Extent, NotFixedError, proven

_MOST_ELEMENTS = 64


def is_of_sizes(node: Node) -> bool:
    """Whether it takes sizes, and nothing else but small constants."""
    others = [x for x in node.inputs if not isinstance(x, Sizes)]
    return len(others) < len(node.inputs) and all(
        x is None or (isinstance(x, np.ndarray) and x.size <= _MOST_ELEMENTS) for x in others
    )


def elements_of(value: Value) -> np.ndarray:
    return value.elements if isinstance(value, Sizes) else value.astype(object)


def _dtype(node: Node) -> str:
    return next(x.dtype for x in node.inputs if isinstance(x, Sizes))


def each(function: Callable[..., Any], dtype: str = "") -> Converter:
    """For a function of the inputs' elements, unless it needs a number."""

    def work_out(node: Node) -> Value | None:
        try:
            results = np.frompyfunc(function, len(node.inputs), 1)(*map(elements_of, node.inputs))
        except NotFixedError:
            return None
        return sizes(results, dtype or _dtype(node))

    return work_out


def moved(*positions: int) -> Converter:
    """For an operator that only moves the elements of those inputs, or else of all.

    ONNX's reference moves the elements' numbers, in place of the elements.
    """

    def work_out(node: Node) -> tuple[Value, ...] | None:
        inputs = list(node.inputs)
        table: list[Extent] = []
        for at, value in enumerate(inputs):
            if at in positions or not positions:
                elements = elements_of(value)
                inputs[at] = (len(table) + np.arange(elements.size)).reshape(elements.shape)
                table += elements.reshape(-1).tolist()
            elif isinstance(value, Sizes):
                return None
        results = folding.fold(replace(node, inputs=inputs))
        return tuple(sizes(np.array(table, object)[numbers], _dtype(node)) for numbers in results)

    return work_out


def divided(a: Extent, b: Extent) -> tuple[Extent, Extent]:
    """ONNX rounds a quotient towards zero, and Python down."""
    # The quotient may show the sign where the dividend does not, as for `n - 2 * (n // 2)`.
    if not (proven(b - 1) and (proven(a) or proven(a // b))):
        raise NotFixedError(a + b * b)
    return divmod(a, b)
