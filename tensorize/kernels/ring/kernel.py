"""The kernel: one thread fills a ring of slots by TMA, and the matrix unit empties it.

A block takes tiles until there are none left, and the ring runs on from one tile into the next.
Each slot has two barriers. `full` completes when the slot's bytes have landed, and `empty` when
the products that read it have finished. Two blocks of a cluster take tiles one above the other.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from tensorize.kernels.kernel import Code
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.boxes import Boxes
from tensorize.kernels.ring.program import GroupProgram
from tensorize.kernels.ring.tiling import BARRIER_BYTES, TILE_ALIGNMENT, RingTiling
from tensorize.tir.expressions import Expr, cast, dtype_of, index, load, unravel

# Attributes of the function: whether any smaller grid does the same work, and a cluster's blocks.
PERSISTENT, CLUSTER = "tensorize.persistent", "tensorize.cluster"


class Ring(ABC):
    def __init__(self, tiling: RingTiling, b_sharers: int = 1, tells_leader: bool = False) -> None:
        self.tiling, self.problem = tiling, tiling.problem
        self.program = program = GroupProgram(self.problem.device, tiling.blocks, tiling.threads)
        self.memory = program.shared(tiling.shared_bytes, TILE_ALIGNMENT)
        self.feeds = self.problem.a, self.problem.b
        # The ring as each operand's elements.
        self.views = [program.view(self.memory, dtype_of(x.access.read)) for x in self.feeds]
        contraction, (a, b) = self.problem.contraction, tiling.layouts
        rounds_a = contraction.a.needs_rounding and not self.problem.a_in_registers
        self.boxes = (
            Boxes(self.problem.a, a, 1, rounds_a, tells_leader),
            Boxes(self.problem.b, b, b_sharers, contraction.b.needs_rounding, tells_leader),
        )

    def write(self) -> Code:
        program, tiling = self.program, self.tiling
        with program.when(program.thread < 1):
            program.emit(ptx.require_alignment(load(self.memory, [0]), TILE_ALIGNMENT))
            for boxes in self.boxes:
                program.emit(ptx.prefetch(boxes.map))
            self._initialise()
            program.emit(ptx.publish_barriers())
        self._work()
        code = program.code(self.problem.contraction.arguments)
        function = code.function.with_attr({PERSISTENT: True, CLUSTER: tiling.cluster})
        return replace(code, function=function, instructions=(tiling.record,))

    def _barrier(self, number: Expr | int) -> Expr:
        offset = self.tiling.barriers_start + index(number) * BARRIER_BYTES
        return load(self.memory, [self.program.simplified(offset)])

    def _full(self, use: Expr) -> Expr:
        """A use counts the slots that the block has filled before."""
        return self._barrier(use % self.tiling.slots)

    def _empty(self, use: Expr) -> Expr:
        return self._barrier(self.tiling.slots + use % self.tiling.slots)

    def _start(self, side: int, use: Expr) -> Expr:
        """Of an operand's tile, in its elements."""
        tiling, size = self.tiling, self.feeds[side].access.item_bytes
        return (
            use % tiling.slots * (tiling.slot_bytes // size) + side * tiling.tile_bytes[0] // size
        )

    @abstractmethod
    def _initialise(self) -> None:
        """The barriers."""

    @abstractmethod
    def _work(self) -> None:
        """From before the other threads know of the barriers."""

    def _meet(self) -> None:
        """With all the threads that may signal this block's barriers."""
        program = self.program
        program.emit(ptx.cluster_barrier()) if self.tiling.cluster > 1 else program.barrier()

    @contextmanager
    def _tiles(self, first: Expr | int, step: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Every `step`th of the block's tiles: how many came before, its batch, m and n."""
        program, tiling = self.program, self.tiling
        # A chip with fewer processors is given fewer blocks.
        blocks = program.named("blocks", ptx.blocks_launched(), tiling.blocks + 1)
        later = tirx.Div(*(cast("int32", x) for x in (tiling.tiles - 1 - program.block, blocks)))
        own = program.named("own", later + 1, tiling.tiles + 1)
        with program.span(0, (own - first + step - 1) // step, tiling.tiles, name="pass") as count:
            before = program.named("before", count * step + first, tiling.tiles)
            number = program.named("tile", before * blocks + program.block, tiling.tiles)
            (rows, columns, _), band = tiling.counts, tiling.band
            tile = number % (rows * columns)
            top, inside = tile // (band * columns) * band, tile % (band * columns)
            row, column = top + inside % band, inside // band
            if last := rows % band:
                row = tirx.Select(top < rows - last, row, top + inside % last)
                column = tirx.Select(top < rows - last, column, inside // last)
            m = program.named("row", row, rows) * tiling.block.m
            n = program.named("column", column, columns) * tiling.block.n
            yield before, program.simplified(number // (rows * columns)), m, n

    def _produce(self) -> None:
        program, tiling = self.program, self.tiling
        with (
            program.when(ptx.is_elected()),
            self._tiles(0, 1) as (before, batch, m, n),
            program.loop(tiling.counts.k) as k,
        ):
            use = before * tiling.counts.k + k
            program.await_use(self._empty(use), use, tiling.slots, earlier=1)
            self._fill(use, (batch, m, n), k)

    @abstractmethod
    def _fill(self, use: Expr, corner: tuple[Expr, Expr, Expr], number: Expr) -> None:
        """With that tile along k. Zeros from beyond a tensor's edge count as bytes too."""

    def _copy(self, side: int, use: Expr, batch: Expr, first_row: Expr, number: Expr) -> None:
        program, tiling, problem = self.program, self.tiling, self.problem
        boxes, row_axes = self.boxes[side], (problem.roles.m, problem.roles.n)[side]
        own = program.block % boxes.sharers
        for row, k, offset in boxes.cut((tiling.height, tiling.b_rows)[side], tiling.block.k, own):
            point = unravel(batch, problem.roles.batch) | unravel(first_row + row, row_axes)
            point |= unravel(number // tiling.inner_count, problem.outer_k)
            point |= unravel(number % tiling.inner_count * tiling.block.k + k, problem.inner_k)
            to = load(self.views[side], [program.simplified(self._start(side, use) + offset)])
            boxes.copy(program, to, self._full(use), point)
