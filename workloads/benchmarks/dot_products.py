"""Hold the emulator's sums to those recorded on NVIDIA's chips, and to MMA-Sim's models.

The folder has a file CHIP-TYPE.npz for each recording, with `a` and `b` as [rows, k], `c` and `d`.
The models are compared too if `mmasim` is installed.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tensorize.bundle.recordings import TYPES, Probe, program_of
from tensorize.emulate.simt.rocm import RocmProgram
from tensorize.support.errors import TensorizeError
from tensorize.targets.cuda.chips import CATALOG
from tensorize.workloads.benchmarks import driver

# Each block has A in registers and B in shared memory, and gives its first sum.
WGMMA = """.visible .entry k(.param .u64 given_a, .param .u64 given_b, .param .u64 given_c) {{
  .shared .align 128 .b8 tile[256];
  .reg .b32 t, block, at, a<4>, d<4>; .reg .b64 from, to, b; .reg .pred first;
  mov.u32 t, %tid.x; mov.u32 block, %ctaid.x; setp.lt.u32 first, t, 4;
  mov.b32 a0, 0; mov.b32 a2, 0; mov.b32 d0, 0; mov.b32 d1, 0; mov.b32 d2, 0; mov.b32 d3, 0;
  mov.u32 at, tile; and.b32 a1, t, 63; mad.lo.u32 at, a1, 4, at; st.shared.b32 [at], 0;
  bar.sync 0;
  ld.param.u64 from, [given_b]; mad.wide.u32 from, block, 32, from; mad.wide.u32 from, t, 4, from;
  @first ld.global.b32 a1, [from]; @first st.shared.b32 [at], a1;
  @first ld.global.b32 a1, [from+16]; @first st.shared.b32 [at+128], a1;
  ld.param.u64 from, [given_a]; mad.wide.u32 from, block, 32, from; mad.wide.u32 from, t, 4, from;
  @first ld.global.b32 a0, [from]; @first ld.global.b32 a2, [from+16];
  ld.param.u64 to, [given_c]; mad.wide.u32 to, block, 4, to; setp.eq.u32 first, t, 0;
  @first ld.global.b32 d0, [to];
  mov.u64 b, tile; shr.u64 b, b, 4; or.b64 b, b, 0x80000;
  fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;
  wgmma.mma_async.sync.aligned.m64n8k{depth}.f32.{kind}.{kind}
    {{d0, d1, d2, d3}}, {{a0, 0, a2, 0}}, b, 1, 1, 1{major};
  wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
  @first st.global.b32 [to], d0;
}}
"""
MFMA = """define amdgpu_kernel void @k(ptr %a, ptr %b, ptr %c) {{
entry:
  %t = call i32 @llvm.amdgcn.workitem.id.x()
  %block = call i32 @llvm.amdgcn.workgroup.id.x()
  %first = mul i32 %block, 64
  %lane = add i32 %first, %t
  %of_a = getelementptr {held}, ptr %a, i32 %lane
  %of_b = getelementptr {held}, ptr %b, i32 %lane
  %of_c = getelementptr <4 x float>, ptr %c, i32 %lane
  %x = load {held}, ptr %of_a, align 4
  %y = load {held}, ptr %of_b, align 4
  %z = load <4 x float>, ptr %of_c, align 4
  %d = call <4 x float> @llvm.amdgcn.mfma.f32.{name}({held} %x, {held} %y, <4 x float> %z, {zeros})
  store <4 x float> %d, ptr %of_c, align 4
  ret void
}}
"""
# By the type: NumPy's, the depth, the end of LLVM's name, and what a lane holds.
ON_AMD = {
    "f32": ("float32", 4, "f32", "float"),
    "f16": ("float16", 16, "f16", "<4 x half>"),
    "bf16": ("bfloat16", 8, "bf16", "<2 x i16>"),
    "bf16.1k": ("bfloat16", 16, "bf16.1k", "<4 x i16>"),
    "xf32": ("float32", 8, ".xf32", "<2 x float>"),
    "fp8": ("float8_e4m3fnuz", 32, ".fp8.fp8", "i64"),
    "bf8": ("float8_e5m2fnuz", 32, ".bf8.bf8", "i64"),
}
# MMA-Sim's names for the chips and their instructions.
AMD_MODELS = {
    ("gfx908", "CDNA1"): {"f16": "f16", "bf16": "bf16", "f32": "f32"},
    ("gfx90a", "CDNA2"): {"f16": "f16", "bf16": "bf16", "bf16.1k": "bf16_1k"},
    ("gfx942", "CDNA3"): {"f16": "_f16", "bf16.1k": "_bf16", "xf32": "_xf32", "f32": "_f32"}
    | {"fp8": "_fp8_fp8", "bf8": "_bf8_bf8"},
}
NVIDIA_MODELS = {
    (75, "Turing", "mma"): ("f16",),
    (80, "Ampere", "mma"): ("f16", "bf16", "tf32"),
    (89, "Ada Lovelace", "mma"): ("f16", "e4m3", "e5m2"),
    (90, "Hopper", "mma"): ("f16", "bf16", "tf32"),
    (90, "Hopper", "wgmma"): ("f16", "bf16", "tf32", "e4m3", "e5m2"),
    (120, "RTX Blackwell", "mma"): ("bf16", "e4m3", "e5m2"),
}


def depth_of(capability: int, kind: str) -> int:
    return (128 if capability < 80 else 256) // TYPES[kind][1]


def on_nvidia(capability: int, family: str, kind: str, *operands: np.ndarray) -> np.ndarray:
    """Each row's dot product plus its `c`, by one instruction."""
    *factors, c = operands
    depth, rows = depth_of(capability, kind), len(c)
    padding = (0, 0), (0, depth - factors[0].shape[1])
    a, b = (np.pad(x, padding).astype(TYPES[kind][0]).view("uint32") for x in factors)
    if family == "wgmma":
        text = WGMMA.format(depth=depth, kind=kind, major=", 0" * (depth == 16))
        program_of([text], capability).launch("k", [rows], [128], 0, [a, b, sums := c.copy()])
        return sums
    probe, runs = Probe(f"mma.m16n8k{depth}.{kind}.f32"), a.shape[1] // 4
    x, y, sums = (np.zeros((rows, 32, n), "uint32") for n in (2 * runs, runs, 4))
    x[:, :4, ::2], y[:, :4] = (z.reshape(rows, runs, 4).swapaxes(1, 2) for z in (a, b))
    sums[:, 0, 0] = c.view("uint32")
    program_of([probe.ptx], capability).launch(probe.symbol, [rows], [32], 0, [x, y, sums, sums])
    return sums[:, 0, 0].view("float32")


def on_amd(chip: str, kind: str, *operands: np.ndarray) -> np.ndarray:
    *factors, c = operands
    dtype, depth, name, held = ON_AMD[kind]
    a, b = np.zeros((2, len(c), 64, depth // 4), dtype)
    a[:, ::16], b[:, ::16] = (x.reshape(len(c), 4, -1) for x in factors)
    sums = np.zeros((len(c), 64, 4), "float32")
    sums[:, 0, 0] = c
    text = MFMA.format(held=held, name=f"16x16x{depth}{name}", zeros="i32 0, i32 0, i32 0")
    RocmProgram(text, chip).launch("k", [len(c)], [64], 0, [a, b, sums])
    return sums[:, 0, 0]


def drawn(dtype: str, depth: int, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A third are near 1, a third span many exponents, and a third are any bits at all."""
    random, made = np.random.RandomState(0), []  # whose stream never changes
    for kind, count in (dtype, depth), (dtype, depth), ("float32", 1):
        spread = 2.0 ** (random.randint(-12, 6, (rows, count)) * (np.arange(rows) % 3)[:, None])
        values = (random.standard_normal((rows, count)) * spread).clip(-200, 200).astype(kind)
        values[2::3].view("uint8")[:] = random.randint(0, 256, values[2::3].view("uint8").shape)
        made.append(values)
    return made[0], made[1], made[2][:, 0]


def _row(ours: np.ndarray, theirs: np.ndarray, **names: Any) -> dict[str, Any]:
    equal = (ours.view("uint32") == theirs.view("uint32")) | np.isnan(ours) & np.isnan(theirs)
    # MMA-Sim loses a NaN that lies beside large products of gfx942's e5m2.
    counts = {"equal": equal.sum(), "nan_only_in_ours": (np.isnan(ours) & ~equal).sum()}
    return names | {"rows": len(equal)} | {name: int(count) for name, count in counts.items()}


def against_recordings(folder: Path) -> Iterator[dict[str, Any]]:
    if not (paths := sorted(folder.glob("*-*.npz"))):
        raise TensorizeError(f"{folder} holds no file like a100-fp16.npz. Give one that does.")
    for path in paths:
        chip, kind = path.stem.replace("fp16", "f16").split("-")
        capability, data = CATALOG.find(chip).capability, np.load(path)
        # Hopper's own 8-bit floats are reached only by wgmma.
        family = "wgmma" if capability == 90 and TYPES[kind][1] == 8 else "mma"
        ours = on_nvidia(capability, family, kind, data["a"], data["b"], data["c"].reshape(-1))
        yield _row(ours, data["d"].reshape(-1), chip=chip, family=family, type=kind)


def against_models(rows: int) -> Iterator[dict[str, Any]]:
    torch, nvidia, amd = map(importlib.import_module, ("torch", "mmasim.nv_ptx", "mmasim.amd"))

    def modelled(model: Any, *operands: np.ndarray) -> np.ndarray:
        tensors = (torch.from_numpy(x.view(f"int{8 * x.itemsize}").copy()) for x in operands)
        kinds = model.a_type, model.b_type, model.c_type
        return np.asarray(model.dpa(*map(torch.Tensor.view, tensors, kinds)))

    for (capability, name, family), kinds in NVIDIA_MODELS.items():
        for kind in kinds:
            depth = depth_of(capability, kind)
            operands, form = drawn(TYPES[kind][0], depth, rows), f"n8k{depth}.f32.{kind}.{kind}"
            is_mma = family == "mma"
            model = (
                nvidia.MMA(name, f"m16{form}.f32") if is_mma else nvidia.WGMMA(name, f"m64{form}")
            )
            ours = on_nvidia(capability, family, kind, *operands)
            yield _row(
                ours, modelled(model, *operands), chip=f"sm_{capability}", family=family, type=kind
            )
    for (chip, name), ends in AMD_MODELS.items():
        for kind, end in ends.items():
            dtype, depth, *_ = ON_AMD[kind]
            operands, model = drawn(dtype, depth, rows), amd.MFMA(name, f"f32_16x16x{depth}{end}")
            yield _row(
                on_amd(chip, kind, *operands),
                modelled(model, *operands),
                chip=chip,
                family="mfma",
                type=kind,
            )


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    results: dict[str, Any] = {"evidence": "emulated"}
    if arguments.folder:
        results["recordings"] = list(against_recordings(arguments.folder))
    if importlib.util.find_spec("mmasim"):
        results["models"] = list(against_models(arguments.rows))
    if len(results) == 1:
        raise TensorizeError("There is nothing to compare with. Give a folder, or install mmasim.")
    return results


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("folder", type=Path, nargs="?", help="of recordings")
    flags.add_argument("--rows", type=int, default=30000, help="drawn for each model")
    driver.drive("dot_products", flags, measure)
