"""This machine: its processor, as the operating system describes it, and its C compiler."""

import ctypes
import functools
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tensorize.support.errors import MissingToolError
from tensorize.support.quota import quotas

# The feature bits that generated code may use: Linux's name, and LLVM's.
X86_FEATURES = {
    "sse4_2": "sse4.2",
    "avx": "avx",
    "avx2": "avx2",
    "fma": "fma",
    "f16c": "f16c",
    "avx_vnni": "avxvnni",
    "avx512f": "avx512f",
    "avx512bw": "avx512bw",
    "avx512dq": "avx512dq",
    "avx512vl": "avx512vl",
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "amx_tile": "amx-tile",
    "amx_bf16": "amx-bf16",
    "amx_int8": "amx-int8",
    "amx_fp16": "amx-fp16",
    "amx_fp8": "amx-fp8",
}
ARM_FEATURES = {
    "asimd": "neon",
    "asimddp": "dotprod",
    "i8mm": "i8mm",
    "bf16": "bf16",
    "sme": "sme",
    "sme2": "sme2",
    "smef64f64": "sme-f64f64",
}
# Linux wants each process to ask for the tile registers: arch_prctl(ARCH_REQ_XCOMP_PERM, 18).
AMX_PERMISSION = (158, 0x1023, 18)
PR_SME_GET_VL = 64


@functools.cache
def _cpuinfo() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    lines = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def architecture() -> str:
    return platform.machine()


@functools.cache
def features() -> frozenset[str]:
    found = {
        name
        for line, known in (("flags", X86_FEATURES), ("Features", ARM_FEATURES))
        for flag, name in known.items()
        if flag in _cpuinfo().get(line, "").split()
    }
    if "amx-tile" in found and ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_PERMISSION)):
        found = {name for name in found if not name.startswith("amx")}
    return frozenset(found)


def streaming_vector_bytes() -> int | None:
    """This thread's vector length under SME."""
    answer = ctypes.CDLL(None).prctl(PR_SME_GET_VL, 0, 0, 0, 0) if "sme" in features() else -1
    return answer & 0xFFFF if answer > 0 else None


def lacking(wanted: Iterable[str]) -> set[str]:
    """Which of these features it lacks. Those of outside instructions are matched by spelling."""

    def letters(name: str) -> str:
        return name.replace("_", "").replace("-", "").replace(".", "")

    flags = f"{_cpuinfo().get('flags', '')} {_cpuinfo().get('Features', '')}".split()
    listed, spelt = {*X86_FEATURES.values(), *ARM_FEATURES.values()}, set(map(letters, flags))
    return {x for x in set(wanted) - features() if x in listed or letters(x) not in spelt}


def processor() -> str:
    """Its name, with the numbers that tell generations apart where a hypervisor blurs the name."""
    info = _cpuinfo()
    numbers = [info[key] for key in ("cpu family", "model", "CPU part") if key in info]
    name = info.get("model name", architecture())
    return f"{name} ({'/'.join(numbers)})" if numbers else name


def cores() -> int:
    """How many this process may use."""
    return min([len(os.sched_getaffinity(0)), *quotas()])


def cache_bytes(index: str = "*") -> int | None:
    """The size of the cache that Linux numbers so, or of the largest."""
    paths = Path("/sys/devices/system/cpu/cpu0/cache").glob(f"index{index}/size")
    try:
        return max(int(path.read_text().strip().removesuffix("K")) << 10 for path in paths)
    except (OSError, ValueError):
        return None


def l2_bytes() -> int | None:
    return cache_bytes("2")


def c_compiler() -> str:
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return path
    raise MissingToolError("No C compiler was found to link with. Install one (`apt install gcc`).")


def compile_c(purpose: str, *arguments: str | Path, folder: Path | None = None) -> str:
    done = subprocess.run([c_compiler(), *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise MissingToolError(
            f"{c_compiler()} could not {purpose}: {done.stderr.strip()[-600:]}\n"
            "Check that it can build a shared library of C11 (`apt install gcc libc6-dev`)."
        )
    return done.stdout.strip()
