"""The x86 instructions. Feature names are LLVM's."""

from itertools import product

from tensorize.intrin.instruction import Instruction, Shape, Unit
from tensorize.intrin.operands import InMemory, InVector
from tensorize.intrin.x86.emitters import (
    AmxCall,
    Bfloat16Call,
    BytePairCall,
    Fma,
    PairSumCall,
    VectorCall,
)

MANUAL = "Intel 64 and IA-32 Architectures Software Developer's Manual, volume 2: "
F32, BF16, I32, I8, U8 = "float32", "bfloat16", "int32", "int8", "uint8"
SHORT = {U8: "u8", I8: "s8"}
SIGNS = list(product((U8, I8), (I8, U8)))

AMX = [
    Instruction(
        name="amx.m16n16k32.bf16.f32",
        family="amx",
        unit=Unit.MATRIX,
        shape=Shape(m=16, n=16, k=32),
        a=InMemory(BF16),
        b=InMemory(BF16),
        c=InMemory(F32),
        needs=frozenset({"amx-tile", "amx-bf16"}),
        emit=AmxCall("llvm.x86.tdpbf16ps"),
        disassembly=r"tdpbf16ps",
        source=MANUAL + "TDPBF16PS",
    ),
    *(
        Instruction(
            name=f"amx.m16n16k64.{SHORT[a]}{SHORT[b]}.s32",
            family="amx",
            unit=Unit.MATRIX,
            shape=Shape(m=16, n=16, k=64),
            a=InMemory(a),
            b=InMemory(b),
            c=InMemory(I32),
            needs=frozenset({"amx-tile", "amx-int8"}),
            emit=AmxCall(f"llvm.x86.tdpb{SHORT[a][0]}{SHORT[b][0]}d"),
            disassembly=rf"tdpb{SHORT[a][0]}{SHORT[b][0]}d",
            source=MANUAL + "TDPBSSD/TDPBSUD/TDPBUSD/TDPBUUD",
        )
        for a, b in SIGNS
    ),
]

BF16_DOT = Instruction(
    name="avx512.dot.m1n16k2.bf16.f32",
    family="avx512",
    unit=Unit.DOT,
    shape=Shape(m=1, n=16, k=2),
    a=InVector(BF16),
    b=InVector(BF16),
    c=InVector(F32),
    needs=frozenset({"avx512bf16"}),
    emit=Bfloat16Call("llvm.x86.avx512bf16.dpbf16ps.512"),
    disassembly=r"vdpbf16ps\s.*%zmm",
    source=MANUAL + "VDPBF16PS",
)


def _vnni(family: str, lanes: int, feature: str, register: str) -> list[Instruction]:
    """VPDPBUSD takes unsigned by signed bytes only. Equal signs are widened for VPDPWSSD."""
    forms = [
        (U8, I8, None, "vpdpbusd"),
        (I8, I8, "int16", "vpdpwssd"),
        (U8, U8, "int16", "vpdpwssd"),
    ]
    return [
        Instruction(
            name=f"{family}.vnni.m1n{lanes}k{2 if wide else 4}.{SHORT[a]}{SHORT[b]}.s32",
            family=family,
            unit=Unit.DOT,
            shape=Shape(m=1, n=lanes, k=2 if wide else 4),
            a=InVector(a, widened_to=wide),
            b=InVector(b, widened_to=wide),
            c=InVector(I32),
            needs=frozenset({feature}),
            emit=VectorCall(f"llvm.x86.avx512.{mnemonic}.{lanes * 32}"),
            disassembly=rf"{mnemonic}\s.*%{register}",
            source=MANUAL + mnemonic.upper(),
        )
        for a, b, wide, mnemonic in forms
    ]


FMA = [
    Instruction(
        name=f"{family}.fma.m1n{lanes}k1.f32.f32",
        family=family,
        unit=Unit.VECTOR,
        shape=Shape(m=1, n=lanes, k=1),
        a=InVector(F32),
        b=InVector(F32),
        c=InVector(F32),
        needs=frozenset(needs),
        emit=Fma(),
        disassembly=rf"vfmadd\d+ps\s.*%{register}",
        source=MANUAL + "VFMADD231PS",
    )
    for family, lanes, needs, register in [
        ("avx512", 16, {"avx512f"}, "zmm"),
        ("avx2", 8, {"avx2", "fma"}, "ymm"),
    ]
]

# VPMADDUBSW takes bytes, but saturates a pair's sum at 16 bits. Widened bytes are exact.
EXACT_INT8 = [
    Instruction(
        name=f"avx2.madd.m1n8k2.{SHORT[a]}{SHORT[b]}.s32",
        family="avx2",
        unit=Unit.VECTOR,
        shape=Shape(m=1, n=8, k=2),
        a=InVector(a, widened_to="int16"),
        b=InVector(b, widened_to="int16"),
        c=InVector(I32),
        needs=frozenset({"avx2"}),
        emit=PairSumCall("llvm.x86.avx2.pmadd.wd"),
        # Where the chip has VNNI, LLVM joins the product and the addition.
        disassembly=r"(vpmaddwd|vpdpwssd)\s.*%ymm",
        source=MANUAL + "PMADDWD",
    )
    for a, b in SIGNS
]

# With 4 bits on one side it cannot saturate.
NIBBLES = Instruction(
    name="avx2.maddubs.m1n8k4.u4s8.s32",
    family="avx2",
    unit=Unit.VECTOR,
    shape=Shape(m=1, n=8, k=4),
    a=InVector("uint4", widened_to=U8),
    b=InVector(I8),
    c=InVector(I32),
    needs=frozenset({"avx2"}),
    emit=BytePairCall(),
    disassembly=r"vpmaddubsw\s.*%ymm",
    source=MANUAL + "PMADDUBSW",
)

INSTRUCTIONS = [
    *AMX,
    BF16_DOT,
    *_vnni("avx512", 16, "avx512vnni", "zmm"),
    *_vnni("avx2", 8, "avxvnni", "ymm"),
    *FMA,
    *EXACT_INT8,
    NIBBLES,
]
