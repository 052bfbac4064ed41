"""Find where a filter slides over its data: `weights[t] * data[place(position, t)]`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import Range, TensorLoad

from tensorize.graph.evaluate import evaluate
from tensorize.graph.ir import Constants, Stage
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Expr,
    Var,
    as_choice,
    children,
    collect,
    constant,
    dtype_of,
    index,
    is_index_condition,
    is_zero,
    linear_form,
    loads_in,
    rebuild,
    rewrite,
    shape_of,
    substitute,
    vars_in,
)

# Places are listed one by one, so these bound the time and the memory that matching takes.
LONGEST_PERIOD, MOST_TAPS, LARGEST_TABLE = 64, 1 << 14, 1 << 20

# The terms of an index, each with its whole factor.
Terms = list[tuple[Expr, int]]


@dataclass(frozen=True, eq=False)
class Window:
    stage: Stage
    position: Axis
    tap: Axis
    weights: Expr
    # The other operand, which depends on the position and the tap through `place` alone.
    data: Expr
    place: Var
    terms: Terms
    # The place for each tap of the first positions. Further positions repeat these places and
    # their weights, `advance` further on each time. Without it, all positions are listed.
    places: np.ndarray
    advance: int | None

    @property
    def period(self) -> int:
        return len(self.places)

    @cached_property
    def most_taps_on_a_place(self) -> int:
        """More than one where a table of places is clamped to the border."""
        ordered = np.sort(self.places, axis=1)
        firsts = np.flatnonzero(np.diff(ordered, prepend=ordered[:, :1] - 1))
        return int(np.diff(firsts, append=ordered.size).max())

    @cached_property
    def filters(self) -> list[Axis]:
        """The axes of the result that only the weights have."""
        own = vars_in(self.weights) - vars_in(self.data) - {self.position.var}
        return [axis for axis in self.stage.axes if axis.var in own]

    @property
    def formula(self) -> Expr:
        """The place, from the position and the tap."""
        return _sum(self.terms, index(0))

    @property
    def reach(self) -> range:
        """Holds every place that is read."""
        last = (-(-self.position.extent // self.period) - 1) * (self.advance or 0)
        return range(self.places.min() + min(last, 0), self.places.max() + max(last, 0) + 1)

    def through_place(self, value: Expr) -> Expr:
        return _through_place(value, {self.position.var, self.tap.var}, self.terms, self.place)


def zero_outside(data: Expr, axes: Sequence[Axis], reaches: Mapping[Var, range]) -> Expr:
    """The data at any such places. A band may reach further than any tap did, and reads 0 there."""
    bounds = Bounds(axes)
    for place, reach in reaches.items():
        bounds.analyzer.bind(place, Range(index(reach.start), index(reach.stop)))

    def guarded(read: Expr) -> Expr:
        tests = [
            test
            for at, extent in zip(read.indices, shape_of(read.source), strict=True)
            if vars_in(at) & reaches.keys() and not loads_in(at)
            for test in (at >= 0, at < extent)
        ]
        zero = constant(0, dtype_of(read))
        return tirx.if_then_else(tirx.all(*tests), read, zero) if tests else read

    return bounds.simplify(_one_guard(rewrite(data, TensorLoad, guarded)))


def _one_guard(value: Expr) -> Expr:
    """Zero padding within zero padding, as one choice that a kernel can test once for a row."""
    if isinstance(value, tirx.Cast):
        inner = _one_guard(value.value)
        if (choice := as_choice(inner)) and is_zero(choice[2]):
            zero = constant(0, dtype_of(value))
            return tirx.if_then_else(choice[0], rebuild(value, [choice[1]]), zero)
    elif (outer := as_choice(value)) and is_zero(outer[2]) and is_index_condition(outer[0]):
        choice = as_choice(_one_guard(outer[1]))
        if choice and is_zero(choice[2]) and is_index_condition(choice[0]):
            return tirx.if_then_else(tirx.And(outer[0], choice[0]), choice[1], outer[2])
    return value


def windows_in(stage: Stage, constants: Constants) -> Iterator[Window]:
    term = stage.term
    for weights, data in ((term.a, term.b), (term.b, term.a)):
        taps = [x for x in stage.reduced if x.var in vars_in(weights)]
        taps = [x for x in taps if x.extent <= MOST_TAPS]
        seen = set()
        for at in (at for read in loads_in(data) for at in read.indices):
            used = vars_in(at)
            pairs = [(x, y) for x in stage.axes for y in taps if {x.var, y.var} <= used]
            for pair in (pair for pair in pairs if pair not in seen):
                seen.add(pair)
                if window := _Finder(stage, *pair, constants).window(weights, data):
                    yield window


class _Finder:
    def __init__(self, stage: Stage, position: Axis, tap: Axis, constants: Constants) -> None:
        self.stage, self.position, self.tap, self.constants = stage, position, tap, constants
        self.pair = {position.var, tap.var}
        self.place = tirx.Var("place", "int64")

    def window(self, weights: Expr, data: Expr) -> Window | None:
        for terms in self._candidates(data):
            moved = _through_place(data, self.pair, terms, self.place)
            if vars_in(moved) & self.pair:
                continue
            if table := self._table(_sum(terms, index(0)), weights):
                axes = self.position, self.tap
                return Window(self.stage, *axes, weights, moved, self.place, terms, *table)
        return None

    def _candidates(self, data: Expr) -> Iterator[Terms]:
        """The parts of the indices that hold both axes. A table goes with its clamp."""
        indices = [at for read in loads_in(data) for at in read.indices]
        for at in (at for at in indices if self.pair <= vars_in(at)):
            sums = [] if loads_in(at) else collect(at, (tirx.Add, tirx.Sub))
            for part in (x for x in [*sums, at] if self.pair <= vars_in(x)):
                own = _own(_terms(part), self.pair)
                known = self.pair.union(
                    x.source for x in loads_in(part) if x.source in self.constants
                )
                if own and all(vars_in(atom) <= known for atom, _ in own):
                    common = math.gcd(*(factor for _, factor in own))
                    yield [(atom, factor // common) for atom, factor in own]

    def _table(self, place: Expr, weights: Expr) -> tuple[np.ndarray, int | None] | None:
        position, tap = self.position, self.tap
        divisions = collect([place, weights], (tirx.FloorDiv, tirx.FloorMod))
        divisors = (x.b for x in divisions if position.var in vars_in(x.a))
        period = math.lcm(*(int(x) for x in divisors if isinstance(x, tirx.IntImm)))
        advance = self._advance(place, weights, period) if 0 < period <= LONGEST_PERIOD else None
        count = position.extent if advance is None else period
        if count * tap.extent > LARGEST_TABLE or count > position.extent:
            return None
        return evaluate(place, [Axis(position.var, count), tap], self.constants), advance

    def _advance(self, place: Expr, weights: Expr, period: int) -> int | None:
        cycle, phase = Axis.new("cycle", self.position.extent), Axis.new("phase", period)
        bounds = Bounds([*self.stage.all_axes, cycle, phase])
        split = {self.position.var: cycle.var * period + phase.var}
        if cycle.var in vars_in(bounds.simplify(substitute(weights, split))):
            return None
        form = linear_form(bounds.simplify_index(substitute(place, split)), [cycle])
        return form[0][0] if form else None


def _through_place(node: Expr, pair: set[Var], unit: Terms, place: Var) -> Expr:
    """With each multiple of the unit, whose terms are the pair's, put as one of the place."""
    if not vars_in(node) & pair:
        return node
    if isinstance(node, tirx.LT | tirx.LE | tirx.GT | tirx.GE) and dtype_of(node.a) == "int64":
        return type(node)(_through_place(tirx.Sub(node.a, node.b), pair, unit, place), index(0))
    if dtype_of(node) == "int64" and (times := _ratio(_own(_terms(node), pair), unit)):
        return _sum([x for x in _terms(node) if not vars_in(x[0]) & pair], place * times)
    return rebuild(node, [_through_place(part, pair, unit, place) for part in children(node)])


def _own(terms: Terms, pair: set[Var]) -> Terms:
    return [(atom, factor) for atom, factor in terms if factor and vars_in(atom) & pair]


def _sum(terms: Terms, start: Expr) -> Expr:
    return sum((atom * factor for atom, factor in terms), start)


def _terms(value: Expr, factor: int = 1) -> Terms:
    if isinstance(value, tirx.Add | tirx.Sub):
        sign = 1 if isinstance(value, tirx.Add) else -1
        return _terms(value.a, factor) + _terms(value.b, factor * sign)
    if isinstance(value, tirx.Mul):
        for a, b in ((value.a, value.b), (value.b, value.a)):
            if isinstance(b, tirx.IntImm):
                return _terms(a, factor * int(b))
    return [(value, factor)]


def _ratio(terms: Terms, unit: Terms) -> int:
    """How many times the unit the terms are, or 0."""
    pairs = [(n, m) for a, n in terms for b, m in unit if tvm_ffi.structural_equal(a, b)]
    if not len(pairs) == len(terms) == len(unit):
        return 0
    times = pairs[0][0] // pairs[0][1]
    return times if all(n == times * m for n, m in pairs) else 0
