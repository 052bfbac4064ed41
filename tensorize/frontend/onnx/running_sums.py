"""CumSum of a tensor whose shape varies, which TVM's scan cannot take, in linear time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tensorize.frontend.onnx.node import Expr, Node, dtype_of, reduce_axes, replaced, shape_of
from tensorize.sizes import Extent, largest
from tensorize.sizes.tir import to_expression

# Two levels of blocks leave so few totals that each can be summed over all the others.
_BLOCK, _LEVELS = 64, 2


def running_sums(node: Node, x: Expr, axis: int, sign: int, exclusive: bool) -> Expr:
    """Each element sums its own block, and adds the running sum of the blocks' totals."""
    extent = shape_of(x)[axis]
    counts = [-(-extent // _BLOCK**level) for level in range(_LEVELS + 1)]
    return _in_blocks(node, x, axis, sign, exclusive, counts)


def _in_blocks(
    node: Node, x: Expr, axis: int, sign: int, exclusive: bool, counts: Sequence[Extent]
) -> Expr:
    shape, zero, (extent, *above) = shape_of(x), tirx.const(0, dtype_of(x)), counts
    is_whole = not above or largest(extent) <= 4 * _BLOCK

    def summed(index: Sequence[Any], source: Any, block: Any, is_running: bool) -> Any:
        (k,) = reduce_axes([extent if is_whole else _BLOCK])
        at = k.var if is_whole else block * _BLOCK + k
        tests = [] if is_whole else [at < to_expression(extent)]
        tests += [(index[axis] - at) * sign >= int(exclusive)] if is_running else []
        term = tirx.if_then_else(tirx.all(*tests), source(*replaced(index, axis, at)), zero)
        return te.sum(term, k)

    within = node.compute(shape, lambda i, x: summed(i, x, i[axis] // _BLOCK, True), x)
    if is_whole:
        return within
    blocks = replaced(shape, axis, above[0])
    totals = node.compute(blocks, lambda i, x: summed(i, x, i[axis], False), x)
    before = _in_blocks(node, totals, axis, sign, True, above)
    return node.compute(
        shape, lambda i, a, b: a(*i) + b(*replaced(i, axis, i[axis] // _BLOCK)), within, before
    )
