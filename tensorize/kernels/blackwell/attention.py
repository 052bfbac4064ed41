"""Attention on `tcgen05`: 128 queries, with their scores and totals in tensor memory.

One thread issues the scores of the next tile, and then the product of this one, so the unit works
while eight warps do the softmax, each of 16 rows. They write the shares over the scores, and touch
the totals only where a row's largest score has grown.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.intrin.nvidia.emitters import device_call
from tensorize.intrin.nvidia.tcgen05_emitters import Tcgen05, columns_to_ask
from tensorize.intrin.nvidia.wgmma_emitters import GROUP
from tensorize.kernels.blackwell.memory import FACTORS, ISSUER, SUMS, TensorMemory
from tensorize.kernels.blackwell.tiling import STEP_COLUMNS
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.attention.plan import ITEM_BYTES, SLOTS, GroupPlan
from tensorize.kernels.ring.attention.writer import BARRIERS, K, Q, RingAttention, V
from tensorize.kernels.ring.program import WARPS
from tensorize.kernels.ring.tiling import WARP_ROWS
from tensorize.kernels.simt.attention.softmax import OnlineSoftmax
from tensorize.kernels.simt.attention.totals import Totals
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Buffer, Expr, cast, constant, index, load, shape_of

# After the ring's barriers. Two sets of scores take turns, and each has one of the first two kinds.
SCORED, SHARED, TOTALLED, STAGED, ADDRESS = (4 * SLOTS + at for at in (0, 2, 4, 5, 6))
# The fragments of the totals that a warp rescales at once.
AT_ONCE = 4


class TensorAttention(RingAttention):
    helpers = 2
    _readers = 1

    def __init__(self, plan: GroupPlan) -> None:
        super().__init__(plan)
        self.totals_column = 2 * self.tiling.keys
        columns = columns_to_ask(self.totals_column + plan.records[1].shape.n)
        self.tensor = TensorMemory(self.program, self._barrier(ADDRESS), columns)

    def _barrier(self, number: int | Expr) -> Expr:
        return self.at(BARRIERS, index(number))

    def _initialise(self) -> None:
        for number in range(SCORED, ADDRESS):
            arrivals = self.tiling.warps if number in (SHARED, SHARED + 1, STAGED) else 1
            self.program.emit(ptx.initialise(self._barrier(number), arrivals))

    def _work(self) -> None:
        program = self.program
        with self.tensor.allocated(program.barrier) as warp:
            with program.when(warp < 1):
                self._produce()
            with program.when(tirx.EQ(warp, index(ISSUER))):
                self._issue()
            with program.when(warp >= WARPS):
                self._consume(warp)
            program.emit(ptx.warp_barrier())

    def _issue(self) -> None:
        program = self.program
        self.tensor.await_use(self._barrier(STAGED), index(0), 1)
        for start, count in self.sweeps(None):
            with program.when(ptx.is_elected()):
                self._issue_scores(start)
                with program.rolled("tile", count, self.tiling.tiles) as turn:
                    with program.when(turn + 1 < count):
                        self._issue_scores(start + turn + 1)
                    self._issue_totals(start + turn)
            program.emit(ptx.warp_barrier())

    def _issue_scores(self, tile: Expr) -> None:
        record, (keys, _, queries) = self.plan.records[0], self.plan.layouts
        assert isinstance(record.emit, Tcgen05)
        emitter, sums = replace(record.emit, a=queries, b=keys), self._scores_at(tile)
        self.await_tile(K, tile)
        for k in range(0, self.tiling.depth, record.shape.k):
            a = self.at(Q, index(0), queries.offset(0, k, ITEM_BYTES))
            b = self.at(K, tile % SLOTS, keys.offset(0, k, ITEM_BYTES))
            self.program.emit(emitter.multiply(record, a, b, sums, constant(k, "uint32")))
        self.tensor.commit(self.empty(K, tile))
        self.tensor.commit(self._barrier(SCORED + tile % 2))

    def _issue_totals(self, tile: Expr) -> None:
        record, values = self.plan.records[1], self.plan.layouts[V]
        assert isinstance(record.emit, Tcgen05)
        emitter, sums = replace(record.emit, b=values), self.tensor.at(self.totals_column)
        self.await_tile(V, tile)
        self.tensor.await_use(self._barrier(SHARED + tile % 2), tile, 2)
        for step in range(self.tiling.keys // record.shape.k):
            a = self._scores_at(tile, step * STEP_COLUMNS)
            b = self.at(V, tile % SLOTS, values.offset(0, step * record.shape.k, ITEM_BYTES))
            adds = cast("uint32", index(1) if step else tile)
            self.program.emit(emitter.multiply(record, a, b, sums, adds))
        self.tensor.commit(self.empty(V, tile))
        self.tensor.commit(self._barrier(TOTALLED))

    def _scores_at(self, tile: Expr, column: int = 0, row: int | Expr = 0) -> Expr:
        return self.tensor.at(tile % 2 * self.tiling.keys + column, row)

    def _consume(self, warp: Expr) -> None:
        program, tiling, tensor = self.program, self.tiling, self.tensor
        row = program.simplified(tensor.quarter(warp) + warp // WARPS % 2 * WARP_ROWS)
        softmax = OnlineSoftmax(program, tiling, spans=tiling.keys // tiling.handover.span)
        done = load(program.array("done", 1, "int32"), [0])
        program.assign(done, constant(0, "int32"))
        self.stage_queries(index(0), 2 * GROUP)
        tensor.signal(self._barrier(STAGED))
        for start, count in self.sweeps(softmax):
            with program.rolled("tile", count, tiling.tiles) as turn:
                self._take(softmax, start + turn, row)
            program.assign(done, cast("int32", start + count))
        totals = Totals(tiling, softmax, row)
        with program.when(done > 0):
            tensor.await_use(self._barrier(TOTALLED), cast("int64", done) - 1, 1)
            with program.unrolled("fragment", totals.fragments) as j:
                address = tensor.at(self.totals_column + 8 * j, row)
                tensor.move("ld", SUMS, load(totals.sums, [0, j, 0]), SUMS[1], address)
        totals.store(self.place)

    def _take(self, softmax: OnlineSoftmax, tile: Expr, row: Expr) -> None:
        program, tensor, keys = self.program, self.tensor, self.tiling.keys
        address = self._scores_at(tile, row=row)
        tensor.await_use(self._barrier(SCORED + tile % 2), tile, 2)
        tensor.move("ld", SUMS, _first(softmax.scores), keys // 2, address)
        self.place.score(softmax, row, self.first_tile + tile)
        softmax.find_largest()
        softmax.exponentiate()
        with program.unrolled("span", keys // softmax.way.span) as span:
            softmax.hand_over(span, place=span)
        program.emit(ptx.warp_barrier())
        tensor.move("st", FACTORS, _first(softmax.shares), keys // 4, address)
        with program.when(tile > 0):
            tensor.await_use(self._barrier(TOTALLED), tile, 1, earlier=1)
            self._rescale(softmax, row)
        tensor.signal(self._barrier(SHARED + tile % 2))

    def _rescale(self, softmax: OnlineSoftmax, row: Expr) -> None:
        program, columns = self.program, self.plan.records[1].shape.n
        count = SUMS[1] * min(AT_ONCE, columns // 8)
        part, rows = program.array("part", count, "float32"), shape_of(softmax.decay)[0]
        changed = [tirx.NE(load(softmax.decay, [at]), f32(1)) for at in range(rows)]
        with (
            program.when(_in_any_lane(tirx.any(*changed))),
            program.rolled("part", columns // (2 * count), columns) as number,
        ):
            address = self.tensor.at(self.totals_column + 2 * count * number, row)
            self.tensor.move("ld", SUMS, load(part, [0]), count, address)
            with program.unrolled("register", count) as at:
                decay = load(softmax.decay, [program.simplified(at // 2 % 2)])
                program.store(part, [at], load(part, [at]) * decay)
            self.tensor.move("st", SUMS, load(part, [0]), count, address)


def _in_any_lane(condition: Expr) -> Expr:
    body, flag = "  return __any_sync(0xFFFFFFFF, flag);", ("int", cast("int32", condition))
    return tirx.NE(device_call("in_any_lane", body, "int32", flag=flag), constant(0, "int32"))


def _first(fragments: Buffer) -> Expr:
    return load(fragments, [0, 0, 0])
