"""Compile, link and disassemble code objects."""

import re
from pathlib import Path

import yaml

from tensorize.support.errors import MissingToolError
from tensorize.support.scratch import scratch_folder
from tensorize.targets.rocm.chips import Architecture
from tensorize.targets.rocm.source import llvm_target
from tensorize.targets.simt.lowering import Unit
from tensorize.targets.tools import Tool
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


def assemble(source: str, chip: Architecture, linker: Tool, objdump: Tool | None = None) -> Unit:
    """May raise `LlvmFailure`."""
    made = run_llvm("assemble", source, llvm_target(chip) | {"opt-level": 3})
    _, metadata, _ = re.split(r"\t\.(?:end_)?amdgpu_metadata\n", made["s"].decode())
    usage = {
        kernel[".name"]: {key: int(kernel[f".{name}"]) for key, name in FIGURES.items()}
        for kernel in yaml.load(metadata, yaml.BaseLoader)["amdhsa.kernels"]
    }
    with scratch_folder() as folder:
        (folder / "unit.o").write_bytes(made["o"])
        (folder / "exports").write_text(EXPORTS)
        options = ["-shared", "--no-undefined", "--gc-sections", "--version-script=exports"]
        _run(linker, [*options, "unit.o", "-o", "unit.hsaco"], folder)
        files = {".ll": source.encode(), ".hsaco": (folder / "unit.hsaco").read_bytes()}
        reading = ["-d", "--symbolize-operands", "unit.hsaco"]
        return Unit(files, usage, _run(objdump, reading, folder) if objdump else None)


def _run(tool: Tool, arguments: list[str], folder: Path) -> str:
    done = tool.run(*arguments, cwd=folder)
    if done.returncode == 0:
        return done.stdout
    if undefined := re.search(r"undefined symbol: (.*)", done.stderr):
        raise LlvmFailure(f"it calls {undefined[1]}, which is not defined on this chip")
    cause = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[0]
    raise MissingToolError(
        f"{tool.path} (release {tool.version_text}) does not work here: {cause}. It must be built "
        "with the AMDGPU target. Take it off PATH, and run `tensorize doctor --install rocm`."
    )
