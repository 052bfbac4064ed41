"""Where the bytes of an operand's tile lie in shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.program import Program, power_of_two_over
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Buffer, Expr, cast, constant, load, substitute

# The banks of shared memory serve this many bytes at once.
BANK_BYTES = 128


@dataclass(frozen=True)
class Swizzled:
    """Each line's 16-byte pieces are permuted, so that 8 lines of a column fill all the banks."""

    lines: int
    line_bytes: int
    # The same must hold for lines this far apart, as `turning.py` writes them.
    turned: int = 1

    @property
    def nbytes(self) -> int:
        return ceil_div(self.lines * self.line_bytes, BANK_BYTES) * BANK_BYTES

    def offset(self, program: Program, line: Expr, byte: Expr) -> Expr:
        straight, moved = self.parts(program, line, byte)
        return straight + moved

    def parts(self, program: Program, line: Expr, byte: Expr) -> tuple[Expr, Expr]:
        # Pieces trade places within aligned groups. Lines of an odd number of groups shift too.
        group = math.gcd(self.line_bytes, BANK_BYTES) // VECTOR_BYTES
        keys = [line // (8 // group), *[line // 8 % self.turned] * (self.turned > 1)]
        parts = (part % group for part in (byte // VECTOR_BYTES, *keys))
        # TVM knows no bounds for an XOR, and would keep all that feeds one in 64 bits.
        mixed = reduce(tirx.BitwiseXor, (cast("int32", program.simplified(x)) for x in parts))
        piece = cast("int64", tirx.BitwiseAnd(mixed, constant(group - 1, "int32")))
        start = byte // (group * VECTOR_BYTES) * (group * VECTOR_BYTES)
        straight = program.simplified(line * self.line_bytes + start + byte % VECTOR_BYTES)
        return straight, piece * VECTOR_BYTES


@dataclass(frozen=True)
class Padded:
    """Straight lines, for loads that take only an address and a pitch.

    Such an address is 32-byte aligned. Where one instruction takes just 16 bytes of a line, each
    16-byte column therefore becomes a panel of its own.
    """

    lines: int
    line_bytes: int
    step_bytes: int

    @property
    def pitch(self) -> int:
        return VECTOR_BYTES if self.step_bytes == VECTOR_BYTES else self.line_bytes + VECTOR_BYTES

    @property
    def nbytes(self) -> int:
        return ceil_div(self.lines * max(self.pitch, self.line_bytes), BANK_BYTES) * BANK_BYTES

    def offset(self, program: Program, line: Expr, byte: Expr) -> Expr:
        if self.pitch == VECTOR_BYTES:
            line, byte = byte // self.pitch * self.lines + line, byte % self.pitch
        return program.simplified(line * self.pitch + byte)


@dataclass(frozen=True)
class Panels:
    """Lines cut to the depth of one instruction, so that a fragment's bytes lie side by side."""

    lines: int
    line_bytes: int
    step_bytes: int

    @property
    def panel_bytes(self) -> int:
        """Padded, so that the pieces of one line fall in different banks."""
        panels = power_of_two_over(self.line_bytes // self.step_bytes)
        return self.lines * self.step_bytes + max(BANK_BYTES // panels, self.step_bytes)

    @property
    def nbytes(self) -> int:
        panels = self.line_bytes // self.step_bytes
        return ceil_div(panels * self.panel_bytes, BANK_BYTES) * BANK_BYTES

    def offset(self, program: Program, line: Expr, byte: Expr) -> Expr:
        panel, byte = byte // self.step_bytes, byte % self.step_bytes
        return program.simplified(panel * self.panel_bytes + line * self.step_bytes + byte)


Layout = Swizzled | Padded | Panels


@dataclass(frozen=True, eq=False)
class SharedTile:
    """One operand's tiles, one for each stage of the pipeline. A slot is a distance in bytes."""

    program: Program
    memory: Buffer
    start: int
    layout: Layout
    across: bool

    def at(self, slot: Expr, line: Expr, byte: Expr) -> Expr:
        program = self.program
        offset = self.layout.offset(program, line, byte)
        if not (isinstance(self.layout, Swizzled) and program.device.has_matrix_loads):
            return load(self.memory, [program.simplified(slot + self.start) + offset])
        # What is the same for every lane should end up in the instruction, as a constant.
        straight, moved = self.layout.parts(program, line, byte)
        common = program.simplified(substitute(straight, {program.thread: 0}))
        own = slot + program.simplified(straight - common) + moved
        return load(self.memory, [program.dialect.sealed(own) + (common + self.start)])

    def element(self, slot: Expr, row: Expr, k: Expr, bits: int) -> Expr:
        line, along = (k, row) if self.across else (row, k)
        return self.at(slot, line, along * (bits // 8) if bits >= 8 else along // (8 // bits))
