"""Where the tiled kernel's loops have got to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tensorize.kernels.code import Writer
from tensorize.kernels.cpu.tiling import Tiling
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.sizes import Extent, is_fixed, largest
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Expr, Var, index, unravel

START = index(0)


@dataclass(frozen=True)
class Place:
    tiling: Tiling
    batch: Expr
    # The task's share: the first and the end of its row tiles, and of its panels.
    row_tiles: tuple[Expr, Expr]
    panels: tuple[Expr, Expr]
    k_part: Expr
    # Each is 0 until its loop is entered.
    row_tile: Expr = START
    panel: Expr = START
    k_block: Expr = START
    # The extents of the current tile, which are smaller at the edges.
    rows: int = 0
    columns: Extent = 0
    # The rows of the tile that earlier pieces of it have taken (see `pieces`).
    skip: int | Expr = 0

    @property
    def steps(self) -> tuple[Expr, Expr]:
        """The first and the end of the current block's instructions along k."""
        size, total = self.tiling.block_steps, self.tiling.steps
        block = self.k_part * self.tiling.k_blocks + self.k_block
        end = (block + 1) * size
        return block * size, end if total % size == 0 else tirx.min(end, total)

    def row(self, i: int | Expr) -> Expr:
        return self.row_tile * self.tiling.tile_m + self.skip + i

    def point(self, i: int | Expr, j: int | Expr) -> dict[Var, Expr]:
        """The contraction's own axes at an element of the current tile."""
        tiling, roles = self.tiling, self.tiling.problem.roles
        return (
            unravel(self.batch, roles.batch)
            | unravel(self.row(i), roles.m)
            | unravel(self.panel * tiling.tile_n + j, roles.n)
        )


def edges(writer: Writer, tile: Expr, size: int, total: Extent) -> Iterator[tuple[Expr, Extent]]:
    """A tile's number and extent: one pass writes code for full tiles, one for that at the edge."""
    full, rest = divmod(total, size)
    inside = tile < full if full and rest else tirx.const(not rest, "bool")
    for is_full in writer.either(inside):
        yield (tile, size) if is_full else (index(full), rest)


def pieces(writer: CpuWriter, rows: Extent, step: int) -> Iterator[tuple[int | Expr, int]]:
    """The first row and the rows of each piece of a tile, where instructions have `step` rows.

    A tile's registers must be a number. Rows that vary are taken by their count's binary digits.
    """
    if is_fixed(rows):
        yield 0, rows
        return
    count = ceil_div(rows, step)
    for digit in reversed(range(largest(count).bit_length())):
        if (bit := count // (1 << digit) % 2) == 0:
            continue
        with writer.only_if(tirx.EQ(index(bit), index(1))):
            yield index(count // (2 << digit) * (2 << digit) * step), step << digit
