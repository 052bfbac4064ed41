"""Turn a block's sums into the kernel's output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tensorize.intrin.lanes import InLanes
from tensorize.intrin.lanes_tir import register_after
from tensorize.intrin.warp_emitters import FragmentEmitter
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Run
from tensorize.kernels.simt.tiling import Tiling
from tensorize.kernels.strides import stride_in
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Buffer, Expr, cast, dtype_of, index, load, substitute


@dataclass(frozen=True, eq=False)
class Position:
    """Where a block lies in the contraction, and a warp in its block."""

    batch: Expr
    block_m: Expr
    block_n: Expr
    warp_m: Expr
    warp_n: Expr
    warp_k: Expr


class Epilogue:
    def __init__(self, program: Program, tiling: Tiling, position: Position, sums: Buffer) -> None:
        self.program, self.tiling, self.position, self.sums = program, tiling, position, sums
        self.problem = tiling.problem
        self.axes = (self.problem.batch, self.problem.m, self.problem.n)
        self.item_bytes = self.problem.instruction.c.staged_bytes

    def from_registers(self) -> None:
        for m, n, first, count in self._runs():
            self._finish(m, n, count, partial(register_after, first))

    def through_shared(self, memory: Buffer) -> None:
        """For opaque fragments, and to add up the shares of the warps along k."""
        program, tiling, dialect = self.program, self.tiling, self.program.dialect

        def place(share: Expr, m: Expr, n: Expr) -> Expr:
            offset = ((share * tiling.block.m + m) * tiling.sums_pitch + n) * self.item_bytes
            return load(memory, [program.simplified(offset)])

        program.barrier()  # the last tile may still be in use
        self._put(lambda m, n: place(self.position.warp_k, m, n))
        program.barrier()

        m_step, n_step = (stride_in(self.problem.element.indices[0], x) for x in self.axes[1:])
        by_columns = 0 < m_step < n_step
        count = 1 if by_columns else VECTOR_BYTES // self.item_bytes
        rows, per_row = tiling.block.m, tiling.block.n // count
        total, part = (program.array(x, count, dtype_of(self.sums)) for x in ("total", "part"))
        with program.loop(ceil_div(rows * per_row, program.threads), name="turn") as turn:
            i = turn * program.threads + program.thread
            m, n = (i % rows, i // rows) if by_columns else (i // per_row, i % per_row * count)
            with program.when(i < rows * per_row):
                for share in range(tiling.warps_k):
                    ends = load(part if share else total, [0]), place(index(share), m, n)
                    program.emit(dialect.move(*ends, count * self.item_bytes))
                    for j in range(count if share else 0):
                        program.assign(load(total, [j]), load(total, [j]) + load(part, [j]))
                self._finish(m, n, count, lambda j: load(total, [j]))

    def _put(self, place: Callable[[Expr, Expr], Expr]) -> None:
        program, tiling, instruction = self.program, self.tiling, self.problem.instruction
        if not isinstance(instruction.emit, FragmentEmitter):
            for m, n, first, count in self._runs():
                program.emit(program.dialect.move(place(m, n), first, count * self.item_bytes))
            return
        with program.nest(i=tiling.repeat.m, j=tiling.repeat.n) as (i, j):
            tile, fragment = place(*self._corner(i, j)), load(self.sums, [i, j, 0])
            program.emit(instruction.emit.store(instruction, tile, tiling.sums_pitch, fragment))

    def _corner(self, i: Expr, j: Expr) -> tuple[Expr, Expr]:
        shape = self.problem.instruction.shape
        return self.position.warp_m + i * shape.m, self.position.warp_n + j * shape.n

    def _runs(self) -> Iterator[tuple[Expr, Expr, Expr, int]]:
        """Each of a lane's runs along n: its place in the block, first register and length."""
        program, layout = self.program, self.problem.instruction.c
        assert isinstance(layout, InLanes)
        count = min(layout.run_along("n"), VECTOR_BYTES // self.item_bytes)
        lane, repeat = program.thread % layout.lanes, self.tiling.repeat
        with program.nest(i=repeat.m, run=layout.registers // count, j=repeat.n) as (i, run, j):
            m, n = self._corner(i, j)
            row, column = (layout.position(axis, lane, run * count) for axis in "mn")
            yield m + row, n + column, load(self.sums, [i, j, run * count]), count

    def _finish(self, m: Expr, n: Expr, count: int, total: Callable[[Expr], Expr]) -> None:
        """Store the results for `count` sums that start at (m, n) in the block."""
        at = self.position
        first = at.batch, at.block_m + m, at.block_n + n
        store_results(self.program, self.problem, first, count, total)


def store_results(
    program: Program,
    problem: Contraction,
    first: tuple[Expr, Expr, Expr],
    count: int,
    total: Callable[[Expr], Expr],
) -> None:
    """For `count` sums along n, from the given batch, m and n, which is a multiple of `count`."""
    axes, (batch, m, n) = (problem.batch, problem.m, problem.n), first
    run = Run.widest(axes, problem.n, count, lambda run: run.is_vector(problem.element.indices[0]))
    with program.unrolled("part", count // run.width) as part:
        start = part * run.width
        point = program.point(axes, batch, m, n + start)
        with program.when(*(point[x.var] < x.extent for x in (problem.m, problem.n))):
            value_at = run.read(program, problem.epilogue, point)

            def result(step: Expr) -> Expr:
                found = cast(dtype_of(problem.total), total(start + step))
                return substitute(value_at(step), {problem.total: found})

            run.write(program, problem.element, point, result)
