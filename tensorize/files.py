"""Write a file so that a failure leaves the old one whole."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tensorize.errors import TensorizeError


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` once the block has succeeded."""
    final = Path(os.path.realpath(path))
    if final.is_dir():
        raise TensorizeError(f"Cannot write {path}: it is a folder. Give a file name.")
    is_device = final.exists() and not final.is_file()
    partial = final if is_device else final.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        yield partial
        if not is_device:
            os.replace(partial, final)
    except OSError as error:
        raise TensorizeError(
            f"Cannot write {path}: {error.strerror}. "
            "Choose a path in a folder that exists, that you may write to, and that has room."
        ) from None
    finally:
        if not is_device and os.path.lexists(partial):
            partial.unlink()


def write_files(folder: str | Path, files: Mapping[str, bytes]) -> None:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TensorizeError(
            f"Cannot make the folder {folder}: {error.strerror}. Choose another path."
        ) from None
    for name, content in files.items():
        with replacing(Path(folder, name)) as partial:
            partial.write_bytes(content)
