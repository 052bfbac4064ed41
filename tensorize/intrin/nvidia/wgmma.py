"""Hopper's `wgmma`, which four warps issue together. The feature `sm_90a` is that chip's alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from tensorize.intrin.instruction import Instruction, Shape, Unit
from tensorize.intrin.lanes import InLanes, InShared
from tensorize.intrin.nvidia.records import (
    BF16,
    BYTES,
    F16,
    F32,
    FP8,
    I32,
    PACKED,
    TF32,
    TensorCoreInstruction,
    fragment_of,
    mnemonic_patterns,
    name_of,
)
from tensorize.intrin.nvidia.wgmma_emitters import GROUP, Wgmma

FEATURE, ROWS, MOST_COLUMNS = "sm_90a", 64, 256
# Each warp of the group has 16 of the rows.
WARPS = " m16 m32"


@dataclass(frozen=True)
class FedInstruction(TensorCoreInstruction):
    # The matcher takes `mma`. Whether this can replace it depends on layouts, which come later.
    on_request: ClassVar[bool] = True


@dataclass(frozen=True)
class Sums(InLanes):
    """The first registers of the widest instruction's layout, since n need be no power of 2."""

    columns: int = MOST_COLUMNS

    @property
    def registers(self) -> int:
        return ROWS * self.columns // GROUP

    def check(self, instruction: str, extents: Mapping[str, int]) -> None:
        super().check(instruction, {**extents, "n": MOST_COLUMNS})


def _wgmma(
    types: tuple[str, ...], c: str, mnemonic: str, most: int = MOST_COLUMNS
) -> Iterator[Instruction]:
    # Beyond 32, integers come in steps of 16.
    widths = [n for n in range(most, 0, -8) if c == F32 or n < 32 or n % 16 == 0]
    for a, b in product(types, repeat=2):
        k = 8 * PACKED[a]
        of_a_warp = fragment_of(a, "m", 16, k)
        in_registers = InLanes(a, of_a_warp.lane + WARPS, of_a_warp.register)
        for n in widths:
            shape = Shape(ROWS, n, k)
            patterns = mnemonic_patterns({90: mnemonic.replace("*", f"{ROWS}x{n}x{k}")}, a, b)
            yield FedInstruction(
                name=name_of("wgmma", shape, a, b, c),
                family="wgmma",
                unit=Unit.MATRIX,
                shape=shape,
                a=in_registers,  # or in shared memory, as B is
                b=InShared(b, GROUP),
                c=Sums(c, "n2 n4 m1 m2 m4" + WARPS, "n1 m8 n8 n16 n32 n64 n128", n),
                needs=frozenset({FEATURE}),
                emit=Wgmma(),
                disassembly=patterns[0][1],
                source="PTX ISA, Asynchronous Warpgroup Level Matrix Multiply-Accumulate",
                mnemonics=patterns,
            )


INSTRUCTIONS = [
    *_wgmma((F16,), F32, "HGMMA.*.F32"),
    *_wgmma((BF16,), F32, "HGMMA.*.F32.BF16"),
    *_wgmma((TF32,), F32, "HGMMA.*.F32.TF32"),
    *_wgmma(BYTES, I32, "IGMMA.*.{a}.{b}"),
    # The chip sums fp8 in too few bits, so a kernel keeps a second set of sums. No more fit.
    *_wgmma(FP8, F32, "QGMMA.*.F32.{a}.{b}", most=176),
]
