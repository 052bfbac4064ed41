"""A vendor's program: how one is found, run and installed."""

import functools
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from tensorize.support import packages
from tensorize.support.errors import MissingToolError


@dataclass(frozen=True)
class Tool:
    path: Path
    version: tuple[int, ...] = ()

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """None if there is no such program, or it does not say its release."""
        try:
            return _asked(cls(path.absolute()), path.stat().st_mtime_ns)
        except (OSError, subprocess.TimeoutExpired):
            return None

    @property
    def environment(self) -> Mapping[str, str] | None:
        return None

    @property
    def version_text(self) -> str:
        return ".".join(map(str, self.version))

    def __str__(self) -> str:
        return f"{self.version_text} at {self.path}"

    def run(self, *arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
        command, env = [str(self.path), *arguments], self.environment
        return subprocess.run(command, env=env, capture_output=True, errors="replace", **options)

    def ask_version(self) -> str:
        said = self.run("--version", timeout=60).stdout
        found = re.search(r"(?:release [\d.]+, V|LLD |LLVM version )(\d+(?:\.\d+)+)", said)
        return found[1] if found else ""


Found = TypeVar("Found", bound=Tool)


@functools.cache
def _asked(tool: Tool, modified: int) -> Any:
    version = tuple(map(int, re.findall(r"\d+", tool.ask_version())))
    return type(tool)(tool.path, version) if version else None


def first_since(
    oldest: tuple[int, ...], tools: Iterable[Found | None], name: str, purpose: str, remedy: str
) -> Found:
    """`purpose` is what needs that release."""
    too_old = None
    for tool in filter(None, tools):
        if tool.version >= oldest:
            return tool
        too_old = too_old or tool
    if too_old:
        raise MissingToolError(
            f"{too_old.path} is release {too_old.version_text}, and {purpose} needs "
            f"{'.'.join(map(str, oldest))} or newer. {remedy}"
        )
    raise MissingToolError(f"{name} was not found. {remedy}")


def install_missing(
    finders: Mapping[str, Callable[[], object]], package: str, fetch: Callable[[Path], None]
) -> list[str]:
    """Put the package in the cache folder if a tool of it is missing, and name those that were."""
    missing = []
    for name, find in finders.items():
        try:
            find()
        except MissingToolError:
            missing.append(name)
    if missing:
        packages.install(package, fetch, again=packages.installed(package) is not None)
    for name in missing:
        finders[name]()
    return missing


def from_debian_or_conda(debian: Callable[[], None], conda: Sequence[str], into: Path) -> None:
    try:
        debian()
    except MissingToolError as first:
        shutil.rmtree(into, ignore_errors=True)
        try:
            packages.from_conda_forge(conda, into)
        except MissingToolError as second:
            raise MissingToolError(f"{first} Failing that: {second}") from None
