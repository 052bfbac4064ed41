"""How much arithmetic a chip can do while it moves one byte. Only estimates depend on this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tensorize.intrin.instruction import Instruction, Unit


class Roofline(Protocol):
    @property
    def product(self) -> str: ...

    def macs_per_byte(self, instruction: Instruction | None, summed_in: str) -> float: ...


class Peaks(NamedTuple):
    """A product's peak rates, rounded: gigabytes, and dense tera-operations, in a second."""

    product: str
    bandwidth: float
    plain: float
    float64: float
    # On the matrix unit, by the operands' type.
    float32: float
    tf32: float
    two_bytes: float
    one_byte: float

    def macs_per_byte(self, instruction: Instruction | None, summed_in: str) -> float:
        if summed_in == "float64":
            rate = self.float64
        elif instruction is None or instruction.unit is not Unit.MATRIX:
            rate = self.plain
        elif instruction.a.dtype == "tf32":
            rate = self.tf32
        else:
            rate = {1: self.one_byte, 2: self.two_bytes}.get(
                instruction.a.staged_bytes, self.float32
            )
        # A type that the product lacks can still come with a user's own instruction.
        return 1000 * (rate or self.plain) / 2 / self.bandwidth


# What one core does in a cycle: bytes from beyond its own cache, instructions, and the most
# multiply-accumulates of one-byte operands. Wider operands are slower in proportion.
_CORE_BYTES, _CORE_PIPES, _CORE_MATRIX_BYTES = 8, 2, 1024


@dataclass(frozen=True)
class Core:
    vector_bytes: int
    product = "a typical core"

    def macs_per_byte(self, instruction: Instruction | None, summed_in: str) -> float:
        if instruction is None:
            return _CORE_PIPES * self.vector_bytes / np.dtype(summed_in).itemsize / _CORE_BYTES
        m, n, k = instruction.shape
        most = _CORE_MATRIX_BYTES / instruction.a.staged_bytes
        return min(_CORE_PIPES * m * n * k, most) / _CORE_BYTES
