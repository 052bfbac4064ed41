"""The CPU kernel for a contraction: stage, tile, epilogue, in tasks that threads share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import tvm
from tvm import tirx

from tensorize.graph.expressions import (
    Axis,
    Buffer,
    Expr,
    Var,
    bytes_of,
    collect,
    constant,
    dtype_of,
    index,
    load,
    new_buffer,
    substitute,
    unravel,
    vars_in,
)
from tensorize.intrin.instruction import Shape, register_with_tvm
from tensorize.intrin.x86_tensorir import amx_session
from tensorize.kernels.code import PARALLEL, SERIAL, UNROLLED, VECTORIZED
from tensorize.kernels.cpu.functions import lower_functions
from tensorize.kernels.cpu.staging import PackedA, PackedB, pack_panel, stage_row
from tensorize.kernels.cpu.tiling import Staging, Tiling, ceil_div
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.kernel import Argument, Code, Scratch
from tensorize.runtime.memory import ALIGNMENT

# Below this much work, waking a thread costs more than it saves.
LEAST_PARALLEL_MACS = 1 << 19
# A longer epilogue is a loop over the stored tile, and not a copy for each accumulator.
LONGEST_UNROLLED_EPILOGUE = 100

INSTRUCTION_ATTRIBUTE = "tensorize.instruction"

Corner = tuple[Buffer, list[Expr]]


@dataclass(frozen=True)
class _Place:
    """Where a task's loops have got to."""

    batch: Expr
    # The task's share: the first and the end of its row tiles, and of its panels.
    row_tiles: tuple[Expr, Expr]
    panels: tuple[Expr, Expr]
    row_tile: Expr = None
    panel: Expr = None
    k_block: Expr = None
    # The extents of the current tile, which are smaller at the edges.
    rows: int = 0
    columns: int = 0


class TiledKernel:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.problem = tiling, tiling.problem
        self.roles, self.step = self.problem.roles, self.problem.step
        self.writer = CpuWriter()
        self.extra: dict[Buffer, Argument] = {}
        self.parallel = self.roles.macs >= LEAST_PARALLEL_MACS or self.problem.batches > 1024
        self.groups = self.problem.padded_k // self.problem.depth
        self.a = self.b = self.partials = None

    def generate(self) -> Code:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        self._prepare_a()
        self._prepare_b()
        blocks = [
            Axis.new("block", n) for n in (problem.batches, tiling.row_blocks, tiling.column_blocks)
        ]
        with writer.loop(tiling.tasks, self._kind, "task") as task:
            at = unravel(task, blocks)
            batch, row_block, column_block = (at[axis.var] for axis in blocks)
            self._task(
                _Place(
                    batch,
                    _share(row_block, tiling.row_blocks, tiling.row_tiles),
                    _share(column_block, tiling.column_blocks, tiling.panels),
                )
            )
        packed = {Staging.CONSTANT}
        operands = ((problem.a, tiling.a_staging), (problem.b, tiling.b_staging))
        read = vars_in([problem.stage.value, *(x for x, how in operands if how not in packed)])
        arguments: dict[Buffer, Argument] = {
            buffer: at
            for at, buffer in enumerate(problem.kernel.parameters)
            if buffer in read or buffer.same_as(problem.stage.output)
        }
        arguments |= self.extra
        function = writer.finish(list(arguments))
        if problem.instruction:
            function = function.with_attr(INSTRUCTION_ATTRIBUTE, problem.instruction.name)
        return Code(function, tuple(arguments.values()))

    @property
    def _kind(self) -> object:
        return PARALLEL if self.parallel else SERIAL

    def _prepare_a(self) -> None:
        tiling, problem = self.tiling, self.problem
        if tiling.a_staging not in (Staging.CONSTANT, Staging.AHEAD):
            return
        shape = [problem.batches * tiling.a_rows, tiling.a_row_length]
        self.a = new_buffer(shape, dtype_of(problem.a), "staged_a")
        if tiling.a_staging is Staging.CONSTANT:
            self.extra[self.a] = PackedA(tiling, self.a)
            return
        self.extra[self.a] = Scratch(bytes_of(self.a))
        with self.writer.loop(problem.batches * problem.m, self._kind, "row") as at:
            row = at // problem.m * tiling.a_rows + at % problem.m
            stage_row(
                self.writer, problem, self.a, row, unravel(at, self.roles.batch + self.roles.m)
            )

    def _panel_shape(self, groups: int) -> list[int]:
        depth = self.problem.depth
        return [groups, self.tiling.tile_n, *([depth] if depth > 1 else [])]

    def _prepare_b(self) -> None:
        tiling, problem = self.tiling, self.problem
        if tiling.b_staging not in (Staging.CONSTANT, Staging.AHEAD):
            return
        panels = problem.batches * tiling.panels
        self.b = new_buffer(
            self._panel_shape(panels * self.groups), dtype_of(problem.b), "packed_b"
        )
        if tiling.b_staging is Staging.CONSTANT:
            self.extra[self.b] = PackedB(tiling, self.b)
            return
        self.extra[self.b] = Scratch(bytes_of(self.b))
        with self.writer.loop(panels, self._kind, "panel") as at:
            for panel, count in self._extents(at % tiling.panels, tiling.tile_n, problem.n):
                pack_panel(
                    self.writer,
                    problem,
                    self.b,
                    at * self.groups,
                    batch=unravel(at // tiling.panels, self.roles.batch),
                    columns=(panel * tiling.tile_n, count),
                    groups=(index(0), index(self.groups)),
                )

    def _extents(self, tile: Expr, size: int, total: int) -> Iterator[tuple[Expr, int]]:
        """A tile's number and extent: code for full tiles, and code for the one at the edge."""
        full, rest = divmod(total, size)
        inside = tirx.const(not rest, "bool") if not (full and rest) else tile < full
        for is_full in self.writer.either(inside):
            yield (tile, size) if is_full else (index(full), rest)

    def _task(self, place: _Place) -> None:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        rows = tiling.task_row_tiles * tiling.tile_m
        if tiling.a_staging is Staging.ON_THE_WAY:
            shape = [rows, tiling.a_row_length]
            self.a = writer.allocate(shape, dtype_of(problem.a), "staged_a", on_stack=False)
            first, end = (tile * tiling.tile_m for tile in place.row_tiles)
            with writer.span(first, tirx.min(end, problem.m), problem.m, name="row") as row:
                point = unravel(place.batch, self.roles.batch) | unravel(row, self.roles.m)
                stage_row(writer, problem, self.a, row - first, point)
        if tiling.b_staging is Staging.ON_THE_WAY or self._packs_edge:
            shape = self._panel_shape(tiling.block_steps * self.step.k // problem.depth)
            self.b = writer.allocate(shape, dtype_of(problem.b), "packed_b", on_stack=False)
        if tiling.k_blocks > 1:
            shape = [rows * (tiling.task_panels if tiling.order == "knm" else 1), tiling.tile_n]
            self.partials = writer.allocate(shape, problem.total_type, "partials", on_stack=False)
        with self._session():
            self._sweep(tiling.order, place)

    @contextmanager
    def _session(self) -> Iterator[None]:
        before, after = amx_session() if self.problem.in_memory else (None, None)
        if before is not None:
            self.writer.emit(before)
        yield
        if after is not None:
            self.writer.emit(after)

    @property
    def _packs_edge(self) -> bool:
        """A last vector that is not full would be read past the end of B's row."""
        return self.tiling.b_staging is Staging.IN_PLACE and self.problem.n % self.step.n > 0

    def _packs(self, place: _Place) -> bool:
        at_edge = self._packs_edge and place.columns % self.step.n > 0
        return self.tiling.b_staging is Staging.ON_THE_WAY or at_edge

    def _steps(self, place: _Place) -> tuple[Expr, Expr]:
        size, total = self.tiling.block_steps, self.tiling.steps
        end = (place.k_block + 1) * size
        return place.k_block * size, end if total % size == 0 else tirx.min(end, total)

    def _sweep(self, order: str, place: _Place) -> None:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        if not order:
            self._tile(place)
        elif order[0] == "k":
            with writer.loop(tiling.k_blocks, name="k_block") as block:
                self._sweep(order[1:], replace(place, k_block=block))
        elif order[0] == "n":
            with writer.span(*place.panels, tiling.panels, name="panel") as at:
                for panel, columns in self._extents(at, tiling.tile_n, problem.n):
                    self._sweep(order[1:], replace(place, panel=panel, columns=columns))
        else:
            if order == "m" and self._packs(place):
                first, end = (step * (self.step.k // problem.depth) for step in self._steps(place))
                pack_panel(
                    writer,
                    problem,
                    self.b,
                    index(0),
                    batch=unravel(place.batch, self.roles.batch),
                    columns=(place.panel * tiling.tile_n, place.columns),
                    groups=(first, end),
                )
            with writer.span(*place.row_tiles, tiling.row_tiles, name="row_tile") as at:
                for tile, rows in self._extents(at, tiling.tile_m, problem.m):
                    self._sweep(order[1:], replace(place, row_tile=tile, rows=rows))

    def _tile(self, place: _Place) -> None:
        """One tile of accumulators through one block of k."""
        writer, tiling = self.writer, self.tiling
        count = Shape(ceil_div(place.rows, self.step.m), ceil_div(place.columns, self.step.n), 1)
        shape = [count.m * self.step.m, count.n * self.step.n]
        totals = writer.allocate(shape, self.problem.total_type, "totals", on_stack=True)
        slot = place.row_tile - place.row_tiles[0]
        if tiling.order == "knm":
            slot += (place.panel - place.panels[0]) * tiling.task_row_tiles
        zero = constant(0, self.problem.total_type)
        for is_first in writer.either(tirx.EQ(place.k_block, index(0))):
            for i, j in self._elements(*shape):
                start = zero if is_first else load(self.partials, [slot * tiling.tile_m + i, j])
                writer.store(totals, [i, j], start)
        self._main_loop(place, totals, count)
        for is_last in writer.either(tirx.EQ(place.k_block, index(tiling.k_blocks - 1))):
            if is_last:
                self._epilogue(place, totals, shape)
            else:
                for i, j in self._elements(*shape):
                    writer.store(self.partials, [slot * tiling.tile_m + i, j], load(totals, [i, j]))

    def _elements(
        self, rows: int, columns: int, unrolled: bool = True
    ) -> Iterator[tuple[Expr, Expr]]:
        kind = UNROLLED if unrolled and not self.problem.in_memory else SERIAL
        with self.writer.loop(rows, kind, "row") as i:
            for j in self.writer.lanes(columns, self.step.n, kind):
                yield i, j

    def _main_loop(self, place: _Place, totals: Buffer, count: Shape) -> None:
        writer, record = self.writer, self.problem.instruction
        if record and self.problem.in_memory:
            intrinsic = register_with_tvm(record, count._replace(k=self.tiling.steps))
            zero = index(0)
            corners = [self._a_at(place, zero, zero), self._b_at(place, zero, zero)]
            writer.tile(intrinsic, [*corners, (totals, [zero, zero])])
            return
        with writer.span(*self._steps(place), self.tiling.steps, name="k") as step:
            self._prefetch(place, step)
            with writer.loop(count.m, UNROLLED, "i") as i, writer.loop(count.n, UNROLLED, "j") as j:
                column = j * self.step.n
                a, b = self._a_at(place, i, step), self._b_at(place, column, step)
                if record:
                    writer.tile(record.tensor_intrin(), [a, b, (totals, [i, column])])
                else:
                    with writer.loop(self.step.n, VECTORIZED, "lane") as lane:
                        product = load(*a) * load(b[0], [*b[1][:-1], b[1][-1] + lane])
                        at = [i, column + lane]
                        writer.store(totals, at, load(totals, at) + product)

    def _point(self, place: _Place, i: Expr, j: Expr) -> dict[Var, Expr]:
        return (
            unravel(place.batch, self.roles.batch)
            | unravel(place.row_tile * self.tiling.tile_m + i, self.roles.m)
            | unravel(place.panel * self.tiling.tile_n + j, self.roles.n)
        )

    def _a_at(self, place: _Place, i: Expr, step: Expr) -> Corner:
        tiling, problem, k = self.tiling, self.problem, step * self.step.k
        if tiling.a_staging is Staging.IN_PLACE:
            point = self._point(place, i, index(0)) | unravel(0, self.roles.k)
            return problem.a.source, [
                substitute(problem.a.indices[0], point) + k * problem.a_stride
            ]
        row = place.row_tile * tiling.tile_m + i
        if tiling.a_staging is Staging.ON_THE_WAY:
            return self.a, [row - place.row_tiles[0] * tiling.tile_m, k]
        return self.a, [place.batch * tiling.a_rows + row, k]

    def _b_at(self, place: _Place, j: Expr, step: Expr) -> Corner:
        tiling, problem = self.tiling, self.problem
        per_step = self.step.k // problem.depth
        if self._packs(place):
            row = (step - self._steps(place)[0]) * per_step
        elif tiling.b_staging is Staging.IN_PLACE:
            point = self._point(place, index(0), index(0)) | unravel(step, self.roles.k)
            return problem.b.source, [substitute(problem.b.indices[0], point) + j]
        else:
            row = (place.batch * tiling.panels + place.panel) * self.groups + step * per_step
        return self.b, [row, j, *([index(0)] if problem.depth > 1 else [])]

    def _prefetch(self, place: _Place, step: Expr) -> None:
        """Each row tile fetches its share of the block of B that comes next, a little each step."""
        tiling, problem = self.tiling, self.problem
        if not tiling.prefetch:
            return
        per_step, line = tiling.tile_n * problem.depth, ALIGNMENT // problem.element_bytes
        tiles, tile = (
            max(1, tiling.row_tiles // tiling.row_blocks),
            place.row_tile - place.row_tiles[0],
        )
        first, end = self._steps(place)
        if tiling.b_staging in (Staging.CONSTANT, Staging.AHEAD):  # blocks follow one another
            share = ceil_div(per_step, tiles)
            buffer, (block_end, *_) = self._b_at(place, index(0), end)
            start = block_end * per_step + (tile * tiling.block_steps + step - first) * share
        else:  # a row of the next block, which need not start on a line
            share = ceil_div(per_step + line, tiles)
            ahead = (tiling.tile_n, 0) if tiling.b_moves_along_n else (0, tiling.block_steps)
            point = self._point(place, index(0), index(0)) | unravel(step + ahead[1], self.roles.k)
            buffer = problem.b.source
            start = substitute(problem.b.indices[0], point) + ahead[0] + tile * share
        for extra in range(0, share, line):
            offset = self.writer.bounds.simplify_index((start + extra) * problem.element_bytes)
            address = tirx.handle_add_byte_offset(buffer.data, offset)
            read, to_l2, data = (tirx.const(n, "int32") for n in (0, 2, 1))
            self.writer.emit(
                tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, to_l2, data)
            )

    def _epilogue(self, place: _Place, totals: Buffer, shape: list[int]) -> None:
        writer, stage = self.writer, self.problem.stage
        assert stage.reduction is not None
        size = len(collect(lower_functions(stage.value), tvm.ir.Expr))
        unrolled = size <= LONGEST_UNROLLED_EPILOGUE and self.problem.stores_vectors
        if not unrolled and not self.problem.in_memory:
            registers = totals
            totals = writer.allocate(shape, self.problem.total_type, "tile", on_stack=True)
            for i, j in self._elements(*shape):
                writer.store(totals, [i, j], load(registers, [i, j]))
        for i, j in self._elements(place.rows, place.columns, unrolled):
            point = self._point(place, i, j) | {stage.reduction.total: load(totals, [i, j])}
            at = [substitute(position, point) for position in stage.indices]
            writer.store(stage.output, at, substitute(stage.value, point))


def _share(block: Expr, blocks: int, count: int) -> tuple[Expr, Expr]:
    """The first and the end of one of `blocks` nearly equal parts of `count`."""
    return block * count // blocks, (block + 1) * count // blocks
