"""Tensors that follow from extents alone. One formula serves NumPy and TVM's expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tensorize.frontend.onnx.node import Node, Value
from tensorize.sizes import Extent, is_fixed
from tensorize.sizes.tir import to_expression


def tabulated(
    node: Node, shape: Sequence[Extent], formula: Callable[..., Any], dtype: str, *used: Extent
) -> Value:
    """`formula` of each index: a constant, unless the shape or an extent that it uses varies."""
    if is_fixed(*shape, *used):
        return np.broadcast_to(formula(*np.indices(shape, sparse=True)), shape).astype(dtype)
    return node.compute(shape, lambda index: formula(*index).astype(dtype))


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    choose = tirx.if_then_else if tvm.ir.is_prim_expr(condition) else np.where
    return choose(condition, then, otherwise)


def clipped(x: Any, low: Extent, high: Extent) -> Any:
    x = x if is_fixed(x) else to_expression(x)
    return tirx.max(tirx.min(x, high), low) if tvm.ir.is_prim_expr(x) else np.clip(x, low, high)
