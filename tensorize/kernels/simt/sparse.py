"""Sparse products: the weights' halves and places, and what their zeros do to a NaN.

The instruction never reads the elements of B that A skips, but 0 times a NaN or an infinity is NaN.
So lanes watch for those. If a block saw one, it goes through k again, with zeros in the very places
that were skipped.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np
from tvm import tirx

from tensorize.intrin.lanes import InWarp
from tensorize.kernels.simt.program import Program
from tensorize.tir.expressions import Buffer, Expr, constant, load, shape_of

# Places are stored XOR this, so that zeros beyond an edge mean the first two of each four.
FIRST_TWO = 0x44


def halves_of(values: np.ndarray, is_kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two of each four along the last axis, and their places, four to a byte."""
    fours = is_kept.reshape(*is_kept.shape[:-1], -1, 4)
    assert (fours.sum(-1) <= 2).all(), "the weights are no longer in fours"
    places = np.sort(np.argsort(~fours, axis=-1, kind="stable")[..., :2], axis=-1)
    kept = np.take_along_axis(values.reshape(fours.shape), places, -1)
    digits = (places[..., 0] | places[..., 1] << 2).astype("uint8")
    return kept.reshape(*fours.shape[:-2], -1), (
        digits[..., ::2] | digits[..., 1::2] << 4
    ) ^ FIRST_TWO


def _u32(value: int) -> Expr:
    return constant(value, "uint32")


def own_places(stored: Expr) -> Expr:
    return stored ^ _u32(FIRST_TWO * 0x01010101)


def other_places(stored: Expr) -> Expr:
    """The two that each pair leaves out: both XOR 2 for (0, 1) and (2, 3), and else XOR 1."""
    places, ones = own_places(stored), _u32(0x11111111)
    is_apart = (places ^ places >> _u32(2)) >> _u32(1) & ones
    moved = ones + (is_apart ^ ones)
    return places ^ moved ^ moved << _u32(2)


class Watch:
    """For a block whose B is of 16-bit floats."""

    def __init__(self, program: Program, operand: InWarp) -> None:
        self.program, self.operand = program, operand
        self.seen, self.word = (load(program.array(x, 1, "uint32"), [0]) for x in ("seen", "word"))
        program.assign(self.seen, _u32(0))

    def look_at(self, fragments: Buffer) -> None:
        """An exponent of all ones carries into its sign."""
        program, unit = self.program, 0x10001 << ml_dtypes.finfo(self.operand.dtype).nmant
        with program.nest(j=shape_of(fragments)[0], word=self.operand.words) as (j, word):
            program.emit(program.dialect.move(self.word, load(fragments, [j, 0, 2 * word]), 4))
            program.assign(
                self.seen, self.seen | (self.word & _u32(0x80008000 - unit)) + _u32(unit)
            )

    def has_seen_any(self, memory: Buffer) -> Expr:
        """The same for the whole block. It overwrites the start of `memory`."""
        program, lanes = self.program, self.program.device.lanes
        for bit in range(lanes.bit_length() - 1):
            other = program.dialect.exchange(tirx.reinterpret("int32", self.seen), 1 << bit)
            program.assign(self.seen, self.seen | tirx.reinterpret("uint32", other))
        program.barrier()
        with program.when(program.thread % lanes < 1):
            own = load(memory, [program.simplified(program.thread // lanes * 4)])
            program.emit(program.dialect.move(own, self.seen, 4))
        program.barrier()
        with program.unrolled("warp", program.threads // lanes) as warp:
            program.emit(program.dialect.move(self.word, load(memory, [4 * warp]), 4))
            program.assign(self.seen, self.seen | self.word)
        return tirx.NE(self.seen & _u32(0x80008000), _u32(0))
