"""The kernel: a block keeps its queries, and streams tiles of K and V past them."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tensorize.intrin.lanes import InLanes
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.attention.bank import Bank, needs_bank
from tensorize.kernels.simt.attention.products import SLOT, Products
from tensorize.kernels.simt.attention.softmax import OnlineSoftmax
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.staging import Staging
from tensorize.kernels.simt.tiles import SharedTile
from tensorize.kernels.simt.turning import staging_for
from tensorize.tir.expressions import (
    Expr,
    cast,
    constant,
    index,
    load,
)


@dataclass(frozen=True, eq=False)
class _Reordered(SharedTile):
    """The tile as staging sees it, when its lines are read in another order."""

    order: InLanes

    def at(self, slot: Expr, line: Expr, byte: Expr) -> Expr:
        return super().at(slot, self.order.position("k", line, 0), byte)


class AttentionWriter:
    def __init__(self, tiling: AttentionTiling) -> None:
        self.tiling, self.problem = tiling, tiling.problem
        problem, way = tiling.problem, tiling.handover
        self.program = program = Program(problem.device, tiling.blocks, tiling.threads)

        row_block, rest = program.block % tiling.row_blocks, program.block // tiling.row_blocks
        if problem.attention.causal:  # the blocks with the most keys start first
            row_block = index(tiling.row_blocks - 1) - row_block
        self.batch = program.simplified(rest // tiling.slices)
        self.first_column = program.simplified(rest % tiling.slices * tiling.columns)
        self.first_row = program.simplified(row_block * tiling.rows)
        self.warp_row = program.simplified(
            program.thread // problem.device.lanes * tiling.warp_rows
        )

        self.memory = program.array("tiles", tiling.shared_bytes, "uint8", "shared.dyn")
        matrices = problem.q, problem.k, problem.v
        q, k, v = (
            SharedTile(program, self.memory, start, layout, matrix.across)
            for start, layout, matrix in zip(tiling.starts, tiling.layouts, matrices, strict=True)
        )
        by_key = _Reordered(**vars(k), order=way.lines) if way.lines else k
        self.q_staging = staging_for(problem.q, q, self.batch, self.first_row, tiling.threads)
        self.k_staging = staging_for(problem.k, by_key, self.batch, None, tiling.threads)
        self.v_staging = staging_for(problem.v, v, self.batch, self.first_column, tiling.threads)

        self.softmax = OnlineSoftmax(program, tiling)
        self.products = Products(tiling, self.softmax, (q, k, v), self.warp_row)
        self.bank = Bank(self.products) if needs_bank(tiling) else None

    def write(self) -> Code:
        program = self.program
        self._fetch(self.q_staging, index(0))
        if self.problem.floor is None:
            self._begin_sweep(index(0), self._tiles_in_sight())
            self._receive(self.q_staging, index(0))
            self.products.take_queries()
            self._sweep(index(0), self._tiles_in_sight())
        else:
            self._receive(self.q_staging, index(0))
            self.products.take_queries()
            self._sweep_while_it_matters(self._tiles_in_sight(), self.problem.floor)
        if self.bank:
            self.bank.withdraw()
        self.products.store(self.batch, self.first_row, self.first_column)
        return program.code({x: i for i, x in enumerate(self.problem.attention.parameters)})

    def _keys_in_sight(self, row: Expr) -> Expr:
        causal = self.problem.attention.causal
        assert causal is not None
        return row // self.problem.members + causal.offset + 1

    def _tiles_in_sight(self) -> Expr:
        tiling = self.tiling
        if not self.problem.attention.causal:
            return index(tiling.tiles)
        keys = tirx.Max(self._keys_in_sight(self.first_row + (tiling.rows - 1)), index(0))
        tiles = tirx.Min((keys + (tiling.keys - 1)) // tiling.keys, index(tiling.tiles))
        return self.program.simplified(tiles)

    def _sweep_while_it_matters(self, in_sight: Expr, floor: Expr) -> None:
        """A row with no score above the floor shares in hidden keys too."""
        program, lanes, tiles = self.program, self.problem.device.lanes, index(self.tiling.tiles)
        goes_on = load(program.array("goes_on", 1, "int32"), [0])
        program.assign(goes_on, constant(1, "int32"))
        with program.rolled("sweep", 2, 2) as sweep, program.when(goes_on > 0):
            start, count = sweep * in_sight, tirx.Select(sweep < 1, in_sight, tiles - in_sight)
            self._begin_sweep(start, count)
            self._sweep(start, count)
            program.assign(goes_on, constant(0, "int32"))
            floor = program.at(floor, {self.problem.batch.var: self.batch})
            with self.softmax.each_row() as row:
                is_low = load(self.softmax.largest, [row]) <= floor
                program.assign(goes_on, goes_on | cast("int32", is_low))
            for bit in range(lanes.bit_length() - 1):
                program.assign(goes_on, goes_on | program.dialect.exchange(goes_on, 1 << bit))
            # The warps vote in K's tile, which all have finished with.
            with program.when(program.thread % lanes < 1):
                program.assign(load(self.memory, [program.thread // lanes]), cast("uint8", goes_on))
            program.barrier()
            with program.unrolled("warp", self.tiling.warps) as warp:
                program.assign(goes_on, goes_on | cast("int32", load(self.memory, [warp])))
            program.barrier()

    def _begin_sweep(self, start: Expr, count: Expr) -> None:
        with self.program.when(count > 0):
            self._fetch(self.k_staging, start)

    def _sweep(self, start: Expr, count: Expr) -> None:
        """V is fetched while K is multiplied, and the next K while V is.

        The barrier that makes one of them whole also shows that no warp still reads the other.
        """
        program = self.program
        with program.rolled("tile", count, self.tiling.tiles) as turn:
            tile = start + turn
            self._receive(self.k_staging, tile)
            self._fetch(self.v_staging, tile)
            self.products.multiply_keys()
            # LLVM would put the products off until after the barrier, if nothing used them before.
            self._score(tile * self.tiling.keys)
            self.softmax.find_largest()
            self._receive(self.v_staging, tile)
            with program.when(turn + 1 < count):
                self._fetch(self.k_staging, tile + 1)
            self.softmax.exponentiate()
            self.products.multiply_values()
            if self.bank:
                self.bank.after_tile(tile)

    def _fetch(self, staging: Staging, tile: Expr) -> None:
        staging.fetch(tile, SLOT)
        if staging.is_asynchronous:
            self.program.emit(self.program.dialect.commit_copies())
        self.program.keep_order()

    def _receive(self, staging: Staging, tile: Expr) -> None:
        self.program.keep_order()
        staging.deliver(tile, SLOT)
        if staging.is_asynchronous:
            self.program.emit(self.program.dialect.await_copies(0))
        self.program.barrier()

    def _score(self, first_key: Expr) -> None:
        """Only the tiles on the diagonal or the edge test each key."""
        problem, end = self.problem, first_key + self.tiling.keys
        is_ragged, product = bool(problem.key.extent % self.tiling.keys), problem.attention.product
        is_open = tirx.const(True, "bool")
        if is_ragged:
            is_open &= end <= problem.key.extent
        if problem.attention.causal:
            is_open &= end <= self._keys_in_sight(self.first_row)
        elif is_ragged and not (problem.score_reads or problem.score.same_as(product)):
            is_open = tirx.const(False, "bool")  # the test is cheap beside such a score
        corner = self.batch, self.first_row + self.warp_row, first_key
        for side in self.program.either(is_open):
            value = problem.open_score if side else problem.score
            self.softmax.score(value, corner, is_ragged and not side)
