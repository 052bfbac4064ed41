"""The kernel: one thread fills a ring of slots by TMA, and warp groups multiply what they hold.

A block takes tiles until there are none left, and the ring runs on from one tile into the next.
Each slot has two barriers. `full` completes when the slot's bytes have landed, and `empty` when
every warp that reads it has seen its products finish. Two blocks of a cluster take tiles one above
the other: each copies half of B to both, so a slot is empty only once both have read it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from tensorize.intrin.instruction import Shape, register_with_tvm
from tensorize.intrin.lanes_tir import fragments
from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import Wgmma
from tensorize.kernels.hopper import ptx
from tensorize.kernels.hopper.boxes import Boxes
from tensorize.kernels.hopper.epilogue import GroupEpilogue
from tensorize.kernels.hopper.fragments import load_fragments
from tensorize.kernels.hopper.program import WARPS, GroupProgram
from tensorize.kernels.hopper.tiling import (
    BARRIER_BYTES,
    TILE_ALIGNMENT,
    GroupTiling,
)
from tensorize.kernels.kernel import Code
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    cast,
    dtype_of,
    index,
    load,
    shape_of,
    unravel,
)

# Attributes of the function: whether any smaller grid does the same work, and a cluster's blocks.
PERSISTENT, CLUSTER = "tensorize.persistent", "tensorize.cluster"


class Ring:
    def __init__(self, tiling: GroupTiling) -> None:
        self.tiling, self.problem = tiling, tiling.problem
        self.program = program = GroupProgram(self.problem.device, tiling.blocks, tiling.threads)
        self.memory = program.shared(tiling.shared_bytes, TILE_ALIGNMENT)
        self.feeds = self.problem.a, self.problem.b
        # The ring as each operand's elements.
        self.views = [program.view(self.memory, dtype_of(x.access.read)) for x in self.feeds]
        contraction, (a, b) = self.problem.contraction, tiling.layouts
        rounds_a = contraction.a.needs_rounding and not self.problem.a_in_registers
        self.boxes = (
            Boxes(self.problem.a, a, 1, rounds_a),
            Boxes(self.problem.b, b, tiling.cluster, contraction.b.needs_rounding),
        )

    def write(self) -> Code:
        program, tiling = self.program, self.tiling
        with program.when(program.thread < 1):
            self._initialise()
        program.emit(ptx.cluster_barrier()) if tiling.cluster > 1 else program.barrier()
        for consumer in program.roles(tiling.consumers):
            if consumer is None:
                with program.when(ptx.is_elected()):
                    self._produce()
            else:
                self._consume(consumer)
        if tiling.cluster > 1:  # the other block may still signal this one's barriers
            program.emit(ptx.cluster_barrier())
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

    def _turn(self, consumer: Expr) -> Expr:
        return self._barrier(2 * self.tiling.slots + consumer)

    def _start(self, side: int, use: Expr) -> Expr:
        """Of an operand's tile, in its elements."""
        a, b = self.tiling.tile_bytes
        size = self.feeds[side].access.item_bytes
        return use % self.tiling.slots * ((a + b) // size) + side * a // size

    def _initialise(self) -> None:
        program, tiling = self.program, self.tiling
        program.emit(ptx.require_alignment(load(self.memory, [0]), TILE_ALIGNMENT))
        for boxes in self.boxes:
            program.emit(ptx.prefetch(boxes.map))
        with program.unrolled("slot", tiling.slots) as slot:
            program.emit(ptx.initialise(self._full(slot), 1))
            program.emit(ptx.initialise(self._empty(slot), WARPS * tiling.sharers * tiling.cluster))
        for consumer in range(tiling.consumers * tiling.alternate):
            program.emit(ptx.initialise(self._turn(index(consumer)), WARPS))
        program.emit(ptx.publish_barriers())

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
        with self._tiles(0, 1) as (before, batch, m, n), program.loop(tiling.counts.k) as k:
            use = before * tiling.counts.k + k
            parity = program.simplified((use // tiling.slots + 1) % 2)
            program.emit(ptx.await_phase(self._empty(use), parity))
            # Zeros from beyond a tensor's edge count as bytes too.
            program.emit(ptx.arrive_expecting(self._full(use), sum(tiling.loaded_bytes)))
            self._copy(0, use, batch, m, k)
            self._copy(1, use, batch, n, k)

    def _copy(self, side: int, use: Expr, batch: Expr, first_row: Expr, number: Expr) -> None:
        program, tiling, problem = self.program, self.tiling, self.problem
        boxes, row_axes = self.boxes[side], (problem.roles.m, problem.roles.n)[side]
        own = program.block % boxes.sharers
        for row, k, offset in boxes.cut(tiling.block[side], tiling.block.k, own):
            point = unravel(batch, problem.roles.batch) | unravel(first_row + row, row_axes)
            point |= unravel(number // tiling.inner_count, problem.outer_k)
            point |= unravel(number % tiling.inner_count * tiling.block.k + k, problem.inner_k)
            to = load(self.views[side], [program.simplified(self._start(side, use) + offset)])
            boxes.copy(program, to, self._full(use), point)

    def _consume(self, consumer: Expr) -> None:
        program, tiling, problem = self.program, self.tiling, self.problem
        repeat = Shape(tiling.rows // ROWS, 1, tiling.depth)
        sums = program.declare(fragments(tiling.record, "c", repeat))
        part = program.declare(fragments(tiling.record, "c", repeat)) if problem.promotes else sums
        first, step = (consumer, tiling.consumers) if tiling.alternate else (0, 1)
        first_row = index(0) if tiling.alternate else consumer * tiling.rows
        # Registers that products read or write cannot be touched until those have finished.
        overlaps = not (problem.promotes or problem.a_in_registers)
        with self._tiles(first, step) as (before, batch, m, n):
            self._clear(sums)
            if tiling.alternate:
                # A parity tells only two phases apart, so neither may run ahead of the other.
                parity = program.simplified((before // 2 + 1 - consumer) % 2)
                program.emit(ptx.await_phase(self._turn(consumer), parity))
            with program.loop(tiling.counts.k) as k:
                use = before * tiling.counts.k + k
                parity = program.simplified(use // tiling.slots % 2)
                program.emit(ptx.await_phase(self._full(use), parity))
                if problem.promotes:
                    self._clear(part)
                self._multiply(use, first_row, part, repeat, pending=int(overlaps))
                with program.when(k >= int(overlaps)):
                    self._release(use + tiling.slots - int(overlaps))
                if problem.promotes:
                    with program.nest(i=repeat.m, j=1, register=shape_of(sums)[2]) as at:
                        program.assign(load(sums, at), load(sums, at) + load(part, at))
            if tiling.alternate:
                self._signal(self._turn(1 - consumer))
            if overlaps:
                program.emit(ptx.await_products(0))
                self.program.pin(sums)
                self._release((before + 1) * tiling.counts.k - 1)
            epilogue = GroupEpilogue(program, tiling, (batch, m + first_row, n), sums)
            epilogue.relayed(self.memory, consumer) if tiling.relay else epilogue.from_registers()
        if tiling.relay:
            with program.when(ptx.is_elected()):
                program.emit(ptx.await_stores(0))

    def _multiply(
        self, use: Expr, first_row: Expr, sums: Buffer, repeat: Shape, pending: int
    ) -> None:
        program, tiling, record = self.program, self.tiling, self.tiling.record
        (a, b), size, held = tiling.layouts, self.problem.item_bytes, None
        if self.problem.a_in_registers:
            held = program.declare(fragments(record, "a", repeat))
            load_fragments(program, tiling, held, self.views[0], self._start(0, use), first_row)
            self.program.pin(held)
        variant = Wgmma(None if held is not None else a, b).issuing(record)
        intrinsic = register_with_tvm(variant, Shape(1, 1, 1))
        program.emit(ptx.begin_products())
        with program.unrolled("step", repeat.k) as step, program.unrolled("i", repeat.m) as i:
            k = step * record.shape.k
            left = self._start(0, use) + a.offset(first_row + i * ROWS, k, size)
            corners = [
                (self.views[0], [left]) if held is None else (held, [i, step, index(0)]),
                (self.views[1], [self._start(1, use) + b.offset(0, k, size)]),
                (sums, [i, index(0), index(0)]),
            ]
            program.tile(intrinsic, corners)
        program.emit(ptx.commit_products())
        program.emit(ptx.await_products(pending))
        if not pending:
            self.program.pin(sums)
            if held is not None:
                self.program.pin(held)
                program.emit(ptx.warp_barrier())  # one lane answers for the loads of all

    def _release(self, use: Expr) -> None:
        if self.tiling.cluster == 1:
            self._signal(self._empty(use))
            return
        lane = self.program.thread % self.problem.device.lanes
        with self.program.when(lane < self.tiling.cluster):
            self.program.emit(ptx.arrive_in(lane, self._empty(use)))

    def _signal(self, barrier: Expr) -> None:
        with self.program.when(self.program.thread % self.problem.device.lanes < 1):
            self.program.emit(ptx.arrive(barrier))

    def _clear(self, sums: Buffer) -> None:
        self.program.clear(sums)
        self.program.pin(sums)
