"""Find LLVM's linker and disassembler, or install them for the user."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorize.support import packages
from tensorize.support.errors import MissingToolError

# That of the LLVM inside TVM. An older disassembler misreads the newest chips, or crashes.
RELEASE = 22
OLDEST = {"ld.lld": 16, "llvm-objdump": RELEASE}
PACKAGE = f"llvm-{RELEASE}"
STANDARD_ROCM = Path("/opt/rocm")


class Tool(packages.Tool):
    @property
    def environment(self) -> Mapping[str, str] | None:
        return _environment(self.path)


def find(name: str) -> Tool:
    """The first `ld.lld` or `llvm-objdump` that is new enough."""
    too_old = None
    for path in _candidates(name):
        tool = _probe(path)
        if tool and tool.version[0] >= OLDEST[name]:
            return tool
        too_old = too_old or tool
    remedy = f"Run `tensorize doctor --install rocm`, or put LLVM {RELEASE}'s {name} on PATH."
    if too_old:
        raise MissingToolError(
            f"{too_old.path} is release {too_old.version_text}, and AMD's code objects need "
            f"{OLDEST[name]} or newer. {remedy}"
        )
    raise MissingToolError(f"LLVM's {name} was not found. {remedy}")


def install() -> list[str]:
    """Put both tools in the cache folder if either is missing, and name what was."""
    missing = []
    for name in OLDEST:
        try:
            find(name)
        except MissingToolError:
            missing.append(name)
    if missing:
        packages.install(PACKAGE, _fetch, again=packages.installed(PACKAGE) is not None)
    for name in missing:
        find(name)
    return missing


def _fetch(folder: Path) -> None:
    try:
        packages.from_debian([f"lld-{RELEASE}", f"llvm-{RELEASE}"], folder)
    except MissingToolError as first:
        shutil.rmtree(folder, ignore_errors=True)
        try:
            packages.from_conda_forge([f"lld={RELEASE}", f"llvm-tools={RELEASE}"], folder)
        except MissingToolError as second:
            raise MissingToolError(f"{first} Failing that: {second}") from None


def _candidates(name: str) -> Iterator[Path]:
    if folder := packages.installed(PACKAGE):
        yield folder / f"usr/lib/{PACKAGE}/bin" / name
        yield folder / "bin" / name
    releases = range(RELEASE + 6, OLDEST[name] - 1, -1)
    for spelling in (name, *(f"{name}-{release}" for release in releases)):
        if on_path := shutil.which(spelling):
            yield Path(on_path)
    yield Path(os.environ.get("ROCM_PATH") or STANDARD_ROCM, "llvm", "bin", name)


def _environment(path: Path) -> Mapping[str, str] | None:
    root = packages.folder(PACKAGE)
    return _unpacked_environment(root) if path.is_relative_to(root / "usr") else None


_unpacked_environment = functools.cache(packages.debian_environment)


def _probe(path: Path) -> Tool | None:
    try:
        return _ask_version(path.absolute(), path.stat().st_mtime_ns)
    except (OSError, subprocess.TimeoutExpired):
        return None


@functools.cache
def _ask_version(path: Path, modified: int) -> Tool | None:
    done = subprocess.run(
        [path, "--version"],
        env=_environment(path),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=60,
    )
    found = re.search(r"(?:LLD|LLVM version) (\d+(?:\.\d+)+)", done.stdout)
    return Tool(path, tuple(map(int, found[1].split(".")))) if found else None
