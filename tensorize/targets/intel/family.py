"""The `intel` family."""

from __future__ import annotations

from tensorize.runtime.opencl import describe_devices
from tensorize.targets.family import Diagnosis, look
from tensorize.targets.intel import chips, tools
from tensorize.targets.intel.assemble import offline_support
from tensorize.targets.intel.target import IntelTarget
from tensorize.targets.simt.family import diagnosis, gpu_family


def _compiler() -> str:
    ocloc = tools.ocloc()
    unknown = [x.name for x in chips.ARCHITECTURES if offline_support(x).why_not]
    limit = f"; artifacts for {' and '.join(unknown)} hold source only" if unknown else ""
    return f"{ocloc}{limit}"


def _examine() -> Diagnosis:
    compiler = look("ocloc", "compiling", _compiler)
    iga = look("libiga", "reading binaries", lambda: f"at {tools.disassembler(tools.ocloc())}")
    return diagnosis("intel", (compiler, iga), describe_devices, not tools.exists_here())


FAMILY = gpu_family(
    chips.CATALOG, IntelTarget, "opencl", ["model", "device"], _examine, tools.install
)
