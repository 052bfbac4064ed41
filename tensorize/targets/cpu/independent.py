"""Vectorise the innermost loops of a function that is compiled as written, where that is safe.

LLVM cannot tell that two rows of one tensor do not overlap, as in a recurrence.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from tensorize.tir.expressions import (
    Expr,
    Var,
    children,
    collect,
    dtype_of,
    loads_in,
    rewrite,
    substitute,
    vars_in,
)

ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloatImm)


def with_vector_loops(function: Any, lanes: int) -> Any:
    if any(block.match_buffers for block in collect(function.body, s_tir.SBlock)):
        return function  # two names may then be one memory
    own = {
        *function.params,
        *(x for y in collect(function.body, s_tir.SBlock) for x in y.alloc_buffers),
    }

    def vectorised(loop: Any) -> Any:
        is_plain = loop.kind == tirx.ForKind.SERIAL and loop.step is None and not loop.annotations
        is_whole = isinstance(loop.extent, tirx.IntImm) and int(loop.extent) % lanes == 0
        if not (is_plain and is_whole and _is_independent(loop.body, loop.loop_var, own)):
            return loop
        outer, lane = (tirx.Var(name, loop.loop_var.ty) for name in ("vector", "lane"))
        zero, width, count = (
            tirx.const(n, dtype_of(outer)) for n in (0, lanes, int(loop.extent) // lanes)
        )
        body = substitute(loop.body, {loop.loop_var: loop.min + outer * width + lane})
        inner = tirx.For(lane, zero, width, tirx.ForKind.VECTORIZED, body)
        return tirx.For(outer, zero, count, tirx.ForKind.SERIAL, inner)

    return function.with_body(rewrite(function.body, tirx.For, vectorised))


def _is_independent(store: Any, counter: Var, tensors: set[Any]) -> bool:
    if not isinstance(store, tirx.BufferStore) or not _is_arithmetic(store.value):
        return False
    written, reads = tirx.BufferLoad(store.buffer, store.indices), loads_in(store.value)
    if not all(x.source in tensors and not loads_in(x.indices) for x in (written, *reads)):
        return False
    if not written.indices or not written.indices[-1].same_as(counter):
        return False
    same = (x for x in reads if x.source.same_as(store.buffer))
    return all(
        tvm_ffi.structural_equal(x, written) or _in_other_row(x, written, counter) for x in same
    )


def _is_arithmetic(value: Expr) -> bool:
    if dtype_of(value) not in ("float32", "float64"):
        return False
    is_known = isinstance(value, ARITHMETIC) and all(map(_is_arithmetic, children(value)))
    return is_known or isinstance(value, TensorLoad)


def _in_other_row(read: Expr, written: Expr, counter: Var) -> bool:
    pairs = [
        x
        for x in zip(read.indices, written.indices, strict=True)
        if counter not in vars_in(list(x))
    ]
    distances = (tvm.sym.Analyzer().simplify(a - b) for a, b in pairs)
    return any(isinstance(x, tirx.IntImm) and int(x) != 0 for x in distances)
