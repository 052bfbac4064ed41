"""TVM's check of a reduction block fails on a store to a view of one of the block's own buffers.

So such a store is made to the buffer itself, as a vector of its elements.
"""

from typing import Any

import tvm
from tvm import tirx

from tensorize.workarounds.walk import collect, mapped


def without_stores_to_views(function: Any) -> Any:
    """For views with elements no smaller than their buffer's, and stores that are contiguous."""
    bases = {
        x.buffer: collect(x.data, tirx.Var)[0] for x in collect(function.body, tirx.DeclBuffer)
    }
    if not bases:
        return function

    def direct(store: Any) -> Any:
        if store.buffer not in bases:
            return store
        base, (*outer, last) = bases[store.buffer], store.indices
        first, lanes = (last.base, int(last.lanes)) if isinstance(last, tirx.Ramp) else (last, 1)
        ratio = store.buffer.ty.dtype.dtype.bits // base.ty.dtype.dtype.bits
        zero, one = (tirx.const(n, "int64") for n in (0, 1))
        start = zero
        for position, extent in zip([*outer, first], store.buffer.shape, strict=True):
            start = start * extent + position
        run = tirx.Ramp(start * ratio, one, lanes * ratio) if lanes * ratio > 1 else start
        element = tirx.BufferLoad(base, [*[zero] * (len(base.shape) - 1), run])
        value = tirx.reinterpret(element.ty, store.value)
        if lanes == 1:  # TVM takes a reinterpreted 0 for a null pointer
            zeros = tirx.Cast(element.ty, tirx.Broadcast(zero, ratio) if ratio > 1 else zero)
            value = tirx.Select(
                tirx.EQ(store.value, tirx.const(0, store.buffer.dtype)), zeros, value
            )
        return tirx.BufferStore(base, value, element.indices)

    function = tirx.transform.VectorizeLoop()(tvm.IRModule({"main": function}))["main"]
    return function.with_body(mapped(function.body, (tirx.BufferStore, direct)))
