"""Keep what is slow to build in the user's cache folder."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import platformdirs

from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.scratch import NO_ROOM, explaining_full_disks

# For each kind.
CACHE_BYTES = 512 << 20
# A build under way, or what a killed one left.
_PARTIAL = ".partial-"


def cached(kind: str, key: str, product: str, build: Callable[[Path], None]) -> Path:
    """The folder in which `build` has made the file `product`, now or earlier."""
    final = _cache_folder(platformdirs.user_cache_path("tensorize") / kind) / key
    if (final / product).exists():
        with contextlib.suppress(OSError):
            os.utime(final)
        return final
    with _writing(final.parent):
        final.parent.mkdir(parents=True, exist_ok=True)  # the user may have emptied the cache
        scratch = tempfile.TemporaryDirectory(dir=final.parent, prefix=_PARTIAL)
    with scratch:
        partial = Path(scratch.name, key)
        with _writing(final.parent):
            partial.mkdir()
        advice = f"Make room in {final.parent} and TMPDIR, or set XDG_CACHE_HOME to another folder."
        with explaining_full_disks(advice), _writing(final.parent, only=NO_ROOM):
            build(partial)
        if final.exists() and not (final / product).exists():
            shutil.rmtree(final, ignore_errors=True)
        with _writing(final.parent):
            try:
                partial.rename(final)
            except OSError:
                if not (final / product).exists():  # otherwise another process was quicker
                    raise
    return final


@contextlib.contextmanager
def _writing(folder: Path, only: Container[int | None] | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if only is not None and error.errno not in only:
            raise MissingToolError(
                f"A build failed: {error}. `tensorize doctor` shows whether its tools are whole."
            ) from None
        raise TensorizeError(
            f"Cannot write to {folder}: {error.strerror}. Make room there, or set "
            "XDG_CACHE_HOME to another folder."
        ) from None


@functools.cache
def _cache_folder(wanted: Path) -> Path:
    with contextlib.suppress(OSError):
        wanted.mkdir(parents=True, exist_ok=True)
    if not (wanted.is_dir() and os.access(wanted, os.W_OK)):
        temporary = tempfile.mkdtemp(prefix="tensorize-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return Path(temporary)
    with contextlib.suppress(OSError):  # another process may be trimming it too
        _trim(wanted)
    return wanted


def _trim(cache: Path) -> None:
    """Drop the longest unused beyond the limit, but nothing that a running process may hold."""
    kept, yesterday = 0, time.time() - 86400
    for used, entry in sorted(((x.stat().st_mtime, x) for x in cache.iterdir()), reverse=True):
        kept += sum(file.stat().st_size for file in entry.iterdir())
        if (kept > CACHE_BYTES or entry.name.startswith(_PARTIAL)) and used < yesterday:
            shutil.rmtree(entry, ignore_errors=True)
