"""How far outputs are from a reference's, and how far they may be."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import tvm

from tensorize.frontend.quantised import Quantised
from tensorize.frontend.workload import Arrays, Workload
from tensorize.graph.policy import BLOCKS_OF_BYTES, BY_BLOCKS, OF_WEIGHTS
from tensorize.measure.scales import scales_of
from tensorize.workarounds.walk import collect

_TOLERANCE = 1e-4
# By the start of a type's name, or a value of --precision. A few units in the last place.
_NARROW_TOLERANCES = {
    **dict.fromkeys(("float16", "fp16", "tf32"), 1e-2),
    **dict.fromkeys(("bfloat16", "bf16"), 5e-2),
    **dict.fromkeys(("float8", "float4"), 0.25),
    # What `Policy.coarsest` calls bytes by blocks, and weights that the reference has as floats.
    **{BLOCKS_OF_BYTES: 5e-2, f"int8{OF_WEIGHTS}": 5e-2, f"int4{OF_WEIGHTS}": 0.5},
}


@dataclass(frozen=True)
class Difference:
    output: str
    ok: bool
    # The largest error of an element over its scale; infinite where no number can say it.
    error: float
    detail: str = ""
    # Nothing differs, but there was no number to compare. That is not `ok`.
    is_untested: bool = False

    @property
    def differs(self) -> bool:
        return not (self.ok or self.is_untested)


def default_tolerance(workload: Workload, precision: str) -> float:
    """Set by the narrowest type that any result is rounded to. Inputs are not rounded."""
    names = {precision, *(x for part in workload.with_bodies for x in _computed_types(part.module))}
    names |= {BLOCKS_OF_BYTES if x == BY_BLOCKS else x for x in allowed_types(workload)}
    found = [x for start, x in _NARROW_TOLERANCES.items() for n in names if n.startswith(start)]
    return max([_TOLERANCE, *found])


def allowed_types(workload: Workload) -> set[str]:
    """Those to which its file lets activations be rounded."""
    weights = (x for part in workload.with_bodies for x in part.weights)
    return {x.allows for x in weights if isinstance(x, Quantised) and x.allows}


def compare(
    actual: Arrays, expected: Arrays, tolerance: float, terms: Callable[[], Arrays] | None = None
) -> list[Difference]:
    """`terms` gives the size of each element's terms. That is slow, so it is a last resort."""

    def judged(sizes: Arrays) -> list[Difference]:
        with np.errstate(all="ignore"):
            return [
                _compare(name, x, np.asarray(expected[name]), tolerance, sizes.get(name, 0))
                for name, x in actual.items()
            ]

    if not any(x.size or np.size(expected[name]) for name, x in actual.items()):
        return [x if x.differs else _untested(x.output, "is empty") for x in judged({})]
    found = judged({})
    is_doubtful = any(tolerance < x.error < math.inf and _is_float(actual[x.output]) for x in found)
    return judged(terms()) if terms and is_doubtful else found


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    return compare({"": actual}, {"": expected}, 0)[0].error


def _untested(name: str, why: str) -> Difference:
    detail = f"{name} {why} on both sides, so nothing was compared. Give other --inputs."
    return Difference(name, False, math.inf, detail, is_untested=True)


def _is_float(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def is_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(x).all() for x in arrays.values() if _is_float(x))


def _compare(
    name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float, terms: np.ndarray | float
) -> Difference:
    if actual.shape != expected.shape:
        return Difference(
            name, False, math.inf, f"{name} has the shape {actual.shape}, not {expected.shape}"
        )
    is_exact = not _is_float(actual)
    if is_exact == _is_float(expected):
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
    if actual.size and not finite.any():
        return _untested(name, "has no finite value")
    # Below its type's smallest normal number, rounding is no longer relative.
    least = 1 if is_exact else float(ml_dtypes.finfo(actual.dtype).smallest_normal)
    scales = np.maximum(scales_of(np.where(finite, theirs, np.nan), terms), least)
    errors = np.where(finite, np.abs(ours - theirs) / scales, 0)
    error = float(errors.max(initial=0))
    if is_exact and (actual != narrowed).any():
        return wrong_at(np.argmax(actual != narrowed), error)
    if error > tolerance:
        return wrong_at(np.argmax(errors), error)
    return Difference(name, True, error)


def _computed_types(module: tvm.IRModule) -> Iterator[str]:
    def of(ty: Any) -> Iterator[str]:
        if isinstance(ty, tvm.ir.TupleType):
            yield from (name for field in ty.fields for name in of(field))
        elif isinstance(ty, tvm.relax.TensorType):
            yield str(ty.dtype)

    for block in module["main"].body.blocks:
        for binding in block.bindings:
            yield from of(binding.var.ty)
    kernels = [x.body for x in module.functions.values() if isinstance(x, tvm.tirx.PrimFunc)]
    yield from (str(store.buffer.dtype) for store in collect(kernels, tvm.tirx.BufferStore))
