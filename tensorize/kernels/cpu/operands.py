"""Where the tile finds A and B, and the copying that puts them there."""

from __future__ import annotations

from functools import partial

from tvm import tirx

from tensorize.kernels.cpu.place import Place, edges
from tensorize.kernels.cpu.staging import Panel, pack_a, pack_b, stage_row
from tensorize.kernels.cpu.tiling import Staging, Tiling
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.kernel import Argument, Packer, Scratch
from tensorize.sizes import Extent, is_fixed
from tensorize.support.integers import ALIGNMENT
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    bytes_of,
    dtype_of,
    index,
    new_buffer,
    substitute,
    unravel,
)

# A buffer, and the first element of a region of it.
Corner = tuple[Buffer, list[Expr]]


class _Operand:
    # Its copy, once that is allocated.
    staged: Buffer

    def __init__(self, writer: CpuWriter, tiling: Tiling) -> None:
        self.writer, self.tiling, self.problem = writer, tiling, tiling.problem
        self.roles, self.step = self.problem.roles, self.problem.step


class OperandA(_Operand):
    def prepare(self, threads: object) -> dict[Buffer, Argument]:
        """Stage it ahead of all tasks, if it is staged so, and give the arguments that takes."""
        tiling, problem = self.tiling, self.problem
        if tiling.a_staging not in (Staging.CONSTANT, Staging.AHEAD):
            return {}
        shape = [problem.batches * tiling.a_rows, tiling.a_row_length]
        self.staged = new_buffer(shape, dtype_of(problem.a), "staged_a")
        if tiling.a_staging is Staging.CONSTANT:
            return {self.staged: Packer(bytes_of(self.staged), partial(pack_a, tiling))}
        with self.writer.loop(problem.batches * problem.m, threads, "row") as at:
            row = at // problem.m * tiling.a_rows + at % problem.m
            point = unravel(at, self.roles.batch + self.roles.m)
            stage_row(self.writer, problem, self.staged, row, point)
        return {self.staged: Scratch(bytes_of(self.staged))}

    def start_task(self, place: Place) -> None:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        if tiling.a_staging is not Staging.ON_THE_WAY:
            return
        shape = [tiling.task_row_tiles * tiling.tile_m, tiling.a_row_length]
        self.staged = writer.allocate(shape, dtype_of(problem.a), "staged_a", on_stack=False)
        first, end = (tile * tiling.tile_m for tile in place.row_tiles)
        with writer.span(first, tirx.min(end, index(problem.m)), problem.m, name="row") as row:
            point = unravel(place.batch, self.roles.batch) | unravel(row, self.roles.m)
            stage_row(writer, problem, self.staged, row - first, point)

    def prefetch(self, place: Place, step: Expr) -> None:
        """The next tile's rows, one after another, at the pace at which this one reads its own."""
        tiling, problem = self.tiling, self.problem
        per_step, length = tiling.tile_m * self.step.k, tiling.block_steps * self.step.k
        # After the task's last tile comes its first, in the next block of k.
        wraps = tirx.all(place.row_tile + 1 >= place.row_tiles[1], tiling.k_blocks > 1)
        tile = tirx.Select(wraps, place.row_tiles[0], place.row_tile + 1)
        first = place.steps[0] * self.step.k + tirx.Select(wraps, index(length), index(0))
        for extra in range(0, per_step, ALIGNMENT // problem.element_bytes):
            at = (step - place.steps[0]) * per_step + extra
            row = place.batch * problem.m + tile * tiling.tile_m + at // length
            point = unravel(row, self.roles.batch + self.roles.m) | unravel(0, self.roles.k)
            start = substitute(problem.a.indices[0], point)
            self.writer.prefetch(problem.a.source, start + first + at % length)

    def in_window(self, place: Place, tap: Expr, i: Expr, step: Expr) -> Corner:
        windows = self.problem.windows
        assert windows is not None
        point = place.point(i, 0) | unravel(0, self.roles.k) | unravel(tap, windows.taps)
        along_run = (step * self.step.k - tap * windows.run) * windows.stride
        return windows.read.source, [substitute(windows.read.indices[0], point) + along_run]

    def at(self, place: Place, i: Expr, step: Expr) -> Corner:
        tiling, problem, k = self.tiling, self.problem, step * self.step.k
        if tiling.a_staging is Staging.IN_PLACE:
            assert problem.a_stride is not None
            point = place.point(i, 0) | unravel(0, self.roles.k)
            row_start = substitute(problem.a.indices[0], point)
            return problem.a.source, [row_start + k * problem.a_stride]
        row = place.row(i)
        if tiling.a_staging is Staging.ON_THE_WAY:
            return self.staged, [row - place.row_tiles[0] * tiling.tile_m, k]
        return self.staged, [place.batch * tiling.a_rows + row, k]


class OperandB(_Operand):
    @property
    def _groups(self) -> int:
        """The rows of a packed panel."""
        return self.problem.padded_k // self.problem.depth

    @property
    def _groups_per_step(self) -> int:
        return self.step.k // self.problem.depth

    def _shape(self, groups: int) -> list[int]:
        depth = self.problem.depth
        return [groups, self.tiling.tile_n, *([depth] if depth > 1 else [])]

    def prepare(self, threads: object) -> dict[Buffer, Argument]:
        """Pack it ahead of all tasks, if it is packed so, and give the arguments that takes."""
        tiling, problem = self.tiling, self.problem
        if tiling.b_staging not in (Staging.CONSTANT, Staging.AHEAD):
            return {}
        panels = problem.batches * tiling.panels
        shape = self._shape(panels * self._groups)
        self.staged = new_buffer(shape, dtype_of(problem.b), "packed_b")
        if tiling.b_staging is Staging.CONSTANT:
            return {self.staged: Packer(bytes_of(self.staged), partial(pack_b, tiling))}
        with self.writer.loop(panels, threads, "panel") as at:
            for panel, count in edges(self.writer, at % tiling.panels, tiling.tile_n, problem.n):
                whole = (index(0), index(self._groups))
                self._pack(at * self._groups, at // tiling.panels, panel, count, whole)
        return {self.staged: Scratch(bytes_of(self.staged))}

    def _pack(
        self, first_row: Expr, batch: Expr, panel: Expr, count: Extent, groups: tuple[Expr, Expr]
    ) -> None:
        point, start = unravel(batch, self.roles.batch), panel * self.tiling.tile_n
        Panel(self.writer, self.problem, self.staged, first_row, point, start, count).pack(*groups)

    def overlap(self, place: Place) -> int:
        """In place, a last vector that is not full is moved back to end where B's row does."""
        return -place.columns % self.step.n if self.tiling.b_staging is Staging.IN_PLACE else 0

    def start_task(self) -> None:
        if self.tiling.b_staging is Staging.ON_THE_WAY:
            shape = self._shape(self.tiling.block_steps * self._groups_per_step)
            dtype = dtype_of(self.problem.b)
            self.staged = self.writer.allocate(shape, dtype, "packed_b", on_stack=False)

    def start_block(self, place: Place) -> None:
        if self.tiling.b_staging is Staging.ON_THE_WAY:
            first, end = (step * self._groups_per_step for step in place.steps)
            self._pack(index(0), place.batch, place.panel, place.columns, (first, end))

    def at(self, place: Place, j: Expr, step: Expr) -> Corner:
        if self.tiling.b_staging is Staging.ON_THE_WAY:
            row = (step - place.steps[0]) * self._groups_per_step
        elif self.tiling.b_staging is Staging.IN_PLACE and self.step.k > 1:
            point = place.point(0, j) | unravel(0, self.roles.k)
            column_start = substitute(self.problem.b.indices[0], point)
            return self.problem.b.source, [column_start + step * self.step.k]
        elif self.tiling.b_staging is Staging.IN_PLACE:
            column = tirx.min(j, place.columns - self.step.n) if self.overlap(place) else j
            return self.problem.b.source, [self._row_in_place(place, step) + column]
        else:
            panel = place.batch * self.tiling.panels + place.panel
            row = panel * self._groups + step * self._groups_per_step
        return self.staged, [row, j, *([index(0)] if self.problem.depth > 1 else [])]

    def _row_in_place(self, place: Place, step: Expr) -> Expr:
        point = place.point(0, 0) | unravel(step, self.roles.k)
        return substitute(self.problem.b.indices[0], point)

    def prefetch(self, place: Place, step: Expr) -> None:
        """Each row tile fetches its share of the block that comes next, a little each step."""
        tiling, problem = self.tiling, self.problem
        per_step, line = tiling.tile_n * problem.depth, ALIGNMENT // problem.element_bytes
        tiles, tile = tiling.row_tiles // tiling.row_blocks, place.row_tile - place.row_tiles[0]
        varies = not is_fixed(tiles)
        tiles = tirx.max(index(tiles), index(1)) if varies else tiles
        if tiling.b_staging in (Staging.CONSTANT, Staging.AHEAD):  # blocks follow one another
            first, end = place.steps
            whole, share = per_step, (per_step + tiles - 1) // tiles
            buffer, (block_end, *_) = self.at(place, index(0), end)
            start = block_end * per_step + (tile * tiling.block_steps + step - first) * share
        else:  # a row of the next block, which need not start on a line
            whole, buffer = per_step + line, problem.b.source
            share = (whole + tiles - 1) // tiles
            beside, below = (per_step, 0) if tiling.b_moves_along_n else (0, tiling.block_steps)
            start = self._row_in_place(place, step + below) + beside + tile * share
        # Where the tiles vary, there are fetches enough for a lone one, spread over the share.
        for extra in range(0, whole if varies else share, line):
            self.writer.prefetch(buffer, start + (extra * share // whole if varies else extra))
