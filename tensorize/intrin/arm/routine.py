"""What a streaming routine does: one block of a product, on SME, at any vector length.

It counts in words, which are as large as an accumulator and hold consecutive k of one row or
column. B lies in panels, `[panel][word][column]`. A lies in rows, `[row][word]`, and is then
transposed through ZA; or it lies as `[word][row]` already.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from tensorize.intrin.arm.za import Allocator, Tile

SHORTEST_VECTOR_BYTES, LONGEST_VECTOR_BYTES = 16, 256
# What the registers allow: tiles along one side, steps of k in one pass, and operations.
LONGEST_SIDE, LONGEST_UNROLL, MOST_OPERATIONS = 4, 8, 6


class Transpose(StrEnum):
    NONE = "none"
    # Into a workspace, before the accumulators need their tiles.
    AHEAD = "ahead"
    # In the main loop, in tiles beside the accumulators.
    INSIDE = "inside"


class Operation(NamedTuple):
    """What is done to a sum on its way out of ZA."""

    # Of a predicated SVE instruction: `fadd`, `smax`, `scvtf`.
    mnemonic: str
    has_operand: bool = True
    # Along which axes the operand changes.
    by_row: bool = False
    by_column: bool = False


class Arguments(NamedTuple):
    """A routine's arguments, each of 64 bits. Strides count bytes.

    After them come two for each operation: its operand's address, and its row stride.
    """

    a: Any
    a_stride: Any
    b: Any
    b_stride: Any
    c: Any
    c_stride: Any
    m: Any
    n: Any
    panel_columns: Any
    panel_stride: Any
    workspace: Any


class Tiles(NamedTuple):
    # Row after row.
    accumulators: list[Tile]
    # One for each row of accumulators, or none.
    transposing: list[Tile]


@dataclass(frozen=True)
class Routine:
    mnemonic: str
    element_bytes: int
    word_bytes: int
    # The architecture's extensions that it may use.
    extensions: tuple[str, ...]
    # The arrangement of the accumulators' tiles.
    rows: int
    columns: int
    # Words along k. If None, they are the last argument, and `unroll` is 1.
    steps: int | None
    transpose: Transpose
    unroll: int = 1
    way_out: tuple[Operation, ...] = ()

    def tiles(self) -> Tiles:
        """Raises TooManyTilesError, naming the tiles, if ZA cannot hold what is live at once."""
        za = Allocator()
        count = 0 if self.transpose is Transpose.NONE else self.rows
        if self.transpose is Transpose.AHEAD:
            transposing = za.take(self.word_bytes, count, "transposing A")
            za.release(transposing)
        purpose = f"{self.rows}x{self.columns} accumulators"
        accumulators = za.take(self.word_bytes, self.rows * self.columns, purpose)
        if self.transpose is not Transpose.AHEAD:
            transposing = za.take(self.word_bytes, count, "transposing A")
        return Tiles(accumulators, transposing)

    @property
    def workspace_bytes_per_step(self) -> int:
        return self.rows * LONGEST_VECTOR_BYTES if self.transpose is Transpose.AHEAD else 0

    @property
    def symbol(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return f"streaming_{self.mnemonic}_{self.rows}x{self.columns}_{digest}"
