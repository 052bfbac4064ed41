"""The kernel: one thread streams K and V through a ring, and each warp group has 64 queries.

A group issues the scores of a tile together with the product of the tile before, and does the
softmax of the first while the second runs. Two groups take turns to issue, so that one's softmax
also lies beside the other's products.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import GROUP, Wgmma
from tensorize.kernels.hopper import ptx
from tensorize.kernels.hopper.attention.plan import ITEM_BYTES, SLOTS, GroupPlan
from tensorize.kernels.hopper.boxes import Boxes
from tensorize.kernels.hopper.program import WARPS, GroupProgram
from tensorize.kernels.hopper.tiling import TILE_ALIGNMENT
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.attention.place import Place
from tensorize.kernels.simt.attention.softmax import OnlineSoftmax
from tensorize.kernels.simt.attention.totals import Totals
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.staging import Staging
from tensorize.kernels.simt.tiles import SharedTile, Swizzled
from tensorize.tir.expressions import Buffer, Expr, cast, constant, index, load, unravel

K, V, Q, BARRIERS = range(4)
# The numbers of the block's barriers. The last two are for each consumer.
VOTE, STAGED, TURN = 1, 2, 4


@dataclass(frozen=True)
class _InPanels(Swizzled):
    """As TMA would have left it."""

    panel_width: int = 0

    def parts(self, program: Program, line: Expr, byte: Expr) -> tuple[Expr, Expr]:
        width = self.panel_width
        straight, moved = Swizzled(self.lines, width).parts(program, line, byte % width)
        return program.simplified(straight + byte // width * (self.lines * width)), moved


class GroupAttention:
    def __init__(self, plan: GroupPlan) -> None:
        self.plan, self.tiling, self.problem = plan, plan.tiling, plan.tiling.problem
        self.program = program = GroupProgram(self.problem.device, self.tiling.blocks, plan.threads)
        self.place = Place(program, self.tiling)
        self.memory = program.shared(plan.shared_bytes, TILE_ALIGNMENT)
        # The ring counts tiles from the block's first.
        self.first_tile = self.place.own_part[0] if self.problem.parts > 1 else index(0)
        self.boxes = [Boxes(x, plan.layouts[side]) for side, x in enumerate(plan.feeds)]

    def write(self) -> Code:
        program, plan = self.program, self.plan
        with program.when(program.thread < 1):
            program.emit(ptx.require_alignment(load(self.memory, [0]), TILE_ALIGNMENT))
            for side in (K, V):
                program.emit(ptx.prefetch(self.boxes[side].map))
                for slot in map(index, range(SLOTS)):
                    program.emit(ptx.initialise(self._full(side, slot), 1))
                    program.emit(ptx.initialise(self._empty(side, slot), WARPS * plan.consumers))
            program.emit(ptx.publish_barriers())
        program.barrier()
        for consumer in program.roles(plan.consumers):
            self._produce() if consumer is None else _Consumer(self, consumer).write()
        code = program.code({x: i for i, x in enumerate(self.problem.attention.parameters)})
        return replace(code, instructions=plan.records)

    def at(self, side: int, slot: Expr, element: int | Expr = 0) -> Expr:
        offset = self.plan.start(side, slot) + element * ITEM_BYTES
        return load(self.memory, [self.program.simplified(offset)])

    def _full(self, side: int, tile: Expr) -> Expr:
        return self.at(BARRIERS, side * SLOTS + tile % SLOTS)

    def _empty(self, side: int, tile: Expr) -> Expr:
        return self._full(2 + side, tile)

    def await_tile(self, side: int, tile: Expr) -> None:
        parity = self.program.simplified(tile // SLOTS % 2)
        self.program.emit(ptx.await_phase(self._full(side, tile), parity))

    def release(self, side: int, tile: Expr) -> None:
        with self.program.when(self.program.thread % self.problem.device.lanes < 1):
            self.program.emit(ptx.arrive(self._empty(side, tile)))

    def sweeps(self, softmax: OnlineSoftmax | None) -> Iterator[tuple[Expr, Expr]]:
        """Each one's first tile and their count. The hidden ones follow if any row needs them."""
        program, in_sight, tiles = self.program, self.place.tiles_in_sight, self.tiling.tiles
        if self.problem.parts > 1:
            count = program.named("count", self.place.own_part[1], tiles + 1)
            with program.when(count > 0):
                yield index(0), count
            return
        if self.problem.floor is None:
            yield index(0), in_sight
            return
        goes_on = load(program.array("goes_on", 1, "int32"), [0])
        program.assign(goes_on, constant(1, "int32"))
        with program.rolled("sweep", 2, 2) as sweep, program.when(goes_on > 0):
            start = program.named("start", sweep * in_sight, tiles + 1)
            count = program.named(
                "count", tirx.Select(sweep < 1, in_sight, tiles - in_sight), tiles + 1
            )
            with program.when(count > 0):
                yield start, count
            program.assign(goes_on, constant(0, "int32"))
            if softmax:
                softmax.flag_low_rows(goes_on, self.place.batch)
            voters = self.problem.device.lanes + self.plan.consumers * GROUP
            program.assign(goes_on, ptx.any_of(cast("int32", goes_on), VOTE, voters))

    def _produce(self) -> None:
        program, problem, keys = self.program, self.problem, self.tiling.keys
        heads = unravel(self.place.batch // problem.parts, problem.heads)
        for start, count in self.sweeps(None):
            with (
                program.when(ptx.is_elected()),
                program.rolled("tile", count, self.tiling.tiles) as turn,
            ):
                tile = start + turn
                parity = program.simplified((tile // SLOTS + 1) % 2)
                for side, boxes in enumerate(self.boxes):
                    full = self._full(side, tile)
                    program.emit(ptx.await_phase(self._empty(side, tile), parity))
                    program.emit(ptx.arrive_expecting(full, self.plan.loaded_bytes(side)))
                    for row, k, offset in boxes.cut(*self.plan.sides[side]):
                        key, other = (k, row) if side == V else (row, k)
                        across = (problem.depth, problem.value)[side]
                        point = {
                            **heads,
                            problem.key.var: (self.first_tile + tile) * keys + key,
                            across.var: index(other),
                        }
                        boxes.copy(program, self.at(side, tile % SLOTS, offset), full, point)
            program.emit(ptx.warp_barrier())


class _Consumer:
    def __init__(self, block: GroupAttention, number: Expr) -> None:
        self.block, self.number, self.program, self.plan = block, number, block.program, block.plan
        program, tiling = block.program, block.tiling
        warp = program.thread % GROUP // program.device.lanes
        self.warp_row = program.simplified(number * ROWS + warp * tiling.warp_rows)
        self.softmax = OnlineSoftmax(program, tiling, spans=tiling.keys // tiling.handover.span)
        self.totals = Totals(tiling, self.softmax, self.warp_row)

    def write(self) -> None:
        self._stage_queries()
        for start, count in self.block.sweeps(self.softmax):
            self._sweep(start, count)
        self.totals.store(self.block.place)

    def _stage_queries(self) -> None:
        program, block, (rows, depth) = self.program, self.block, self.plan.sides[Q]
        layout = _InPanels(rows, depth * ITEM_BYTES, panel_width=self.plan.layouts[Q].line_bytes)
        tile = SharedTile(program, block.memory, 0, layout, across=False)
        first_row, slot = (
            block.place.first_row + self.number * ROWS,
            self.plan.start(Q, self.number),
        )
        staging = Staging(block.problem.q, tile, block.place.batch, first_row, GROUP)
        staging.fetch(index(0), index(slot))
        staging.deliver(index(0), index(slot))
        if staging.is_asynchronous:
            program.emit(program.dialect.commit_copies())
            program.emit(program.dialect.await_copies(0))
        program.emit(ptx.publish_to_copy_engine())
        program.emit(ptx.meet(STAGED + self.number, GROUP))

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
        program.pin(self.softmax.scores)
        program.emit(ptx.begin_products())
        for k in range(0, block.tiling.depth, record.shape.k):
            a = block.at(Q, self.number, queries.offset(0, k, ITEM_BYTES))
            b = block.at(K, tile % SLOTS, keys.offset(0, k, ITEM_BYTES))
            emitter = Wgmma(queries, keys, adds=k > 0)
            program.emit(
                emitter.multiply(emitter.issuing(record), a, b, _first(self.softmax.scores))
            )
        program.emit(ptx.commit_products())

    def _issue_totals(self, tile: Expr) -> None:
        program, record, values = self.program, self.plan.records[1], self.plan.layouts[V]
        emitter = Wgmma(None, values)
        program.emit(ptx.begin_products())
        with program.unrolled("step", self.block.tiling.keys // record.shape.k) as step:
            a = load(self.softmax.shares, [0, step, 0])
            b = self.block.at(V, tile % SLOTS, values.offset(0, step * record.shape.k, ITEM_BYTES))
            program.emit(emitter.multiply(emitter.issuing(record), a, b, _first(self.totals.sums)))
        program.emit(ptx.commit_products())

    def _take_scores(self, tile: Expr, pending: int) -> None:
        self.program.emit(ptx.await_products(pending))
        self.program.pin(self.softmax.scores)
        self.block.release(K, tile)
        self.block.place.score(self.softmax, self.warp_row, self.block.first_tile + tile)
        self.softmax.find_largest()
        self.softmax.exponentiate()
        self.program.pin(self.softmax.scores)

    def _take_totals(self, tile: Expr) -> None:
        self.program.emit(ptx.await_products(0))
        self.program.pin(self.totals.sums)
        self.program.pin(self.softmax.shares)
        self.block.release(V, tile)

    def _hand_over(self) -> None:
        way = self.softmax.way
        self.totals.decay(0, self.totals.fragments)
        with self.program.unrolled("span", way.keys // way.span) as span:
            self.softmax.hand_over(span, place=span)
        self.program.pin(self.totals.sums)
        self.program.pin(self.softmax.shares)


def _first(fragments: Buffer) -> Expr:
    return load(fragments, [0, 0, 0])
