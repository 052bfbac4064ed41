"""Arm's kinds of operand, and how its instructions are spelt. TVM loads once one is defined."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.operands import InMemory, Operand
from tensorize.intrin.x86.emitters import VectorCall

NEON_REGISTERS = 32


@dataclass(frozen=True)
class Scalable(Operand):
    """A streaming vector or a tile of ZA. The record's m and n are those at 128 bits."""


@dataclass(frozen=True)
class InBlocks(InMemory):
    """A NEON vector that holds two rows of A, two columns of B, or 2 x 2 sums."""

    @property
    def word_bytes(self) -> int:
        return 8


@dataclass(frozen=True)
class InHalfVector(Operand):
    """Bytes, widened to one 16-bit lane for each n."""

    @property
    def staged_dtype(self) -> str:
        return "int16"

    @property
    def word_bytes(self) -> int:
        return 2


@dataclass(frozen=True)
class LongProduct(VectorCall):
    """LLVM joins the widening product and the addition."""

    intrinsic: str = "llvm.aarch64.neon.smull"

    def update(self, a: Any, b: Any, c: Any) -> Any:
        from tvm import tirx

        return c + tirx.call_llvm_pure_intrin(c.ty, self.intrinsic, b, a)


@dataclass(frozen=True)
class BlockCall:
    """MMLA. A grid's sums stay in their blocks through all of k, and become rows only then."""

    call: VectorCall

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        from tensorize.intrin.arm import tensorir as arm_tensorir

        return arm_tensorir.define_blocks(instruction, self.call.update, repeat or Shape(1, 1, 1))

    def holds(self, rows: int, columns: int) -> bool:
        # One more, since a vector of A is loaded in halves.
        return rows * columns + rows + columns + 1 <= NEON_REGISTERS

    def session(self) -> tuple[list[Any], list[Any]]:
        return [], []


@dataclass(frozen=True)
class OuterProduct:
    """SME. It runs inside a streaming routine (see `arm_routine`)."""

    mnemonic: str

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        from tensorize.intrin.arm import tensorir as arm_tensorir

        return arm_tensorir.define_outer_product(instruction, self.mnemonic)
