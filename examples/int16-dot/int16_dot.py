"""Products of 16-bit integers on AVX2, as an instruction for tensorize."""

import tensorize


def emit(a, b, c):
    from tvm import tirx  # here, so that commands which generate no code do not load TVM

    return c + tirx.call_llvm_pure_intrin(c.ty, "llvm.x86.avx2.pmadd.wd", a, b)


PMADDWD = tensorize.Instruction(
    name="avx2.madd.m1n8k2.s16s16.s32",
    family="int16-dot",
    unit="dot",
    shape=(1, 8, 2),
    a="int16",
    b="int16",
    c="int32",
    needs={"avx2"},
    emit=emit,
    disassembly=r"vpmaddwd\s.*%ymm",
    source="Intel's Software Developer's Manual, volume 2: PMADDWD",
)
