"""The `rocm` family."""

from __future__ import annotations

from tensorize.runtime.hip import describe_devices
from tensorize.targets.family import Diagnosis, look
from tensorize.targets.rocm import chips, tools
from tensorize.targets.rocm.assemble import assemble
from tensorize.targets.rocm.target import RocmTarget
from tensorize.targets.simt.family import diagnosis, gpu_family

TRIAL = """target triple = "amdgcn-amd-amdhsa"
define amdgpu_kernel void @trial() { ret void }
"""


def _linker() -> str:
    """One that starts may still lack the AMDGPU target."""
    assemble(TRIAL, chips.ARCHITECTURES[0], linker := tools.find("ld.lld"))
    return str(linker)


def _examine() -> Diagnosis:
    linker = look("lld", "compiling", _linker)
    disassembler = look("objdump", "reading binaries", lambda: tools.find("llvm-objdump"))
    return diagnosis("rocm", (linker, disassembler), describe_devices)


FAMILY = gpu_family(chips.CATALOG, RocmTarget, "rocm", ["mcpu"], _examine, tools.install)
