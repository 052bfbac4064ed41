"""The x86 targets by name."""

from __future__ import annotations

from tensorize.intrin.registry import further_features
from tensorize.kernels.cpu.machine import Machine
from tensorize.rules.chip import Chip
from tensorize.support import host
from tensorize.targets.cpu.description import llvm_features
from tensorize.targets.cpu.target import CpuTarget

AVX2 = frozenset({"sse4.2", "avx", "avx2", "fma", "f16c"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
AMX = AVX512 | {"avxvnni", "avx512vnni", "avx512bf16", "amx-tile", "amx-bf16", "amx-int8"}
X86_CHIPS = {
    "avx2": AVX2,
    "alderlake": AVX2 | {"avxvnni"},
    "avx512": AVX512,
    "cascadelake": AVX512 | {"avx512vnni"},
    "znver4": AVX512 | {"avx512vnni", "avx512bf16"},
    "sapphirerapids": AMX,
    "graniterapids": AMX | {"amx-fp16"},
    "diamondrapids": AMX | {"amx-fp16", "amx-fp8"},
}
# Code for a named chip is cut for a typical machine, and is the same wherever it is compiled.
TYPICAL_CORES, TYPICAL_L2_BYTES = 8, 1 << 20


def x86_target(
    name: str,
    features: frozenset[str],
    identity: str | None = None,
    cores: int = TYPICAL_CORES,
    l2_bytes: int = TYPICAL_L2_BYTES,
) -> CpuTarget:
    width = 64 if "avx512f" in features else 32 if "avx" in features else 16
    chip = Chip(name, identity or name, features, flushes_bfloat16=True)
    return CpuTarget(chip, "x86_64", Machine(width, 16 if width < 64 else 32, cores, l2_bytes))


def x86_features(cpu: str) -> frozenset[str] | None:
    """Of one of our chips, or of any x86 processor that LLVM knows."""
    listed = frozenset(X86_CHIPS[cpu]) if cpu in X86_CHIPS else None
    if listed and not further_features():
        return listed
    if not (found := llvm_features("x86_64", cpu)):
        return listed
    own = listed or frozenset(host.X86_FEATURES.values()) & found
    return own | further_features() & found if "64bit" in found else None
