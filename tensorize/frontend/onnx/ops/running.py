"""Running sums and products. TVM has no legalisation for them."""

from __future__ import annotations

import functools
import math
from typing import Any

from tvm import relax, tirx, topi

from tensorize.frontend.actions import Scan
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.node import Expr, Invalid, Node, checked_axis, dtype_of, shape_of
from tensorize.frontend.script import Script
from tensorize.sizes import largest, typical
from tensorize.tir.expressions import index
from tensorize.workarounds.scans import BLOCK, in_blocks

# The longest line of integers that is not cut. Floats are cut sooner, since they would drift.
LONGEST_EXACT = 4096


@functools.cache
def _routine(scan: Scan, dtype: str, is_sum: bool) -> Any:
    rows, inner = scan.outer * scan.pieces * scan.inner, scan.inner
    script, count = Script(rows), scan.outer * scan.extent * inner
    x, *starts, result = (script.parameter(n, dtype) for n in (count, *[rows] * scan.is_cut, count))
    line, first = (
        script.row // inner // scan.pieces,
        script.row // inner % scan.pieces * scan.length,
    )
    total = script.variable(int(not is_sum), dtype)
    running = total.value + starts[0][script.row] if starts else total.value
    left = tirx.min(index(scan.extent) - first, index(scan.length)) if starts else scan.extent
    with script.loop(left) as step:
        at = (line * scan.extent + first + step) * inner + script.row % inner
        if scan.is_exclusive:
            result[at] = running
        total.value = total.value + x[at] if is_sum else total.value * x[at]
        if not scan.is_exclusive:
            result[at] = running
    return script.function()


def scanned(node: Node, x: Expr, axis: int, is_exclusive: bool, is_sum: bool = True) -> Expr:
    """A long sum is cut into pieces, each of which starts from the totals of those before it."""
    shape, dtype, given = shape_of(x), dtype_of(x), [x]
    extent = length = shape[axis]
    if is_sum and (
        largest(extent) > BLOCK if "float" in dtype else typical(extent) > LONGEST_EXACT
    ):
        length, builder = BLOCK, node.emitter.blocks
        totals = node.emit(builder.call_te(topi.sum, in_blocks(builder, x, axis, length), axis + 1))
        given.append(scanned(node, totals, axis, is_exclusive=True))
    scan = Scan(math.prod(shape[:axis]), extent, math.prod(shape[axis + 1 :]), length, is_exclusive)
    function = _routine(scan, dtype, is_sum)
    return node.emit(
        node.routine(function, given, (shape, dtype), scan=scan if is_sum else None)[0]
    )


def cumulative(node: Node) -> Expr:
    if (given := node.constant(1)).size != 1:
        raise Invalid("its axis should be one number")
    axis = checked_axis(int(given.reshape(())), len(node.shape(0)))
    is_exclusive, is_reversed = bool(node.attribute("exclusive")), node.attribute("reverse")
    x, is_sum = node.tensor(0, node.work_type), node.operator == "CumSum"
    x = node.emit(relax.op.flip(x, axis)) if is_reversed else x
    x = scanned(node, x, axis, is_exclusive, is_sum)
    return node.cast(relax.op.flip(x, axis) if is_reversed else x, node.dtype(0))


OPERATORS = {
    "CumProd": Operator(cumulative, deciding=(1,)),
    "CumSum": Operator(cumulative, deciding=(1,), folds=is_small),
}
