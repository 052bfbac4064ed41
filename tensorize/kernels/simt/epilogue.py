"""Turn a block's sums into the kernel's output."""

from dataclasses import dataclass

from tensorize.intrin.instruction import Shape
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.warp_emitters import FragmentEmitter
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.results import Totals, Trades
from tensorize.kernels.simt.runs import Run
from tensorize.kernels.simt.tiling import Tiling
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Buffer, Expr, cast, dtype_of, index, load, ravel, substitute


@dataclass(frozen=True, eq=False)
class Position:
    """Where a block lies in the contraction, and a warp in its block."""

    batch: Expr
    block_m: Expr
    block_n: Expr
    warp_m: Expr
    warp_n: Expr
    warp_k: Expr
    # Where its own results begin, if it overlaps another block.
    own_m: Expr
    own_n: Expr


class Epilogue:
    def __init__(self, program: Program, tiling: Tiling, position: Position, sums: Buffer) -> None:
        self.program, self.tiling, self.position, self.sums = program, tiling, position, sums
        self.problem, self.instruction = tiling.problem, tiling.problem.instruction
        self.item_bytes = self.instruction.c.staged_bytes

    def from_registers(self) -> None:
        layout, to, at = self.instruction.c, self.problem.destination, self.position
        assert isinstance(layout, InLanes)
        most = to.widest if self.tiling.trades_sums else layout.run_along(to.along)
        trades = Trades(layout, self.instruction.shape, self.tiling.repeat, to, most)
        runs = trades.runs(self.program, lambda *x: load(self.sums, x), dtype_of(self.sums))
        for m, n, total in runs:
            self._finish(trades.run, at.warp_m + m, at.warp_n + n, total)

    def through_shared(self, memory: Buffer) -> None:
        self.program.barrier()  # the last tile may still be in use
        if isinstance(self.instruction.c, InLanes):
            self._add_shares(memory, self.instruction.c)
        else:
            self._from_opaque_fragments(memory)

    def _add_shares(self, memory: Buffer, layout: InLanes) -> None:
        """The first warps along k take the others' sums, register for register."""
        program, tiling, at = self.program, self.tiling, self.position
        count = min(layout.registers, VECTOR_BYTES // self.item_bytes)
        threads, nbytes = tiling.warps // tiling.warps_k * layout.lanes, count * self.item_bytes
        pieces = Shape(tiling.repeat.m, tiling.repeat.n, layout.registers // count)
        part = program.array("part", count, dtype_of(self.sums))

        def place(share: Expr, piece: list[Expr]) -> Expr:
            offset = ravel([share, *piece, program.thread % threads], [1, *pieces, threads])
            return load(memory, [program.simplified(offset * nbytes)])

        with program.when(at.warp_k > 0), program.nest(**pieces._asdict()) as (i, j, run):
            ends = place(at.warp_k - 1, [i, j, run]), load(self.sums, [i, j, run * count])
            program.emit(program.dialect.move(*ends, nbytes))
        program.barrier()
        with program.when(at.warp_k < 1):
            with program.nest(share=tiling.warps_k - 1, **pieces._asdict()) as (share, i, j, run):
                ends = load(part, [0]), place(share, [i, j, run])
                program.emit(program.dialect.move(*ends, nbytes))
                with program.unrolled("step", count) as step:
                    total = load(self.sums, [i, j, run * count + step])
                    program.assign(total, total + load(part, [step]))
            self.from_registers()

    def _from_opaque_fragments(self, memory: Buffer) -> None:
        program, tiling, at, instruction = (
            self.program,
            self.tiling,
            self.position,
            self.instruction,
        )
        assert isinstance(instruction.emit, FragmentEmitter)

        def place(share: Expr, m: Expr, n: Expr) -> Expr:
            offset = ((share * tiling.block.m + m) * tiling.sums_pitch + n) * self.item_bytes
            return load(memory, [program.simplified(offset)])

        with program.nest(i=tiling.repeat.m, j=tiling.repeat.n) as (i, j):
            corner = at.warp_m + i * instruction.shape.m, at.warp_n + j * instruction.shape.n
            tile, fragment = place(at.warp_k, *corner), load(self.sums, [i, j, 0])
            program.emit(instruction.emit.store(instruction, tile, tiling.sums_pitch, fragment))
        program.barrier()

        by_columns = self.problem.destination.along == "m"
        run = self.problem.destination.run(1 if by_columns else VECTOR_BYTES // self.item_bytes)
        rows, per_row, count = tiling.block.m, tiling.block.n // run.width, run.width
        total, part = (program.array(x, count, dtype_of(self.sums)) for x in ("total", "part"))
        with program.loop(ceil_div(rows * per_row, program.threads), name="turn") as turn:
            i = turn * program.threads + program.thread
            m, n = (i % rows, i // rows) if by_columns else (i // per_row, i % per_row * count)
            with program.when(i < rows * per_row):
                for share in range(tiling.warps_k):
                    ends = load(part if share else total, [0]), place(index(share), m, n)
                    program.emit(program.dialect.move(*ends, count * self.item_bytes))
                    for x in range(count if share else 0):
                        program.assign(load(total, [x]), load(total, [x]) + load(part, [x]))
                self._finish(run, m, n, lambda j: load(total, [j]))

    def _finish(self, run: Run, m: Expr, n: Expr, total: Totals) -> None:
        """From (m, n) in the block."""
        at = self.position
        first = at.batch, at.block_m + m, at.block_n + n
        sides = (at.block_m, at.own_m, m), (at.block_n, at.own_n, n)
        overlapping = (x for x in sides if not self.program.bounds.are_equal(*x[:2]))
        with self.program.when(*(start + place >= own for start, own, place in overlapping)):
            store_results(self.program, self.problem, run, first, total)


def store_results(
    program: Program, problem: Contraction, run: Run, first: tuple[Expr, Expr, Expr], total: Totals
) -> None:
    def finish(step: Expr, value: Expr) -> Expr:
        return substitute(value, {problem.total: cast(dtype_of(problem.total), total(step))})

    problem.destination.store(program, run, first, finish)
