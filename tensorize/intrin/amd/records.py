"""AMD's matrix instructions. A feature names the generations that have one, as `cdna2+` does."""

from collections.abc import Iterator
from itertools import product

from tensorize.intrin.amd.emitters import Mfma, RdnaWmma, ScaledMfma
from tensorize.intrin.forms import MXFP4, MXFP8, kept_half, sparse_term, with_scales
from tensorize.intrin.instruction import PLACES, Instruction, Shape, Unit
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.operands import steps_to
from tensorize.sizes.tensors import FLOAT4

F16, BF16, TF32, F32, F64, I32 = "float16", "bfloat16", "tf32", "float32", "float64", "int32"
BYTES, NIBBLES = ("int8", "uint8"), ("int4", "uint4")
# CDNA 3 has 8-bit floats with one NaN and one zero. Later chips have those of the OCP standard.
FNUZ, OCP = ("float8_e4m3fnuz", "float8_e5m2fnuz"), ("float8_e4m3fn", "float8_e5m2")
# As in an instruction's name.
SHORT = {F16: "f16", BF16: "bf16", TF32: "xf32", F32: "f32", F64: "f64", I32: "s32"}
SHORT |= {"int8": "s8", "uint8": "u8", "int4": "s4", "uint4": "u4", FLOAT4: "e2m1"}
SHORT |= {dtype: dtype.removeprefix("float8_").removesuffix("fn") for dtype in FNUZ + OCP}

CALCULATOR = "AMD Matrix Instruction Calculator 1.3.2"
# The calculator has no CDNA 4.
CDNA4 = "Composable Kernel, mfma_type in xdlops_gemm.hpp; IREE, getSingleSubgroupLayout"


def _name(prefix: str, shape: Shape, a: str, b: str, c: str) -> str:
    inputs = SHORT[a] + (SHORT[b] if a in (*BYTES, *NIBBLES, *FNUZ, *OCP, FLOAT4) else "")
    return f"{prefix}.m{shape.m}n{shape.n}k{shape.k}.{inputs}.{SHORT[c]}"


def _steps(axis: str, first: int, end: int) -> str:
    return " ".join(steps_to(axis, end, first))


def _spelled(suffix: str, a: str, b: str) -> str:
    return suffix.format(a="bf8" if "e5m2" in a else "fp8", b="bf8" if "e5m2" in b else "fp8")


def _mnemonic(intrinsic: str) -> str:
    """CDNA 3 put an underscore before the operands' type, and dropped bfloat16's `_1k`."""
    unit, sums, rest = intrinsic.removesuffix(".1k").split(".", 2)
    types = rest.lstrip("0123456789x").lstrip(".")
    shape = rest.removesuffix(types).rstrip(".")
    return rf"v_{unit}_{sums}_{shape}_?{types.replace('.', '_')}(_1k)?\s"


def _mfma(
    needs: str, types: tuple[str, ...], c: str, depth: int, suffix: str, takes: str
) -> Iterator[Instruction]:
    """The shapes 16 x 16 x `depth` and 32 x 32 x `depth / 2`.

    Each lane holds neighbours along k of one row, and four neighbouring sums of one column.
    """
    held = depth // 4
    for side, a, b in product((16,) if c == F64 else (16, 32), types, types):
        shape = Shape(side, side, depth * 16 // side)
        along_k, in_lane = _steps("k", held, shape.k), _steps("k", 1, held)
        lane, register = ("m4 m8", "m1 m2") if side == 16 else ("m4", "m1 m2 m8 m16")
        if c == F64:
            lane, register = register, lane
        sums = "i32" if c == I32 else SHORT[c]
        intrinsic = "mfma.{}.{}x{}x{}".format(sums, *shape) + _spelled(suffix, a, b)
        yield Instruction(
            name=_name("mfma", shape, a, b, c),
            family="mfma",
            unit=Unit.MATRIX,
            shape=shape,
            a=InLanes(a, lane=f"{_steps('m', 1, side)} {along_k}", register=in_lane),
            b=InLanes(b, lane=f"{_steps('n', 1, side)} {along_k}", register=in_lane),
            c=InLanes(c, lane=f"{_steps('n', 1, side)} {lane}", register=register),
            needs=frozenset({needs}),
            emit=Mfma(intrinsic, takes),
            disassembly=_mnemonic(intrinsic),
            source=CDNA4 if needs == "cdna4+" else CALCULATOR,
        )


def _scaled(a: str, b: str, scales: tuple[str, int]) -> Instruction:
    """A lane holds runs of 16 bytes, and the scale of the block that has its own number."""
    shape, run = Shape(16, 16, 128), 32 if a == FLOAT4 else 16
    lane, register = _steps("k", run, 4 * run), f"{_steps('k', 1, run)} {_steps('k', 4 * run, 128)}"
    intrinsic = "mfma.scale.f32.16x16x128.f8f6f4"
    plain = Instruction(
        name=_name("mfma", shape, a, b, F32),
        family="mfma",
        unit=Unit.MATRIX,
        shape=shape,
        a=InLanes(a, f"m1 m2 m4 m8 {lane}", register),
        b=InLanes(b, f"n1 n2 n4 n8 {lane}", register),
        c=InLanes(F32, "n1 n2 n4 n8 m4 m8", "m1 m2"),
        needs=frozenset({"cdna4+"}),
        emit=ScaledMfma(intrinsic, f"int32x{128 // run}"),
        disassembly=rf"v_{intrinsic.replace('.', '_')}\s",
        source="AMD CDNA 4 ISA, MFMA with block exponent scaling; Triton, dot_scaled",
    )
    return with_scales(plain, scales, lambda x, y: InLanes(x, f"{_steps(y, 1, 16)} k1 k2", ""))


def _sparse(dtype: str, c: str, k: int, suffix: str, takes: str) -> Instruction:
    """A lane holds a quarter of a row, and the places of what it holds."""
    shape, intrinsic = Shape(16, 16, k), f"smfmac.{'i32' if c == I32 else 'f32'}.16x16x{k}.{suffix}"
    half = f"m1 m2 m4 m8 {_steps('k', k // 8, k // 2)}", _steps("k", 1, k // 8)
    return Instruction(
        name=_name("smfmac", shape, dtype, dtype, c),
        family="mfma",
        unit=Unit.MATRIX,
        shape=shape,
        a=kept_half(dtype, *half),
        b=InLanes(dtype, f"n1 n2 n4 n8 {_steps('k', k // 4, k)}", _steps("k", 1, k // 4)),
        c=InLanes(c, "n1 n2 n4 n8 m4 m8", "m1 m2"),
        further={PLACES: kept_half("uint2", *half)},
        term=sparse_term,
        needs=frozenset({"cdna3+"}),
        emit=Mfma(intrinsic, takes),
        disassembly=_mnemonic(intrinsic),
        source=CALCULATOR,
    )


def _wmma(
    needs: str, types: tuple[str, ...], c: str, k: int, suffix: str, takes: str
) -> Iterator[Instruction]:
    """RDNA 3 holds A and B twice, once in each half of the wave. RDNA 4 splits k between them."""
    shape = Shape(16, 16, k)
    half = "0" if needs == "rdna3" else "k4" if types[0] in (F16, BF16) else f"k{k // 2}"
    in_lane = " ".join(step for step in steps_to("k", k) if step != half)
    lane, register = ("m1", "m2 m4 m8") if needs == "rdna3" else ("m8", "m1 m2 m4")
    for a, b in product(types, repeat=2):
        intrinsic = f"wmma.{'i32' if c == I32 else 'f32'}.16x16x{k}" + _spelled(suffix, a, b)
        yield Instruction(
            name=_name(f"{needs}-wmma", shape, a, b, c),
            family="rdna-wmma",
            unit=Unit.MATRIX,
            shape=shape,
            a=InLanes(a, lane=f"m1 m2 m4 m8 {half}", register=in_lane),
            b=InLanes(b, lane=f"n1 n2 n4 n8 {half}", register=in_lane),
            c=InLanes(c, lane=f"n1 n2 n4 n8 {lane}", register=register),
            needs=frozenset({needs}),
            emit=RdnaWmma(intrinsic, takes),
            disassembly=_mnemonic(intrinsic),
            source=CALCULATOR,
        )


# Of one type, the newer and deeper instruction comes first, and its 16 x 16 shape before the other.
INSTRUCTIONS = (
    *_mfma("cdna4+", (F16,), F32, 32, ".f16", "float16x8"),
    *_mfma("cdna4+", (BF16,), F32, 32, ".bf16", "bfloat16x8"),
    *_mfma("cdna4+", ("int8",), I32, 64, ".i8", "int32x4"),
    *_mfma("cdna1+", (F16,), F32, 16, "f16", "float16x4"),
    *_mfma("cdna2+", (BF16,), F32, 16, "bf16.1k", "int16x4"),
    *_mfma("cdna1-2", (BF16,), F32, 8, "bf16", "int16x2"),
    *_mfma("cdna3+", ("int8",), I32, 32, ".i8", "int64"),
    *_mfma("cdna1-2", ("int8",), I32, 16, "i8", "int32"),
    *_mfma("cdna3", FNUZ, F32, 32, ".{a}.{b}", "int64"),
    *_mfma("cdna4+", OCP, F32, 32, ".{a}.{b}", "int64"),
    *_mfma("cdna3", (TF32,), F32, 8, ".xf32", "float32x2"),
    *_mfma("cdna1+", (F32,), F32, 4, "f32", "float32"),
    *_mfma("cdna2+", (F64,), F64, 4, "f64", "float64"),
    *(_scaled(*x) for x in (MXFP4, *MXFP8)),
    _sparse(F16, F32, 32, "f16", "float16x4 float16x8"),
    _sparse(BF16, F32, 32, "bf16", "int16x4 int16x8"),
    _sparse("int8", I32, 64, "i8", "int32x2 int32x4"),
    *_wmma("rdna3", (F16,), F32, 16, ".f16", "float16x16"),
    *_wmma("rdna3", (BF16,), F32, 16, ".bf16", "int16x16"),
    *_wmma("rdna3", BYTES, I32, 16, ".iu8", "int32x4"),
    *_wmma("rdna3", NIBBLES, I32, 16, ".iu4", "int32x2"),
    *_wmma("rdna4", (F16,), F32, 16, ".f16", "float16x8"),
    *_wmma("rdna4", (BF16,), F32, 16, ".bf16", "int16x8"),
    *_wmma("rdna4", NIBBLES, I32, 32, ".iu4", "int32x2"),
    *_wmma("rdna4", BYTES, I32, 16, ".iu8", "int32x2"),
    *_wmma("rdna4", NIBBLES, I32, 16, ".iu4", "int32"),
    *_wmma("rdna4", OCP, F32, 16, ".{a}.{b}", "int32x2"),
)
