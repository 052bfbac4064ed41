"""How far outputs are from a reference's, and how far they may be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tensorize.frontend.workload import Arrays, Workload

_TOLERANCE = 1e-4
# By the start of a type's name, or a value of --precision. A few units in the last place.
_NARROW_TOLERANCES = {
    **dict.fromkeys(("float16", "fp16", "tf32"), 1e-2),
    **dict.fromkeys(("bfloat16", "bf16"), 5e-2),
    **dict.fromkeys(("float8", "float4"), 0.25),
}


@dataclass(frozen=True)
class Difference:
    output: str
    ok: bool
    # The largest error over the largest value; infinite where no number can say it.
    error: float
    detail: str = ""


def default_tolerance(workload: Workload, precision: str) -> float:
    """Set by the narrowest type that any result is rounded to. Inputs are not rounded."""
    names = {precision, *_computed_types(workload.module)}
    found = [x for start, x in _NARROW_TOLERANCES.items() for n in names if n.startswith(start)]
    return max([_TOLERANCE, *found])


def compare(actual: Arrays, expected: Arrays, tolerance: float) -> list[Difference]:
    with np.errstate(all="ignore"):
        return [_compare(n, x, np.asarray(expected[n]), tolerance) for n, x in actual.items()]


def is_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(x).all() for x in arrays.values() if "float" in x.dtype.name)


def _compare(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Difference:
    if actual.shape != expected.shape:
        return Difference(
            name, False, math.inf, f"{name} has the shape {actual.shape}, not {expected.shape}"
        )
    is_exact = "float" not in actual.dtype.name
    if is_exact == ("float" in expected.dtype.name):
        return Difference(name, False, math.inf, f"{name} is {actual.dtype}, not {expected.dtype}")

    def wrong_at(position: Any, error: float) -> Difference:
        index = tuple(map(int, np.unravel_index(position, actual.shape)))
        detail = f"{name}{list(index)} is {actual[index]}, not {expected[index]}"
        return Difference(name, False, error, detail)

    # A wider reference overflows, or wraps, as the output's type does.
    narrowed = expected.astype(actual.dtype)
    ours, theirs = actual.astype("float64"), (narrowed if is_exact else expected).astype("float64")
    special = narrowed.astype("float64")
    finite = np.isfinite(special)
    agrees = np.where(
        finite, np.isfinite(ours), (ours == special) | (np.isnan(ours) & np.isnan(special))
    )
    if not agrees.all():
        return wrong_at(np.argmin(agrees), math.inf)
    errors = np.where(finite, np.abs(ours - theirs), 0)
    error = float(errors.max(initial=0) / (np.abs(theirs).max(initial=0, where=finite) or 1))
    if is_exact and (actual != narrowed).any():
        return wrong_at(np.argmax(actual != narrowed), error)
    if error > tolerance:
        return wrong_at(np.argmax(errors), error)
    is_vacuous = actual.size and not finite.any()
    return Difference(
        name,
        True,
        error,
        f"no value is finite in {name}, here or in the reference" if is_vacuous else "",
    )


def _computed_types(module: tvm.IRModule) -> Iterator[str]:
    def of(ty: Any) -> Iterator[str]:
        if isinstance(ty, tvm.ir.TupleType):
            yield from (name for field in ty.fields for name in of(field))
        elif isinstance(ty, tvm.relax.TensorType):
            yield str(ty.dtype)

    for block in module["main"].body.blocks:
        for binding in block.bindings:
            yield from of(binding.var.ty)
    stores: list[Any] = []
    for function in module.functions.values():
        if isinstance(function, tvm.tirx.PrimFunc):
            tvm_ffi.structural_walk(
                function.body, (tvm.tirx.BufferStore, lambda x: stores.append(x))
            )
    yield from (str(store.buffer.dtype) for store in stores)
