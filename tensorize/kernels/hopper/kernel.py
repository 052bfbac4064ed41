"""Warp groups multiply what the ring holds.

Each block of a cluster copies half of B to both, so a slot is empty only once both have read it.
"""

from __future__ import annotations

from tensorize.intrin.instruction import Shape, register_with_tvm
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.lanes_tir import fragments
from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import GROUP, Wgmma
from tensorize.kernels.hopper import ptx as wgmma
from tensorize.kernels.hopper.program import roles
from tensorize.kernels.hopper.tiling import GroupTiling, promotes
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.epilogue import WarpEpilogue
from tensorize.kernels.ring.fragments import load_fragments
from tensorize.kernels.ring.kernel import Ring
from tensorize.kernels.ring.program import WARPS
from tensorize.kernels.ring.tiling import WARP_ROWS
from tensorize.tir.expressions import Buffer, Expr, index, load, shape_of


class GroupRing(Ring):
    tiling: GroupTiling

    def __init__(self, tiling: GroupTiling) -> None:
        super().__init__(tiling, b_sharers=tiling.cluster)

    def _turn(self, consumer: Expr) -> Expr:
        return self._barrier(2 * self.tiling.slots + consumer)

    def _initialise(self) -> None:
        program, tiling = self.program, self.tiling
        with program.unrolled("slot", tiling.slots) as slot:
            program.emit(ptx.initialise(self._full(slot), 1))
            program.emit(ptx.initialise(self._empty(slot), WARPS * tiling.sharers * tiling.cluster))
        for consumer in range(tiling.consumers * tiling.alternate):
            program.emit(ptx.initialise(self._turn(index(consumer)), WARPS))

    def _work(self) -> None:
        self._meet()
        for consumer in roles(self.program, self.tiling.consumers):
            self._produce() if consumer is None else self._consume(consumer)
        if self.tiling.cluster > 1:
            self._meet()

    def _fill(self, use: Expr, corner: tuple[Expr, Expr, Expr], number: Expr) -> None:
        self.program.emit(ptx.arrive_expecting(self._full(use), sum(self.tiling.loaded_bytes)))
        for side in range(2):
            self._copy(side, use, corner[0], corner[1 + side], number)

    def _consume(self, consumer: Expr) -> None:
        program, tiling, problem = self.program, self.tiling, self.problem
        repeat = Shape(tiling.rows // ROWS, 1, tiling.depth)
        sums = program.declare(fragments(tiling.record, "c", repeat))
        part = program.declare(fragments(tiling.record, "c", repeat)) if promotes(problem) else sums
        first, step = (consumer, tiling.consumers) if tiling.alternate else (0, 1)
        first_row = index(0) if tiling.alternate else consumer * tiling.rows
        # Registers that products read or write cannot be touched until those have finished.
        overlaps = not (promotes(problem) or problem.a_in_registers)
        with self._tiles(first, step) as (before, batch, m, n):
            self._clear(sums)
            if tiling.alternate:
                # A parity tells only two phases apart, so neither may run ahead of the other.
                parity = program.simplified((before // 2 + 1 - consumer) % 2)
                program.emit(ptx.await_phase(self._turn(consumer), parity))
            with program.loop(tiling.counts.k) as k:
                use = before * tiling.counts.k + k
                program.await_use(self._full(use), use, tiling.slots)
                if promotes(problem):
                    self._clear(part)
                self._multiply(use, first_row, part, repeat, pending=int(overlaps))
                with program.when(k >= int(overlaps)):
                    self._release(use + tiling.slots - int(overlaps))
                if promotes(problem):
                    with program.nest(i=repeat.m, j=1, register=shape_of(sums)[2]) as at:
                        program.assign(load(sums, at), load(sums, at) + load(part, at))
            if tiling.alternate:
                self.program.signal(self._turn(1 - consumer))
            if overlaps:
                program.emit(wgmma.await_products(0))
                self.program.emit(wgmma.pin(sums))
                self._release((before + 1) * tiling.counts.k - 1)
            warp_row = program.thread % GROUP // problem.device.lanes * WARP_ROWS
            epilogue = WarpEpilogue(program, tiling, (batch, m + first_row + warp_row, n), sums)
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
            assert isinstance(record.a, InLanes)
            start = self._start(0, use)
            load_fragments(program, tiling, record.a, held, self.views[0], start, first_row)
            self.program.emit(wgmma.pin(held))
        variant = Wgmma(None if held is not None else a, b).issuing(record)
        intrinsic = register_with_tvm(variant, Shape(1, 1, 1))
        program.emit(wgmma.begin_products())
        with program.unrolled("step", repeat.k) as step, program.unrolled("i", repeat.m) as i:
            k = step * record.shape.k
            left = self._start(0, use) + a.offset(first_row + i * ROWS, k, size)
            corners = [
                (self.views[0], [left]) if held is None else (held, [i, step, index(0)]),
                (self.views[1], [self._start(1, use) + b.offset(0, k, size)]),
                (sums, [i, index(0), index(0)]),
            ]
            program.tile(intrinsic, corners)
        program.emit(wgmma.commit_products())
        program.emit(wgmma.await_products(pending))
        if not pending:
            self.program.emit(wgmma.pin(sums))
            if held is not None:
                self.program.emit(wgmma.pin(held))
                program.emit(ptx.warp_barrier())  # one lane answers for the loads of all

    def _release(self, use: Expr) -> None:
        if self.tiling.cluster == 1:
            self.program.signal(self._empty(use))
            return
        lane = self.program.thread % self.problem.device.lanes
        with self.program.when(lane < self.tiling.cluster):
            self.program.emit(ptx.arrive_in(lane, self._empty(use)))

    def _clear(self, sums: Buffer) -> None:
        self.program.clear(sums)
        self.program.emit(wgmma.pin(sums))
