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
F16, E4M3, E5M2 = "float16", "float8_e4m3fn", "float8_e5m2"
SHORT = {U8: "u8", I8: "s8"}
SIGNS = list(product((U8, I8), (I8, U8)))


def _amx(types: str, a: str, b: str, c: str, feature: str, mnemonic: str) -> Instruction:
    k = 32 if a in (BF16, F16) else 64
    return Instruction(
        name=f"amx.m16n16k{k}.{types}",
        family="amx",
        unit=Unit.MATRIX,
        shape=Shape(m=16, n=16, k=k),
        a=InMemory(a),
        b=InMemory(b),
        c=InMemory(c),
        needs=frozenset({"amx-tile", feature}),
        emit=AmxCall(f"llvm.x86.{mnemonic}"),
        disassembly=mnemonic,
        source=MANUAL + mnemonic.upper(),
    )


AMX = [
    _amx("bf16.f32", BF16, BF16, F32, "amx-bf16", "tdpbf16ps"),
    _amx("f16.f32", F16, F16, F32, "amx-fp16", "tdpfp16ps"),
    *(
        _amx(f"{x}{y}.s32", a, b, I32, "amx-int8", f"tdpb{x[0]}{y[0]}d")
        for a, b in SIGNS
        for x, y in [(SHORT[a], SHORT[b])]
    ),
    _amx("e4m3e4m3.f32", E4M3, E4M3, F32, "amx-fp8", "tdphf8ps"),
    _amx("e4m3e5m2.f32", E4M3, E5M2, F32, "amx-fp8", "tdphbf8ps"),
    _amx("e5m2e4m3.f32", E5M2, E4M3, F32, "amx-fp8", "tdpbhf8ps"),
    _amx("e5m2e5m2.f32", E5M2, E5M2, F32, "amx-fp8", "tdpbf8ps"),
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
