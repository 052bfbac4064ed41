"""Recognise a window that slides over pixels whose channels lie side by side."""

from __future__ import annotations

from dataclasses import dataclass

from tensorize.graph.ir import Stage
from tensorize.kernels.strides import by_stride
from tensorize.rules.long_sums import SHORT_CHAIN, may_drift
from tensorize.sizes import is_fixed, largest, typical
from tensorize.tir.expressions import (
    Axis,
    extent_of,
    linear_form,
    loads_in,
    node_count,
    size_of,
    vars_in,
)

FEWEST_CHANNELS = 4
# A kernel writes the term out for each tap of a row.
MOST_TAPS, LONGEST_TERM = 16, 150


@dataclass(frozen=True, eq=False)
class Sliding:
    # Flattened.
    stage: Stage
    # The result's axis along a row, and the window's.
    column: Axis
    tap: Axis
    channel: Axis
    # Whether neighbouring windows share at least half of their columns.
    overlaps: bool

    @staticmethod
    def find(stage: Stage) -> Sliding | None:
        reduction = stage.reduction
        if not (reduction and reduction.axes and stage.axes[1:]) or reduction.only_if is not None:
            return None
        if may_drift(reduction, largest(extent_of(reduction.axes)), SHORT_CHAIN):
            return None
        reads = loads_in(reduction.term)
        if not reads or node_count(reduction.term) > LONGEST_TERM:
            return None
        data = max(reads, key=lambda x: (len(vars_in(x)), typical(size_of(x.source))))
        column, channel = by_stride(stage.axes, data.indices[0])[-2:]
        tap = by_stride(reduction.axes, data.indices[0])[-1]
        if not is_fixed(column.extent, tap.extent, channel.extent) or not column.extent:
            return None
        if not 0 < tap.extent <= MOST_TAPS or channel.extent < FEWEST_CHANNELS:
            return None
        forms = [linear_form(x.indices[0], [column, tap, channel]) for x in (data, *reads)]
        steps = [form[0] for form in forms if form and is_fixed(*form[0])]
        if len(steps) < len(forms) or any(along not in (0, 1) for *_, along in steps):
            return None
        # Both move from one pixel to another, and neither passes over the other's whole range.
        moved, tapped, along = map(abs, steps[0])
        slides = along == 1 and 0 < moved <= tapped * tap.extent and tapped < moved * column.extent
        overlaps = 2 * moved <= tapped * tap.extent
        return Sliding(stage, column, tap, channel, overlaps) if slides else None
