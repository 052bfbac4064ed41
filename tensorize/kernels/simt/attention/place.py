"""Which queries and keys a block takes."""

from __future__ import annotations

from tvm import tirx

from tensorize.kernels.simt.attention.softmax import OnlineSoftmax
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.kernels.simt.program import Program
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Expr, index


class Place:
    def __init__(self, program: Program, tiling: AttentionTiling) -> None:
        self.program, self.tiling, self.problem = program, tiling, tiling.problem
        row_block, rest = program.block % tiling.row_blocks, program.block // tiling.row_blocks
        if self.problem.attention.causal:  # the blocks with the most keys start first
            row_block = index(tiling.row_blocks - 1) - row_block
        self.batch = program.simplified(rest // tiling.slices)
        self.first_column = program.simplified(rest % tiling.slices * tiling.columns)
        self.first_row = program.simplified(row_block * tiling.rows)

    def _keys_in_sight(self, row: Expr) -> Expr:
        causal = self.problem.attention.causal
        assert causal is not None
        return row // self.problem.members + causal.offset + 1

    @property
    def tiles_in_sight(self) -> Expr:
        tiling = self.tiling
        if not self.problem.attention.causal:
            return index(tiling.tiles)
        keys = tirx.Max(self._keys_in_sight(self.first_row + (tiling.rows - 1)), index(0))
        tiles = tirx.Min((keys + (tiling.keys - 1)) // tiling.keys, index(tiling.tiles))
        return self.program.simplified(tiles)

    @property
    def own_part(self) -> tuple[Expr, Expr]:
        """The first of its tiles and their count, where blocks share the keys."""
        tiles, parts = self.tiling.tiles, self.problem.parts
        each = index(ceil_div(tiles, parts))
        start = tirx.Min(self.batch % parts * each, index(tiles))
        return self.program.simplified(start), self.program.simplified(
            tirx.Min(each, tiles - start)
        )

    def score(self, softmax: OnlineSoftmax, warp_row: Expr, tile: Expr) -> None:
        """Only the tiles on the diagonal or the edge test each key."""
        problem, first_key = self.problem, tile * self.tiling.keys
        is_ragged, product = bool(problem.key.extent % self.tiling.keys), problem.attention.product
        is_open, end = tirx.const(True, "bool"), first_key + self.tiling.keys
        if is_ragged:
            is_open &= end <= problem.key.extent
        if problem.attention.causal:
            is_open &= end <= self._keys_in_sight(self.first_row)
        elif is_ragged and not (problem.score_reads or problem.score.same_as(product)):
            is_open = tirx.const(False, "bool")  # the test is cheap beside such a score
        corner = self.batch, self.first_row + warp_row, first_key
        for side in self.program.either(is_open):
            value = problem.open_score if side else problem.score
            softmax.score(value, corner, is_ragged and not side)
