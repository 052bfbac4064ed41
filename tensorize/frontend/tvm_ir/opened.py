"""Find the files that a user's script reads, such as its weights and its own modules."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tensorize.support import notes

_opened: ContextVar[set[str | bytes] | None] = ContextVar("opened", default=None)


@contextmanager
def noting_files() -> Iterator[None]:
    _listen()
    token = _opened.set(names := set[str | bytes]())
    try:
        yield
    finally:
        _opened.reset(token)
    for name in filter(os.path.isfile, names):
        notes.reading(Path(os.fsdecode(name)))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "exec") or (names := _opened.get()) is None:
        return
    # A module whose bytecode is cached is run without being opened.
    name = arguments[0] if event == "open" else getattr(arguments[0], "co_filename", None)
    if isinstance(name, str | bytes | os.PathLike):
        names.add(os.path.abspath(name))
