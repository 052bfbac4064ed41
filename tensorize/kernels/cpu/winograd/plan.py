"""A configuration of the Winograd kernel, and where it keeps its data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from tvm import tirx

from tensorize.kernels.code import Writer
from tensorize.kernels.cpu.problem import Problem
from tensorize.rules.winograd.choice import Convolution, Slide
from tensorize.sizes import Extent, is_fixed
from tensorize.support.integers import ALIGNMENT, ceil_div
from tensorize.tir.expressions import Axis, Expr, Var, extent_of, index, unravel, vars_in

LINE = ALIGNMENT // 4
Position = TypeVar("Position", int, Expr)


def _odd_lines(elements: int) -> int:
    """Runs that are an odd number of cache lines apart fall in different sets."""
    return (ceil_div(elements, LINE) // 2 * 2 + 1) * LINE


def phases_at(slide: Slide, point: Expr) -> Expr:
    if slide.long_phases == slide.phases:
        return index(slide.phases)
    return tirx.Select(point < slide.points - 1, index(slide.phases), index(slide.long_phases))


@dataclass(frozen=True)
class Plan:
    """At each point there is one matrix product, with a row for each tile of the image."""

    problem: Problem
    convolution: Convolution
    # The accumulators, in instructions.
    rows: int
    columns: int
    # A block has so many groups of `rows` rows, and one of so many shares of the columns.
    block_groups: int
    column_blocks: int
    # Between so many tasks the column blocks are shared out. Each transforms the data for itself,
    # which takes less time than fetching it from another core.
    column_tasks: int
    prefetch: int

    @property
    def groups(self) -> Extent:
        return ceil_div(self.convolution.tiles, self.rows)

    @property
    def row_blocks(self) -> Extent:
        return ceil_div(self.groups, self.block_groups)

    @property
    def block_rows(self) -> int:
        return self.block_groups * self.rows

    @property
    def width(self) -> int:
        """Of a panel of weights."""
        return self.columns * self.convolution.lanes

    @property
    def panels(self) -> int:
        return ceil_div(self.convolution.vectors, self.columns)

    @property
    def block_panels(self) -> int:
        return ceil_div(self.panels, self.column_blocks)

    @property
    def tasks(self) -> Extent:
        return self.row_blocks * self.column_tasks

    @cached_property
    def channels(self) -> int:
        """In words of 32 bits, as are all the lengths below."""
        return int(extent_of(self.convolution.channels)) // self.convolution.depth

    @property
    def dtype(self) -> str:
        """Of the transformed data and weights."""
        assert self.problem.instruction is not None
        return self.problem.instruction.a.dtype

    @property
    def longest_k(self) -> int:
        return self.convolution.y.phases * self.convolution.x.phases * self.channels

    # A block's transformed data is [point, row, phase, channel], and its sums [point, row, column].

    @property
    def data_row(self) -> int:
        return _odd_lines(self.longest_k)

    @property
    def data_point(self) -> int:
        return _odd_lines(self.block_rows * self.data_row)

    @property
    def data_block(self) -> int:
        return self.convolution.points * self.data_point

    @property
    def sums_row(self) -> int:
        return self.block_panels * self.width

    @property
    def sums_point(self) -> int:
        return _odd_lines(self.block_rows * self.sums_row)

    @property
    def sums_block(self) -> int:
        return self.convolution.points * self.sums_point

    def first_panel(self, column_block: Position) -> Position:
        return column_block * self.panels // self.column_blocks

    def corner(self, writer: Writer, tile: Expr) -> dict[Var, Expr]:
        """The axes of m at a tile's first result."""
        tiled = self.convolution
        slides = tiled.y, tiled.x
        point = unravel(tile, [*tiled.images, *(Axis(x.position.var, x.tiles) for x in slides)])
        if not is_fixed(tiled.tiles):  # or every address would repeat the divisions
            point = {
                var: writer.own_size(at, "tile") if vars_in(at) else at for var, at in point.items()
            }
        return point | {x.position.var: point[x.position.var] * x.outputs for x in slides}
