"""Split a strided transposed convolution by phase, so that no stuffed zero is multiplied.

Its input is read only where `(y + r - pad) % stride == 0`. For each remainder of y, the taps r
that pass form an arithmetic progression, and those alone make an ordinary convolution. Where
the stride divides the taps, all phases read the same windows, and are the filters of just one.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from tvm import tirx

from tensorize.graph.ir import Combiner, Origin, Reduction, Stage
from tensorize.sizes import Extent, is_fixed, typical
from tensorize.support.integers import ceil_div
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
    input_extent: Extent | None

    def positions(self, phase: int) -> Extent:
        return ceil_div(self.position.extent - phase, self.stride)

    @property
    def useful_pairs(self) -> Extent:
        """Each input element meets each tap once at most; the rest is the border's padding."""
        width = self.tap.extent if self.tap else 1
        issued = sum(self.positions(phase) * len(taps) for phase, taps in enumerate(self.taps))
        return min(issued, (self.input_extent or issued) * width, key=typical)

    @property
    def shift(self) -> int | None:
        """What to add to a position so that runs of `stride` share their windows, if they do."""
        width, stride = self.tap.extent if self.tap else 1, self.stride
        latest = list(range(stride - 1, width, stride))
        shifts = (-at % stride for at, taps in enumerate(self.taps) if list(taps) == latest)
        return None if width % stride else next(shifts, None)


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
    if joined := _as_one(stage, stuffings, origin):
        return joined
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
    if not is_fixed(*(axis.extent for axis in taps)) or sizes_in(guard):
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
        if position.var in vars_in(at)
    ]
    return _Stuffing(
        position, tap, int(remainder.b), ranges, max(extents, key=typical, default=None)
    )


def _as_one(stage: Stage, stuffings: list[_Stuffing], origin: Origin) -> list[Stage] | None:
    """The phases of each dimension become an axis that only the filter has."""
    axes = {old: Axis.new(old.name, old.extent) for old in stage.all_axes}
    values: dict[Var, Expr] = {old.var: new.var for old, new in axes.items()}
    places: dict[Axis, Expr] = {old: old.var for old in stage.axes}
    phases = []
    for x in stuffings:
        if x.tap is None or (shift := x.shift) is None:
            return None
        phases.append(phase := Axis.new("phase", x.stride))
        axes[x.position] = run = Axis.new(x.position.name, x.positions(-shift))
        axes[x.tap] = step = Axis.new(x.tap.name, x.tap.extent // x.stride)
        values[x.position.var] = _counter(run) * x.stride + phase.var - shift
        values[x.tap.var] = _counter(step) * x.stride + (x.stride - 1 - phase.var)
        places[x.position] = (x.position.var + shift) // x.stride
        places[phase] = (x.position.var + shift) % x.stride
    kept = [*(axes[old] for old in stage.axes), *phases]
    whole = _summing(stage, values, kept, [axes[old] for old in stage.reduced], origin)
    runs, within = {axes[x.position].var for x in stuffings}, {x.var for x in phases}
    used = map(vars_in, (whole.term.a, whole.term.b))
    weights, data = sorted(used, key=within.isdisjoint)
    if data & within or weights & runs:
        return None  # the positions that are added at the ends would read what no other does
    whole = replace(whole, axes=(*phases, *whole.axes[: -len(phases)]))
    return [whole, stage.with_total(load(whole.output, places.values()))]


def _phase_stage(stage: Stage, chosen: list[tuple[_Stuffing, int]], origin: Origin) -> Stage:
    # For each axis, the first value, the step and the count.
    spans = {old: (0, 1, old.extent) for old in stage.all_axes}
    for x, phase in chosen:
        spans[x.position] = phase, x.stride, x.positions(phase)
        if x.tap:
            spans[x.tap] = x.taps[phase].start, x.taps[phase].step, len(x.taps[phase])
    axes = {old: Axis.new(old.name, count) for old, (*_, count) in spans.items()}
    values = {old.var: _counter(axes[old]) * by + first for old, (first, by, _) in spans.items()}
    kept, reduced = ([axes[old] for old in among] for among in (stage.axes, stage.reduced))
    return _summing(stage, values, kept, reduced, origin)


def _counter(axis: Axis) -> Expr:
    return axis.var if axis.extent != 1 else index(0)


def _summing(
    stage: Stage, values: dict[Var, Expr], kept: list[Axis], reduced: list[Axis], origin: Origin
) -> Stage:
    """Its product over other axes, into a tensor with a dimension for each that is kept."""
    axes, summed = (tuple(x for x in among if x.extent != 1) for among in (kept, reduced))
    term = substitute(stage.term, values)
    total = tirx.Var("total", dtype_of(term))
    reduction = Reduction(Combiner.SUM, summed, term, total, origin)
    output = new_buffer([axis.extent for axis in kept], dtype_of(term), "phase")
    indices = tuple(map(_counter, kept))
    return Stage(output, indices, axes, total, stage.source, reduction).simplified()
