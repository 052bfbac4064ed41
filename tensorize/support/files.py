"""Write a file so that a failure, or a kill, leaves the old one whole and nothing else."""

import fcntl
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tensorize.support.errors import TensorizeError

_PARTIAL = re.compile(r"\.[0-9a-f]{12}\.partial")
# A new partial file is empty until its writer has locked it.
_LOCKED_WITHIN_SECONDS = 60


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` once the block has succeeded."""
    final = Path(os.path.realpath(path))
    if os.path.isdir(final):
        raise TensorizeError(f"Cannot write {path}: it is a folder. Give a file name.")
    try:
        if final.exists() and not final.is_file():  # a device, such as /dev/null
            yield final
        else:
            with _in_place_of(final) as partial:
                yield partial
    except OSError as error:
        raise TensorizeError(
            f"Cannot write {path}: {error.strerror}. "
            "Choose a path in a folder that exists, that you may write to, and that has room."
        ) from None


@contextmanager
def _in_place_of(final: Path) -> Iterator[Path]:
    """The new file has no name until it is whole, where the file system allows that."""
    _remove_abandoned(final.parent)
    partial = final.with_name(f".{secrets.token_hex(6)}.partial")
    mode = 0o600 if final.exists() else 0o666
    with ExitStack() as stack:
        try:
            descriptor = os.open(final.parent, os.O_TMPFILE | os.O_WRONLY, mode)
        except OSError:
            descriptor = os.open(partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode)
        stack.callback(os.close, descriptor)
        stack.callback(partial.unlink, missing_ok=True)
        with suppress(OSError):  # without locks, nobody can take it for abandoned either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield (opened := path_of(descriptor))
        _copy_permissions(final, opened)
        if not partial.exists():
            # Python follows the link only if it is given a descriptor, which Linux then ignores.
            os.link(opened, partial, src_dir_fd=descriptor)
        os.replace(partial, final)


def path_of(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # there is no old file, or its file system has no permissions
        status = old.stat()
        for owner in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):
                os.chown(new, *owner)
        shutil.copystat(old, new)  # with its access control list
        os.utime(new)
        if new.stat().st_gid != status.st_gid:  # another group gets what everyone had
            new.chmod(status.st_mode & ~stat.S_IRWXG | (status.st_mode & stat.S_IRWXO) << 3)


def _remove_abandoned(folder: Path) -> None:
    """The partial files of writers that were killed, and so hold their locks no longer."""
    with suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):
            with suppress(OSError), open(folder / name, "rb", opener=_without_waiting) as file:
                status = os.fstat(file.fileno())
                if status.st_size or status.st_mtime < time.time() - _LOCKED_WITHIN_SECONDS:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    (folder / name).unlink()


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def check_not_read(outputs: Iterable[str | Path], sources: Collection[str | Path]) -> None:
    """Under any name: a link to a source is that source."""
    for output in filter(os.path.isfile, outputs):
        for source in filter(os.path.isfile, sources):
            if os.path.samefile(output, source):
                raise TensorizeError(
                    f"{output} is also read, so writing to it would destroy an input. "
                    "Write to another file."
                )


def write_whole(path: str | Path, content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_files(folder: str | Path, files: Mapping[str, bytes]) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TensorizeError(
            f"Cannot make the folder {folder}: {error.strerror}. Choose another path."
        ) from None
    for name, content in files.items():
        write_whole(Path(folder, name), content)
