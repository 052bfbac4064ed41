"""The Arm instructions. Feature names are LLVM's."""

import numpy as np

from tensorize.intrin.arm.emitters import (
    BlockCall,
    InBlocks,
    InHalfVector,
    LongProduct,
    OuterProduct,
    Scalable,
)
from tensorize.intrin.arm.routine import SHORTEST_VECTOR_BYTES
from tensorize.intrin.arm.za import SUFFIXES
from tensorize.intrin.instruction import Instruction, Shape, Unit
from tensorize.intrin.operands import InVector
from tensorize.intrin.x86.emitters import Bfloat16Call, Fma, VectorCall

MANUAL = "Arm Architecture Reference Manual for A-profile architecture: "
F64, F32, F16, BF16 = "float64", "float32", "float16", "bfloat16"
I32, I16, U16, I8, U8 = "int32", "int16", "uint16", "int8", "uint8"
SHORT = {F64: "f64", F32: "f32", F16: "f16", BF16: "bf16", I32: "s32", I8: "s8", U8: "u8"}
SHORT |= {I16: "s16", U16: "u16"}
# What a mnemonic starts with, by the signs of A and B.
SIGNS = {(I8, I8): "s", (U8, U8): "u", (U8, I8): "us", (I8, U8): "su"}


def _types(a: str, b: str, c: str) -> str:
    return f"{SHORT[a]}{SHORT[b] if c == I32 else ''}.{SHORT[c]}"


def _outer_product(mnemonic: str, a: str, b: str, c: str, *needs: str) -> Instruction:
    element, word = np.dtype(a).itemsize, np.dtype(c).itemsize
    side = SHORTEST_VECTOR_BYTES // word
    return Instruction(
        name=f"sme.mopa.{_types(a, b, c)}",
        family="sme",
        unit=Unit.MATRIX,
        shape=Shape(m=side, n=side, k=word // element),
        a=Scalable(a),
        b=Scalable(b),
        c=Scalable(c),
        needs=frozenset({"sme", *needs}),
        emit=OuterProduct(mnemonic),
        disassembly=rf"\b{mnemonic}\s+za\d\.{SUFFIXES[word]},.*\.{SUFFIXES[element]}\b",
        source=MANUAL + mnemonic.upper(),
    )


SME = [
    _outer_product("fmopa", F32, F32, F32),
    _outer_product("fmopa", F64, F64, F64, "sme-f64f64"),
    _outer_product("fmopa", F16, F16, F32),
    _outer_product("bfmopa", BF16, BF16, F32),
    *(_outer_product(f"{prefix}mopa", a, b, I32) for (a, b), prefix in SIGNS.items()),
    _outer_product("smopa", I16, I16, I32, "sme2"),
    _outer_product("umopa", U16, U16, I32, "sme2"),
]

# NEON has no vector form for signed by unsigned bytes; the matcher swaps such operands.
_BYTES = [(a, b, prefix) for (a, b), prefix in SIGNS.items() if prefix != "su"]

MMLA = [
    Instruction(
        name=f"neon.mmla.m2n2k{k}.{_types(a, b, c)}",
        family="neon",
        unit=Unit.MATRIX,
        shape=Shape(m=2, n=2, k=k),
        a=InBlocks(a),
        b=InBlocks(b),
        c=InBlocks(c),
        needs=frozenset({"neon", feature}),
        emit=BlockCall(call(f"llvm.aarch64.neon.{mnemonic}")),
        disassembly=rf"\b{mnemonic}\s+v\d+\.4s",
        source=MANUAL + mnemonic.upper(),
    )
    for mnemonic, a, b, c, k, feature, call in [
        ("bfmmla", BF16, BF16, F32, 4, "bf16", Bfloat16Call),
        *((f"{prefix}mmla", a, b, I32, 8, "i8mm", VectorCall) for a, b, prefix in _BYTES),
    ]
]

DOT = [
    Instruction(
        name=f"neon.dot.m1n4k{k}.{_types(a, b, c)}",
        family="neon",
        unit=Unit.DOT,
        shape=Shape(m=1, n=4, k=k),
        a=InVector(a),
        b=InVector(b),
        c=InVector(c),
        needs=frozenset({"neon", feature}),
        emit=call(f"llvm.aarch64.neon.{mnemonic}" + ".v4f32.v8bf16" * (a == BF16)),
        # With A in one lane of a vector, the signs change places.
        disassembly=rf"\b{mnemonic.replace('us', '(us|su)')}\s+v\d+\.4s",
        source=MANUAL + mnemonic.upper(),
    )
    for mnemonic, a, b, c, k, feature, call in [
        ("bfdot", BF16, BF16, F32, 2, "bf16", Bfloat16Call),
        *(
            (f"{prefix}dot", a, b, I32, 4, "dotprod" if a == b else "i8mm", VectorCall)
            for a, b, prefix in _BYTES
        ),
    ]
]

FMA = Instruction(
    name="neon.fma.m1n4k1.f32.f32",
    family="neon",
    unit=Unit.VECTOR,
    shape=Shape(m=1, n=4, k=1),
    a=InVector(F32),
    b=InVector(F32),
    c=InVector(F32),
    needs=frozenset({"neon"}),
    emit=Fma(),
    disassembly=r"\bfmla\s+v\d+\.4s",
    source=MANUAL + "FMLA",
)

WIDENED_INT8 = [
    Instruction(
        name=f"neon.mlal.m1n4k1.{_types(a, b, I32)}",
        family="neon",
        unit=Unit.VECTOR,
        shape=Shape(m=1, n=4, k=1),
        a=InHalfVector(a),
        b=InHalfVector(b),
        c=InVector(I32),
        needs=frozenset({"neon"}),
        emit=LongProduct(),
        disassembly=r"\bsmlal2?\s+v\d+\.4s",
        source=MANUAL + "SMLAL",
    )
    for a, b in SIGNS
]

INSTRUCTIONS = [*SME, *MMLA, *DOT, FMA, *WIDENED_INT8]
