"""The CPU targets by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorize.intrin.registry import further_features
from tensorize.kernels.cpu.machine import Machine
from tensorize.rules.chip import Chip
from tensorize.support import host
from tensorize.targets.aarch64.chips import Facts, arm_target
from tensorize.targets.cpu.target import CpuTarget

AVX2 = frozenset({"sse4.2", "avx", "avx2", "fma", "f16c"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
AMX = {"amx-tile", "amx-bf16", "amx-int8"}
X86_CHIPS = {
    "avx2": AVX2,
    "alderlake": AVX2 | {"avxvnni"},
    "avx512": AVX512,
    "cascadelake": AVX512 | {"avx512vnni"},
    "znver4": AVX512 | {"avx512vnni", "avx512bf16"},
    "sapphirerapids": AVX512 | {"avxvnni", "avx512vnni", "avx512bf16"} | AMX,
}
# Code for a named chip is cut for a typical machine, and is the same wherever it is compiled.
TYPICAL_CORES, TYPICAL_L2_BYTES = 8, 1 << 20


def _machine(architecture: str, features: frozenset[str], cores: int, l2_bytes: int) -> Machine:
    width = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 16 if architecture == "x86_64" and width < 64 else 32
    return Machine(width, registers, cores, l2_bytes)


def triple_of(description: Mapping[str, Any], architecture: str) -> str:
    """A TVM target without a triple is for the host, unless it names a processor of this kind."""
    is_named = description.get("mcpu") not in (None, "generic", "native")
    return str(description.get("mtriple", architecture if is_named else host.architecture()))


def host_target() -> CpuTarget:
    architecture, further = host.architecture(), further_features()
    features = host.features() | (further - host.lacking(further))
    identity, sizes = (
        f"host:{host.processor()}",
        (host.cores(), host.l2_bytes() or TYPICAL_L2_BYTES),
    )
    if architecture == "aarch64":
        return arm_target("host", Facts(features, *sizes, host.streaming_vector_bytes()), identity)
    machine = _machine(architecture, features, *sizes)
    chip = Chip("host", identity, features, expands_weights=True, flushes_bfloat16=True)
    return CpuTarget(chip, architecture, machine)


def x86_target(name: str, features: frozenset[str]) -> CpuTarget:
    machine = _machine("x86_64", features, TYPICAL_CORES, TYPICAL_L2_BYTES)
    chip = Chip(name, name, features, expands_weights=True, flushes_bfloat16=True)
    return CpuTarget(chip, "x86_64", machine)


def x86_features(cpu: str) -> frozenset[str] | None:
    """Of one of our chips, or of any x86 processor that LLVM knows."""
    listed = frozenset(X86_CHIPS[cpu]) if cpu in X86_CHIPS else None
    if listed and not further_features():
        return listed
    import tvm

    generic = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
    if cpu not in tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(generic)):
        return listed
    found = tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(generic | {"mcpu": cpu}))
    own = listed or frozenset(host.X86_FEATURES.values()) & set(found)
    return own | further_features() & set(found) if "64bit" in found else None
