"""Rough cycles, of one core or one GPU processor, for a filter with and without a band."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass
from operator import mul

from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph
from tensorize.intrin.instruction import Unit
from tensorize.intrin.lanes import InWarp
from tensorize.rules.chip import Chip
from tensorize.rules.filters.bands import Band
from tensorize.rules.filters.windows import Window
from tensorize.tir.dtypes import exact_type
from tensorize.tir.expressions import (
    COMPARISONS,
    Axis,
    collect,
    extent_of,
    is_float,
    loads_in,
    shape_of,
    size_of,
    uncast,
    vars_in,
)

MATRIX_MACS_PER_CYCLE = 512
# A convolution's result is channels-last, and an axis this long may be its channels.
FEWEST_CHANNELS = 8
# Vectors' worth of work to add up a vector's lanes.
LANE_SUM = 2
# Of 32 bits, in a core's own cache.
CACHED_ELEMENTS = 1 << 18


@dataclass
class Work:
    """Amounts of each kind of work, or else the cycles that one of each takes."""

    # A vector of taps in plain loops: dense, tested against the border, or read with a stride.
    taps: float = 0
    bordered_taps: float = 0
    strided_taps: float = 0
    # An instruction of the tile, or a cycle's share of a larger one.
    steps: float = 0
    # A vector that is staged for the tile, and one that is tested against the border besides.
    staged: float = 0
    bordered: float = 0
    # A vector that is written to a whole tensor and read back, and one that leaves the cache too.
    passed: float = 0
    spilled: float = 0
    # An element that is moved alone.
    gathered: float = 0
    launches: float = 0

    def cycles(self, rates: Work) -> float:
        return sum(map(mul, astuple(self), astuple(rates)))


# Fitted to times on one core of Zen 4; docs/performance.md shows how well they choose.
CPU = Work(
    taps=2,
    bordered_taps=3,
    strided_taps=6,
    steps=1.15,
    staged=2.5,
    bordered=8,
    passed=6,
    spilled=12,
    gathered=1.4,
    launches=500,
)
# From the loads that each form issues and the bytes that it moves; a launch idles every
# processor for about 2 microseconds. Not measured.
SIMT = Work(
    taps=2,
    bordered_taps=1,
    strided_taps=3,
    steps=1,
    staged=4,
    bordered=1,
    passed=24,
    gathered=0.5,
    launches=300_000,
)


class Costs:
    """How a window's data lies in memory, and the estimates that follow."""

    def __init__(
        self, window: Window, others: tuple[Window, ...], graph: Graph, chip: Chip
    ) -> None:
        self.window, self.others = window, others
        stage, records = window.stage, chip.instructions
        self.is_simt = any(isinstance(record.c, InWarp) for record in records)
        widths = (record.shape.n for record in records if record.unit is Unit.VECTOR)
        self.rates, self.lanes = (SIMT, 32) if self.is_simt else (CPU, max(widths, default=4))

        reads = [x for x in loads_in(window.data) if window.place in vars_in(x)]
        read = max(reads, key=lambda x: size_of(x.source))
        long = [at for at, n in zip(read.indices, shape_of(read.source), strict=True) if n > 1]
        is_given = read.source in graph.constants or read.source in {*graph.inputs.values()}
        channels = (x for x in stage.all_axes if any(at.same_as(x.var) for at in long[:-2]))
        self.is_channels_last = not is_given and any(x.extent >= FEWEST_CHANNELS for x in channels)
        # The window that slides along the data's rows, and the result's axis that runs along them.
        last = vars_in(long[-1:])
        sliding = (x for x in (window, *others) if {x.place, x.position.var} & last)
        self.along_rows = next(sliding, None)
        own = last - vars_in(window.weights)
        self.row: Axis | None = next((x for x in stage.axes if x.var in own), None)

        tested = vars_in(collect(window.data, COMPARISONS))
        self.has_border = bool(tested & last) and not self.is_channels_last
        self.is_bare = isinstance(uncast(window.data), TensorLoad)
        self.is_constant = graph.is_constant(window.weights)
        self.is_repaired = is_float(exact_type(window.data))
        whole = vars_in(window.data) - {x.var for y in others for x in (y.position, y.tap)}
        reach = math.prod(len(x.reach) for x in (window, *others))
        self.data_size = reach * extent_of(x for x in stage.all_axes if x.var in whole)

    @property
    def plain(self) -> float:
        points, sliding = self.window.stage.points, self.along_rows
        vectors = points / self.lanes
        work = Work(bordered_taps=vectors * self.has_border)
        if not sliding or self.is_channels_last or (_is_dense(sliding) and not sliding.filters):
            work.taps = vectors
        elif self.is_simt:
            work.strided_taps = vectors / extent_of(sliding.filters)
        elif sliding.advance is None:
            work.gathered = points
        elif sliding.tap.extent < 2 * self.lanes or sliding.filters:
            work.strided_taps = vectors
        else:  # the vectors run along the taps
            work.taps = vectors + points / sliding.tap.extent * LANE_SUM
        return work.cycles(self.rates)

    def banded(self, band: Band) -> float:
        window, mapping = self.window, band.mapping
        rate = min(MATRIX_MACS_PER_CYCLE, math.prod(band.instruction.shape))
        work = Work(steps=mapping.issued_macs / rate, staged=band.elements / self.lanes)
        self._add_reading(band, work)
        results = mapping.roles.macs // mapping.roles.shape.k
        lanes_axis = window.position if band.data_is_a else self.row
        last_axis = [x for x in window.stage.axes if x not in window.filters][-1]
        if lanes_axis is not last_axis or self.is_channels_last:
            work.gathered += results
        if self.is_repaired or window.position.extent % band.block:
            self._add_pass(results, work)
        if not self.is_constant:
            work.gathered += extent_of(band.band_axes)
            work.launches += 1
        return work.cycles(self.rates)

    def _add_pass(self, elements: int, work: Work) -> None:
        work.passed += elements / self.lanes
        work.spilled += elements / self.lanes * (elements > CACHED_ELEMENTS)
        work.launches += 1

    def _add_reading(self, band: Band, work: Work) -> None:
        """A is staged in runs along k, and B in runs along n."""
        window, roles, lanes = self.window, band.mapping.roles, self.lanes
        staged = roles.macs // (roles.shape.n if band.data_is_a else roles.shape.m)
        if band.data_is_a:
            run, lies_right, has_runs = band.axes[2].extent, self.along_rows is window, True
        else:
            run, lies_right = self.row.extent if self.row else 1, self.row is not None
            has_runs = lies_right and (self.along_rows is None or _is_dense(self.along_rows))
            has_runs &= self.is_simt or band.row is not None or run % lanes == 0
        lies_right &= not self.is_channels_last
        is_bare = self.is_bare and not (band.repeats and window.position.extent % band.block)
        has_border = self.has_border
        if band.copied_with is not None:
            self._add_pass(self.data_size, work)
            work.bordered += self.data_size / lanes
            work.gathered += 0 if lies_right else self.data_size
            is_bare, lies_right, has_border = True, True, False
        element_bytes, vectors = band.instruction.b.staged_bytes, staged / run * -(-run // lanes)
        if not (has_runs and lies_right):
            work.gathered += staged
        elif not (is_bare and band.row and element_bytes == 4):  # which is read where it lies
            work.staged += vectors * element_bytes / 4
            work.bordered += vectors * has_border


def _is_dense(window: Window) -> bool:
    return window.advance == 1 == window.period
