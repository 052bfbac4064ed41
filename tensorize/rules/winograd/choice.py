"""Which convolutions gain from Winograd's form, and with how many results to a tile."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.evaluate import evaluate_matrix
from tensorize.graph.ir import Constants, Graph, Stage
from tensorize.graph.mapping import Mapping, Roles
from tensorize.graph.policy import PRECISIONS
from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.operands import InVector
from tensorize.rules.contraction import operands
from tensorize.rules.long_sums import LONGEST_CHAIN
from tensorize.rules.winograd.floor import Floor
from tensorize.rules.winograd.toom_cook import MOST_POINTS
from tensorize.sizes import Extent, is_fixed, typical
from tensorize.support.integers import ceil_div
from tensorize.tir.dtypes import exact_type
from tensorize.tir.expressions import (
    COMPARISONS,
    Axis,
    Expr,
    Var,
    children,
    dtype_of,
    extent_of,
    is_float,
    linear_form,
    sizes_in,
    vars_in,
)

# Costs are in the time of one instruction, fitted on Zen 4. These are for one vector at one point.
TO_POINTS, FROM_POINTS = 6, 6
LAUNCH = 4000
# The guard's sums over one pixel's channels, and what each vector of them adds.
GUARD_PIXEL, GUARD_VECTOR = 24, 4
# What memory delivers in the time of one multiply-accumulate, with all cores at work.
BYTES_PER_MAC = 0.2
# The estimates are rough, and the form as written is more accurate and has smaller weights.
LEAST_GAIN = 1.3
# Between these, `tune` times both forms.
DOUBTFUL_GAINS = 0.6, 2.5
# In 16 bits these make the error under twice that of the sum as written. Six would make it ten.
MOST_NARROW_POINTS = 4
# Beyond these, transformed weights could overflow or lose their digits.
SMALLEST_SCALE, LARGEST_SCALE = 1e-30, 1e30


@dataclass(frozen=True, eq=False)
class Slide:
    """A dimension along which the data is read at `stride * position + tap`.

    With a stride, every so-many taps make a phase: a dense filter over data of its own. Phases
    count as further channels. With one result to a tile nothing is transformed, and each tap is
    a phase.
    """

    position: Axis
    tap: Axis
    stride: int
    # The results in a tile.
    outputs: int = 1
    most_points: int = MOST_POINTS

    @property
    def phases(self) -> int:
        return self.tap.extent if self.outputs == 1 else self.stride

    @property
    def taps(self) -> int:
        """Of the longest phase."""
        return ceil_div(self.tap.extent, self.phases)

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def long_phases(self) -> int:
        """The others lack the last tap, which is the filter's value at the last point."""
        return self.tap.extent - (self.taps - 1) * self.phases

    @property
    def products(self) -> int:
        """For one tile: its pairs of a point and a phase."""
        return (self.points - 1) * self.phases + self.long_phases

    @property
    def tiles(self) -> Extent:
        return ceil_div(self.position.extent, self.outputs)

    @property
    def reach(self) -> Extent:
        """The length of the data that all the windows read."""
        return (self.position.extent - 1) * self.stride + self.tap.extent

    @property
    def choices(self) -> list[int]:
        most = self.most_points + 1 - ceil_div(self.tap.extent, self.stride)
        return [1, *range(2, min(most, typical(self.position.extent)) + 1)]


@dataclass(frozen=True, eq=False)
class Convolution:
    """A contraction whose A slides along one or two dimensions, cut into tiles of results."""

    roles: Roles
    lanes: int
    # Where it lacks one, that has extents of 1.
    y: Slide
    x: Slide
    # The channels that one instruction takes. Several are of 16 bits each.
    depth: int = 1

    @staticmethod
    def of(data: Expr, roles: Roles, step: Shape) -> Convolution:
        """With the tile that is estimated to be fastest."""
        absent = (Slide(Axis.new("position", 1), Axis.new("tap", 1), 1) for _ in "yx")
        *_, y, x = *absent, *_slides(data, roles)
        if step.k > 1:
            y, x = (replace(slide, most_points=MOST_NARROW_POINTS) for slide in (y, x))
        whole = Convolution(roles, step.n, y, x, step.k)
        tiled = itertools.starmap(whole.with_tile, itertools.product(y.choices, x.choices))
        return min(tiled, key=lambda option: option.cost)

    def with_tile(self, down: int, across: int) -> Convolution:
        return replace(self, y=replace(self.y, outputs=down), x=replace(self.x, outputs=across))

    def filters(self, weights: Expr, constants: Constants) -> np.ndarray:
        """As [tap, channel, filter]."""
        classes = [self.y.tap, self.x.tap], self.channels, self.roles.n
        return evaluate_matrix(weights, classes, constants)

    @property
    def images(self) -> list[Axis]:
        """The axes of m along which nothing slides."""
        return [axis for axis in self.roles.m if axis not in (self.y.position, self.x.position)]

    @property
    def channels(self) -> list[Axis]:
        return [axis for axis in self.roles.k if axis not in (self.y.tap, self.x.tap)]

    @property
    def tiles(self) -> Extent:
        return extent_of(self.images) * self.y.tiles * self.x.tiles

    @property
    def points(self) -> int:
        return self.y.points * self.x.points

    @property
    def vectors(self) -> int:
        """Of filters."""
        return ceil_div(self.roles.shape.n, self.lanes)

    @property
    def steps(self) -> int:
        """The instructions for one tile and one vector of filters."""
        return self.y.products * self.x.products * extent_of(self.channels) // self.depth

    @property
    def to_points(self) -> float:
        """The cost of transforming the data."""
        run = max((axis.extent for axis in self.channels), default=1)
        read = extent_of(self.channels) // run * ceil_div(run, self.lanes)
        phases = self.y.phases * self.x.phases
        return float(TO_POINTS * typical(self.tiles) * self.points * read * phases)

    @property
    def from_points(self) -> float:
        return float(FROM_POINTS * typical(self.tiles) * self.points * self.vectors)

    @property
    def guarding(self) -> float:
        pixels = typical(extent_of(self.images) * self.y.reach * self.x.reach)
        vectors = ceil_div(extent_of(self.channels), self.lanes)
        return float(pixels * (GUARD_PIXEL + GUARD_VECTOR * vectors))

    @property
    def cost(self) -> float:
        return self._streaming(self.tiles, self.steps) + self.to_points + self.from_points + LAUNCH

    @property
    def cost_as_written(self) -> float:
        return self._streaming(self.roles.shape.m, self.roles.shape.k // self.depth)

    def _streaming(self, rows: Extent, steps: int) -> float:
        """A vector of weights is fetched once, and used for each row."""
        return float(steps * self.vectors * overlapped(typical(rows), 4 / BYTES_PER_MAC))


def overlapped(multiplying: float, fetching: float) -> float:
    """The longer of the two, and somewhat more where they are alike."""
    return float((multiplying**3 + fetching**3) ** (1 / 3))


@dataclass(frozen=True, eq=False)
class Winograd(Mapping):
    """The instruction multiplies transformed tiles. The roles are those of the sum as written."""

    convolution: Convolution = field(kw_only=True)

    @property
    def issued_macs(self) -> int:
        tiled = self.convolution
        return tiled.tiles * tiled.steps * tiled.depth * tiled.vectors * tiled.lanes

    @property
    def filled(self) -> float:
        """The share of the tiles' results that exist."""
        tiled, (m, n, _) = self.convolution, self.roles.shape
        made = tiled.tiles * tiled.y.outputs * tiled.x.outputs * tiled.vectors * tiled.lanes
        return typical(m) * n / max(typical(made), 1)


def choose_winograd(graph: Graph) -> None:
    def chosen(stage: Stage) -> Stage:
        if not (stage.origin and stage.mapping):
            return stage
        if stage.origin.rewrite == "banded" or graph.policy.exempts(*stage.names):
            return stage
        mapping = _mapped(stage, stage.mapping, graph, PRECISIONS[graph.policy.precision])
        return stage.remapped(mapping) if mapping else stage

    graph.rewrite(chosen)


def _mapped(stage: Stage, mapping: Mapping, graph: Graph, lowered: str | None) -> Winograd | None:
    (data, weights), roles, record = operands(stage), mapping.roles, mapping.instruction
    if record is None or not _fits(record, lowered) or roles.batch or len(roles.k) < 2:
        return None
    if not is_fixed(*roles.shape[1:]) or not is_float(exact_type(data)) or not typical(roles.macs):
        return None
    if not graph.is_constant(weights) or sizes_in(weights):
        return None
    tiled = Convolution.of(data, roles, record.shape)
    channels = extent_of(tiled.channels)
    if channels % tiled.depth or channels > LONGEST_CHAIN:
        return None
    gain = tiled.cost_as_written / (tiled.cost + tiled.guarding)
    options = ["winograd", "direct"][:: 1 if gain >= LEAST_GAIN else -1]
    is_in_doubt = DOUBTFUL_GAINS[0] < gain < DOUBTFUL_GAINS[1] and tiled.points > 1
    about = f"{record.name} stride={tiled.y.stride},{tiled.x.stride}"
    options = options[: 1 + is_in_doubt]
    if graph.choices.pick("algorithm", about, stage.all_axes, options, [stage.source]) == "direct":
        return None
    values = tiled.filters(weights, graph.constants)
    # Whole weights count things, as they do for a mask, and such sums are expected to be exact.
    are_whole = (values == values.round()).all()
    if are_whole or not SMALLEST_SCALE < np.abs(values).max() < LARGEST_SCALE:
        return None
    is_sound = Floor.of(values).is_usually_met
    return Winograd(roles, record, convolution=tiled) if is_sound else None


def _fits(record: Instruction, lowered: str | None) -> bool:
    """Transformed values are rounded to the instruction's type, which the user must allow."""
    if not all(isinstance(x, InVector) for x in (record.a, record.b, record.c)):
        return False
    types = {record.a.staged_dtype, record.b.staged_dtype}
    return record.c.dtype == "float32" and (
        types == {"float32"} or types == {lowered} == {"bfloat16"}
    )


def _slides(data: Expr, roles: Roles) -> Iterator[Slide]:
    free = list(roles.k)
    for position in (axis for axis in roles.m if typical(axis.extent) > 1):
        for tap in free:
            if stride := _stride(data, position, tap):
                free.remove(tap)
                yield Slide(position, tap, stride)
                break


def _stride(data: Expr, position: Axis, tap: Axis) -> int | None:
    """The stride, if windows overlap and the data depends on both axes through one place alone."""
    steps = []
    for place in _places(data, {position.var, tap.var}):
        if place is None or (form := linear_form(place, [position, tap])) is None:
            return None
        steps.append(form[0])
    strides = (n for n in range(1, tap.extent) if all(a == n * b for a, b in steps))
    return next(strides, None) if any(b != 0 for _, b in steps) else None


def _places(value: Expr, axes: set[Var]) -> Iterator[Expr | None]:
    """The indices and the bounds that use the axes, and None for any other use."""
    if not vars_in(value) & axes:
        return
    if isinstance(value, TensorLoad):
        yield from value.indices
    elif isinstance(value, COMPARISONS) and dtype_of(value.a) == "int64":
        yield value.a - value.b
    elif isinstance(value, tirx.Var):
        yield None
    else:
        for part in children(value):
            yield from _places(part, axes)
