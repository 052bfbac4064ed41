"""Rounding to bfloat16 in one instruction of AVX-512, where exact rounding takes eight.

It takes a denormal for 0, as the products that read its results do.
"""

from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Call

from tensorize.kernels.cpu.vectors import NEEDS
from tensorize.kernels.cpu.whole_vectors import filled, lanes_of
from tensorize.tir.expressions import Expr, call_name, collect, dtype_of, rewrite, shared
from tensorize.tir.storage import stored
from tensorize.workarounds.bfloat_intrinsics import (
    ROUNDED_LANES,
    call_rounding,
    with_rounding_wrapper,
)
from tensorize.workarounds.nan import keep_nan

FEATURE = "avx512bf16"
# Marks a function that has such casts.
FLUSHES = "tensorize.flushes"


def _is_rounding(let: Expr) -> bool:
    if (dtype_of(let.var), dtype_of(let)) != ("float32", "uint16"):
        return False
    return bool(tvm_ffi.structural_equal(let.body, keep_nan(stored(let.var, "bfloat16"))))


def with_flushing_casts(function: Any) -> Any:
    """Each rounding becomes a cast, which TVM can vectorise."""

    def as_cast(let: Expr) -> Expr:
        if not _is_rounding(let):
            return let
        return tirx.reinterpret("uint16", tirx.Cast("bfloat16", let.value))

    if not any(map(_is_rounding, collect(function.body, tirx.Let))):
        return function
    needs = sorted({FEATURE, *map(str, function.attrs.get(NEEDS, ()))})
    body = rewrite(function.body, tirx.Let, as_cast)
    return function.with_body(body).with_attrs({NEEDS: needs, FLUSHES: True})


def without_flushing_casts(function: Any) -> Any:
    """Once they are vectors."""

    def as_calls(view: Expr) -> Expr:
        inner = view.args[0] if call_name(view) == "reinterpret" else None
        is_ours = isinstance(inner, tirx.Cast) and dtype_of(inner).startswith("bfloat16")
        return shared(inner.value, _rounded) if inner is not None and is_ours else view

    return function.with_body(with_rounding_wrapper(rewrite(function.body, Call, as_calls)))


def _rounded(value: Expr) -> Expr:
    lanes = lanes_of(value)
    if lanes == ROUNDED_LANES:
        return call_rounding(value)
    padded = [value, filled(0, "float32", ROUNDED_LANES)]
    pieces = [
        tirx.Shuffle(padded, list(range(first, first + ROUNDED_LANES)))
        for first in range(0, lanes, ROUNDED_LANES)
    ]
    return tirx.Shuffle(list(map(call_rounding, pieces)), list(range(lanes)))
