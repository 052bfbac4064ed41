"""Running sums of fixed length. TVM's adds each element to one total, which drifts in floats."""

from __future__ import annotations

import math
from typing import Any

from tvm import relax, te, tirx, topi

_BLOCK = 256


def running_sum(builder: Any, x: Any, axis: int, exclusive: bool) -> Any:
    """Each block is scanned alone, and then takes the running sum of the totals before it."""
    shape, dtype = list(x.ty.shape.values), str(x.ty.dtype)
    is_fixed = all(isinstance(extent, tirx.IntImm) for extent in shape)
    if "float" not in dtype or not is_fixed or int(shape[axis]) <= _BLOCK:
        return builder.emit_te(topi.cumsum, x, axis, exclusive=exclusive)
    extent, outer, inner = int(shape[axis]), shape[:axis], shape[axis + 1 :]

    def in_blocks(source: Any) -> Any:
        def element(*index: Any) -> Any:
            at = index[axis] * _BLOCK + index[axis + 1]
            value = source(*index[:axis], at, *index[axis + 2 :])
            return tirx.if_then_else(at < extent, value, tirx.const(0, dtype))

        return te.compute([*outer, math.ceil(extent / _BLOCK), _BLOCK, *inner], element, "blocks")

    def joined(within: Any, before: Any) -> Any:
        def element(*index: Any) -> Any:
            block, at = index[axis] // _BLOCK, index[axis] % _BLOCK
            own = within(*index[:axis], block, at, *index[axis + 1 :])
            return own + before(*index[:axis], block, *index[axis + 1 :])

        return te.compute(shape, element, "cumsum")

    blocks = builder.emit_te(in_blocks, x)
    within = builder.emit_te(topi.cumsum, blocks, axis + 1, exclusive=exclusive)
    totals = builder.emit_te(topi.sum, blocks, axis + 1)
    return builder.emit_te(joined, within, running_sum(builder, totals, axis, exclusive=True))


def legalized_cumsum(builder: Any, call: Any) -> Any:
    (x,), dtype, axis = call.args, str(call.ty.dtype), call.attrs.axis
    x = builder.emit_te(topi.cast, x, "float32" if dtype.endswith("float16") else dtype)
    if axis is None:
        x = builder.emit(relax.op.flatten(x))
    sums = running_sum(builder, x, int(axis or 0) % x.ty.ndim, bool(call.attrs.exclusive))
    return builder.call_te(topi.cast, sums, dtype)
