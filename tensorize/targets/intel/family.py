"""The `intel` family."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorize.emulate.simt.compiler import find_compiler
from tensorize.runtime.opencl import describe_devices
from tensorize.targets.family import Diagnosis, Evidence, Family, look
from tensorize.targets.intel import chips, tools
from tensorize.targets.intel.assemble import offline_support
from tensorize.targets.intel.target import IntelTarget
from tensorize.targets.target import Target


def _by_name(chip: str) -> Target | None:
    return IntelTarget(chips.architecture(chip)) if chips.is_chip(chip) else None


def _from_tvm(description: Mapping[str, Any]) -> Target:
    names = [str(description.get(key, "")) for key in ("model", "device")]
    return IntelTarget(chips.architecture(next(filter(chips.is_chip, names), names[0])))


def _compiler() -> str:
    ocloc = tools.ocloc()
    unknown = [x.name for x in chips.ARCHITECTURES if offline_support(x).why_not]
    limit = f"; artifacts for {' and '.join(unknown)} hold source only" if unknown else ""
    return f"{ocloc.version_text} at {ocloc.path}{limit}"


def _emulator() -> str:
    compiler = find_compiler()
    return f"g++ {compiler.version} at {compiler.path}"


def _examine() -> Diagnosis:
    compiler = look("ocloc", "compiling", _compiler)
    iga = look("libiga", "reading binaries", lambda: f"at {tools.disassembler(tools.ocloc())}")
    emulator = look("emulator", "running without a GPU", _emulator)
    driver = look("driver", "running and timing on a GPU", describe_devices)
    evidence: Evidence = "compiled" if compiler.found else "none"
    if compiler.found or not tools.exists_here():
        evidence = "hardware" if driver.found else "emulated" if emulator.found else evidence
    return Diagnosis("intel", evidence, (compiler, iga, emulator, driver))


FAMILY = Family(
    [x.name for x in chips.ARCHITECTURES], _by_name, "opencl", _from_tvm, _examine, tools.install
)
