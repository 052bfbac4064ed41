"""NVIDIA's tensor-core instructions. A feature `sm_80` means compute capability 8.0 or later."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from tensorize.intrin.forms import MXFP4, MXFP8, NVFP4, kept_half, sparse_term, with_scales
from tensorize.intrin.instruction import PLACES, Instruction, Shape, Unit
from tensorize.intrin.lanes import InFragment, InLanes
from tensorize.intrin.nvidia.emitters import PTX_TYPES, FurtherMma, MmaSync, Wmma
from tensorize.intrin.operands import steps_to
from tensorize.sizes.tensors import FLOAT4

F16, BF16, TF32, F32, F64, I32 = "float16", "bfloat16", "tf32", "float32", "float64", "int32"
BYTES, NIBBLES = ("int8", "uint8"), ("int4", "uint4")
FP8 = ("float8_e4m3fn", "float8_e5m2")
# How many elements share a register.
PACKED = {F16: 2, BF16: 2, TF32: 1, F64: 1} | dict.fromkeys(BYTES + FP8, 4)
PACKED |= dict.fromkeys((*NIBBLES, FLOAT4), 8)


@dataclass(frozen=True)
class TensorCoreInstruction(Instruction):
    # The machine instruction that it becomes, from each compute capability on. Where a chip has
    # no unit for the type, ptxas converts the operands and uses a wider one.
    mnemonics: tuple[tuple[int, str], ...]

    def disassembly_on(self, capability: int) -> str:
        return next(text for since, text in reversed(self.mnemonics) if since <= capability)


def toolkit_for(source: str) -> tuple[tuple[int, int], str]:
    """The first CUDA release that knows the instructions in some source, and what needs it."""
    if "mma.sp::" in source:
        return (12, 5), "sparse mma"
    if "wgmma." in source:
        return (12, 4), "wgmma"
    has_fp8 = any(f".{PTX_TYPES[dtype]}." in source for dtype in FP8)
    return ((12, 4), "mma.sync on fp8") if has_fp8 else ((11, 0), "mma.sync")


def name_of(family: str, shape: Shape, a: str, b: str, c: str) -> str:
    inputs = PTX_TYPES[a] + (PTX_TYPES[b] if PACKED[a] >= 4 else "")
    return f"{family}.m{shape.m}n{shape.n}k{shape.k}.{inputs}.{PTX_TYPES[c]}"


def mnemonic_patterns(mnemonics: dict[int, str], a: str, b: str) -> tuple[tuple[int, str], ...]:
    types = {"a": PTX_TYPES[a].upper(), "b": PTX_TYPES[b].upper()}
    signs = {"a8": types["a"][0] + "8", "b8": types["b"][0] + "8"}
    return tuple(
        (since, text.format(**types, **signs).replace(".", r"\.") + r"\s")
        for since, text in mnemonics.items()
    )


def fragment_of(dtype: str, axis: str, rows: int, k: int) -> InLanes:
    """Four lanes share a row, a register each; further registers move 8 rows, then along k."""
    packed = PACKED[dtype]
    registers = steps_to("k", packed)
    registers += [f"{axis}8"] * (rows > 8) + steps_to("k", k, 4 * packed)
    lane = f"k{packed} k{2 * packed} {axis}1 {axis}2 {axis}4"
    return InLanes(dtype, lane=lane, register=" ".join(registers))


def _mma(
    shape: Shape, types: tuple[str, ...], c: str, mnemonics: dict[int, str]
) -> Iterator[Instruction]:
    for a, b in product(types, repeat=2):
        patterns = mnemonic_patterns(mnemonics, a, b)
        yield TensorCoreInstruction(
            name=name_of("mma", shape, a, b, c),
            family="mma",
            unit=Unit.MATRIX,
            shape=shape,
            a=fragment_of(a, "m", shape.m, shape.k),
            b=fragment_of(b, "n", shape.n, shape.k),
            c=InLanes(c, lane="n2 n4 m1 m2 m4", register="n1 m8" if shape.m > 8 else "n1"),
            needs=frozenset({f"sm_{min(mnemonics)}"}),
            emit=MmaSync(),
            disassembly="|".join(text for _, text in patterns),
            source="PTX ISA, Matrix Fragments for mma.m{}n{}k{}".format(*shape),
            mnemonics=patterns,
        )


def _scaled(a: str, b: str, scales: tuple[str, int], kind: str, mnemonic: str) -> Instruction:
    """Of each four lanes, the first two hold the scales of A's rows, and the first those of B's."""
    shape, (dtype, block) = Shape(16, 8, 8 * PACKED[a]), scales
    plain = next(x for x in _mma(shape, (a, b), F32, {120: mnemonic}) if x.types[:2] == (a, b))
    opcode = (
        f"mma.sync.aligned.{{shape}}.row.col.kind::{kind}.block_scale"
        f".scale_vec::{shape.k // block}X.{{types}}.{'ue4m3' if dtype in FP8 else 'ue8m0'}"
    )

    def held(dtype: str, axis: str) -> InLanes:
        lane = f"{'m8' if axis == 'm' else 0} 0 {axis}1 {axis}2 {axis}4"
        return InLanes(dtype, lane, " ".join(steps_to("k", shape.k // block)))

    emit = FurtherMma(opcode, "@, {0, 0}, @, {0, 0}")
    return with_scales(replace(plain, needs=frozenset({"sm_120a"}), emit=emit), scales, held)


def _sparse(types: tuple[str, ...], c: str, mnemonic: str, *places: str) -> Iterator[Instruction]:
    """What is kept of A lies as a dense A of half the depth."""
    shape = Shape(16, 8, 16 * PACKED[types[0]])
    for a, b in product(types, repeat=2):
        half = fragment_of(a, "m", 16, shape.k // 2)
        patterns = mnemonic_patterns({80: mnemonic}, a, b)
        yield TensorCoreInstruction(
            name=name_of("mma.sp", shape, a, b, c),
            family="mma",
            unit=Unit.MATRIX,
            shape=shape,
            a=kept_half(a, half.lane, half.register),
            b=fragment_of(b, "n", 8, shape.k),
            c=InLanes(c, lane="n2 n4 m1 m2 m4", register="n1 m8"),
            further={PLACES: kept_half("uint2", *places)},
            term=sparse_term,
            needs=frozenset({"sm_80"}),
            emit=FurtherMma(
                "mma.sp::ordered_metadata.sync.aligned.{shape}.row.col.{types}", "@, 0"
            ),
            disassembly=patterns[0][1],
            source="PTX ISA, Matrix Fragments for sparse mma.m{}n{}k{}".format(*shape),
            mnemonics=patterns,
        )


def _wmma(
    shapes: list[Shape], types: tuple[str, ...], c: str, mnemonics: dict[int, str]
) -> Iterator[Instruction]:
    for shape, dtype in product(shapes, types):
        patterns = mnemonic_patterns(mnemonics, dtype, dtype)
        yield TensorCoreInstruction(
            name=name_of("wmma", shape, dtype, dtype, c),
            family="wmma",
            unit=Unit.MATRIX,
            shape=shape,
            a=InFragment(dtype),
            b=InFragment(dtype),
            c=InFragment(c),
            needs=frozenset({f"sm_{min(mnemonics)}"}),
            emit=Wmma(),
            disassembly="|".join(text for _, text in patterns),
            source="CUDA C++ Programming Guide, Warp Matrix Functions",
            mnemonics=patterns,
        )


WMMA_SHAPES = [Shape(16, 16, 16), Shape(32, 8, 16), Shape(8, 32, 16)]
SMALL_INT4 = {75: "IMMA.8832.{a}.{b}", 90: "IMMA.8816.{a8}.{b8}", 100: "IMMA.16816.{a8}.{b8}"}

# Known layouts come first, since they keep the epilogue in registers; then the larger shapes.
INSTRUCTIONS = [
    *_mma(Shape(16, 8, 16), (F16,), F32, {80: "HMMA.16816.F32"}),
    *_mma(Shape(16, 8, 16), (BF16,), F32, {80: "HMMA.16816.F32.BF16"}),
    *_mma(Shape(16, 8, 8), (TF32,), F32, {80: "HMMA.1688.F32.TF32"}),
    *_mma(Shape(16, 8, 32), BYTES, I32, {80: "IMMA.16832.{a}.{b}"}),
    *_mma(Shape(16, 8, 64), NIBBLES, I32, {80: "IMMA.16864.{a}.{b}", 90: "IMMA.16832.{a8}.{b8}"}),
    *_mma(
        Shape(16, 8, 32),
        FP8,
        F32,
        {89: "QMMA.16832.F32.{a}.{b}", 90: "HMMA.16816.F32", 120: "QMMA.16832.F32.{a}.{b}"},
    ),
    *_mma(Shape(8, 8, 4), (F64,), F64, {80: "DMMA.884", 90: "DMMA.8x8x4"}),
    *_mma(Shape(16, 8, 8), (F16,), F32, {75: "HMMA.1688.F32"}),
    *_mma(Shape(8, 8, 16), BYTES, I32, {75: "IMMA.8816.{a}.{b}", 100: "IMMA.16816.{a}.{b}"}),
    *_mma(Shape(8, 8, 32), NIBBLES, I32, SMALL_INT4),
    _scaled(*MXFP4, "mxf4", "OMMA.SF.16864.F32.E2M1.E2M1.E8"),
    _scaled(*NVFP4, "mxf4nvf4", "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"),
    *(_scaled(*x, "mxf8f6f4", "QMMA.SF.16832.F32.{a}.{b}.E8") for x in MXFP8),
    *_sparse((F16,), F32, "HMMA.SP.16832.F32", "k8 0 m1 m2 m4", "k1 k2 k4 m8"),
    *_sparse((BF16,), F32, "HMMA.SP.16832.F32.BF16", "k8 0 m1 m2 m4", "k1 k2 k4 m8"),
    *_sparse(BYTES, I32, "IMMA.SP.16864.{a}.{b}", "m8 k16 m1 m2 m4", "k1 k2 k4 k8"),
    *_wmma(WMMA_SHAPES, (F16,), F32, {75: "HMMA.1688.F32", 80: "HMMA.16816.F32"}),
    *_wmma(WMMA_SHAPES, (BF16,), F32, {80: "HMMA.16816.F32.BF16"}),
    *_wmma(WMMA_SHAPES, BYTES, I32, {75: "IMMA.8816.{a}.{b}", 80: "IMMA.16816.{a}.{b}"}),
    *_wmma([Shape(16, 16, 8)], (TF32,), F32, {80: "HMMA.1684.F32.TF32"}),
    *_wmma([Shape(8, 8, 32)], NIBBLES, I32, SMALL_INT4),
    *_wmma([Shape(8, 8, 4)], (F64,), F64, {80: "DMMA.884", 90: "DMMA.8x8x4"}),
]
