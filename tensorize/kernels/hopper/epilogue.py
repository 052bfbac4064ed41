"""Hand a warp group's sums to the epilogue that all GPUs share."""

from collections.abc import Callable

from tensorize.intrin.lanes import InLanes
from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import GROUP
from tensorize.kernels.hopper import ptx
from tensorize.kernels.hopper.tiling import RELAY_PADDING, RELAY_ROWS, GroupTiling
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.epilogue import store_results
from tensorize.kernels.simt.program import Program
from tensorize.tir.expressions import Buffer, Expr, dtype_of, index, load

SUM_BYTES = 4


class GroupEpilogue:
    """`corner` is the batch, the m and the n of the group's first sum."""

    def __init__(
        self, program: Program, tiling: GroupTiling, corner: tuple[Expr, Expr, Expr], sums: Buffer
    ) -> None:
        self.program, self.tiling, self.corner, self.sums = program, tiling, corner, sums
        assert isinstance(tiling.record.c, InLanes)
        self.layout, self.pair = tiling.record.c, tiling.record.c.run_along("n")

    def from_registers(self) -> None:
        program, layout, pair = self.program, self.layout, self.pair
        with program.nest(i=self.tiling.rows // ROWS, run=layout.registers // pair) as (i, run):
            m, n = (layout.position(axis, program.thread % GROUP, run * pair) for axis in "mn")
            self._finish(i * ROWS + m, n, pair, lambda j: load(self.sums, [i, 0, run * pair + j]))

    def relayed(self, memory: Buffer, consumer: Expr) -> None:
        """Each warp turns pieces of its own sums into whole rows, in memory of its own."""
        program, tiling, layout, pair = self.program, self.tiling, self.layout, self.pair
        lanes, width = program.device.lanes, tiling.relay_columns
        lane, warp = program.thread % lanes, program.thread % GROUP // lanes
        own = tiling.relay_start + (consumer * (GROUP // lanes) + warp) * tiling.relay_bytes
        count = VECTOR_BYTES // SUM_BYTES
        total = program.array("total", count, dtype_of(self.sums))

        def place(row: Expr, column: Expr) -> Expr:
            offset = own + (row * (width + RELAY_PADDING) + column) * SUM_BYTES
            return load(memory, [program.simplified(offset)])

        pieces = tiling.columns // width
        with program.nest(i=tiling.rows // ROWS, piece=pieces, half=2) as (i, piece, half):
            program.emit(ptx.warp_barrier())  # the last piece may still be in use
            with program.unrolled("j", width // 8) as j:
                register = layout.register_of({"m": half * RELAY_ROWS, "n": piece * width + j * 8})
                to = place(layout.position("m", lane, 0), layout.position("n", lane, 0) + j * 8)
                first = load(self.sums, [i, 0, register])
                program.emit(program.dialect.move(to, first, pair * SUM_BYTES))
            program.emit(ptx.warp_barrier())
            top = i * ROWS + layout.position("m", warp * lanes, 0) + half * RELAY_ROWS
            with program.unrolled("turn", RELAY_ROWS * width // (lanes * count)) as turn:
                at = (turn * lanes + lane) * count
                row, column = at // width, at % width
                program.emit(
                    program.dialect.move(load(total, [0]), place(row, column), VECTOR_BYTES)
                )
                self._finish(top + row, piece * width + column, count, lambda j: load(total, [j]))

    def _finish(self, m: Expr, n: Expr, count: int, total: Callable[[Expr], Expr]) -> None:
        batch, first_m, first_n = self.corner
        point = batch, first_m + index(m), first_n + index(n)
        store_results(self.program, self.tiling.problem.contraction, point, count, total)
