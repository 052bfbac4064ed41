"""Arithmetic on the small integer tensors that are computed from shapes which vary."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm

from tensorize.frontend.onnx import folding
from tensorize.frontend.onnx.needs import Needs
from tensorize.frontend.onnx.node import (
    Converter,
    Node,
    Sizes,
    Value,
    dtype_of,
    is_tensor,
    shape_of,
    sizes,
)
from tensorize.sizes import Extent, NotFixedError, is_fixed, proven

_MOST_ELEMENTS = 64
# Each element of data that becomes a size is read back on its own.
_MOST_TRACED = 16


def is_of_sizes(node: Node) -> bool:
    """Whether it takes sizes, and nothing else but small constants."""
    others = [x for x in node.inputs if not isinstance(x, Sizes)]
    return len(others) < len(node.inputs) and all(
        x is None or (isinstance(x, np.ndarray) and x.size <= _MOST_ELEMENTS) for x in others
    )


def note_lineage(
    node: Node, results: Sequence[Value], work_out: Callable[[Node], Sequence[Value]]
) -> None:
    """So that a shape which is joined from data and from sizes keeps what is known of it."""

    def is_traced(value: Value) -> bool:
        if not is_tensor(value) or not is_fixed(*shape_of(value)):
            return False
        return dtype_of(value) in ("int64", "bool") and math.prod(shape_of(value)) <= _MOST_TRACED

    def traced(number: int) -> Value | None:
        inputs = [
            sizes(node.as_sizes(x, name), dtype_of(x)) if isinstance(x, tvm.ir.Var) else x
            for x, name in zip(node.inputs, node.proto.input, strict=True)
        ]
        result = work_out(replace(node, inputs=inputs))[number]
        return result if isinstance(result, np.ndarray | Sizes) else None

    if all(is_traced(x) for x in node.inputs if isinstance(x, tvm.ir.Var)):
        for number, result in enumerate(results):
            is_new = isinstance(result, tvm.ir.Var) and not any(result is x for x in node.inputs)
            if is_new and is_traced(result):
                node.emitter.lineage[result] = functools.partial(traced, number)


def elements_of(value: Value) -> np.ndarray:
    return value.elements if isinstance(value, Sizes) else value.astype(object)


def _dtype(node: Node) -> str:
    return next(x.dtype for x in node.inputs if isinstance(x, Sizes))


def each(function: Callable[..., Any], dtype: str = "") -> Converter:
    """For a function of the node's needs and of the inputs' elements, unless it needs a number."""

    def work_out(node: Node) -> Value | None:
        apply = np.frompyfunc(functools.partial(function, node.needs), len(node.inputs), 1)
        try:
            results = apply(*map(elements_of, node.inputs))
        except NotFixedError:
            return None
        return sizes(results, dtype or node.dtype(len(node.inputs) - 1))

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


def divided(needs: Needs, a: Extent, b: Extent) -> tuple[Extent, Extent]:
    """ONNX rounds a quotient towards zero, and Python down."""
    if proven(b):
        needs.at_most(1, b)
    # The quotient may show the sign where the dividend does not, as for `n - 2 * (n // 2)`.
    if not (b != 0 and proven(b) and (proven(a) or proven(a // b))):
        raise NotFixedError(a + b * b)
    return divmod(a, b)
