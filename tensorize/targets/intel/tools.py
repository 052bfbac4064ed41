"""Find Intel's offline compiler and its disassembler, or install them for the user."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tensorize.support import host, packages
from tensorize.support.errors import MissingToolError

PACKAGE = "intel-ocloc"
# The first release that builds DPAS for DG2 and PVC is older; this is the oldest that is tested.
OLDEST = (22, 43)
REMEDY = "Run `tensorize doctor --install intel`, or put Intel's ocloc on PATH."


@dataclass(frozen=True)
class Ocloc:
    path: Path
    version_text: str

    @property
    def environment(self) -> Mapping[str, str]:
        return _environment(self.path)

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
    too_old = None
    for path in _candidates():
        tool = _probe(path)
        if tool and tuple(map(int, re.findall(r"\d+", tool.version_text))) >= OLDEST:
            return tool
        too_old = too_old or tool
    if too_old:
        raise MissingToolError(
            f"{too_old.path} is release {too_old.version_text}, and DPAS needs "
            f"{OLDEST[0]}.{OLDEST[1]} or newer. {REMEDY}"
        )
    if not exists_here():
        raise MissingToolError(
            f"Intel's offline compiler does not exist for {host.architecture()}. Artifacts built "
            "here hold source only; compile on an x86-64 machine to get binaries."
        )
    raise MissingToolError(f"Intel's offline compiler, ocloc, was not found. {REMEDY}")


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
    if not exists_here():
        return []
    try:
        ocloc()
    except MissingToolError:
        packages.install(PACKAGE, _fetch, again=packages.installed(PACKAGE) is not None)
        _probe.cache_clear()
        ocloc()
        return ["ocloc"]
    return []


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


def _environment(path: Path) -> Mapping[str, str]:
    root = packages.folder(PACKAGE)
    return packages.debian_environment(root) if path.is_relative_to(root) else os.environ


@functools.cache
def _probe(path: Path) -> Ocloc | None:
    question = "OCL_DRIVER_VERSION"
    with tempfile.TemporaryDirectory(prefix="tensorize-") as folder:
        try:
            command = [str(path.absolute()), "query", question]
            subprocess.run(command, cwd=folder, env=_environment(path), capture_output=True)
            return Ocloc(path.absolute(), Path(folder, question).read_text().strip("\0\n "))
        except OSError:
            return None
