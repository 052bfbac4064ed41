"""Fill a warp's fragments straight from global memory, in the best way that an operand allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Constants
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.lanes_tir import register_after
from tensorize.intrin.operands import AXES
from tensorize.kernels.kernel import Packer
from tensorize.kernels.simt.contraction import Contraction, Matrix, PackedMatrix
from tensorize.kernels.simt.device import VECTOR_BYTES, Surface, WarpLoads
from tensorize.kernels.simt.fragments import block_word_bytes
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Run
from tensorize.kernels.simt.surfaces import footprint_of
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    constant,
    index,
    load,
    new_buffer,
    ravel,
    shape_of,
)

CACHE_LINE = 64
# The line and byte at which one of a tile's pieces starts.
Pieces = tuple[Surface, int, Callable[[Expr], tuple[Expr, Expr]]]


def reader_for(problem: Contraction, matrix: Matrix) -> Reader:
    reader = Reader(problem, matrix)
    if reader.matrix.packer:
        return PackedReader(problem, matrix)
    return WindowReader(problem, matrix) if reader.window_steps else reader


class Reader:
    """Each lane computes its own elements, which serves any operand.

    Places along k count instructions, and places along the rows count elements.
    """

    # A tile's instructions along k must be a multiple of this.
    steps = 1
    # Registers for one fragment's addresses, for each that it fills.
    overhead = 0.5

    def __init__(self, problem: Contraction, matrix: Matrix) -> None:
        assert isinstance(matrix.operand, InLanes) and problem.device.warp_loads is not None
        self.problem, self.matrix, self.operand = problem, matrix, matrix.operand
        self.loads: WarpLoads = problem.device.warp_loads
        self.axis, shape = AXES[matrix.name][0], problem.instruction.shape
        # A fragment's rows, and its carriers along k.
        self.rows, self.depth = getattr(shape, self.axis), shape.k // self.operand.per_carrier
        self.footprint = footprint_of(matrix)
        self.is_verbatim = isinstance(matrix.value, TensorLoad) and not matrix.needs_rounding

    @cached_property
    def window_steps(self) -> int:
        found = self.footprint
        if not (found and self.is_verbatim):
            return 0
        return self.loads.window_steps(self.operand, found.surface, found.across)

    @cached_property
    def _longest_run(self) -> int:
        held = self.operand.run_along("k") // self.operand.per_carrier
        return min(held, VECTOR_BYTES // self.operand.staged_bytes)

    @cached_property
    def _run(self) -> Run:
        along_k = 1 if self.matrix.across else self.matrix.run.width
        return Run(self.matrix.axes, self.matrix.axes[2], min(along_k, self._longest_run))

    @property
    def accesses(self) -> int:
        """The loads for one fragment."""
        return self.operand.carriers // self._run.width if self.overhead else 1

    @property
    def reads_as_it_lies(self) -> bool:
        """Whether nothing is converted, reordered or gathered on the way."""
        in_lines = self.footprint is not None and not self.footprint.across
        return self.is_verbatim and in_lines and self._run.width == self._longest_run

    def load(self, program: Program, fragments: Buffer, batch: Expr, row: Expr, step: Expr) -> None:
        count, steps, _ = shape_of(fragments)
        with program.nest(step=steps // self.steps, fragment=count) as (turn, number):
            to = load(fragments, [number, program.simplified(turn * self.steps), 0])
            place = row + number * self.rows, step + turn * self.steps
            self._fill(program, to, batch, *map(program.simplified, place))

    def _fill(self, program: Program, to: Expr, batch: Expr, row: Expr, step: Expr) -> None:
        matrix, operand, run = self.matrix, self.operand, self._run
        held, lane = run.arrays(program, matrix.value, 1), program.thread % operand.lanes
        with program.unrolled("run", operand.carriers // run.width) as number:
            register = number * run.width * operand.per_carrier
            line, k = (operand.position(x, lane, register) for x in (self.axis, "k"))
            # Rows do not mix, and those beyond the edge are never stored.
            row = tirx.Min(row + line, index(matrix.axes[1].extent - 1))
            k = step * self.depth + k // operand.per_carrier
            point, inside = program.point(matrix.axes, batch, row, k), k < matrix.axes[2].extent
            with program.when(inside):
                run.fetch(program, matrix.value, point, held, index(0))
            with program.unrolled("element", run.width) as element:
                value = run.value_at(program, matrix.value, point, held, index(0), element)
                carrier = register_after(to, number * run.width + element)
                program.assign(carrier, matrix.staged(program, value, [inside]))

    def pieces(
        self, program: Program, batch: Expr, row: Expr, step: Expr, rows: int, steps: int
    ) -> Pieces | None:
        """A tile's memory, cut into what one prefetch takes."""
        if self.footprint is None:
            return None
        lanes, size = self.operand.lanes, self.footprint.item_bytes
        sides = [(row, rows), (step * self.depth, steps * self.depth)]
        (line, lines), (along, length) = sides[::-1] if self.footprint.across else sides
        columns = ceil_div(length * size, CACHE_LINE)

        def place(piece: Expr) -> tuple[Expr, Expr]:
            return line + piece // columns * lanes, along * size + piece % columns * CACHE_LINE

        return self._surface(program, batch), ceil_div(lines, lanes) * columns, place

    def _surface(self, program: Program, batch: Expr) -> Surface:
        assert self.footprint is not None
        surface = self.footprint.surface
        return replace(surface, first=program.at(surface.first, {self.matrix.axes[0].var: batch}))


class WindowReader(Reader):
    """The chip cuts each fragment out of a surface."""

    overhead, reads_as_it_lies = 0.0, True

    def __init__(self, problem: Contraction, matrix: Matrix) -> None:
        super().__init__(problem, matrix)
        self.steps = self.window_steps

    def _fill(self, program: Program, to: Expr, batch: Expr, row: Expr, step: Expr) -> None:
        assert self.footprint is not None
        across, k = self.footprint.across, step * self.depth
        line, along = (k, row) if across else (row, k)
        place = map(program.simplified, (line, along * self.operand.staged_bytes))
        surface = self._surface(program, batch)
        program.emit(self.loads.load_window(to, self.operand, surface, across, *place))


@dataclass(frozen=True, eq=False)
class PackedFragments:
    """A constant as [batch, fragment of rows, fragment along k, word, lane, carrier in the word].

    For an operand whose lanes each hold a column, that is the VNNI order.
    """

    matrix: PackedMatrix
    axis: str
    # A fragment's rows, its carriers along k, and those in a word.
    rows: int
    depth: int
    word: int

    @property
    def counts(self) -> tuple[int, int, int]:
        batches, rows, k = self.matrix.shape
        return batches, ceil_div(rows, self.rows), ceil_div(k, self.depth)

    @property
    def fragment_bytes(self) -> int:
        operand = self.matrix.operand
        return operand.lanes * operand.carriers * operand.staged_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.counts) * self.fragment_bytes

    def pack(self, constants: Constants, into: np.ndarray) -> None:
        operand, (batches, down, along) = self.matrix.operand, self.counts
        assert isinstance(operand, InLanes)
        straight = np.zeros(self.matrix.nbytes, np.uint8)
        self.matrix.pack(constants, straight)
        _, rows, k = self.matrix.shape
        padded = np.zeros((batches, down * self.rows, along * self.depth), operand.carrier)
        padded[:, :rows, :k] = straight.view(operand.carrier).reshape(self.matrix.shape)
        tiles = padded.reshape(batches, down, self.rows, along, self.depth).swapaxes(2, 3)
        word, lane, carrier = np.indices((operand.carriers // self.word, operand.lanes, self.word))
        register = (word * self.word + carrier) * operand.per_carrier
        row, column = (operand.position(x, lane, register) for x in (self.axis, "k"))
        into.view(operand.carrier)[:] = tiles[..., row, column // operand.per_carrier].reshape(-1)


class PackedReader(Reader):
    """A constant lies as the registers want it, so one block load fills a fragment."""

    overhead, reads_as_it_lies = 0.0, True

    def __init__(self, problem: Contraction, matrix: Matrix) -> None:
        super().__init__(problem, matrix)
        assert self.matrix.packer is not None
        self.word_bytes = block_word_bytes(self.operand) or 4
        word = self.word_bytes // self.operand.staged_bytes
        self.packer = PackedFragments(self.matrix.packer, self.axis, self.rows, self.depth, word)
        self.buffer = new_buffer([self.packer.nbytes], "uint8", "fragments")
        problem.arguments[self.buffer] = Packer(self.packer.nbytes, self.packer.pack)

    def _offset(self, batch: Expr, row: Expr, step: Expr) -> Expr:
        number = tirx.Min(row // self.rows, index(self.packer.counts[1] - 1))
        return ravel([batch, number, step], self.packer.counts) * self.packer.fragment_bytes

    def _fill(self, program: Program, to: Expr, batch: Expr, row: Expr, step: Expr) -> None:
        source = load(self.buffer, [program.simplified(self._offset(batch, row, step))])
        for exists in program.either(step < self.packer.counts[2]):
            if exists:
                words = self.operand.carriers // self.packer.word
                program.emit(self.loads.load_block(to, source, self.word_bytes, words))
                continue
            with program.unrolled("carrier", self.operand.carriers) as carrier:
                program.assign(register_after(to, carrier), constant(0, self.operand.carrier))

    def pieces(
        self, program: Program, batch: Expr, row: Expr, step: Expr, rows: int, steps: int
    ) -> Pieces | None:
        lanes, lines = self.operand.lanes, self.packer.nbytes // CACHE_LINE
        each = ceil_div(steps * self.packer.fragment_bytes, lanes * CACHE_LINE)

        def place(piece: Expr) -> tuple[Expr, Expr]:
            start = self._offset(batch, row + piece // each * self.rows, step)
            return start // CACHE_LINE + piece % each * lanes, index(0)

        surface = Surface(load(self.buffer, [0]), CACHE_LINE, lines, CACHE_LINE, alignment=0)
        return surface, rows // self.rows * each, place
