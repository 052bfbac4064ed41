"""Attention on `wgmma`: each warp group has 64 queries.

A group issues the scores of a tile together with the product of the tile before, and does the
softmax of the first while the second runs. Two groups take turns to issue, so that one's softmax
also lies beside the other's products.
"""

from __future__ import annotations

from tvm import tirx

from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import GROUP, Wgmma
from tensorize.kernels.hopper import ptx as wgmma
from tensorize.kernels.hopper.program import roles
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.attention.plan import ITEM_BYTES, SLOTS
from tensorize.kernels.ring.attention.writer import K, Q, RingAttention, V
from tensorize.kernels.ring.program import WARPS
from tensorize.kernels.simt.attention.softmax import OnlineSoftmax
from tensorize.kernels.simt.attention.totals import Totals
from tensorize.tir.expressions import Buffer, Expr, load

# The first of the block's numbered barriers of each kind. Each consumer has one.
STAGED, TURN = 2, 4


class GroupAttention(RingAttention):
    @property
    def _readers(self) -> int:
        return WARPS * self.plan.consumers

    def _work(self) -> None:
        self.program.barrier()
        for consumer in roles(self.program, self.plan.consumers):
            self._produce() if consumer is None else _Consumer(self, consumer).write()


class _Consumer:
    def __init__(self, block: GroupAttention, number: Expr) -> None:
        self.block, self.number, self.program, self.plan = block, number, block.program, block.plan
        program, tiling = block.program, block.tiling
        warp = program.thread % GROUP // program.device.lanes
        self.warp_row = program.simplified(number * ROWS + warp * tiling.warp_rows)
        self.softmax = OnlineSoftmax(program, tiling, spans=tiling.keys // tiling.handover.span)
        self.totals = Totals(tiling, self.softmax, self.warp_row)

    def write(self) -> None:
        self.block.stage_queries(self.number, GROUP)
        self.program.emit(ptx.meet(STAGED + self.number, GROUP))
        for start, count in self.block.sweeps(self.softmax):
            self._sweep(start, count)
        self.totals.store(self.block.place)

    def _sweep(self, start: Expr, count: Expr) -> None:
        program, block, takes_turns = self.program, self.block, self.plan.consumers > 1
        block.await_tile(K, start)
        self._issue_scores(start)
        self._take_scores(start, pending=0)
        self._hand_over()
        if takes_turns:
            with program.when(self.number > 0, count > 1):
                program.emit(ptx.pass_by(TURN, 2 * GROUP))
        with program.rolled("tile", count - 1, block.tiling.tiles) as turn:
            earlier, tile = start + turn, start + turn + 1
            block.await_tile(K, tile)
            block.await_tile(V, earlier)
            if takes_turns:
                program.emit(ptx.meet(TURN + self.number, 2 * GROUP))
            self._issue_scores(tile)
            self._issue_totals(earlier)
            if takes_turns:
                with program.when(tirx.Or(self.number < 1, turn + 2 < count)):
                    program.emit(ptx.pass_by(TURN + 1 - self.number, 2 * GROUP))
            self._take_scores(tile, pending=1)
            self._take_totals(earlier)
            self._hand_over()
        last = start + count - 1
        block.await_tile(V, last)
        self._issue_totals(last)
        self._take_totals(last)

    def _issue_scores(self, tile: Expr) -> None:
        program, block, record = self.program, self.block, self.plan.records[0]
        keys, _, queries = self.plan.layouts
        program.emit(wgmma.pin(self.softmax.scores))
        program.emit(wgmma.begin_products())
        for k in range(0, block.tiling.depth, record.shape.k):
            a = block.at(Q, self.number, queries.offset(0, k, ITEM_BYTES))
            b = block.at(K, tile % SLOTS, keys.offset(0, k, ITEM_BYTES))
            emitter = Wgmma(queries, keys, adds=k > 0)
            program.emit(
                emitter.multiply(emitter.issuing(record), a, b, _first(self.softmax.scores))
            )
        program.emit(wgmma.commit_products())

    def _issue_totals(self, tile: Expr) -> None:
        program, record, values = self.program, self.plan.records[1], self.plan.layouts[V]
        emitter = Wgmma(None, values)
        program.emit(wgmma.begin_products())
        with program.unrolled("step", self.block.tiling.keys // record.shape.k) as step:
            a = load(self.softmax.shares, [0, step, 0])
            b = self.block.at(V, tile % SLOTS, values.offset(0, step * record.shape.k, ITEM_BYTES))
            program.emit(emitter.multiply(emitter.issuing(record), a, b, _first(self.totals.sums)))
        program.emit(wgmma.commit_products())

    def _take_scores(self, tile: Expr, pending: int) -> None:
        self.program.emit(wgmma.await_products(pending))
        self.program.emit(wgmma.pin(self.softmax.scores))
        self.program.signal(self.block.empty(K, tile))
        self.block.place.score(self.softmax, self.warp_row, self.block.first_tile + tile)
        self.softmax.find_largest()
        self.softmax.exponentiate()
        self.program.emit(wgmma.pin(self.softmax.scores))

    def _take_totals(self, tile: Expr) -> None:
        self.program.emit(wgmma.await_products(0))
        self.program.emit(wgmma.pin(self.totals.sums))
        self.program.emit(wgmma.pin(self.softmax.shares))
        self.program.signal(self.block.empty(V, tile))

    def _hand_over(self) -> None:
        way = self.softmax.way
        self.totals.decay(0, self.totals.fragments)
        with self.program.unrolled("span", way.keys // way.span) as span:
            self.softmax.hand_over(span, place=span)
        self.program.emit(wgmma.pin(self.totals.sums))
        self.program.emit(wgmma.pin(self.softmax.shares))


def _first(fragments: Buffer) -> Expr:
    return load(fragments, [0, 0, 0])
