"""Run NVIDIA's compiler and disassembler."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.targets.cuda.tools import Tool

USAGE = re.compile(
    r"Compiling entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)
SLOWED = re.compile(r"Potential Performance Loss: (.*)")
# g++ asks for GNU's extensions, among which newer glibc has `cospi` (2.41) and `rsqrt` (2.42).
# Their declarations clash with the toolkit's own.
OPTIONS = ("-std=c++17", "-w", "-U_GNU_SOURCE", "-D_DEFAULT_SOURCE")
TRIAL = """#include <cstdint>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>
extern "C" __global__ void trial(half* x) { *x = rsqrtf(*x); }
"""


@dataclass(frozen=True)
class Binary:
    ptx: bytes
    cubin: bytes
    # For each kernel, its "registers" and "spill_bytes".
    usage: dict[str, dict[str, int]]
    # Where ptxas serialised `wgmma`, or ignored `setmaxnreg`, in its own words.
    slowed: tuple[str, ...] = ()


def assemble(source: str, chip: str, nvcc: Tool) -> Binary:
    # Given `-arch=sm_90a`, some releases also compile for sm_90, which lacks wgmma.
    virtual = chip.replace("sm_", "compute_")
    code = f"-gencode=arch={virtual},code="
    with tempfile.TemporaryDirectory(prefix="tensorize-") as folder:
        Path(folder, "unit.cu").write_text(source)
        _run(nvcc, [code + virtual, *OPTIONS, "-ptx", "unit.cu"], folder)
        log = _run(nvcc, [code + chip, "-Xptxas=-v", "-cubin", "unit.ptx"], folder).stderr
        usage = {
            symbol: {"registers": int(registers), "spill_bytes": int(spills)}
            for symbol, spills, registers in USAGE.findall(log)
        }
        ptx, cubin = (Path(folder, f"unit.{kind}").read_bytes() for kind in ("ptx", "cubin"))
        return Binary(ptx, cubin, usage, tuple(SLOWED.findall(log)))


def try_out(nvcc: Tool) -> None:
    """An nvcc that starts may still compile nothing, with this machine's g++ and C library."""
    assemble(TRIAL, "sm_75", nvcc)


def disassemble(cubin: bytes, nvdisasm: Tool) -> str:
    with tempfile.TemporaryDirectory(prefix="tensorize-") as folder:
        Path(folder, "unit.cubin").write_bytes(cubin)
        return _run(nvdisasm, ["-c", "unit.cubin"], folder).stdout


def _run(tool: Tool, arguments: list[str], folder: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        [tool.path.absolute(), *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode == 0:
        return done
    lines = (done.stderr + done.stdout).strip().splitlines() or [f"status {done.returncode}"]
    cause = next((line for line in lines if re.search("error|fatal", line)), lines[-1]).strip()
    if re.search(r"unit\.(cu\(|ptx,)|too much", cause) and "fatal error" not in cause:
        raise TensorizeError(
            f"{tool.path.name} refused the generated code ({cause}). If the model holds TensorIR "
            "of your own, check it against the chip's limits; otherwise report this as a bug."
        )
    if done.returncode < 0 or "Segmentation fault" in cause:
        raise MissingToolError(
            f"{tool.path} (release {tool.version_text}) crashed on the generated code ({cause}). "
            "Try again, or set CUDA_HOME to another release of the toolkit."
        )
    raise MissingToolError(
        f"{tool.path} (release {tool.version_text}) does not work here: {cause}. It needs its "
        "toolkit's headers and a g++ that it supports on PATH. `tensorize doctor` shows what "
        "was found; set CUDA_HOME to use another toolkit."
    )
