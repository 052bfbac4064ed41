"""Find NVIDIA's compiler and disassembler, or install them for the user."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tensorize.runtime.cuda.driver import installed_release
from tensorize.support import host, packages
from tensorize.support.errors import MissingToolError
from tensorize.targets.tools import Tool, first_since, install_missing

REMEDY = "Run `tensorize doctor --install cuda`, or set CUDA_HOME to a CUDA toolkit."
OLDEST = (11, 8)
# nvcc's own wheel leaves its parts unpinned, and parts of different releases do not work together.
WHEELS = {
    "nvcc": (
        "nvidia-cuda-nvcc==13.0.88",
        "nvidia-nvvm==13.0.88",
        "nvidia-cuda-crt==13.0.88",
        "nvidia-cuda-runtime==13.0.96",
        "nvidia-cuda-cccl==13.0.85",
    ),
    "nvdisasm": ("nvidia-cuda-nvdisasm==13.2.86",),
}
# For a driver that is too old for those. NVIDIA's wheels of CUDA 12 hold no nvcc.
OLDER = (12, 9)
OLDER_PACKAGE = "nvcc-12.9"
STANDARD_TOOLKIT = Path("/usr/local/cuda")


def nvcc(at_least: tuple[int, int] = OLDEST, purpose: str = "tensorize") -> Tool:
    """The first that is new enough, and that this machine's driver can follow if any is.

    `purpose` names what needs that release.
    """
    at_least = max(at_least, OLDEST)
    suiting = (x for x in _tools("nvcc") if x.version >= at_least and suits_driver(x))
    return next(suiting, None) or _find("nvcc", at_least, purpose)


def suits_driver(nvcc: Tool) -> bool:
    """Whether this machine's driver loads its cubins, or there is no driver."""
    release = installed_release()
    return release is None or nvcc.version[0] <= release[0]


def nvdisasm(at_least: tuple[int, int] = OLDEST, purpose: str = "tensorize") -> Tool:
    """The first nvdisasm that is new enough. Give nvcc's release to be sure it reads its cubins."""
    return _find("nvdisasm", max(at_least, OLDEST), purpose)


def in_use() -> Iterator[Path]:
    """A chip or an instruction may pass over the first nvcc for a newer one."""
    with suppress(MissingToolError):
        yield Path(host.c_compiler())
    found = nvcc()
    with suppress(MissingToolError):
        while True:
            yield found.path
            found = nvcc((found.version[0], found.version[1] + 1))


def install(name: str, find: Callable[[], object]) -> list[str]:
    """If `find` fails, put NVIDIA's wheels for that tool in the cache folder, all or none."""

    def fill(folder: Path) -> None:
        packages.from_wheels(WHEELS[name], folder)
        if not any(map(Tool.at, _in_wheels(folder / "nvidia", name))):
            raise MissingToolError(
                f"NVIDIA's {name} does not start on this machine. Install a CUDA toolkit "
                "made for it, and set CUDA_HOME."
            )

    return install_missing({name: find}, _package(name), fill)


def install_older(try_out: Callable[[Tool], None]) -> None:
    """Put CUDA 12's nvcc in the cache folder, and keep it only if it compiles."""

    def fill(folder: Path) -> None:
        headers = "cuda-nvcc-dev_linux-" + ("64" if host.architecture() == "x86_64" else "aarch64")
        parts = ("cuda-nvcc-tools", headers, "cuda-cudart-dev")
        packages.from_conda_forge([f"{x}={OLDER[0]}.{OLDER[1]}" for x in parts], folder)
        try_out(Tool(folder / "bin" / "nvcc", OLDER))

    packages.install(OLDER_PACKAGE, fill, again=True)


def _tools(name: str) -> Iterator[Tool]:
    return filter(None, map(Tool.at, _candidates(name)))


def _find(name: str, at_least: tuple[int, int], purpose: str) -> Tool:
    return first_since(at_least, _tools(name), f"NVIDIA's {name}", purpose, REMEDY)


def _candidates(name: str) -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home, "bin", name)
    if on_path := shutil.which(name):
        yield Path(on_path)
    yield from _in_wheels(packages.folder(_package(name)) / "nvidia", name)
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield from _in_wheels(Path(folder), name)
    yield STANDARD_TOOLKIT / "bin" / name
    yield from sorted(STANDARD_TOOLKIT.parent.glob(f"cuda-*/bin/{name}"), reverse=True)
    if older := packages.installed(OLDER_PACKAGE):
        yield older / "bin" / name


def _in_wheels(folder: Path, name: str) -> list[Path]:
    return sorted(folder.glob(f"*/bin/{name}"), reverse=True)


def _package(name: str) -> str:
    return f"{name}-{WHEELS[name][0].partition('==')[2]}"
