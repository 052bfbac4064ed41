"""Compile, link and disassemble code objects."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from tensorize.support.errors import MissingToolError
from tensorize.targets.rocm.chips import Architecture
from tensorize.targets.rocm.source import llvm_target
from tensorize.targets.rocm.tools import Tool
from tensorize.workarounds.llvm_process import LlvmFailure, run_llvm

# Fields of a code object's metadata, by the keys that they get in an artifact.
FIGURES = {
    "registers": "vgpr_count",
    "scalar_registers": "sgpr_count",
    "spill_bytes": "private_segment_fixed_size",
    "static_shared_bytes": "group_segment_fixed_size",
}
# TVM adds x86's conversions of 16-bit floats to every module.
EXPORTS = "{ local: __*; };"


@dataclass(frozen=True)
class Binary:
    hsaco: bytes
    # For each kernel, the figures of `FIGURES`.
    usage: dict[str, dict[str, int]]


def assemble(source: str, chip: Architecture, linker: Tool) -> Binary:
    """May raise `LlvmFailure`."""
    made = run_llvm("assemble", source, llvm_target(chip) | {"opt-level": 3})
    _, metadata, _ = re.split(r"\t\.(?:end_)?amdgpu_metadata\n", made["s"].decode())
    usage = {
        kernel[".name"]: {key: int(kernel[f".{name}"]) for key, name in FIGURES.items()}
        for kernel in yaml.load(metadata, yaml.BaseLoader)["amdhsa.kernels"]
    }
    with tempfile.TemporaryDirectory(prefix="tensorize-") as folder:
        Path(folder, "unit.o").write_bytes(made["o"])
        Path(folder, "exports").write_text(EXPORTS)
        options = ["-shared", "--no-undefined", "--gc-sections", "--version-script=exports"]
        _run(linker, [*options, "unit.o", "-o", "unit.hsaco"], folder)
        return Binary(Path(folder, "unit.hsaco").read_bytes(), usage)


def disassemble(hsaco: bytes, objdump: Tool) -> str:
    with tempfile.TemporaryDirectory(prefix="tensorize-") as folder:
        Path(folder, "unit.hsaco").write_bytes(hsaco)
        return _run(objdump, ["-d", "--symbolize-operands", "unit.hsaco"], folder)


def _run(tool: Tool, arguments: list[str], folder: str) -> str:
    done = subprocess.run(
        [tool.path, *arguments],
        cwd=folder,
        env=tool.environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode == 0:
        return done.stdout
    if undefined := re.search(r"undefined symbol: (.*)", done.stderr):
        raise LlvmFailure(f"it calls {undefined[1]}, which is not defined on this chip")
    cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[0]
    raise MissingToolError(
        f"{tool.path} (release {tool.version_text}) does not work here: {cause}. It must be built "
        "with the AMDGPU target. Take it off PATH, and run `tensorize doctor --install rocm`."
    )
