"""Run NVIDIA's compiler and disassembler."""

import re
import subprocess
from pathlib import Path

from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.scratch import scratch_folder
from tensorize.targets.simt.lowering import Unit
from tensorize.targets.tools import Tool

USAGE = re.compile(
    r"Compiling entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", re.DOTALL
)
# Where ptxas serialised `wgmma`, or ignored `setmaxnreg`.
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


def _code(chip: str, real: str) -> str:
    # Given `-arch=sm_90a`, some releases also compile for sm_90, which lacks wgmma.
    return f"-gencode=arch={chip.replace('sm_', 'compute_')},code={chip.replace('sm_', real)}"


def ptx_of(source: str, chip: str, nvcc: Tool) -> bytes:
    with scratch_folder() as folder:
        (folder / "unit.cu").write_text(source)
        _run(nvcc, [_code(chip, "compute_"), *OPTIONS, "-ptx", "unit.cu"], folder)
        return (folder / "unit.ptx").read_bytes()


def cubin_of(ptx: bytes, chip: str, nvcc: Tool) -> tuple[bytes, str]:
    """With what the assembler says of it."""
    with scratch_folder() as folder:
        (folder / "unit.ptx").write_bytes(ptx)
        log = _run(nvcc, [_code(chip, "sm_"), "-Xptxas=-v", "-cubin", "unit.ptx"], folder).stderr
        return (folder / "unit.cubin").read_bytes(), log


def _listing(cubin: bytes, nvdisasm: Tool) -> str:
    with scratch_folder() as folder:
        (folder / "unit.cubin").write_bytes(cubin)
        return _run(nvdisasm, ["-c", "unit.cubin"], folder).stdout


def assemble(source: str, chip: str, nvcc: Tool, nvdisasm: Tool | None = None) -> Unit:
    ptx = ptx_of(source, chip, nvcc)
    cubin, log = cubin_of(ptx, chip, nvcc)
    files = {".cu": source.encode(), ".cubin": cubin, ".ptx": ptx}
    listing = _listing(cubin, nvdisasm) if nvdisasm else None
    usage = {
        symbol: {"registers": int(registers), "spill_bytes": int(spills)}
        for symbol, spills, registers in USAGE.findall(log)
    }
    slow = [f"A kernel on wgmma will be slow, since ptxas says: {x}" for x in SLOWED.findall(log)]
    return Unit(files, usage, listing, slow)


def try_out(nvcc: Tool) -> None:
    """An nvcc that starts may still compile nothing, with this machine's g++ and C library."""
    assemble(TRIAL, "sm_75", nvcc)


def _run(tool: Tool, arguments: list[str], folder: Path) -> subprocess.CompletedProcess[str]:
    done = tool.run(*arguments, cwd=folder)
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
