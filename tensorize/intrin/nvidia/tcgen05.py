"""Blackwell's `tcgen05`, which one thread issues, and whose sums lie in tensor memory."""

from collections.abc import Iterator
from itertools import product

from tensorize.intrin.forms import MXFP4, MXFP8, NVFP4, with_scales
from tensorize.intrin.instruction import Instruction, Shape, Unit
from tensorize.intrin.lanes import InShared
from tensorize.intrin.nvidia.records import (
    BF16,
    BYTES,
    F16,
    F32,
    FP8,
    I32,
    PACKED,
    TF32,
    mnemonic_patterns,
    name_of,
)
from tensorize.intrin.nvidia.tcgen05_emitters import LANES, InTensorMemory, Tcgen05
from tensorize.intrin.nvidia.wgmma import FedInstruction
from tensorize.intrin.nvidia.wgmma_emitters import GROUP

FAMILY = "tcgen05"
# A B300 has the family without its integers.
INTEGERS = "tcgen05-i8"
WIDTHS = (256, 224, 192, 160, 128, 96, 64, 32, 16)


def _tcgen05(
    types: tuple[str, ...], c: str, kind: str, mnemonic: str, widths: tuple[int, ...] = WIDTHS
) -> Iterator[Instruction]:
    for a, b, n in product(types, types, widths):
        shape = Shape(LANES, n, 8 * PACKED[a])
        patterns = mnemonic_patterns({100: f"{mnemonic}(.2CTA)?(.4X)?"}, a, b)
        yield FedInstruction(
            name=name_of(FAMILY, shape, a, b, c),
            family=FAMILY,
            unit=Unit.MATRIX,
            shape=shape,
            a=InShared(a, GROUP),  # or in tensor memory
            b=InShared(b, GROUP),
            c=InTensorMemory(c, GROUP),
            needs=frozenset({INTEGERS if c == I32 else FAMILY}),
            emit=Tcgen05(kind),
            disassembly=patterns[0][1],
            source="PTX ISA, TensorCore 5th Generation Family Instructions",
            mnemonics=patterns,
        )


def _scaled(
    a: str, b: str, scales: tuple[str, int], kind: str, mnemonic: str
) -> Iterator[Instruction]:
    """Scales reach tensor memory 128 rows at a time."""
    for plain in _tcgen05(tuple({a, b}), F32, kind, mnemonic, (2 * LANES, LANES)):
        if plain.types[:2] == (a, b):
            yield with_scales(plain, scales, lambda dtype, _: InTensorMemory(dtype, GROUP))


INSTRUCTIONS = [
    *_tcgen05((F16,), F32, "f16", "UTCHMMA"),
    *_tcgen05((BF16,), F32, "f16", "UTCHMMA"),
    *_tcgen05((TF32,), F32, "tf32", "UTCHMMA"),
    *_tcgen05(BYTES, I32, "i8", "UTCIMMA"),
    *_tcgen05(FP8, F32, "f8f6f4", "UTCQMMA"),
    *_scaled(*MXFP4, "mxf4", "UTCOMMA"),
    *_scaled(*NVFP4, "mxf4nvf4", "UTCOMMA"),
    *(record for x in MXFP8 for record in _scaled(*x, "mxf8f6f4", "UTCQMMA")),
]
