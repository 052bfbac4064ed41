"""A main loop with no shared memory and no barrier: each warp loads its own fragments.

The block's warps share the work of prefetching, so that those loads find their tile in the cache.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tensorize.intrin.lanes_tir import fragments
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.readers import Reader
from tensorize.kernels.simt.tiled import BlockWriter
from tensorize.kernels.simt.tiles import BANK_BYTES
from tensorize.kernels.simt.tiling import Tiling
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Expr


@dataclass(frozen=True, eq=False, kw_only=True)
class DirectTiling(Tiling):
    """`stages` counts the tile that is being multiplied, and those prefetched ahead of it."""

    readers: tuple[Reader, Reader]

    @property
    def codes(self) -> None:
        return None

    @property
    def slots(self) -> int:
        return 0

    @property
    def trades_sums(self) -> bool:
        """Its lanes lie along a line already, and it has no registers to spare."""
        return False

    @cached_property
    def registers(self) -> int:
        device, words = self.problem.device, 0.0
        for reader, count in zip(self.readers, self.repeat, strict=False):
            held = self.steps * count * reader.operand.words
            words += held * (1 + reader.overhead * reader.matrix.growth)
        sums = self.tile_m * self.tile_n * self.problem.instruction.c.staged_bytes
        # A whole warp shares most addresses here.
        return sums // (4 * device.lanes) + int(words) + device.spare_registers // 2

    @cached_property
    def tile_cycles(self) -> tuple[float, float, float]:
        """The first-level cache takes the part of shared memory."""
        cache = memory = 0.0
        for reader, tile, rows in zip(self.readers, self.repeat, self.block, strict=False):
            operand, growth = reader.operand, reader.matrix.growth
            each = operand.lanes * operand.carriers * operand.staged_bytes * growth / BANK_BYTES
            cache += self.warps * self.steps * tile * max(each, reader.accesses)
            memory += (
                rows
                * self.block.k
                * operand.bits
                / 8
                * growth
                / self.problem.device.pace.bytes_per_cycle
            )
        return super().tile_cycles[0], cache, memory


class Direct(BlockWriter):
    tiling: DirectTiling

    def write(self) -> Code:
        program, tiling, at = self.program, self.tiling, self.position
        repeat = tiling.repeat._replace(k=tiling.steps)
        held = [program.declare(fragments(self.instruction, name, repeat)) for name in "ab"]
        rows = at.block_m + at.warp_m, at.block_n + at.warp_n
        if tiling.stages > 1:
            with program.unrolled("ahead", tiling.stages - 1) as number:
                self._prefetch(number)
        self._clear_sums()
        with program.loop(tiling.counts.k, name="tile") as number:
            if tiling.stages > 1:
                self._prefetch(number + (tiling.stages - 1))
            step = (number * tiling.warps_k + at.warp_k) * tiling.steps
            for reader, buffer, row in zip(tiling.readers, held, rows, strict=True):
                reader.load(program, buffer, at.batch, row, step)
            self._multiply(held, repeat)
        self._finish_sums()
        return program.code(tiling.problem.arguments)

    def _prefetch(self, number: Expr) -> None:
        program, tiling, at = self.program, self.tiling, self.position
        steps, warp = tiling.warps_k * tiling.steps, program.thread // program.device.lanes
        sides = zip(tiling.readers, (at.block_m, at.block_n), tiling.block, strict=False)
        for reader, row, rows in sides:
            pieces = reader.pieces(program, at.batch, row, number * steps, rows, steps)
            if pieces is None:
                continue
            surface, count, place = pieces
            with program.unrolled("turn", ceil_div(count, tiling.warps)) as turn:
                piece = turn * tiling.warps + warp
                with program.when(number < tiling.counts.k, piece < count):
                    line, byte = map(program.simplified, place(piece))
                    program.emit(reader.loads.prefetch(surface, line, byte))
