"""Which filters a band suits, and the bands to choose from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from tensorize.graph.ir import Graph, Stage
from tensorize.intrin.instruction import Instruction
from tensorize.rules.chip import Chip
from tensorize.rules.filters.bands import Band
from tensorize.rules.filters.costs import Costs
from tensorize.rules.filters.windows import Window, windows_in
from tensorize.tir.dtypes import exact_type
from tensorize.tir.expressions import Expr, dtype_of, extent_of, loads_in, vars_in

# More filters than this fill a tile's columns by themselves.
MOST_FILTERS = 4
# A band's width, where it is B and where it is A.
COLUMNS, ROWS = (8, 16, 32), (4, 8, 16, 32)
# Rows of the data that are this long fill a processor's tiles by themselves.
LONG_ROW = 48
VECTOR_BYTES = 16
LARGEST_BAND, MOST_TAPS_ON_A_PLACE = 1 << 24, 64
# The estimates are rough, and plain code needs no further memory.
LEAST_GAIN = 1.2


class Filter:
    """A contraction that may slide a few filters, or one for each channel, over its data."""

    def __init__(self, stage: Stage, graph: Graph, chip: Chip) -> None:
        self.stage, self.graph, self.chip = stage, graph, chip

    @cached_property
    def _every_window(self) -> list[Window]:
        return list(windows_in(self.stage, self.graph.constants))

    @cached_property
    def windows(self) -> list[Window]:
        return list(filter(self._suits, self._every_window))

    @cached_property
    def _costs(self) -> dict[Window, Costs]:
        return {x: Costs(x, self._others(x), self.graph, self.chip) for x in self.windows}

    def _others(self, window: Window) -> tuple[Window, ...]:
        """Those that slide over the same data along other axes."""
        others, taken = [], {window.position, window.tap}
        for other in self._every_window:
            if other.weights.same_as(window.weights) and not taken & {other.position, other.tap}:
                others.append(other)
                taken |= {other.position, other.tap}
        return tuple(others)

    def _suits(self, window: Window) -> bool:
        stage, weights, filters = self.stage, window.weights, window.filters
        if self._is_batch(window):
            return False
        # The sum of several narrow weights would need a wider type than the instruction takes.
        is_wide = exact_type(weights) == dtype_of(weights)
        if window.most_taps_on_a_place > (MOST_TAPS_ON_A_PLACE if is_wide else 1):
            return False
        # Several filters are the phases of an upsampling: their results interleave.
        has_channels = 1 + len(self._others(window)) < len(stage.reduced)
        interleave = set(filters) <= set(stage.axes[stage.axes.index(window.position) :])
        return not filters or (
            extent_of(filters) <= MOST_FILTERS and interleave and not has_channels
        )

    def _is_batch(self, window: Window) -> bool:
        """Attention's heads lie side by side, and share neither places nor weights."""
        varying = [x for x in loads_in(window.weights) if x.source not in self.graph.constants]
        points = window.position.extent * window.tap.extent
        return window.position.var in vars_in(varying) and len(window.reach) >= points

    def bands(self, record: Instruction, a: Expr) -> Iterator[Band]:
        """Those for an instruction whose operand A is `a`."""
        for window, costs in self._costs.items():
            data_is_a = not window.weights.same_as(a)
            period = 1 if window.advance is None else window.period
            sizes = (n // extent_of(window.filters) for n in (COLUMNS if data_is_a else ROWS))
            blocks = {math.lcm(period, min(window.position.extent, max(2, n))) for n in sizes}
            alignment, row = record.shape.k if record.shape.m == 1 else 1, None
            if costs.is_simt:
                alignment = VECTOR_BYTES // record.a.staged_bytes if data_is_a else 1
            elif not data_is_a and costs.row and costs.row.extent >= LONG_ROW:
                row = costs.row
            for block, copied_with in itertools.product(sorted(blocks), (None, costs.others)):
                band = Band(window, record, data_is_a, block, alignment, row, copied_with)
                if band.elements <= LARGEST_BAND:
                    yield band

    def cycles(self, band: Band) -> float:
        return self._costs[band.window].banded(band)

    def pays(self, band: Band) -> bool:
        return self.cycles(band) * LEAST_GAIN < self._costs[band.window].plain
