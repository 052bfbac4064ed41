"""Turn a warp's sums into the kernel's output."""

from tensorize.intrin.instruction import Shape
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import GROUP
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.boxes import Boxes
from tensorize.kernels.ring.tiling import RingTiling
from tensorize.kernels.simt.epilogue import store_results
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.results import Trades
from tensorize.kernels.simt.runs import item_bytes
from tensorize.kernels.simt.tiles import Swizzled
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    cast,
    dtype_of,
    index,
    load,
    shape_of,
    substitute,
)

# Sums lie as those of `mma` do, and a warp's next rows lie as those of `wgmma`.
LAYOUT = InLanes("float32", "n2 n4 m1 m2 m4", "n1 m8")
FRAGMENT = Shape(ROWS, 8, 1)


class WarpEpilogue:
    """`corner` is the batch, the m and the n of the warp's first sum."""

    def __init__(
        self, program: Program, tiling: RingTiling, corner: tuple[Expr, Expr, Expr], sums: Buffer
    ) -> None:
        self.program, self.tiling, self.corner, self.sums = program, tiling, corner, sums
        self.problem, (rows, _, registers) = tiling.problem.contraction, shape_of(sums)
        self.repeat = Shape(rows, registers // LAYOUT.registers, 1)

    def _sum(self, i: Expr, j: Expr, register: Expr) -> Expr:
        return load(self.sums, [i, 0, j * LAYOUT.registers + register])

    def from_registers(self) -> None:
        to, (batch, first_m, first_n) = self.problem.destination, self.corner
        trades = Trades(LAYOUT, FRAGMENT, self.repeat, to, to.widest)
        for m, n, total in trades.runs(self.program, self._sum, dtype_of(self.sums)):
            first = batch, first_m + m, first_n + n
            store_results(self.program, self.problem, trades.run, first, total)

    def relayed(self, memory: Buffer, consumer: Expr, done: int | Expr = 0) -> None:
        """Each warp puts pieces of its results in memory of its own, and TMA stores them.

        `done` counts the pieces before these.
        """
        program, tiling, to = self.program, self.tiling, self.problem.destination
        assert tiling.problem.result is not None
        layout, lanes, size = tiling.relay_layout, program.device.lanes, item_bytes(to.element)
        boxes, width = Boxes(tiling.problem.result, layout), layout.line_bytes // size
        lane, warp = program.thread % lanes, program.thread % GROUP // lanes
        own = tiling.relay_start + (consumer * (GROUP // lanes) + warp) * tiling.relay_bytes
        pair, swizzled = LAYOUT.run_along("n"), Swizzled(layout.lines, layout.line_bytes)
        results, (batch, first_m, first_n) = (
            program.array("results", pair, dtype_of(to.element)),
            self.corner,
        )
        run, pieces = to.run(pair), self.repeat.n * FRAGMENT.n // width
        with program.nest(i=self.repeat.m, piece=pieces) as (i, piece):
            start = program.simplified(
                own + (done + i * pieces + piece) % tiling.relays * layout.panel_bytes
            )
            top, left = first_m + i * ROWS, first_n + piece * width
            with program.when(ptx.is_elected()):
                program.emit(ptx.await_stores(tiling.relays - 1))
            program.emit(ptx.warp_barrier())
            with program.nest(j=width // FRAGMENT.n, half=2) as (j, half):
                row, column = (index(LAYOUT.position(x, lane, half * pair)) for x in "mn")
                column += j * FRAGMENT.n
                # TMA leaves out what lies beyond an edge, so any element will do there.
                point = to.nearest(program, run, (batch, top + row, left + column))
                value_at = run.read(program, to.value, point)
                with program.unrolled("step", pair) as step:
                    total = self._sum(i, piece * (width // FRAGMENT.n) + j, half * pair + step)
                    known = {self.problem.total: cast(dtype_of(self.problem.total), total)}
                    program.assign(load(results, [step]), substitute(value_at(step), known))
                place = load(memory, [start + swizzled.offset(program, row, column * size)])
                program.emit(program.dialect.move(place, load(results, [0]), pair * size))
            program.emit(ptx.publish_to_copy_engine())
            program.emit(ptx.warp_barrier())
            with program.when(ptx.is_elected()):
                corner = dict(zip((x.var for x in to.axes), (batch, top, left), strict=True))
                boxes.store(program, load(memory, [start]), corner)
