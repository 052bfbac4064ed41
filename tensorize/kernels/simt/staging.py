"""Bring an operand's tile from global to shared memory, with zeros beyond its edges."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from tensorize.kernels.simt.contraction import Matrix
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.runs import Held, Point, Run
from tensorize.kernels.simt.tiles import SharedTile
from tensorize.kernels.simt.windows import MOST_ELEMENTS, Rows, Window
from tensorize.sizes import largest
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Expr,
    cast,
    index,
    load,
    loads_in,
    size_of,
    substitute,
    vars_in,
)


def is_asynchronous(matrix: Matrix, device: Device) -> bool:
    return device.has_async_copy and matrix.verbatim is not None


class Staging:
    """Each thread carries the same pieces of every tile.

    What needs no arithmetic is copied asynchronously where the chip can. The rest waits in
    registers from `fetch` to `deliver`, so that the products in between hide its latency.
    Any `threads` consecutive threads of the block may do the work. Tiles are numbered along k,
    from `first_row`. Where that is None they hold all of k, and are numbered along the rows.
    """

    def __init__(
        self, matrix: Matrix, tile: SharedTile, batch: Expr, first_row: Expr | None, threads: int
    ) -> None:
        self.matrix, self.tile, self.program = matrix, tile, tile.program
        self.batch, self.first_row, self.threads = batch, first_row, threads
        self.thread = self.program.simplified(self.program.thread % threads)
        self.is_asynchronous = is_asynchronous(matrix, self.program.device)
        self.item_bytes = matrix.operand.staged_bytes
        self.width = matrix.run.width if self.is_asynchronous else VECTOR_BYTES // self.item_bytes
        self.piece_bytes = self.width * self.item_bytes
        self.per_line = tile.layout.line_bytes // self.piece_bytes
        self.turns = ceil_div(tile.layout.lines * self.per_line, threads)
        self._declare_registers()
        self._start = self._find_start() if self.is_asynchronous and not matrix.window else None
        self.rows = self._rows_of(matrix.window) if matrix.window else None

    def _find_start(self) -> tuple[Expr, Expr] | None:
        """The thread's first address, and the register that holds it."""
        assert self.matrix.verbatim is not None
        program, read = self.program, self.matrix.verbatim[0]
        if largest(size_of(read.source)) > MOST_ELEMENTS or loads_in(read.indices):
            return None
        point, _ = self._point(index(0), *self._place(self.thread))
        start, held = (
            program.at(read, point).indices[0],
            load(program.array("start", 1, "int32"), [0]),
        )
        # Unless it comes from a shuffle, ptxas computes it again for each tile.
        program.assign(held, program.dialect.exchange(cast("int32", start), 0))
        return start, held

    def _rows_of(self, window: Window) -> Rows | None:
        is_copied = self.is_asynchronous or self.program.device.copies_runs
        if not is_copied or self.threads % self.per_line or self.first_row is None:
            return None
        rows, (batch, row, _) = Rows(window, self.program, self.turns), self.matrix.axes
        with self._pieces() as (turn, line, _):
            # Rows do not mix, and those beyond the edge are never stored.
            nearest = tirx.Min(self.first_row + line, index(row.extent - 1))
            rows.find(turn, self.program.point([batch, row], self.batch, nearest))
        return rows

    def _declare_registers(self) -> None:
        matrix = self.matrix
        # Converting a value waits for its load, so that is put off until it is delivered.
        self.converts_late = not self.is_asynchronous and bool(matrix.vector_reads)
        self.runs = self.width // matrix.run.width
        if self.converts_late:
            self.loaded = matrix.run.arrays(self.program, matrix.value, self.turns * self.runs)
        if not self.is_asynchronous:
            size = self.turns * self.width
            self.held = self.program.array("held", size, matrix.operand.carrier)

    @contextmanager
    def _pieces(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """This thread's pieces: the turn, the line, and the first carrier in the line."""
        program, lines = self.program, self.tile.layout.lines
        with program.unrolled("turn", self.turns) as turn:
            piece = turn * self.threads + self.thread
            with program.when(piece < lines * self.per_line):
                yield turn, *self._place(piece)

    def _place(self, piece: Expr) -> tuple[Expr, Expr]:
        if self.matrix.is_strided:
            return piece % self.tile.layout.lines, piece // self.tile.layout.lines * self.width
        return piece // self.per_line, piece % self.per_line * self.width

    def _point(self, number: Expr, line: Expr, along: Expr) -> tuple[Point, list[Expr]]:
        """Where a carrier of tile `number` lies in the matrix, and the conditions that it does."""
        layout = self.tile.layout
        row, k = (along, line) if self.matrix.across else (line, along)
        sides = layout.lines, layout.line_bytes // self.item_bytes
        rows, depth = sides[::-1] if self.matrix.across else sides
        if self.first_row is None:
            values, walked, step = [self.batch, number * rows + row, k], 1, rows
        else:
            values, walked, step = [self.batch, self.first_row + row, number * depth + k], 2, depth
        pairs = list(zip(self.matrix.axes, map(self.program.simplified, values), strict=True))
        # Only a tile that exists is fetched, so a series of whole tiles needs no test.
        edges = pairs[1:] if self.matrix.axes[walked].extent % step else [pairs[3 - walked]]
        return {axis.var: x for axis, x in pairs}, [x < axis.extent for axis, x in edges]

    @contextmanager
    def _runs(
        self, number: Expr, turn: Expr, line: Expr, along: Expr
    ) -> Iterator[tuple[Expr, Point, list[Expr]]]:
        """A piece's runs: the first register, the point, and the conditions that it exists."""
        with self.program.unrolled("run", self.runs) as run:
            offset = run * self.matrix.run.width
            yield turn * self.width + offset, *self._point(number, line, along + offset)

    def fetch(self, number: Expr, slot: Expr) -> None:
        matrix = self.matrix
        with self._pieces() as (turn, line, along):
            if self.is_asynchronous:
                to = self.tile.at(slot, line, along * self.item_bytes)
                source, is_valid = self._source(number, turn, line, along)
                dialect = self.program.dialect
                self.program.emit(dialect.copy_async(to, source, self.piece_bytes, is_valid))
                return
            with self._runs(number, turn, line, along) as (first, point, inside):
                if not self.converts_late:
                    self._compute(first, point, inside, {})
                    return
                self._load(matrix.run, point, inside, first)

    def _load(self, run: Run, point: Point, inside: list[Expr], first: Expr) -> None:
        program, matrix = self.program, self.matrix
        if matrix.is_clamped and program.all_of(inside) is not None:
            ends = {x.var: x.extent - (run.width if x is run.axis else 1) for x in matrix.axes[1:]}
            nearest = {x: program.simplified(tirx.Min(point[x], index(n))) for x, n in ends.items()}
            point, inside = {**point, **nearest}, []
        with program.when(*inside):
            run.fetch(program, matrix.value, point, self.loaded, first)

    def deliver(self, number: Expr, slot: Expr) -> None:
        if self.is_asynchronous:
            return
        with self._pieces() as (turn, line, along):
            if self.converts_late:
                with self._runs(number, turn, line, along) as run:
                    self._compute(*run, self.loaded)
            to = self.tile.at(slot, line, along * self.item_bytes)
            source = load(self.held, [turn * self.width])
            self.program.emit(self.program.dialect.move(to, source, self.piece_bytes))

    def _source(
        self, number: Expr, turn: Expr, line: Expr, along: Expr
    ) -> tuple[Expr, Expr | None]:
        """Of a verbatim run, and whether it is there. If not, its address may be any."""
        assert self.matrix.verbatim is not None
        program, (read, conditions) = self.program, self.matrix.verbatim
        point, inside = self._point(number, line, along)
        if self.rows:
            is_ragged = len(inside) > 1 and program.all_of(inside[1:]) is not None
            return self.rows.at(turn, point[self.matrix.axes[2].var], is_ragged)
        tests = [*inside, *(substitute(x, point) for x in conditions)]
        source = program.at(read, point)
        if self._start:
            further = program.simplified(source.indices[0] - self._start[0])
            if not vars_in(further) & {program.thread, program.block}:
                source = load(read.source, [cast("int64", self._start[1] + cast("int32", further))])
        return source, program.all_of(tests)

    def _compute(self, first: Expr, point: Point, inside: list[Expr], loaded: Held) -> None:
        program, matrix = self.program, self.matrix
        with program.unrolled("step", matrix.run.width) as step:
            value = matrix.run.value_at(program, matrix.value, point, loaded, first, step)
            program.assign(load(self.held, [first + step]), matrix.staged(program, value, inside))
