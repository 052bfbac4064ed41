"""What a compilation read and said on its way, which its reuse must check and repeat."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

Stamp = tuple[int, ...]


@dataclass
class Notes:
    # The model and its external data, as each file was when it was first read.
    files: dict[Path, Stamp] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


_current: ContextVar[Notes | None] = ContextVar("notes", default=None)


@contextmanager
def taking() -> Iterator[Notes]:
    token = _current.set(notes := Notes())
    try:
        yield notes
    finally:
        _current.reset(token)


def stamp(path: str | Path) -> Stamp:
    """It changes when the file is written or replaced."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def reading(path: Path) -> None:
    if notes := _current.get():
        notes.files.setdefault(path.absolute(), stamp(path))


def warn(message: str) -> None:
    """For the compiler's stages. `catch_warnings` could record these, but not among threads."""
    if notes := _current.get():
        notes.warnings.append(message)
    warnings.warn(message, stacklevel=2)
