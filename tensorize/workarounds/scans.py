"""Running sums, in blocks.

TVM's scan adds each element to one total, which drifts in floats, and it needs a fixed shape.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx, topi

from tensorize.sizes import Extent, is_fixed, largest
from tensorize.sizes.tir import to_expression, to_extent
from tensorize.workarounds.extents import as_looped

# The longest axis that is not cut. With `_summed` a block costs its square, so it is smaller.
BLOCK, _VARYING_BLOCK = 256, 64
# From a tensor, an axis and whether a sum leaves its own element out, to the plain running sums.
Scan = Callable[[Any, int, bool], Any]


def _summed(x: Any, axis: int, exclusive: bool) -> Any:
    def element(*index: Any) -> Any:
        k = te.reduce_axis((to_expression(0), x.shape[axis]), "k")
        term = x(*index[:axis], k, *index[axis + 1 :])
        is_before = k.var + int(exclusive) <= index[axis]
        return te.sum(tirx.if_then_else(is_before, term, tirx.const(0, str(x.dtype))), k)

    return te.compute(x.shape, element, "cumsum")


def in_blocks(builder: Any, x: Any, axis: int, size: int) -> Any:
    """With that axis as two, and zeros at its end."""
    shape: list[Extent] = list(map(to_extent, x.ty.shape.values))
    extent, outer, inner, dtype = shape[axis], shape[:axis], shape[axis + 1 :], str(x.ty.dtype)

    def blocks(source: Any) -> Any:
        def element(*index: Any) -> Any:
            at = index[axis] * size + index[axis + 1]
            value = source(*index[:axis], at, *index[axis + 2 :])
            return tirx.if_then_else(at < extent, value, tirx.const(0, dtype))

        return te.compute(as_looped([*outer, -(-extent // size), size, *inner]), element, "blocks")

    return builder.emit_te(blocks, x)


def _running_sum(
    builder: Any, scan: Scan, x: Any, axis: int, exclusive: bool, size: int = BLOCK
) -> Any:
    """Each block is scanned alone, and then takes the running sum of the totals before it."""
    shape: list[Extent] = list(map(to_extent, x.ty.shape.values))
    if largest(shape[axis]) <= BLOCK:
        return scan(x, axis, exclusive)

    def joined(within: Any, before: Any) -> Any:
        def element(*index: Any) -> Any:
            block, at = index[axis] // size, index[axis] % size
            own = within(*index[:axis], block, at, *index[axis + 1 :])
            return own + before(*index[:axis], block, *index[axis + 1 :])

        return te.compute(as_looped(shape), element, "cumsum")

    blocks = in_blocks(builder, x, axis, size)
    within = scan(blocks, axis + 1, exclusive)
    totals = builder.emit_te(topi.sum, blocks, axis + 1)
    return builder.emit_te(joined, within, _running_sum(builder, scan, totals, axis, True, size))


def legalized_cumsum(builder: Any, call: Any) -> Any:
    (x,), dtype, axis = call.args, str(call.ty.dtype), call.attrs.axis
    x = builder.emit_te(topi.cast, x, "float32" if dtype.endswith("float16") else dtype)
    if axis is None:
        x = builder.emit(relax.op.flatten(x))
    shape = list(map(to_extent, x.ty.shape.values))
    inner, size = (topi.cumsum, BLOCK) if is_fixed(*shape) else (_summed, _VARYING_BLOCK)

    def scan(x: Any, axis: int, exclusive: bool) -> Any:
        return builder.emit_te(inner, x, axis, exclusive=exclusive)

    along = x, int(axis or 0) % x.ty.ndim, bool(call.attrs.exclusive)
    is_whole = None in shape or (is_fixed(*shape) and "float" not in dtype)
    return builder.call_te(
        topi.cast, scan(*along) if is_whole else _running_sum(builder, scan, *along, size), dtype
    )
