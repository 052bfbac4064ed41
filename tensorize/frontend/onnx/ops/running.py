"""Running sums and products. TVM has no legalisation for them."""

from __future__ import annotations

import functools
import math
from typing import Any

from tvm import relax

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.node import Expr, Invalid, Node, checked_axis, dtype_of, shape_of
from tensorize.frontend.script import Script
from tensorize.sizes import Extent
from tensorize.workarounds.scans import running_sum


@functools.cache
def _routine(
    outer: Extent, extent: Extent, inner: Extent, dtype: str, is_exclusive: bool, is_sum: bool
) -> Any:
    script = Script(outer * inner)
    x, result = (script.parameter(outer * extent * inner, dtype) for _ in range(2))
    total = script.variable(int(not is_sum), dtype)
    with script.loop(extent) as step:
        at = (script.row // inner * extent + step) * inner + script.row % inner
        if is_exclusive:
            result[at] = total.value
        total.value = total.value + x[at] if is_sum else total.value * x[at]
        if not is_exclusive:
            result[at] = total.value
    return script.function()


def scanned(node: Node, x: Expr, axis: int, is_exclusive: bool, is_sum: bool = True) -> Expr:
    """One element after another, so a long sum of floats would drift."""
    shape, dtype = shape_of(x), dtype_of(x)
    measures = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    function = _routine(*measures, dtype, is_exclusive, is_sum)
    return node.emit(node.routine(function, [x], (shape, dtype))[0])


def cumulative(node: Node) -> Expr:
    if (given := node.constant(1)).size != 1:
        raise Invalid("its axis should be one number")
    axis = checked_axis(int(given.reshape(())), len(node.shape(0)))
    is_exclusive, is_reversed = bool(node.attribute("exclusive")), node.attribute("reverse")
    x, is_sum = node.tensor(0, node.work_type), node.operator == "CumSum"
    x = node.emit(relax.op.flip(x, axis)) if is_reversed else x
    if is_sum and "float" in dtype_of(x):
        scan = functools.partial(scanned, node)
        x = running_sum(node.emitter.blocks, scan, x, axis, is_exclusive)
    else:
        x = scanned(node, x, axis, is_exclusive, is_sum)
    return node.cast(relax.op.flip(x, axis) if is_reversed else x, node.dtype(0))


OPERATORS = {
    "CumProd": Operator(cumulative, deciding=(1,)),
    "CumSum": Operator(cumulative, deciding=(1,), folds=is_small),
}
