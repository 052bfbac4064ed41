"""The SME kernel for a contraction. Each task stages its operands and calls a streaming routine."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.kernels.code import PARALLEL, SERIAL
from tensorize.kernels.cpu.operands import Corner, OperandA, OperandB
from tensorize.kernels.cpu.place import Place, edges
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.kernel import Code
from tensorize.kernels.sized import symbols_of
from tensorize.kernels.sme.intrinsic import block_call, register_block
from tensorize.kernels.sme.plan import Plan
from tensorize.kernels.sme.way_out import Step
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    dtype_of,
    index,
    load,
    ravel,
    shape_of,
    size_of,
    substitute,
    unravel,
)

# Independent vectors in one pass of the epilogue, to cover their latency.
EPILOGUE_VECTORS = 2


class SmeKernel:
    def __init__(self, plan: Plan) -> None:
        plan.routine.tiles()  # refuses, before any code is written
        self.plan, self.problem, self.tiling = plan, plan.problem, plan.tiling
        self.writer = CpuWriter()
        self.a, self.b = OperandA(self.writer, self.tiling), OperandB(self.writer, self.tiling)

    def generate(self) -> Code:
        writer, tiling, problem = self.writer, self.tiling, self.problem
        threads = PARALLEL if tiling.uses_threads(writer) else SERIAL
        staged = self.a.prepare(threads) | self.b.prepare(threads)
        counts = (problem.batches, tiling.column_blocks, tiling.row_blocks)
        blocks = [Axis.new("block", count) for count in counts]
        with writer.loop(tiling.tasks, threads, "task") as task:
            batch, across, down = (unravel(task, blocks)[x.var] for x in blocks)
            self._task(batch, down, across)
        return writer.code(problem.used_parameters() | staged, problem.record)

    def _task(self, batch: Expr, down: Expr, across: Expr) -> None:
        writer, plan, tiling, problem = self.writer, self.plan, self.tiling, self.problem
        top, left, zero = down * tiling.task_row_tiles, across * tiling.task_panels, index(0)
        panels = left, tirx.min(left + tiling.task_panels, index(tiling.panels))
        # It is at the task's first row and column.
        place = Place(tiling, batch, (top, top + tiling.task_row_tiles), panels, zero, top, left)
        self.a.start_task(place)
        if plan.output_stride is None:
            shape, dtype = [plan.task_rows, plan.task_columns], dtype_of(plan.epilogue.result)
            c = writer.allocate(shape, dtype, "tile", on_stack=False), [zero, zero]
        else:
            first = [substitute(x, place.point(0, 0)) for x in problem.stage.indices]
            c = problem.stage.output, first
        operands = [self._operand(x, place) for x in plan.epilogue.steps if x.operand is not None]
        corners = [self.a.at(place, zero, zero), self.b.at(place, zero, zero), *operands, c]
        flat = [self._flat(*corner) for corner in corners]
        rows = tirx.min(index(plan.task_rows), problem.m - down * plan.task_rows)
        if symbols_of(problem.kernel):  # an intrinsic's description would need fixed extents
            columns = tirx.min(index(plan.task_columns), problem.n - across * plan.task_columns)
            firsts = [load(x, map(writer.bounds.simplify_index, at)) for x, at in flat]
            with writer.only_if(rows > 0, columns > 0):
                writer.emit(block_call(plan, rows, columns, firsts))
        else:
            for _, m in edges(writer, down, plan.task_rows, problem.m):
                for _, n in edges(writer, across, plan.task_columns, problem.n):
                    writer.tile(register_block(plan, m, n), flat)
        if plan.output_stride is None:
            self._finish(place, c[0], rows)

    def _flat(self, buffer: Buffer, corner: list[Expr]) -> Corner:
        """Under a name of its own, since Schedule.tensorize binds no two operands to one buffer."""
        view = self.writer.alias(buffer, [size_of(buffer)], dtype_of(buffer))
        return view, [ravel(corner, shape_of(buffer))]

    def _operand(self, step: Step, place: Place) -> Corner:
        first = substitute(step.operand, place.point(0, 0))
        if step.operation.by_row or step.operation.by_column:
            return first.source, list(first.indices)
        scalar = self.writer.allocate([1], dtype_of(first), "scalar", on_stack=True)
        self.writer.store(scalar, [0], first)
        return scalar, [index(0)]

    def _finish(self, place: Place, tile: Buffer, rows: Expr) -> None:
        """The rest of the epilogue, outside streaming mode, while the tile is in the cache."""
        writer, plan = self.writer, self.plan
        stage = replace(self.problem.stage, value=plan.epilogue.rest)
        with (
            writer.span(0, rows, plan.task_rows, name="row") as i,
            writer.span(*place.panels, self.tiling.panels, name="panel") as at,
        ):
            for panel, columns in edges(writer, at, plan.panel, self.problem.n):
                for j in writer.lanes(columns, EPILOGUE_VECTORS * self.problem.machine.lanes):
                    held = load(tile, [i, (panel - place.panel) * plan.panel + j])
                    point = replace(place, panel=panel).point(i, j) | {plan.epilogue.result: held}
                    writer.store_result(stage, point)
