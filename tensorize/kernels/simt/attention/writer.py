"""The kernel: a block keeps its queries, and streams tiles of K and V past them."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tensorize.intrin.lanes import InLanes
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.attention.bank import Bank, needs_bank
from tensorize.kernels.simt.attention.place import Place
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

        self.place = place = Place(program, tiling)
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
        self.q_staging = staging_for(problem.q, q, place.batch, place.first_row, tiling.threads)
        self.k_staging = staging_for(problem.k, by_key, place.batch, None, tiling.threads)
        self.v_staging = staging_for(problem.v, v, place.batch, place.first_column, tiling.threads)

        self.softmax = OnlineSoftmax(program, tiling)
        self.products = Products(tiling, self.softmax, (q, k, v), self.warp_row)
        self.bank = Bank(self.products) if needs_bank(tiling) else None

    def write(self) -> Code:
        program = self.program
        self._fetch(self.q_staging, index(0))
        if self.problem.floor is None or self.problem.parts > 1:
            tiles = (
                self.place.own_part
                if self.problem.parts > 1
                else (index(0), self.place.tiles_in_sight)
            )
            self._begin_sweep(*tiles)
            self._receive(self.q_staging, index(0))
            self.products.take_queries()
            self._sweep(*tiles)
        else:
            self._receive(self.q_staging, index(0))
            self.products.take_queries()
            self._sweep_while_it_matters(self.place.tiles_in_sight)
        if self.bank:
            self.bank.withdraw()
        self.products.totals.store(self.place)
        return program.code({x: i for i, x in enumerate(self.problem.attention.parameters)})

    def _sweep_while_it_matters(self, in_sight: Expr) -> None:
        program, lanes, tiles = self.program, self.problem.device.lanes, index(self.tiling.tiles)
        goes_on = load(program.array("goes_on", 1, "int32"), [0])
        program.assign(goes_on, constant(1, "int32"))
        with program.rolled("sweep", 2, 2) as sweep, program.when(goes_on > 0):
            start, count = sweep * in_sight, tirx.Select(sweep < 1, in_sight, tiles - in_sight)
            self._begin_sweep(start, count)
            self._sweep(start, count)
            program.assign(goes_on, constant(0, "int32"))
            self.softmax.flag_low_rows(goes_on, self.place.batch)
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
            self.place.score(self.softmax, self.warp_row, tile)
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
