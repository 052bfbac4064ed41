"""What fused attention on a ring has on any chip: one thread streams K and V."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tvm import tirx

from tensorize.intrin.nvidia.wgmma_emitters import GROUP
from tensorize.kernels.kernel import Code
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.attention.plan import ITEM_BYTES, SLOTS, GroupPlan
from tensorize.kernels.ring.boxes import Boxes
from tensorize.kernels.ring.program import GroupProgram
from tensorize.kernels.ring.tiling import TILE_ALIGNMENT
from tensorize.kernels.simt.attention.place import Place
from tensorize.kernels.simt.attention.softmax import OnlineSoftmax
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.staging import Staging
from tensorize.kernels.simt.tiles import SharedTile, Swizzled
from tensorize.tir.expressions import Expr, cast, constant, index, load, unravel

K, V, Q, BARRIERS = range(4)
# The number of one of the block's barriers.
VOTE = 1


@dataclass(frozen=True)
class _InPanels(Swizzled):
    """As TMA would have left it."""

    panel_width: int = 0

    def parts(self, program: Program, line: Expr, byte: Expr) -> tuple[Expr, Expr]:
        width = self.panel_width
        straight, moved = Swizzled(self.lines, width).parts(program, line, byte % width)
        return program.simplified(straight + byte // width * (self.lines * width)), moved


class RingAttention(ABC):
    # The warps besides the consumers' that follow the sweeps.
    helpers = 1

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
                    program.emit(ptx.initialise(self.empty(side, slot), self._readers))
            self._initialise()
            program.emit(ptx.publish_barriers())
        self._work()
        code = program.code({x: i for i, x in enumerate(self.problem.attention.parameters)})
        return replace(code, instructions=plan.records)

    @property
    @abstractmethod
    def _readers(self) -> int:
        """The arrivals that empty a slot."""

    def _initialise(self) -> None:  # noqa: B027
        """Any further barriers."""

    @abstractmethod
    def _work(self) -> None:
        """From before the other threads know of the barriers."""

    def at(self, side: int, slot: Expr, element: int | Expr = 0) -> Expr:
        offset = self.plan.start(side, slot) + element * ITEM_BYTES
        return load(self.memory, [self.program.simplified(offset)])

    def _full(self, side: int, tile: Expr) -> Expr:
        return self.at(BARRIERS, side * SLOTS + tile % SLOTS)

    def empty(self, side: int, tile: Expr) -> Expr:
        return self._full(2 + side, tile)

    def await_tile(self, side: int, tile: Expr) -> None:
        self.program.await_use(self._full(side, tile), tile, SLOTS)

    def stage_queries(self, slot: Expr, threads: int) -> None:
        """The rows of one instruction. Each of the threads has then published its own part."""
        program, (rows, depth) = self.program, self.plan.sides[Q]
        layout = _InPanels(rows, depth * ITEM_BYTES, panel_width=self.plan.layouts[Q].line_bytes)
        tile = SharedTile(program, self.memory, 0, layout, across=False)
        first_row, start = self.place.first_row + slot * rows, index(self.plan.start(Q, slot))
        staging = Staging(self.problem.q, tile, self.place.batch, first_row, threads)
        staging.fetch(index(0), start)
        staging.deliver(index(0), start)
        if staging.is_asynchronous:
            program.emit(program.dialect.commit_copies())
            program.emit(program.dialect.await_copies(0))
        program.emit(ptx.publish_to_copy_engine())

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
            voters = self.helpers * self.problem.device.lanes + self.plan.consumers * GROUP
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
                for side, boxes in enumerate(self.boxes):
                    full = self._full(side, tile)
                    program.await_use(self.empty(side, tile), tile, SLOTS, earlier=1)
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
