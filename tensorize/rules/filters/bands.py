"""Turn a filter into a matrix product, by laying its taps out as a banded matrix.

A block of neighbouring results reads one span of the data. With three taps and blocks of four:

    out[4b + 0]     w0 w1 w2  .  .  .     data[4b + 0]
    out[4b + 1]  =   . w0 w1 w2  .  .  @  data[4b + 1]
    out[4b + 2]      .  . w0 w1 w2  .         ...
    out[4b + 3]      .  .  . w0 w1 w2     data[4b + 5]

The band is the same for every block, so the blocks are the rows that share it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tvm import tirx

from tensorize.graph.evaluate import evaluate_stage
from tensorize.graph.fold import can_fold
from tensorize.graph.ir import Combiner, Graph, Reduction, Stage
from tensorize.graph.mapping import Mapping, Roles
from tensorize.intrin.instruction import Instruction
from tensorize.rules.filters.windows import Window, zero_outside
from tensorize.tir.dtypes import converted, exact_type
from tensorize.tir.expressions import (
    Axis,
    Expr,
    Var,
    cast,
    collect,
    constant,
    dtype_of,
    extent_of,
    index,
    is_float,
    load,
    loads_in,
    new_buffer,
    ravel,
    substitute,
    vars_in,
)

# In elements, so that each row of a copy starts on a whole vector.
COPY_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class Band:
    window: Window
    instruction: Instruction
    # Which operand the data is. The band is the other.
    data_is_a: bool
    # The positions in a block: a multiple of the period, where the window repeats.
    block: int
    # The span is rounded up to a multiple of this, so that it is read in whole vectors.
    alignment: int
    # The data's axis that alone makes the columns, so that they can be read where they lie.
    row: Axis | None
    # The windows in the data's other dimensions, if it is first copied whole: that pads it and
    # converts it once, and not for each span.
    copied_with: tuple[Window, ...] | None

    @property
    def repeats(self) -> bool:
        return self.window.advance is not None

    @cached_property
    def places(self) -> np.ndarray:
        """By block, position and tap. Where the window repeats, the first block stands for all."""
        window = self.window
        if window.advance is not None:
            cycles = np.arange(self.block // window.period) * window.advance
            return (cycles[:, None, None] + window.places).reshape(1, self.block, -1)
        ragged = [(0, -window.period % self.block), (0, 0)]
        return np.pad(window.places, ragged, "edge").reshape(-1, self.block, window.tap.extent)

    @cached_property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        """The block, the position in it, and the place in its span."""
        position, places = self.window.position, self.places
        span = int((places.max((1, 2)) - places.min((1, 2))).max()) + 1
        return (
            Axis.new(f"{position.name}_block", -(-position.extent // self.block)),
            Axis.new(position.name, self.block),
            Axis.new(f"{self.window.tap.name}_band", span + -span % self.alignment),
        )

    @cached_property
    def mapping(self) -> Mapping:
        window, (blocks, within, span) = self.window, self.axes
        in_data = vars_in(window.data) | {blocks.var}
        in_band = vars_in(window.weights) | {within.var}
        if self.row is not None:
            in_band |= in_data - {self.row.var}
        in_band |= set() if self.repeats else {blocks.var}
        reduced = [span if x is window.tap else x for x in window.stage.reduced]
        sides = (in_data, in_band) if self.data_is_a else (in_band, in_data)
        roles = Roles.of(_long(self._free_axes), _long(reduced), *sides)
        return Mapping(roles, self.instruction)

    @property
    def elements(self) -> int:
        """As the kernel holds it: once for each batch."""
        roles = self.mapping.roles
        return extent_of(roles.batch + roles.k + (roles.n if self.data_is_a else roles.m))

    @property
    def _free_axes(self) -> list[Axis]:
        stage, position = self.window.stage, self.window.position
        return [y for x in stage.axes for y in (self.axes[:2] if x is position else [x])]

    @cached_property
    def band_axes(self) -> list[Axis]:
        window, (blocks, within, span) = self.window, self.axes
        used = vars_in(window.weights) - {window.position.var, window.tap.var}
        others = [x for x in window.stage.all_axes if x.var in used]
        others += [] if self.repeats else [blocks]
        free = [x for x in others if x is blocks or x in window.stage.axes]
        batch = [x for x in free if x is blocks or x.var in vars_in(window.data)]
        rows = [within, *(x for x in free if x not in batch)]
        k = [*(x for x in others if x not in free), span]
        return _long(batch + (k + rows if self.data_is_a else rows + k))

    def stages(self, graph: Graph) -> list[Stage]:
        """What takes the place of the window's stage. One of them has an origin."""
        window, (blocks, within, _) = self.window, self.axes
        stage, roles = window.stage, self.mapping.roles
        assert stage.origin is not None
        starts = self._starts()
        band = self._band(starts, graph)
        if is_constant := can_fold(band, graph):
            graph.constants[band.output] = evaluate_stage(band, graph.constants)
        dtype = dtype_of(stage.term)
        copies, data = self._data(starts, graph)
        sides = data, cast(dtype, band.written)
        term = tirx.Mul(*(sides if self.data_is_a else sides[::-1]))
        origin = stage.origin
        if origin.macs is None:  # otherwise it is one phase of several, which share their origin
            origin = replace(origin, macs=stage.points, rewrite="banded")
        shape = [x.extent for x in stage.axes]
        shape[stage.axes.index(window.position)] = blocks.extent * self.block
        here = _at(blocks) * self.block + _at(within)
        total = tirx.Var("total", dtype)
        product = Stage(
            new_buffer(shape, dtype, "banded"),
            tuple(here if x is window.position else x.var for x in stage.axes),
            tuple(_long(self._free_axes)),
            total,
            stage.source,
            Reduction(Combiner.SUM, roles.k, term, total, origin),
        )
        result = _repaired(window, load(product.output, [x.var for x in stage.axes]))
        return [*([] if is_constant else [band]), *copies, product.simplified(), result]

    def _starts(self) -> np.ndarray:
        """The first place of each block's span. A table's spans stay within its places."""
        first = self.places.min((1, 2))
        if self.repeats:
            return first
        return np.minimum(first, max(first.min(), self.places.max() + 1 - self.axes[2].extent))

    def _data(self, starts: np.ndarray, graph: Graph) -> tuple[list[Stage], Expr]:
        window, (blocks, _, span) = self.window, self.axes
        if window.advance is None:
            start, reached = _looked_up(starts, [_at(blocks)], graph), starts
        else:
            step = self.block // window.period * window.advance
            start = _at(blocks) * step + int(starts[0])
            reached = starts[0] + np.array([0, step * (blocks.extent - 1)])
        reaches = {window.place: range(reached.min(), reached.max() + span.extent)}
        data, places = window.data, {window.place: start + _at(span)}
        for other in self.copied_with or ():
            data = other.through_place(data)
            reaches[other.place], places[other.place] = other.reach, other.formula
        if self.copied_with is None:
            return [], substitute(zero_outside(data, window.stage.all_axes, reaches), places)
        return self._copy(data, reaches, places)

    def _copy(
        self, data: Expr, reaches: dict[Var, range], places: dict[Var, Expr]
    ) -> tuple[list[Stage], Expr]:
        """The copy has one dimension, so that no later choice of layouts can reorder it."""
        window, stage = self.window, self.window.stage
        axes = {axis.var: axis for axis in stage.all_axes}
        used = collect([read.indices for read in loads_in(data)] + [data], tirx.Var)
        order = [var for var in dict.fromkeys(used) if var in axes or var in reaches]
        order.sort(key=lambda var: var.same_as(window.place) == self.data_is_a)
        if (reach := reaches.get(order[-1])) is not None:
            reaches[order[-1]] = range(reach.start, reach.stop + -len(reach) % COPY_ALIGNMENT)
        axes |= {var: Axis.new("place", len(reach)) for var, reach in reaches.items()}
        offsets = {var: _at(axes[var]) + int(reach.start) for var, reach in reaches.items()}
        value = substitute(zero_outside(data, stage.all_axes, reaches), offsets)
        value, shape = converted(value, exact_type(data)), [axes[var].extent for var in order]
        output = new_buffer([math.prod(shape)], dtype_of(value), "padded")
        written = ravel([_at(axes[var]) for var in order], shape)
        copy = Stage(
            output, (written,), tuple(_long([axes[x] for x in order])), value, stage.source
        )
        read = [places[var] - int(reaches[var].start) if var in places else var for var in order]
        return [copy.simplified()], cast(dtype_of(data), load(output, [ravel(read, shape)]))

    def _band(self, starts: np.ndarray, graph: Graph) -> Stage:
        window, (blocks, within, span) = self.window, self.axes
        at = [index(0) if self.repeats else _at(blocks), _at(within), _at(span)]
        position = tirx.min(at[0] * self.block + at[1], window.position.extent - 1)
        if self.repeats:
            position = at[1] % window.period
        # Several taps on one place add up, in the type of the sum.
        is_single = window.most_taps_on_a_place == 1
        dtype = exact_type(window.weights) if is_single else dtype_of(window.weights)
        layers = []
        for table in _taps_by_place(self.places - starts[:, None, None], span.extent):
            tap = _looked_up(table, at, graph)
            point = {window.position.var: position, window.tap.var: tirx.max(tap, index(0))}
            zero = constant(0, dtype_of(window.weights))
            layers.append(tirx.if_then_else(tap >= 0, substitute(window.weights, point), zero))
        value = converted(functools.reduce(tirx.Add, layers), dtype)
        return Stage.of(value, self.band_axes, "band", window.stage.source).simplified()


def _long(axes: list[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.extent > 1]


def _at(axis: Axis) -> Expr:
    return axis.var if axis.extent > 1 else index(0)


def _looked_up(table: np.ndarray, at: list[Expr], graph: Graph) -> Expr:
    if table.size == 1:
        return index(int(table.item()))
    buffer = new_buffer(table.shape, "int32", "table")
    graph.constants[buffer] = table.astype("int32")
    return cast("int64", load(buffer, at))


def _taps_by_place(places: np.ndarray, span: int) -> list[np.ndarray]:
    """Tables of the tap that falls on each place, or -1: as many as taps share a place."""
    tables, waiting = [], np.ones(places.shape, bool)
    while waiting.any():
        block, position, tap = np.nonzero(waiting)
        table = np.full((*places.shape[:2], span), -1)
        table[block, position, places[waiting]] = tap
        waiting[waiting] = table[block, position, places[waiting]] != tap
        tables.append(table)
    return tables


def _repaired(window: Window, banded: Expr) -> Stage:
    """The stage's result, from the banded product wherever that is right.

    One of the band's zeros times an infinity or a NaN is a NaN, in a result whose own taps may
    never meet that element. Nothing else can differ, so each NaN is summed again as written.
    """
    stage, is_spoilt = window.stage, tirx.isnan(banded)
    if not is_float(exact_type(window.data)):
        return stage.with_total(banded)
    repaired = stage.with_total(tirx.Select(is_spoilt, stage.total, banded))
    return repaired.with_reduction(origin=None, only_if=is_spoilt)
