"""ONNX's TopK. TVM's has no legalisation: it calls a sort in TVM's own runtime."""

from __future__ import annotations

import functools
import math
from typing import Any

from tvm import relax

from tensorize.frontend.heaps import Heap, by_value
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node, replaced
from tensorize.frontend.script import Script
from tensorize.sizes import Extent, is_fixed


@functools.cache
def _routine(
    outer: Extent, extent: Extent, inner: Extent, k: Extent, dtype: str, largest: bool
) -> Any:
    script = Script(outer * inner)
    x, best = script.parameter(outer * extent * inner, dtype), script.parameter(outer * k * inner)
    before, after = script.row // inner, script.row % inner
    order = by_value(lambda at: x[(before * extent + at) * inner + after], largest)
    Heap(script, best, lambda slot: (before * k + slot) * inner + after, order).hold_first(
        k, extent
    )
    return script.function()


def top_k(node: Node) -> tuple[Expr, Expr]:
    shape, axis, dtype = node.shape(0), node.axis(), node.work_type
    (k,) = node.extents_in("", 1, 1) or [node.attribute("k")]
    if is_fixed(k) and (k < 0 or (is_fixed(shape[axis]) and k > shape[axis])):
        raise Invalid(f"k={k} is out of range for an axis of {shape[axis]}")
    node.needs.at_most(k, shape[axis])
    k = node.needs.size(k)
    node.attribute("sorted")  # sorted is one of the orders that 0 allows
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    function = _routine(outer, shape[axis], inner, k, dtype, bool(node.attribute("largest", 1)))
    (found,) = node.routine(function, [node.tensor(0, dtype)], (replaced(shape, axis, k), "int64"))
    return relax.op.gather_elements(node.tensor(0), node.emit(found), axis), found


OPERATORS = {"TopK": Operator(top_k)}
