"""Find Intel's offline compiler and its disassembler, or install them for the user."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorize.support import host, packages
from tensorize.support.errors import MissingToolError
from tensorize.support.scratch import scratch_folder
from tensorize.targets.tools import Tool, first_since, install_missing

PACKAGE = "intel-ocloc"
# The first release that builds DPAS for DG2 and PVC is older; this is the oldest that is tested.
OLDEST = (22, 43)
REMEDY = "Run `tensorize doctor --install intel`, or put Intel's ocloc on PATH."


class Ocloc(Tool):
    @property
    def environment(self) -> Mapping[str, str]:
        root = packages.folder(PACKAGE)
        return packages.debian_environment(root) if self.path.is_relative_to(root) else os.environ

    def ask_version(self) -> str:
        with scratch_folder() as folder:
            self.run("query", "OCL_DRIVER_VERSION", cwd=folder)
            return (folder / "OCL_DRIVER_VERSION").read_text()

    def libraries(self, pattern: str) -> Iterator[Path]:
        """Those of a name that it may load, in the order in which it looks."""
        folders = self.environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        for prefix in (self.path.resolve().parent.parent, Path("/usr/local"), Path("/usr")):
            folders += [f"{prefix}/{x}" for x in ("lib", "lib64", "lib/x86_64-linux-gnu")]
        for folder in filter(None, folders):
            yield from sorted(Path(folder).glob(pattern), reverse=True)


def exists_here() -> bool:
    """Whether this machine can have the compiler: Intel and Debian build it for x86-64 only."""
    return host.architecture() == "x86_64" or any(_candidates())


def ocloc() -> Ocloc:
    """The first that works and is new enough."""
    if not exists_here():
        raise MissingToolError(
            f"Intel's offline compiler does not exist for {host.architecture()}. Artifacts built "
            "here hold source only; compile on an x86-64 machine to get binaries."
        )
    tools = map(Ocloc.at, _candidates())
    return first_since(OLDEST, tools, "Intel's offline compiler, ocloc,", "DPAS", REMEDY)


def disassembler(compiler: Ocloc) -> Path:
    if library := next(compiler.libraries("libiga64.so*"), None):
        return library
    raise MissingToolError(
        f"The disassembler of {compiler.path}, libiga64, was not found. It comes with the Intel "
        "Graphics Compiler; add that one's folder to LD_LIBRARY_PATH."
    )


def in_use() -> list[Path]:
    return [ocloc().path, *ocloc().libraries("libigc.so*")] if exists_here() else []


def install() -> list[str]:
    return install_missing({"ocloc": ocloc}, PACKAGE, _fetch) if exists_here() else []


def _fetch(folder: Path) -> None:
    """Debian 12 has it in the driver's package, and later releases in one of its own."""
    packages.from_debian(["intel-opencl-icd"], folder)
    if not (folder / "usr/bin/ocloc").exists():
        packages.from_debian([PACKAGE], folder)


def _candidates() -> Iterator[Path]:
    if found := shutil.which("ocloc"):
        yield Path(found)
    if root := packages.installed(PACKAGE):
        yield root / "usr/bin/ocloc"
