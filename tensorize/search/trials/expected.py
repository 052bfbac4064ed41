"""What a candidate must compute, from NumPy alone: no code generator has a part in it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tvm.ir import Call

from tensorize.compiler.program import Program
from tensorize.graph.evaluate import evaluate
from tensorize.graph.ir import Constants
from tensorize.kernels.kernel import Kernel
from tensorize.measure.inputs import aligned, made_up_inputs
from tensorize.measure.scales import scales_of
from tensorize.rules.blocks import InBlocks
from tensorize.rules.contraction import operands
from tensorize.rules.winograd.choice import Winograd
from tensorize.runtime.artifact import Plan
from tensorize.tir.expressions import (
    Axis,
    Expr,
    call_name,
    collect,
    constant,
    dtype_of,
    extent_of,
    rebuild,
    rewrite,
    substitute,
)

# As shares of an element's scale: how far a float sum may be off, and then its stored result.
SUM_TOLERANCE, TF32_TOLERANCE, NARROW_TOLERANCE = 1e-4, 5e-3, 1e-2
# The largest of many sums, over the root of the squares of one's terms.
REACH = 4
# How near a step's edge a fused multiply-add may decide the rounding otherwise than NumPy.
EDGE, ROUNDINGS = 1e-3, ("nearbyint", "round")
# A convolution's operand is gathered in pieces of about this many elements.
PIECE = 1 << 22


@dataclass(frozen=True)
class Expected:
    """Inputs, and a range for each element of the one output.

    An epilogue may round or compare, so sums that are equally right can end a whole step apart.
    """

    inputs: list[np.ndarray]
    low: np.ndarray
    high: np.ndarray

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, self.low, self.high, *(x.view("uint8") for x in self.inputs))

    @staticmethod
    def load(path: Path, plan: Plan) -> Expected:
        with np.load(path) as stored:
            low, high, *raw = stored.values()
        pairs = zip(raw, plan.inputs, strict=True)
        return Expected([aligned(x.view(spec.dtype), spec.dtype) for x, spec in pairs], low, high)

    def fault(self, output: np.ndarray) -> str | None:
        if not np.isfinite(self.low).any():
            return "the reference has no finite value to check it against"
        with np.errstate(all="ignore"):
            got = output.astype(self.low.dtype)
            agrees = ((self.low <= got) & (got <= self.high)) | (np.isnan(got) & np.isnan(self.low))
        if agrees.all():
            return None
        at = int(np.argmin(agrees))
        return f"element {at} is {got[at]:.6g}, not {self.low[at] / 2 + self.high[at] / 2:.6g}"


def expected_of(program: Program) -> Expected:
    """For a program of one kernel with a mapping. What it does not write stays poisoned."""
    usual = _expected_for(program, made_up_inputs(program.inputs))
    if np.isfinite(usual.low).any():
        return usual
    return _expected_for(program, made_up_inputs(program.inputs, positive=True))


def _expected_for(program: Program, inputs: Mapping[str, np.ndarray]) -> Expected:
    (kernel,), (spec,), graph = program.kernels, program.outputs, program.graph
    assert isinstance(kernel, Kernel) and kernel.mapping
    (stage,), roles = kernel.stages, kernel.mapping.roles
    assert stage.reduction is not None
    given = {b: inputs[name].view(dtype_of(b)) for name, b in graph.inputs.items()}
    arrays = given | graph.constants
    total, axes = stage.reduction.total, roles.batch + roles.m + roles.n
    with np.errstate(all="ignore"):
        sums = _sums(kernel, arrays)
        if "float" in dtype_of(total):
            terms = REACH * np.sqrt(_sums(kernel, arrays, power=2))
            slack = scales_of(sums, terms) * _sum_tolerance(kernel)
            totals = [sums - slack, sums, sums + slack]
        else:
            totals = [sums.astype("int64")]  # and from there it wraps, as the accumulator does
        places = evaluate(stage.indices[0], axes, arrays)
        results, values = [], _rounded_both_ways(stage.value)
        for each, value in itertools.product(totals, values):
            output = np.full(spec.nbytes, 0xFF, "uint8").view(dtype_of(stage.output))
            known = {total: each.astype(dtype_of(total))}
            output[places] = evaluate(value, axes, arrays, known)
            results.append(output.view(spec.dtype))
        if "float" in spec.dtype:
            width, results = results[0].itemsize, [x.astype("float64") for x in results]
            share = SUM_TOLERANCE if width > 2 else NARROW_TOLERANCE
            slack = np.zeros_like(results[0])
            slack[places] = share * scales_of(results[0][places])
            return Expected(
                [*inputs.values()], np.min(results, 0) - slack, np.max(results, 0) + slack
            )
    return Expected([*inputs.values()], np.min(results, 0), np.max(results, 0))


def _rounded_both_ways(value: Expr) -> list[Expr]:
    def nudged(by: float, call: Expr) -> Expr:
        if call_name(call) not in ROUNDINGS:
            return call
        return rebuild(call, [call.args[0] + constant(by, dtype_of(call))])

    if not any(call_name(call) in ROUNDINGS for call in collect(value, Call)):
        return [value]
    return [value, *(rewrite(value, Call, partial(nudged, by)) for by in (-EDGE, EDGE))]


def _sum_tolerance(kernel: Kernel) -> float:
    record = kernel.mapping.instruction if kernel.mapping else None
    if isinstance(kernel.mapping, Winograd) and kernel.mapping.convolution.depth > 1:
        return NARROW_TOLERANCE  # it rounds the transformed operands, and not those as written
    # NVIDIA's chips keep 13 bits of a sum of fp8 products, hardly more than tf32 has.
    is_short = record and record.a.dtype.startswith(("tf32", "float8"))
    return TF32_TOLERANCE if is_short else SUM_TOLERANCE


def _sums(kernel: Kernel, arrays: Constants, power: int = 1) -> np.ndarray:
    """Over the batch, m and n axes, in float64, which holds any sum of narrow integers exactly."""
    assert kernel.mapping
    roles, instruction = kernel.mapping.roles, kernel.mapping.instruction

    def matrix(value: Expr, name: str, rows: tuple[Axis, ...]) -> np.ndarray:
        values = evaluate(value, roles.batch + rows + roles.k, arrays)
        if isinstance(kernel.mapping, InBlocks):
            values = kernel.mapping.rounded(values) if name == "a" else values
        elif instruction and (dtype := getattr(instruction, name).dtype) in ("float16", "bfloat16"):
            values = values.astype(dtype)
        shape = [extent_of(x) for x in (roles.batch, rows, roles.k)]
        exact = "int64" if values.dtype.kind in "iu" and values.itemsize > 4 else "float64"
        return values.astype(exact).reshape(shape) ** power

    a, b = operands(kernel.stages[0])
    right, extents = matrix(b, "b", roles.n).mT, [x.extent for x in roles.batch + roles.m + roles.n]
    if not roles.m:
        return (matrix(a, "a", ()) @ right).reshape(extents)
    first, *rest = roles.m
    step = max(1, PIECE // extent_of([*roles.batch, *rest, *roles.k]))
    pieces = []
    for start in range(0, first.extent, step):
        part = Axis.new("part", min(step, first.extent - start))
        pieces.append(
            matrix(substitute(a, {first.var: part.var + start}), "a", (part, *rest)) @ right
        )
    return np.concatenate(pieces, axis=1).reshape(extents)
