"""What a compilation read and said. Its reuse must check and repeat that, and no output harm it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from tensorize.support.files import check_not_read

Stamp = tuple[int, ...]


@dataclass
class Notes:
    # The model and its external data, as each file was when it was first read.
    files: dict[Path, Stamp] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # What is to be written afterwards.
    outputs: list[Path] = field(default_factory=list)


_open: ContextVar[tuple[Notes, ...]] = ContextVar("notes", default=())


@contextmanager
def taking() -> Iterator[Notes]:
    token = _open.set((*_open.get(), notes := Notes()))
    try:
        yield notes
    finally:
        _open.reset(token)


def stamp(path: str | Path) -> Stamp:
    """It changes when the file is written or replaced."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def reading(path: Path) -> None:
    for notes in _open.get():
        check_not_read(notes.outputs, [path])
        notes.files.setdefault(path.absolute(), stamp(path))


def will_write(path: Path) -> None:
    """Which files a model reads shows only as it is loaded. That fails if this is one of them."""
    for notes in _open.get():
        notes.outputs.append(path)


def warn(message: str) -> None:
    """For the compiler's stages. `catch_warnings` could record these, but not among threads."""
    for notes in _open.get():
        notes.warnings.append(message)
    warnings.warn(message, stacklevel=2)
