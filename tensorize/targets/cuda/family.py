"""The `cuda` family."""

from __future__ import annotations

import shutil
from contextlib import suppress

from tensorize.runtime.cuda.driver import Driver, driver_for, installed_release
from tensorize.support import notes
from tensorize.support.errors import MissingToolError
from tensorize.targets.cuda import chips, tools
from tensorize.targets.cuda.assemble import try_out
from tensorize.targets.cuda.target import CudaTarget
from tensorize.targets.family import Diagnosis, look
from tensorize.targets.simt.family import diagnosis, gpu_family
from tensorize.targets.tools import Tool


def _nvdisasm() -> Tool:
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


def _nvcc() -> str:
    nvcc = tools.nvcc()
    try_out(nvcc)
    return str(nvcc)


def _gpus() -> str:
    driver = Driver()
    gpus = ", ".join(f"{gpu.name} (sm_{gpu.capability})" for gpu in driver.gpus)
    found = f"CUDA {driver.version[0]}.{driver.version[1]}: {gpus}"
    newest = max(gpu.capability for gpu in driver.gpus)
    runnable = [x for x in chips.ARCHITECTURES if x.capability <= newest]
    if not runnable:
        raise MissingToolError(f"{found}. Kernels need {chips.ARCHITECTURES[0].name} or later.")
    try:
        tools.nvcc()
    except MissingToolError:  # it can still run what another machine compiled
        return found
    nvcc = tools.nvcc(runnable[-1].toolkit, runnable[-1].name)
    if not tools.suits_driver(nvcc):
        raise MissingToolError(
            f"{found}. What nvcc {nvcc.version_text} compiles needs {driver_for(nvcc.version[0])}. "
            f"Upgrade the driver, or set CUDA_HOME to a toolkit of CUDA {driver.version[0]}. With "
            "micromamba, mamba or conda on PATH, `tensorize doctor --install cuda` gets CUDA 12."
        )
    return found


def _examine() -> Diagnosis:
    nvcc = look("nvcc", "compiling", _nvcc)
    compiler = look("g++", "compiling", _host_compiler)
    disassembler = look("nvdisasm", "reading binaries", _nvdisasm)
    return diagnosis("cuda", (nvcc, compiler, disassembler), _gpus)


def _install_for_older_driver() -> list[str]:
    release = installed_release()
    if release is None or release[0] != tools.OLDER[0]:
        return []
    with suppress(MissingToolError):
        if tools.suits_driver(tools.nvcc()):
            return []
    try:
        tools.install_older(try_out)
    except MissingToolError as error:  # a newer one still compiles for the emulator
        notes.warn(f"No nvcc for this machine's driver could be installed. {error}")
        return []
    return ["nvcc"]


def _install() -> list[str]:
    installed = _install_for_older_driver()
    installed += tools.install("nvcc", lambda: tools.nvcc((12, 8)))  # older ones lack chips
    installed += tools.install("nvdisasm", _nvdisasm)
    _host_compiler()
    return installed


FAMILY = gpu_family(chips.CATALOG, CudaTarget, "cuda", ["arch"], _examine, _install)
