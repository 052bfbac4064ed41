"""Split a strided transposed convolution by phase, so that no stuffed zero is multiplied.

Its input is read only where `(y + r - pad) % stride == 0`. For each remainder of y, the taps r
that pass form an arithmetic progression, and those alone make an ordinary convolution.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from tvm import tirx

from tensorize.graph.ir import Combiner, Origin, Reduction, Stage
from tensorize.sizes import is_fixed
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Expr,
    Var,
    as_choice,
    collect,
    conjuncts,
    constant,
    dtype_of,
    extent_of,
    index,
    is_zero,
    linear_form,
    load,
    loads_in,
    new_buffer,
    shape_of,
    sizes_in,
    substitute,
    vars_in,
)


@dataclass(frozen=True, eq=False)
class _Stuffing:
    position: Axis
    tap: Axis | None
    stride: int
    # The taps that meet an input element, for each remainder of the position.
    taps: list[range]
    # How many elements the input has along this dimension, where that can be seen.
    input_extent: int | None

    def positions(self, phase: int) -> int:
        return len(range(phase, self.position.extent, self.stride))

    @property
    def useful_pairs(self) -> int:
        """Each input element meets each tap once at most; the rest is the border's padding."""
        width = self.tap.extent if self.tap else 1
        issued = sum(self.positions(phase) * len(taps) for phase, taps in enumerate(self.taps))
        return min(issued, (self.input_extent or issued) * width)


def split_by_phase(stage: Stage) -> list[Stage]:
    """One contraction for each phase, and a stage that interleaves them; or the stage itself."""
    assert stage.origin is not None
    term = stage.term
    stuffings: list[_Stuffing] = []
    for factor in (term.a, term.b):
        for guard in _guards(factor):
            found = _stuffing(guard, factor, stage)
            taken = {axis for other in stuffings for axis in (other.position, other.tap) if axis}
            if found and not taken & {found.position, found.tap}:
                stuffings.append(found)
    if not stuffings:
        return [stage]
    split = {axis for x in stuffings for axis in (x.position, x.tap)}
    others = extent_of([axis for axis in stage.all_axes if axis not in split])
    origin = replace(stage.origin, macs=others * math.prod(x.useful_pairs for x in stuffings))
    parts, total = [], constant(0, dtype_of(term))
    for phases in itertools.product(*(range(x.stride) for x in stuffings)):
        chosen = list(zip(stuffings, phases, strict=True))
        if all(x.positions(phase) and x.taps[phase] for x, phase in chosen):
            parts.append(_phase_stage(stage, chosen, origin))
            steps = {x.position: x.stride for x in stuffings}
            at = [axis.var // steps.get(axis, 1) for axis in stage.axes]
            here = tirx.all(*(tirx.EQ(x.position.var % x.stride, index(p)) for x, p in chosen))
            total = tirx.if_then_else(here, load(parts[-1].output, at), total)
    return [*parts, stage.with_total(total)]


def _guards(factor: Expr) -> list[Expr]:
    """The conditions without which a factor is zero."""
    if isinstance(factor, tirx.Cast):
        return _guards(factor.value)
    choice = as_choice(factor)
    return conjuncts(choice[0]) + _guards(choice[1]) if choice and is_zero(choice[2]) else []


def _stuffing(guard: Expr, factor: Expr, stage: Stage) -> _Stuffing | None:
    remainders = collect(guard, tirx.FloorMod)
    if not isinstance(guard, tirx.EQ) or len(remainders) != 1 or loads_in(guard):
        return None
    used, (remainder,) = vars_in(guard), remainders
    positions = [axis for axis in stage.axes if axis.var in used]
    taps = [axis for axis in stage.reduced if axis.var in used]
    outside = guard.b if guard.a.same_as(remainder) else guard.a
    periodic = isinstance(remainder.b, tirx.IntImm) and isinstance(outside, tirx.IntImm)
    if len(positions) != 1 or len(taps) > 1 or not periodic:
        return None
    if linear_form(remainder.a, positions + taps) is None:
        return None
    if not is_fixed(*(axis.extent for axis in positions + taps)) or sizes_in(guard):
        return None
    (position,), tap, bounds = positions, taps[0] if taps else None, Bounds()

    def passes(phase: int, step: int) -> bool:
        point = {position.var: phase} | ({tap.var: step} if tap else {})
        return not is_zero(bounds.analyzer.simplify(substitute(guard, point)))

    ranges = []
    for phase in range(int(remainder.b)):
        hits = [step for step in range(tap.extent if tap else 1) if passes(phase, step)]
        gap = hits[1] - hits[0] if len(hits) > 1 else 1
        ranges.append(range(hits[0], hits[-1] + 1, gap) if hits else range(0))
    extents = [
        extent
        for read in loads_in(factor)
        for at, extent in zip(read.indices, shape_of(read.source), strict=True)
        if position.var in vars_in(at) and is_fixed(extent)
    ]
    return _Stuffing(position, tap, int(remainder.b), ranges, max(extents, default=None))


def _phase_stage(stage: Stage, chosen: list[tuple[_Stuffing, int]], origin: Origin) -> Stage:
    counts: dict[Axis, range] = {}
    for stuffing, phase in chosen:
        counts[stuffing.position] = range(phase, stuffing.position.extent, stuffing.stride)
        if stuffing.tap:
            counts[stuffing.tap] = stuffing.taps[phase]
    axes = {
        old: Axis.new(old.name, len(counts[old]) if old in counts else old.extent)
        for old in stage.all_axes
    }
    steps = {old: new.var if new.extent != 1 else index(0) for old, new in axes.items()}
    values: dict[Var, Expr] = {old.var: step for old, step in steps.items()}
    values |= {old.var: steps[old] * span.step + span.start for old, span in counts.items()}

    def kept(among: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(axes[old] for old in among if axes[old].extent != 1)

    term = substitute(stage.term, values)
    total = tirx.Var("total", dtype_of(term))
    reduction = Reduction(Combiner.SUM, kept(stage.reduced), term, total, origin)
    output = new_buffer([axes[old].extent for old in stage.axes], dtype_of(term), "phase")
    indices = tuple(steps[old] for old in stage.axes)
    return Stage(output, indices, kept(stage.axes), total, stage.source, reduction).simplified()
