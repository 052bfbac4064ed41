"""The `cuda` family."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from typing import Any

from tensorize.emulate.simt.compiler import find_compiler
from tensorize.errors import MissingToolError
from tensorize.runtime.cuda.driver import Driver
from tensorize.targets.cuda import chips, tools
from tensorize.targets.cuda.target import CudaTarget
from tensorize.targets.family import Diagnosis, Evidence, Family, look
from tensorize.targets.target import Target


def _by_name(chip: str) -> Target | None:
    return CudaTarget(chips.architecture(chip)) if chips.is_chip(chip) else None


def _from_tvm(description: Mapping[str, Any]) -> Target:
    return CudaTarget(chips.architecture(str(description.get("arch", ""))))


def _nvdisasm() -> tools.Tool:
    try:
        major, minor, *_ = tools.nvcc().version
    except MissingToolError:
        return tools.nvdisasm()
    return tools.nvdisasm((major, 0), f"reading the output of nvcc {major}.{minor}")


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


def _examine() -> Diagnosis:
    def where(tool: tools.Tool) -> str:
        return f"{tool.version_text} at {tool.path}"

    nvcc = look("nvcc", "compiling", lambda: where(tools.nvcc()))
    compiler = look("g++", "compiling", _host_compiler)
    disassembler = look("nvdisasm", "reading binaries", lambda: where(_nvdisasm()))
    emulator = look("emulator", "running without a GPU", _emulator)
    driver = look("driver", "running and timing on a GPU", _gpus)
    evidence: Evidence = "compiled"
    if not (nvcc.found and compiler.found):
        evidence = "none"
    elif driver.found:
        evidence = "hardware"
    elif emulator.found:
        evidence = "emulated"
    return Diagnosis("cuda", evidence, (nvcc, compiler, disassembler, emulator, driver))


def _install() -> list[str]:
    installed = []
    finders: dict[str, Callable[[], object]] = {
        # A toolkit older than this lacks the newest chips.
        "nvcc": lambda: tools.nvcc((12, 8)),
        "nvdisasm": _nvdisasm,
    }
    for name, find in finders.items():
        try:
            find()
        except MissingToolError:
            tools.install(name)
            find()
            installed.append(name)
    _host_compiler()
    return installed


FAMILY = Family(
    [x.name for x in chips.ARCHITECTURES], _by_name, "cuda", _from_tvm, _examine, _install
)
