"""Folders for the files that tools pass to each other, and what to say when they have no room."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorize.support.errors import TensorizeError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
# As a tool reports them.
_CAUSES = (*map(os.strerror, NO_ROOM), "File size limit exceeded", "No usable temporary directory")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Run tools inside it: they use their working folder when no temporary one takes files."""
    with _new_folder() as name:
        yield Path(name)


def _new_folder() -> tempfile.TemporaryDirectory[str]:
    import platformdirs  # a server that only runs artifacts may lack it

    for parent in (None, platformdirs.user_cache_dir(), "/dev/shm"):
        with suppress(OSError):
            return tempfile.TemporaryDirectory(prefix="tensorize-", dir=parent)
    raise _no_room("no folder takes them")


@contextmanager
def explaining_full_disks(advice: str = "") -> Iterator[None]:
    """Otherwise a tool that could not write is taken for a broken one."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, TensorizeError) and str(error).startswith("Cannot write")
        if not is_explained and (cause := next((x for x in _CAUSES if x in str(error)), None)):
            raise _no_room(cause, advice) from None
        raise


def _no_room(cause: str, advice: str = "") -> TensorizeError:
    usual = f"Make room in {tempfile.tempdir or '/tmp'}, or set TMPDIR to a folder that has room."
    return TensorizeError(f"Cannot write temporary files: {cause}. {advice or usual}")
