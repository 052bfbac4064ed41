"""Per target family: the tools found, the evidence they allow, and installing what is missing."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tensorize.emulate.simt.compiler import find_compiler
from tensorize.errors import MissingToolError, TensorizeError
from tensorize.runtime import host
from tensorize.runtime.cuda.driver import Driver
from tensorize.targets.cuda import tools as cuda_tools

Evidence = Literal["hardware", "emulated", "compiled", "none"]


@dataclass(frozen=True)
class Finding:
    name: str
    needed_for: str
    found: bool
    # Its version and place if it was found, and otherwise how to get it.
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    family: str
    evidence: Evidence
    tools: tuple[Finding, ...]


def diagnose() -> list[Diagnosis]:
    return [examine() for examine in _EXAMINE.values()]


def install(family: str) -> list[str]:
    """Install what the family lacks, and return the names of those tools.

    Raises MissingToolError if a tool that only the system can provide is still missing.
    """
    if family.lower() not in _INSTALL:
        raise TensorizeError(
            f"There is no target family {family!r}. Choose from: {', '.join(_INSTALL)}."
        )
    return _INSTALL[family.lower()]()


def _look(name: str, needed_for: str, describe: Callable[[], str]) -> Finding:
    try:
        return Finding(name, needed_for, True, describe())
    except MissingToolError as error:
        return Finding(name, needed_for, False, str(error))


def _linker() -> str:
    path = host.c_compiler()
    done = subprocess.run([path, "-dumpversion"], capture_output=True, text=True)
    return f"{done.stdout.strip()} at {path}"


def _x86_processor() -> str:
    if host.architecture() != "x86_64":
        raise MissingToolError(f"This processor is {host.architecture()}. Use an x86-64 machine.")
    return f"{host.processor()}: {', '.join(sorted(host.features())) or 'no vector extensions'}"


def _examine_x86() -> Diagnosis:
    linker = _look("linker", "compiling", _linker)
    processor = _look("processor", "running", _x86_processor)
    evidence: Evidence = "hardware" if processor.found else "compiled"
    return Diagnosis("x86", evidence if linker.found else "none", (linker, processor))


def _install_x86() -> list[str]:
    _linker()
    return []


def _nvdisasm() -> cuda_tools.Tool:
    try:
        major, minor, *_ = cuda_tools.nvcc().version
    except MissingToolError:
        return cuda_tools.nvdisasm()
    return cuda_tools.nvdisasm((major, 0), f"reading the output of nvcc {major}.{minor}")


def _host_compiler() -> str:
    """nvcc preprocesses with it."""
    if path := shutil.which("gcc") and shutil.which("g++"):
        return f"at {path}"
    raise MissingToolError("nvcc needs gcc and g++ on PATH. Install them (`apt install g++`).")


def _emulator() -> str:
    compiler = find_compiler()
    return f"g++ {compiler.version} at {compiler.path}"


def _gpus() -> str:
    driver = Driver()
    gpus = ", ".join(f"{gpu.name} (sm_{gpu.capability})" for gpu in driver.gpus)
    return f"CUDA {driver.version[0]}.{driver.version[1]}: {gpus}"


def _examine_cuda() -> Diagnosis:
    def where(tool: cuda_tools.Tool) -> str:
        return f"{tool.version_text} at {tool.path}"

    nvcc = _look("nvcc", "compiling", lambda: where(cuda_tools.nvcc()))
    compiler = _look("g++", "compiling", _host_compiler)
    disassembler = _look("nvdisasm", "reading binaries", lambda: where(_nvdisasm()))
    emulator = _look("emulator", "running without a GPU", _emulator)
    driver = _look("driver", "running and timing on a GPU", _gpus)
    evidence: Evidence = "compiled"
    if not (nvcc.found and compiler.found):
        evidence = "none"
    elif driver.found:
        evidence = "hardware"
    elif emulator.found:
        evidence = "emulated"
    return Diagnosis("cuda", evidence, (nvcc, compiler, disassembler, emulator, driver))


def _install_cuda() -> list[str]:
    installed = []
    finders: dict[str, Callable[[], object]] = {
        # A toolkit older than this lacks the newest chips.
        "nvcc": lambda: cuda_tools.nvcc((12, 8)),
        "nvdisasm": _nvdisasm,
    }
    for name, find in finders.items():
        try:
            find()
        except MissingToolError:
            cuda_tools.install(name)
            find()
            installed.append(name)
    _host_compiler()
    return installed


_EXAMINE = {"x86": _examine_x86, "cuda": _examine_cuda}
_INSTALL = {"x86": _install_x86, "cuda": _install_cuda}
