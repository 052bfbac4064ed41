"""Quantised weights that skip shared memory: each lane loads the codes of its own registers.

They are packed by a warp's tiles, as [tile along n, tile along k, run, lane, word], so that a lane
loads up to 16 bytes at once and its warp one line. A lane keeps the next tile's words and scales
while it unpacks this one's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.frontend.quantised import Quantised
from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InLanes
from tensorize.kernels.kernel import Argument, Kernel
from tensorize.kernels.quantised import IN_ROWS, Matrix
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import item_bytes
from tensorize.sizes import is_fixed
from tensorize.support.integers import ceil_div
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    cast,
    constant,
    dtype_of,
    index,
    is_float,
    load,
    loads_in,
    ravel,
    rewrite,
    substitute,
)
from tensorize.tir.narrow_floats import decoded
from tensorize.tir.storage import stored

# A code in the lowest bits of this float is added to it. Converting an integer is slower.
_ADDED_TO, _ITS_BITS = 2.0**23, 0x4B000000


@dataclass(frozen=True, eq=False)
class LaneCodes:
    instruction: Instruction
    operand: InLanes
    matrix: Matrix
    # B, in terms of the one read that `matrix` stands for.
    value: Expr

    @staticmethod
    def of(
        kernel: Kernel, instruction: Instruction, arguments: dict[Buffer, Argument]
    ) -> LaneCodes | None:
        assert kernel.mapping
        b, roles, operand = kernel.stages[0].term.b, kernel.mapping.roles, instruction.b
        reads = loads_in(b)
        record = kernel.quantised.get(reads[0].source) if len(reads) == 1 else None
        if not (record and kernel.mapping.instruction and isinstance(operand, InLanes)):
            return None
        # Where two lanes hold the same element, it would be stored twice.
        is_once = all(step for _, step in (*operand.lane_steps, *operand.register_steps))
        if not (is_once and is_float(operand.staged_dtype)):
            return None
        matrix = Matrix(reads[0], record, (roles.batch, roles.n, roles.k), IN_ROWS, arguments)
        if (
            roles.batch
            or not len(roles.n) == len(matrix.rows) == len(roles.k) == len(matrix.k) == 1
        ):
            return None
        _, n, k = roles.shape
        is_whole = is_fixed(n, k) and k % (2 * instruction.shape.k) == 0
        return LaneCodes(instruction, operand, matrix, b) if is_whole else None

    @property
    def bits(self) -> int:
        return self.matrix.record.bits

    @property
    def per_word(self) -> int:
        return min(32 // self.bits, 2 * self.operand.registers)

    @property
    def shape(self) -> list[int]:
        step, (n,), (k,) = self.instruction.shape, self.matrix.rows, self.matrix.k
        words = 2 * self.operand.registers // self.per_word
        return [ceil_div(n.extent, step.n), k.extent // (2 * step.k), words, self.operand.lanes]

    @property
    def moved_by(self) -> int:
        """What makes its codes unsigned."""
        return 1 << self.bits - 1 if self.matrix.record.codes.dtype == np.int8 else 0

    def packed(self, across: int, along: int) -> tuple[Buffer, list[int]]:
        """With its shape, for tiles of so many fragments and pairs of steps."""
        step, operand = self.instruction.shape, self.operand
        lane, register = np.indices((operand.lanes, operand.registers), sparse=True)
        n, k = np.broadcast_arrays(*(operand.position(x, lane, register) for x in "nk"))
        fragments, pairs, words, lanes = self.shape
        bits, each = self.per_word * self.bits, across * along * words
        run = math.gcd(each, 8 * VECTOR_BYTES // bits)
        shape = [ceil_div(fragments, across), ceil_div(pairs, along), each // run, lanes, run]

        def take(record: Quantised) -> np.ndarray:
            codes = self.matrix.codes(record, step.n, 1, self.moved_by)
            tiles = codes.reshape(fragments, step.n, pairs, 2, step.k).transpose(0, 2, 3, 1, 4)
            own = tiles[..., n, k].swapaxes(2, 3).reshape(fragments, pairs, lanes, words, -1)
            own = own[..., ::2] | own[..., 1::2] << 4 if self.bits == 4 else own
            own = np.pad(own, [(0, -fragments % across), (0, -pairs % along), *[(0, 0)] * 3])
            own = own.reshape(shape[0], across, shape[1], along, lanes, -1).transpose(
                0, 2, 4, 1, 3, 5
            )
            return own.reshape(*shape[:2], lanes, shape[2], -1).swapaxes(2, 3)

        return self.matrix.packed("codes", shape, f"uint{bits}", take), shape

    @cached_property
    def tables(self) -> dict[str, Expr]:
        record = self.matrix.record
        names = (x for x in record.tables if x != "zeros" or record.shared_zero is None)
        return {name: cast("float32", self.matrix.element(name)) for name in names}

    def value_of(self, bits: Expr) -> Expr:
        if is_float(dtype := self.matrix.record.codes.dtype.name):
            return decoded(bits, dtype)
        added = tirx.reinterpret("float32", bits | constant(_ITS_BITS, "uint32"))
        return tirx.Sub(added, f32(_ADDED_TO + self.moved_by))

    def with_weight(self, real: Expr) -> Expr:
        return rewrite(self.value, TensorLoad, lambda _: real)

    def registers(self, fragments: int, steps: int) -> int:
        """Of one lane, for this tile and the next."""
        return fragments * steps * (self.shape[2] + len(self.tables))


class Unpacker:
    """For one warp, with so many fragments from that column on, and so many steps in a tile."""

    def __init__(
        self, codes: LaneCodes, program: Program, column: Expr, fragments: int, steps: int
    ) -> None:
        self.codes, self.program, self.column = codes, program, column
        self.fragments, self.steps = fragments, steps
        self.lane = program.simplified(program.thread % codes.operand.lanes)
        count = fragments * steps // 2 * codes.shape[2]
        self.packed, self.packed_shape = codes.packed(fragments, steps // 2)
        self.words = [program.array("codes", count, dtype_of(self.packed)) for _ in range(2)]
        # Registers that read the same element of a table share a slot.
        self._pair = tirx.Var("pair", "int64")
        self._elements: list[Expr] = []
        self._slots = {at: self._slot(*at) for at in self._uses()}
        self._each = len(self._elements)
        count = fragments * steps // 2 * self._each
        self.elements = [program.array("scales", count, "float32") for _ in range(2)]

    def _uses(self) -> Iterator[tuple[str, int]]:
        for name in self.codes.tables:
            yield from ((name, at) for at in range(2 * self.codes.operand.registers))

    def _slot(self, name: str, at: int) -> int:
        """For an element of a pair of steps. Its fragment's first column is left open."""
        codes, (step, register) = self.codes, divmod(at, self.codes.operand.registers)
        n, k = (index(codes.operand.position(x, self.lane, register)) for x in "nk")
        (rows,), (depth,) = codes.matrix.rows, codes.matrix.k
        point = {
            rows.var: rows.var + n,
            depth.var: (self._pair * 2 + step) * codes.instruction.shape.k + k,
        }
        if rows.extent % codes.instruction.shape.n:
            point[rows.var] = tirx.min(point[rows.var], index(rows.extent - 1))
        element = self.program.at(codes.tables[name], point)
        same = (i for i, x in enumerate(self._elements) if tvm_ffi.structural_equal(x, element))
        if (slot := next(same, len(self._elements))) == len(self._elements):
            self._elements.append(element)
        return slot

    def fetch(self, first_step: Expr) -> None:
        """Beyond the last step A is 0, and so are the scales."""
        program, codes, width = self.program, self.codes, self.codes.instruction.shape.n
        (fragments, pairs, _, _), (across, along, runs, _, run) = codes.shape, self.packed_shape
        places = (
            (self.column // (width * self.fragments), across),
            (first_step // self.steps, along),
        )
        tile = [tirx.min(at, index(count - 1)) for at, count in places]
        with program.unrolled("run", runs) as number:
            start = program.simplified(ravel([*tile, number, self.lane, 0], self.packed_shape))
            ends = load(self.words[1], [number * run]), load(self.packed, [start])
            program.emit(program.dialect.move(*ends, run * item_bytes(self.packed)))
        with program.nest(fragment=self.fragments, pair=self.steps // 2) as (own, turn):
            slot = own * (self.steps // 2) + turn
            fragment = program.simplified(
                tirx.min(self.column // width + own, index(fragments - 1))
            )
            pair = program.simplified(first_step // 2 + turn)
            point = {self._pair: pair, codes.matrix.rows[0].var: fragment * width}
            for is_inside in program.either(pair < pairs):
                for at, element in enumerate(self._elements):
                    value = substitute(element, point) if is_inside else f32(0)
                    program.store(self.elements[1], [slot * self._each + at], value)

    def take_next(self) -> None:
        for now, following in (self.words, self.elements):
            with self.program.unrolled("held", int(now.ty.shape[0])) as at:
                self.program.store(now, [at], load(following, [at]))

    def values(self, step: int) -> Iterator[tuple[Expr, int, Expr]]:
        """Each fragment and register of a step, and what the instruction takes there."""
        codes, registers = self.codes, self.codes.operand.registers
        with self.program.unrolled("fragment", self.fragments) as own:
            slot = own * (self.steps // 2) + step // 2
            for register in range(registers):
                word, place = divmod(at := step % 2 * registers + register, codes.per_word)
                bits = cast("uint32", load(self.words[0], [slot * codes.shape[2] + word]))
                bits = bits >> constant(place * codes.bits, "uint32")
                code = codes.value_of(bits & constant((1 << codes.bits) - 1, "uint32"))
                elements = {
                    name: load(self.elements[0], [slot * self._each + self._slots[name, at]])
                    for name in codes.tables
                }
                real = codes.matrix.scaled(code, elements.__getitem__)
                value = codes.with_weight(real)
                yield own, register, stored(value, codes.operand.staged_dtype)
