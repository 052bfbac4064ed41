"""Find LLVM's linker and disassembler, or install them for the user."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorize.support import packages
from tensorize.targets.tools import Tool, first_since, from_debian_or_conda, install_missing

# That of the LLVM inside TVM. An older disassembler misreads the newest chips, or crashes.
RELEASE = 22
OLDEST = {"ld.lld": 16, "llvm-objdump": RELEASE}
PACKAGE = f"llvm-{RELEASE}"
STANDARD_ROCM = Path("/opt/rocm")


_unpacked_environment = functools.cache(packages.debian_environment)


class LlvmTool(Tool):
    @property
    def environment(self) -> Mapping[str, str] | None:
        root = packages.folder(PACKAGE)
        return _unpacked_environment(root) if self.path.is_relative_to(root / "usr") else None


def find(name: str) -> Tool:
    """The first `ld.lld` or `llvm-objdump` that is new enough."""
    remedy = f"Run `tensorize doctor --install rocm`, or put LLVM {RELEASE}'s {name} on PATH."
    tools = map(LlvmTool.at, _candidates(name))
    return first_since((OLDEST[name],), tools, f"LLVM's {name}", "AMD's code", remedy)


def install() -> list[str]:
    return install_missing({x: functools.partial(find, x) for x in OLDEST}, PACKAGE, _fetch)


def _fetch(folder: Path) -> None:
    debian = functools.partial(packages.from_debian, [f"lld-{RELEASE}", PACKAGE], folder)
    from_debian_or_conda(debian, [f"lld={RELEASE}", f"llvm-tools={RELEASE}"], folder)


def _candidates(name: str) -> Iterator[Path]:
    if folder := packages.installed(PACKAGE):
        yield folder / f"usr/lib/{PACKAGE}/bin" / name
        yield folder / "bin" / name
    releases = range(RELEASE + 6, OLDEST[name] - 1, -1)
    for spelling in (name, *(f"{name}-{release}" for release in releases)):
        if on_path := shutil.which(spelling):
            yield Path(on_path)
    yield Path(os.environ.get("ROCM_PATH") or STANDARD_ROCM, "llvm", "bin", name)
