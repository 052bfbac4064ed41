"""PoCL, an OpenCL driver for processors. It has its own LLVM, so it runs in child processes."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from tensorize.emulate.simt.compiler import find_compiler
from tensorize.runtime.opencl.devices import CHOICE
from tensorize.support import packages

_built = tempfile.TemporaryDirectory(prefix="pocl-")


def folder():
    return packages.install("pocl-7", lambda into: packages.from_conda_forge(["pocl-cpu=7"], into))


@functools.cache
def _disguise():
    library = Path(_built.name, "disguise.so")
    source, headers = Path(__file__).with_name("pocl_disguise.cc"), folder() / "include"
    command = [find_compiler().path, "-shared", "-fPIC", f"-I{headers}", source, "-o", library]
    subprocess.run(command, check=True)
    return library


def environment(device=None, posing_as=None, **disguise):
    """`posing_as` is the PCI id of the Intel GPU that PoCL is to be taken for."""
    settings = {
        "LD_LIBRARY_PATH": folder() / "lib",
        "OCL_ICD_VENDORS": folder() / "etc/OpenCL/vendors",
        "POCL_CACHE_DIR": Path(_built.name, "cache"),
        CHOICE: device or "",
    }
    if posing_as:
        settings |= {"OPENCL_LAYERS": _disguise(), "MOCK_DEVICE_ID": posing_as}
        settings |= {f"MOCK_{name.upper()}": value for name, value in disguise.items()}
    return os.environ | {name: str(value) for name, value in settings.items()}
