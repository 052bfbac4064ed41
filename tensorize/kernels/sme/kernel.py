"""The SME kernel for a contraction. Each task stages its operands and calls a streaming routine."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.graph.expressions import (
    Axis,
    Buffer,
    Expr,
    cast,
    index,
    load,
    substitute,
    unravel,
    vars_in,
)
from tensorize.intrin.arm_routine import Arguments
from tensorize.intrin.arm_tensorir import call_routine
from tensorize.kernels.code import PARALLEL, SERIAL
from tensorize.kernels.cpu.functions import lower_functions
from tensorize.kernels.cpu.operands import Corner, OperandA, OperandB
from tensorize.kernels.cpu.place import Place, edges
from tensorize.kernels.cpu.tiled import INSTRUCTION_ATTRIBUTE
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.kernel import Argument, Code
from tensorize.kernels.sme.plan import Plan
from tensorize.kernels.sme.way_out import Step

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
        threads = PARALLEL if tiling.is_threaded else SERIAL
        staged = self.a.prepare(threads) | self.b.prepare(threads)
        counts = (problem.batches, tiling.column_blocks, tiling.row_blocks)
        blocks = [Axis.new("block", count) for count in counts]
        with writer.loop(tiling.tasks, threads, "task") as task:
            batch, across, down = (unravel(task, blocks)[x.var] for x in blocks)
            top, bottom = ((down + x) * tiling.row_tiles // tiling.row_blocks for x in (0, 1))
            left, right = ((across + x) * tiling.panels // tiling.column_blocks for x in (0, 1))
            self._task(Place(tiling, batch, (top, bottom), (left, right), index(0), top, left))
        operands = ((problem.a, problem.a_is_constant), (problem.b, problem.b_is_constant))
        unpacked = [value for value, is_constant in operands if not is_constant]
        used = vars_in([problem.stage.output, problem.stage.value, *unpacked])
        arguments: dict[Buffer, Argument] = {
            buffer: at for at, buffer in enumerate(problem.kernel.parameters) if buffer in used
        }
        arguments |= staged
        function = writer.finish(list(arguments))
        function = function.with_attr(INSTRUCTION_ATTRIBUTE, problem.record.name)
        return Code(function, tuple(arguments.values()))

    def _task(self, place: Place) -> None:
        """`place` is at the task's first row and column."""
        writer, plan, problem, zero = self.writer, self.plan, self.problem, index(0)
        self.a.start_task(place)
        m, n = (
            writer.bounds.simplify_index(tirx.min(end * size, extent) - first * size)
            for (first, end), size, extent in [
                (place.row_tiles, self.tiling.tile_m, problem.m),
                (place.panels, plan.panel, problem.n),
            ]
        )
        tile, c_stride, workspace = None, plan.output_stride, zero
        if c_stride is None:
            shape, dtype = [plan.task_rows, plan.task_columns], plan.epilogue.result.ty.dtype
            tile = writer.allocate(shape, str(dtype), "tile", on_stack=False)
            c, c_stride = (tile, [zero, zero]), plan.task_columns
        else:
            c = problem.stage.output, substitute(list(problem.stage.indices), place.point(0, 0))
        if size := plan.routine.workspace_bytes:
            transposed = writer.allocate([size], "uint8", "transposed_a", on_stack=False)
            workspace = self._address((transposed, [zero]))
        b_stride = (plan.panel if plan.pack_b else problem.b_stride or 0) * problem.word_bytes
        arguments = Arguments(
            a=self._address(self.a.at(place, zero, zero)),
            a_stride=self._a_stride * problem.element_bytes,
            b=self._address(self.b.at(place, zero, zero)),
            b_stride=b_stride,
            c=self._address(c),
            c_stride=c_stride * problem.word_bytes,
            m=m,
            n=n,
            panel_columns=plan.panel if plan.pack_b else n,
            panel_stride=problem.words * b_stride,
            workspace=workspace,
        )
        operands = [x for step in plan.epilogue.steps for x in self._passed(step, place)]
        writer.emit(call_routine(plan.routine, arguments, operands))
        if tile is not None:
            self._finish(place, tile, m)

    @property
    def _a_stride(self) -> int:
        problem = self.problem
        if self.tiling.stage_a:
            return self.tiling.a_row_length
        return (problem.row_stride(problem.a) if problem.a_lies_in_rows else problem.a_stride) or 0

    def _address(self, corner: Corner) -> Expr:
        buffer, indices = corner
        return tirx.address_of(load(buffer, map(self.writer.bounds.simplify_index, indices)))

    def _passed(self, step: Step, place: Place) -> tuple[int | Expr, int]:
        """A step's two arguments."""
        operation, operand = step
        if operand is None:
            return 0, 0
        first, word_bytes = substitute(operand, place.point(0, 0)), self.problem.word_bytes
        if operation.by_row or operation.by_column:
            stride = self.problem.row_stride(operand) or 0
            return self._address((first.source, first.indices)), stride * word_bytes
        return cast("int64", tirx.reinterpret(f"int{8 * word_bytes}", lower_functions(first))), 0

    def _finish(self, place: Place, tile: Buffer, rows: Expr) -> None:
        """The rest of the epilogue, outside streaming mode, while the tile is in the cache."""
        writer, plan, stage = self.writer, self.plan, self.problem.stage
        with (
            writer.span(0, rows, plan.task_rows, name="row") as i,
            writer.span(*place.panels, self.tiling.panels, name="panel") as at,
        ):
            for panel, columns in edges(writer, at, plan.panel, self.problem.n):
                for j in writer.lanes(columns, EPILOGUE_VECTORS * self.problem.machine.lanes):
                    held = load(tile, [i, (panel - place.panel) * plan.panel + j])
                    point = replace(place, panel=panel).point(i, j) | {plan.epilogue.result: held}
                    indices = [substitute(position, point) for position in stage.indices]
                    writer.store(stage.output, indices, substitute(plan.epilogue.rest, point))
