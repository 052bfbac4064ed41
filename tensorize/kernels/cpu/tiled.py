"""The CPU kernel for a contraction: stage, tile, epilogue, in tasks that threads share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorize.intrin.instruction import Shape
from tensorize.kernels.code import PARALLEL, SERIAL, UNROLLED
from tensorize.kernels.cpu import k_lanes
from tensorize.kernels.cpu.blocks.floats import MOST_ROWS, plan_in_floats, write_in_floats
from tensorize.kernels.cpu.main_loop import MainLoop
from tensorize.kernels.cpu.operands import OperandA, OperandB
from tensorize.kernels.cpu.place import Place, edges, pieces
from tensorize.kernels.cpu.tiling import Tiling
from tensorize.kernels.cpu.vectors import INTERLEAVED_VECTORS, CpuWriter, is_long
from tensorize.kernels.kernel import Argument, Code, Scratch
from tensorize.sizes import Extent, is_fixed, largest, typical
from tensorize.support.integers import ALIGNMENT, ceil_div
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    bytes_of,
    cast,
    constant,
    dtype_of,
    extent_of,
    index,
    load,
    new_buffer,
    shape_of,
    size_of,
    substitute,
    unravel,
)

# Steps of k that take as long as a fetch from memory.
SHORTEST_HIDING_LOOP = 32
# Adding up fewer partial sums than this is not worth a second round of threads.
LEAST_PARALLEL_SUMS = 1 << 15


class TiledKernel:
    # Where the tiling has them: sums that wait for the next block of k, and for its other parts.
    partials: Buffer
    parts: Buffer

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.problem, self.step = tiling, tiling.problem, tiling.problem.step
        self.writer = CpuWriter()
        self.a, self.b = OperandA(self.writer, tiling), OperandB(self.writer, tiling)

    def generate(self) -> Code:
        writer, problem, macs = self.writer, self.problem, None
        thin = plan_in_floats(problem.kernel, problem.machine)
        arguments: dict[Buffer, Argument] = {}
        are_few = (
            index(thin.mapping.roles.shape.m) <= MOST_ROWS if thin else tirx.const(False, "bool")
        )
        for is_streamed in writer.either(are_few):
            if thin and is_streamed:
                arguments |= write_in_floats(writer, thin, problem.kernel)
            else:
                arguments |= self._in_tiles()
        if problem.windows and problem.windows.is_known and is_fixed(problem.roles.macs):
            macs = round(problem.roles.macs * problem.windows.share_inside)  # no padding
        return writer.code(arguments, problem.instruction, macs)

    def _in_tiles(self) -> dict[Buffer, Argument]:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        threads = PARALLEL if tiling.uses_threads(writer) else SERIAL
        staged = self.a.prepare(threads) | self.b.prepare(threads)
        if tiling.k_parts > 1:
            shape = [tiling.k_parts * tiling.part_rows, tiling.tile_width]
            self.parts = new_buffer(shape, problem.total_type, "parts")
            staged[self.parts] = Scratch(bytes_of(self.parts))
        counts = (problem.batches, tiling.k_parts, tiling.row_blocks, tiling.column_blocks)
        blocks = [Axis.new("block", count) for count in counts]
        with writer.loop(tiling.tasks, threads, "task") as task:
            batch, k_part, row_block, column_block = (unravel(task, blocks)[x.var] for x in blocks)
            row_tiles = _share(row_block, tiling.row_blocks, tiling.row_tiles)
            panels = _share(column_block, tiling.column_blocks, tiling.panels)
            self._task(Place(tiling, batch, row_tiles, panels, k_part))
        if tiling.k_parts > 1:
            self._join_parts(threads if size_of(self.parts) >= LEAST_PARALLEL_SUMS else SERIAL)
        if self._mirrors:
            self._mirror(threads)
        return problem.used_parameters() | staged

    @property
    def _mirrors(self) -> bool:
        return self.problem.is_symmetric and self.tiling.k_parts == 1

    def _mirror(self, threads: object) -> None:
        """Fill in what lies before each row's first panel that reaches the diagonal."""
        writer, problem, width = self.writer, self.problem, self.tiling.tile_n
        (m,), (n,), written = problem.roles.m, problem.roles.n, problem.stage.written
        for point in writer.points([*problem.roles.batch, m], threads == PARALLEL):
            with writer.span(0, point[m.var] // width * width, problem.n, name="column") as column:
                other = substitute(written, point | {m.var: column, n.var: point[m.var]})
                own = substitute(written, point | {n.var: column})
                writer.store(own.source, own.indices, other)

    def _task(self, place: Place) -> None:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        self.a.start_task(place)
        self.b.start_task()
        if tiling.k_blocks > 1 or tiling.may_drift:
            tiles = tiling.task_row_tiles * (tiling.task_panels if tiling.order == "knm" else 1)
            shape = [(tiles if tiling.k_blocks > 1 else 1) * tiling.tile_m, tiling.tile_width]
            self.partials = writer.allocate(shape, tiling.partial_type, "partials", on_stack=False)
        with writer.session(problem.grid):
            self._sweep(tiling.order, place)

    def _sweep(self, order: str, place: Place) -> None:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        if not order:
            is_upper = place.row(0) < (place.panel + 1) * tiling.tile_n
            with writer.only_if(*[is_upper] * self._mirrors):
                self._tile(place)
        elif order[0] == "k":
            with writer.loop(tiling.k_blocks, name="k_block") as block:
                self._sweep(order[1:], replace(place, k_block=block))
        elif order[0] == "n":
            with writer.span(*place.panels, tiling.panels, name="panel") as at:
                for panel, columns in edges(writer, at, tiling.tile_n, problem.n):
                    self._sweep(order[1:], replace(place, panel=panel, columns=columns))
        else:
            if order == "m":
                self.b.start_block(place)
            with writer.span(*place.row_tiles, tiling.row_tiles, name="row_tile") as at:
                for tile, rows in edges(writer, at, tiling.tile_m, problem.m):
                    for skip, count in pieces(writer, rows, self.step.m):
                        self._sweep(order[1:], replace(place, row_tile=tile, rows=count, skip=skip))

    def _tile(self, place: Place) -> None:
        """One tile of accumulators through one block of k."""
        writer, tiling = self.writer, self.tiling
        totals, count, shape = self._accumulators(place)
        slot = place.row_tile - place.row_tiles[0]
        if tiling.order == "knm":
            slot += (place.panel - place.panels[0]) * tiling.task_row_tiles
        kept_at = slot * tiling.tile_m + place.skip if tiling.k_blocks > 1 else index(0)
        if tiling.may_drift:
            self._in_chains(place, kept_at)
            with writer.only_if(self._is_last(place)):
                for i, j in self._elements(shape):
                    total = cast(self.problem.total_type, load(self.partials, [kept_at + i, j]))
                    writer.store(totals, [i, j], total)
                self._finish(place, totals, shape)
            return
        zero = constant(0, self.problem.total_type)
        for is_first in writer.either(tirx.EQ(place.k_block, index(0))):
            for i, j in self._elements(shape):
                start = zero if is_first else load(self.partials, [kept_at + i, j])
                writer.store(totals, [i, j], start)
        self._prefetch_for_last_block(place)
        MainLoop(self.a, self.b, place, totals, count, place.steps).write()
        for is_last in writer.either(self._is_last(place)):
            if is_last:
                self._finish(place, totals, shape)
                continue
            for i, j in self._elements(shape):
                writer.store(self.partials, [kept_at + i, j], load(totals, [i, j]))

    def _in_chains(self, place: Place, kept_at: Expr) -> None:
        """Each chain starts from zero, and is then added to the partial sums."""
        writer, tiling, (first, end) = self.writer, self.tiling, place.steps
        totals, count, shape = self._accumulators(place)
        with writer.only_if(writer.bounds.simplify_index(tirx.EQ(place.k_block, index(0)))):
            for i, j in self._elements(shape):
                writer.store(self.partials, [kept_at + i, j], constant(0, tiling.partial_type))
        self._prefetch_for_last_block(place)
        with writer.loop(ceil_div(tiling.block_steps, tiling.chain_steps), name="chain") as chain:
            for i, j in self._elements(shape):
                writer.store(totals, [i, j], constant(0, self.problem.total_type))
            start = first + chain * tiling.chain_steps
            steps = tirx.min(start, end), tirx.min(start + tiling.chain_steps, end)
            MainLoop(self.a, self.b, place, totals, count, steps).write()
            for i, j in self._elements(shape):
                at, total = [kept_at + i, j], cast(tiling.partial_type, load(totals, [i, j]))
                writer.store(self.partials, at, load(self.partials, at) + total)

    def _is_last(self, place: Place) -> Expr:
        is_last = tirx.EQ(place.k_block, index(self.tiling.k_blocks - 1))
        return self.writer.bounds.simplify_index(is_last)

    def _finish(self, place: Place, totals: Buffer, shape: list[int]) -> None:
        if self.tiling.k_parts == 1:
            self._epilogue(place, totals)
            return
        for i, j in self._elements(shape):
            self.writer.store(self.parts, [self._part_row(place) + i, j], load(totals, [i, j]))

    def _prefetch_for_last_block(self, place: Place) -> None:
        tiling = self.tiling
        if tiling.k_blocks * tiling.k_parts == 1 and typical(tiling.steps) >= SHORTEST_HIDING_LOOP:
            self._prefetch_epilogue(place)
        elif tiling.prefetch_c:
            with self.writer.only_if(self._is_last(place)):
                self._prefetch_epilogue(place)

    def _accumulators(self, place: Place) -> tuple[Buffer, Shape, list[int]]:
        """The buffer, and its extents in instructions and in elements."""
        columns = place.columns if is_fixed(place.columns) else self.tiling.tile_n
        count = Shape(ceil_div(place.rows, self.step.m), ceil_div(columns, self.step.n), 1)
        shape = [count.m * self.step.m, count.n * self.problem.lanes]
        totals = self.writer.allocate(shape, self.problem.total_type, "totals", on_stack=True)
        return totals, count, shape

    def _part_row(self, place: Place) -> Expr:
        t = self.tiling
        tile = (place.batch * t.panels + place.panel) * t.row_tiles + place.row_tile
        return place.k_part * t.part_rows + tile * t.tile_m

    def _join_parts(self, threads: object) -> None:
        """The parts are added in a fixed order, so the result does not depend on the threads."""
        writer, t, problem = self.writer, self.tiling, self.problem
        axes = [Axis.new("tile", count) for count in (problem.batches, t.row_tiles, t.panels)]
        whole = (index(0), index(t.row_tiles)), (index(0), index(t.panels))
        with writer.loop(extent_of(axes), threads, "tile") as number:
            batch, down, across = (unravel(number, axes)[x.var] for x in axes)
            for panel, columns in edges(writer, across, t.tile_n, problem.n):
                for tile, rows in edges(writer, down, t.tile_m, problem.m):
                    place = Place(t, batch, *whole, index(0), tile, panel, index(0), rows, columns)
                    totals, _, shape = self._accumulators(place)
                    for i, j in self._elements(shape):
                        writer.store(totals, [i, j], constant(0, problem.total_type))
                    with writer.loop(t.k_parts, name="k_part") as part:
                        row = self._part_row(replace(place, k_part=part))
                        for i, j in self._elements(shape):
                            value = load(totals, [i, j]) + load(self.parts, [row + i, j])
                            writer.store(totals, [i, j], value)
                    self._epilogue(place, totals)

    def _elements(
        self, shape: list[Extent], unrolled: bool = True, rows: Expr | None = None, vectors: int = 1
    ) -> Iterator[tuple[Expr, Expr]]:
        """Of the first `rows` rows only, if that is given."""
        kind = UNROLLED if unrolled and not self.problem.in_memory else SERIAL
        lanes = self.problem.machine.lanes if self.problem.in_memory else self.problem.lanes
        with (
            self.writer.loop(shape[0], kind, "row") as i,
            self.writer.only_if(*([] if rows is None else [i < rows])),
        ):
            for j in self.writer.lanes(shape[1], vectors * lanes, kind):
                yield i, j

    def _prefetch_epilogue(self, place: Place) -> None:
        for access in self.problem.streamed:
            line = ALIGNMENT // np.dtype(dtype_of(access)).itemsize
            with self.writer.loop(place.rows, UNROLLED, "row") as i:
                start = substitute(access.indices[0], place.point(i, 0))
                for column in range(0, largest(place.columns), line):
                    self.writer.prefetch(access.source, start + column)

    def _epilogue(self, place: Place, totals: Buffer) -> None:
        writer, stage = self.writer, self.problem.stage
        totals = k_lanes.added_up(writer, totals, self.problem.view.k_lanes, self.problem.lanes)
        # A long epilogue is a loop over the stored tile, and not a copy for each accumulator.
        unrolled = not is_long(stage.value) and self.problem.stores_vectors
        unrolled = unrolled and is_fixed(place.columns)
        if not unrolled and not self.problem.in_memory:
            registers, shape = totals, list(shape_of(totals))
            totals = writer.allocate(shape, self.problem.total_type, "tile", on_stack=True)
            for i, j in self._elements(shape):
                writer.store(totals, [i, j], load(registers, [i, j]))
        last_vector, overlap = place.columns // self.step.n * self.step.n, self.b.overlap(place)
        rows = None
        if self.step.m > 1 and not is_fixed(self.problem.m):  # the last instruction may be ragged
            rows = tirx.Min(index(place.rows), self.problem.m - place.row(0))
        is_plain = self.problem.stores_vectors and is_fixed(place.columns) and not overlap
        vectors = INTERLEAVED_VECTORS if is_plain and not unrolled else 1
        for i, j in self._elements([place.rows, place.columns], unrolled, rows, vectors):
            held_at = j + tirx.Select(j >= last_vector, index(overlap), index(0))
            point = place.point(i, j) | {stage.total: load(totals, [i, held_at])}
            writer.store_result(stage, point)


def _share(block: Expr, blocks: int, count: int) -> tuple[Expr, Expr]:
    """The first and the end of one of `blocks` nearly equal parts of `count`."""
    return block * count // blocks, (block + 1) * count // blocks
