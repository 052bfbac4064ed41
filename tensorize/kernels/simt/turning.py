"""Stage an operand that lies across k in memory, for a chip that cannot transpose as it loads."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorize.kernels.simt.contraction import Matrix
from tensorize.kernels.simt.copying import CopyingStaging
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.runs import Run
from tensorize.kernels.simt.staging import Staging
from tensorize.kernels.simt.tiles import SharedTile
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Expr, load


def rows_turned(matrix: Matrix, lines: int, line_bytes: int, threads: int) -> int:
    """How many rows a thread transposes at once, if all are to have work. 1 is no transposition."""
    pieces = lines * line_bytes // VECTOR_BYTES // threads
    return min(matrix.row_width, lines, 1 << max(pieces, matrix.least_turned).bit_length() - 1)


def staging_for(
    matrix: Matrix, tile: SharedTile, batch: Expr, first_row: Expr | None, threads: int
) -> Staging:
    is_turned = rows_turned(matrix, tile.layout.lines, tile.layout.line_bytes, threads) > 1
    is_copied = tile.program.device.copies_runs and matrix.verbatim is not None
    kind = TurningStaging if is_turned else CopyingStaging if is_copied else Staging
    return kind(matrix, tile, batch, first_row, threads)


class TurningStaging(Staging):
    """A thread loads a vector of rows for each k of a piece, and stores a piece of each row."""

    def _declare_registers(self) -> None:
        matrix, layout = self.matrix, self.tile.layout
        rows = rows_turned(matrix, layout.lines, layout.line_bytes, self.threads)
        self.run, self.groups = Run(matrix.axes, matrix.axes[1], rows), layout.lines // rows
        self.turns = ceil_div(self.groups * self.per_line, self.threads)
        self.loaded = self.run.arrays(self.program, matrix.value, self.turns * self.width)
        self.held = self.program.array("held", self.width, matrix.operand.carrier)

    @contextmanager
    def _pieces(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        with self.program.unrolled("turn", self.turns) as turn:
            piece = turn * self.threads + self.thread
            with self.program.when(piece < self.groups * self.per_line):
                yield turn, piece % self.groups * self.run.width, piece // self.groups * self.width

    def fetch(self, number: Expr, slot: Expr) -> None:
        program = self.program
        with self._pieces() as (turn, line, along), program.unrolled("step", self.width) as step:
            first = (turn * self.width + step) * self.run.width
            self._load(self.run, *self._point(number, line, along + step), first)

    def deliver(self, number: Expr, slot: Expr) -> None:
        program, matrix = self.program, self.matrix
        with self._pieces() as (turn, line, along), program.unrolled("row", self.run.width) as row:
            with program.unrolled("step", self.width) as step:
                point, inside = self._point(number, line, along + step)
                first = (turn * self.width + step) * self.run.width
                value = self.run.value_at(program, matrix.value, point, self.loaded, first, row)
                program.assign(load(self.held, [step]), matrix.staged(program, value, inside))
            to = self.tile.at(slot, line + row, along * self.item_bytes)
            program.emit(program.dialect.move(to, load(self.held, [0]), self.piece_bytes))
