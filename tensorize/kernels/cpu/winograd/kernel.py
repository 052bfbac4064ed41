"""Transform a block of tiles, multiply at each point, and transform back, all within the cache."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tensorize.kernels.code import PARALLEL, SERIAL, UNROLLED
from tensorize.kernels.cpu.place import edges
from tensorize.kernels.cpu.problem import LEAST_PARALLEL_STEPS
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.cpu.winograd.guard import Guard
from tensorize.kernels.cpu.winograd.plan import LINE, Plan, phases_at
from tensorize.kernels.cpu.winograd.transforms import FromPoints, ToPoints
from tensorize.kernels.cpu.winograd.weights import pack_as_written, pack_transformed
from tensorize.kernels.kernel import Argument, Code, Packer
from tensorize.sizes import LARGEST, is_fixed
from tensorize.support.integers import ceil_div
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Buffer, Expr, bytes_of, index, load, new_buffer, vars_in
from tensorize.tir.storage import storage_type

# Weights are fetched at least so many elements before they are used.
LEAST_LEAD = 2048


class _Rows(NamedTuple):
    """A block's first tile, and how many groups of tiles it has."""

    first: Expr
    groups: Expr


class WinogradKernel:
    # A task's tiles at the points.
    data: Buffer

    def __init__(self, plan: Plan) -> None:
        self.plan, self.problem, self.tiled = plan, plan.problem, plan.convolution
        self.writer = CpuWriter()
        self.guard = Guard(self.writer, plan)
        words = self.tiled.steps * plan.panels * plan.width
        self.depth, self.storage = self.tiled.depth, storage_type(plan.dtype)
        self.word = [self.depth] * (self.depth > 1)
        self.weights = new_buffer([words, *self.word], self.storage, "weights")
        shape = [self.tiled.vectors * self.problem.k, self.tiled.lanes]
        self.as_written = new_buffer(shape, "float32", "as_written")
        stage, parameters = self.problem.stage, self.problem.kernel.parameters
        used = vars_in([stage.output, stage.value, self.problem.a])
        self.arguments: dict[Buffer, Argument] = {
            **{buffer: at for at, buffer in enumerate(parameters) if buffer in used},
            self.weights: Packer(bytes_of(self.weights), partial(pack_transformed, plan)),
            self.as_written: Packer(bytes_of(self.as_written), partial(pack_as_written, plan)),
            **self.guard.arguments,
        }

    def generate(self) -> Code:
        writer, plan = self.writer, self.plan
        is_shared = writer.shares(self.problem.work, LEAST_PARALLEL_STEPS)
        self.guard.prepare(is_shared)
        threads = PARALLEL if is_shared else SERIAL
        if is_fixed(plan.groups):
            with writer.loop(plan.tasks, threads, "task") as task:
                first = task % plan.row_blocks * plan.block_groups
                groups = tirx.min(index(plan.block_groups), index(plan.groups) - first)
                rows = _Rows(first * plan.rows, groups)
                self._task(rows, task // plan.row_blocks, index(plan.column_tasks))
        else:
            self._even_tasks(threads)
        macs = self.tiled.tiles * self.tiled.steps * self.depth * self.problem.n
        return self.writer.code(self.arguments, self.problem.instruction, macs)

    def _even_tasks(self, threads: object) -> None:
        """For rows that vary: equal blocks for each core, or else shares of the columns."""
        writer, plan, cores = self.writer, self.plan, self.problem.machine.cores
        groups = writer.own_size(index(plan.groups), "groups")
        fewest = (groups + (plan.block_groups - 1)) // plan.block_groups
        evened = tirx.Select(fewest < cores, fewest, (fewest + (cores - 1)) // cores * cores)
        blocks = writer.own_size(tirx.max(evened, index(1)), "blocks")
        wanted = tirx.max(index(cores) // blocks, index(plan.column_tasks))
        shares = writer.own_size(tirx.min(wanted, index(plan.column_blocks)), "shares")
        with writer.span(0, blocks * shares, LARGEST, threads, "task") as task:
            first, end = (
                writer.own_size((task % blocks + n) * groups // blocks, "at") for n in (0, 1)
            )
            self._task(_Rows(first * plan.rows, end - first), task // blocks, shares)

    def _task(self, rows: _Rows, share: Expr, shares: Expr) -> None:
        writer, plan = self.writer, self.plan
        shape = [plan.data_block * self.depth]
        self.data = writer.allocate(shape, self.storage, "data", on_stack=False)
        with writer.span(0, rows.groups * plan.rows, plan.block_rows) as row:
            # The last tile stands in for those that fill up its group, whose sums are dropped.
            tile = tirx.min(rows.first + row, index(self.tiled.tiles - 1))
            ToPoints(writer, plan).write(tile, self.data, row * plan.data_row)
        first, end = ((share + n) * plan.column_blocks // shares for n in (0, 1))
        with writer.span(first, end, plan.column_blocks, name="column_block") as column_block:
            self._block(rows, column_block)

    def _block(self, rows: _Rows, column_block: Expr) -> None:
        writer, plan, y, x = self.writer, self.plan, self.tiled.y, self.tiled.x
        sums = writer.allocate([plan.sums_block], "float32", "sums", on_stack=False)
        first = plan.first_panel(column_block)
        panels = plan.first_panel(column_block + 1) - first
        with (
            writer.loop(y.points, name="down") as i,
            writer.loop(x.points, name="across") as j,
            writer.span(0, panels, plan.block_panels, name="panel") as panel,
            writer.span(0, rows.groups, plan.block_groups, name="group") as group,
        ):
            point, row = i * x.points + j, group * plan.rows
            steps = phases_at(y, i) * phases_at(x, j) * plan.channels
            earlier = (i * y.phases * x.products + phases_at(y, i) * j * x.phases) * plan.channels
            weights = (first * self.tiled.steps + earlier * panels + panel * steps) * plan.width
            totals = self._product(
                point * plan.data_point + row * plan.data_row, weights, steps, group
            )
            start = point * plan.sums_point + row * plan.sums_row + panel * plan.width
            for r, c in self._accumulators():
                writer.store(sums, [start + r * plan.sums_row + c], load(totals, [r, c]))
        self._finish(sums, rows, first * plan.columns, panels * plan.columns)

    def _accumulators(self) -> Iterator[tuple[Expr, Expr]]:
        with self.writer.loop(self.plan.rows, UNROLLED, "row") as row:
            for column in self.writer.lanes(self.plan.width, self.tiled.lanes, UNROLLED):
                yield row, column

    def _product(self, data: Expr, weights: Expr, steps: Expr, group: Expr) -> Buffer:
        writer, plan, lanes = self.writer, self.plan, self.tiled.lanes
        assert self.problem.instruction is not None
        totals = writer.allocate([plan.rows, plan.width], "float32", "totals", on_stack=True)
        for at in self._accumulators():
            writer.store(totals, at, f32(0))
        with writer.span(0, steps, plan.longest_k, name="k") as k:
            if plan.prefetch:  # each group fetches its share of the next panel
                share = ceil_div(plan.width, plan.block_groups)
                ahead = weights + max(LEAST_LEAD, plan.longest_k * plan.width)
                for line in range(0, share, LINE):
                    word = ahead + (group * steps + k) * share + line
                    writer.prefetch(self.weights, word * self.depth)
            with (
                writer.loop(plan.rows, UNROLLED, "i") as i,
                writer.loop(plan.columns, UNROLLED, "j") as j,
            ):
                a = self.data, [(data + i * plan.data_row + k) * self.depth]
                b = (
                    self.weights,
                    [weights + k * plan.width + j * lanes, *(index(0) for _ in self.word)],
                )
                intrinsic = self.problem.instruction.tensor_intrin()
                writer.tile(intrinsic, [a, b, (totals, [i, j * lanes])])
        return totals

    def _finish(self, sums: Buffer, block: _Rows, first_vector: Expr, vectors: Expr) -> None:
        writer, plan, tiled = self.writer, self.plan, self.tiled
        rows = tirx.min(block.groups * plan.rows, index(tiled.tiles) - block.first)
        vectors = tirx.min(vectors, tiled.vectors - first_vector)
        back = FromPoints(writer, plan, self.as_written)
        with writer.span(0, rows, plan.block_rows, name="row") as row:
            corner = plan.corner(writer, block.first + row)
            is_sound = self.guard.passes(corner)
            with writer.span(0, vectors, plan.block_panels * plan.columns, name="vector") as at:
                start = row * plan.sums_row + at * tiled.lanes
                for vector, count in edges(writer, first_vector + at, tiled.lanes, self.problem.n):
                    back.write(corner, is_sound, (sums, start), vector * tiled.lanes, count)
