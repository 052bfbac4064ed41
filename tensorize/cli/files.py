"""The files that commands read and write: arrays in .npz, and any output's place."""

import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorize.support import notes
from tensorize.support.errors import TensorizeError
from tensorize.support.files import check_not_read, replacing
from tensorize.support.text import what_it_holds

_HOW_TO_SAVE = 'Write it with numpy.savez("in.npz", NAME=array, ...), one array for each input.'
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError)


def check_writable(path: Path, *sources: str | Path | None) -> None:
    """Fail now rather than after the work, and never write over a source or the model's files."""
    check_not_read([path], [os.path.expanduser(source) for source in sources if source])
    notes.will_write(path)
    final = Path(os.path.realpath(path))
    if os.path.isdir(final):
        raise TensorizeError(f"Cannot write {path}: it is a folder. Give a file name.")
    if os.path.exists(final) and not os.path.isfile(final):  # a device, such as /dev/null
        return
    try:
        tempfile.TemporaryFile(dir=final.parent).close()
    except OSError as error:
        raise TensorizeError(
            f"Cannot write {path}: {error.strerror}. "
            "Choose a path in a folder that exists and that you may write to."
        ) from None


def check_folder(path: Path) -> None:
    """The folder, or the nearest one above it that exists, must take new files."""
    nearest = next(x for x in (path, *path.absolute().parents) if os.path.exists(x))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise TensorizeError(
            f"Cannot write into {path}: {error.strerror}. Choose a folder that you may write to."
        ) from None


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        stream = path.open("rb")
    except OSError as error:
        raise TensorizeError(
            f"Cannot read {path}: {error.strerror}. {_HOW_TO_SAVE}{what_it_holds(path)}"
        ) from None
    arrays = {}
    try:
        with stream, zipfile.ZipFile(stream) as archive:
            for member in archive.namelist():
                with archive.open(member) as data:
                    array = np.lib.format.read_array(data, allow_pickle=False)
                arrays[member.removesuffix(".npy")] = array
    except _DAMAGE as error:
        state = "is empty" if not path.stat().st_size else f"is no whole .npz of numbers ({error})"
        raise TensorizeError(f"{path} {state}. {_HOW_TO_SAVE}{what_it_holds(path)}") from None
    for name, array in arrays.items():
        if array.dtype.kind == "V":
            raise TensorizeError(
                f"{name} in {path} has a type that .npz does not record, such as bfloat16. "
                "Save its values as float32, or as int8 for 4-bit integers."
            )
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As numpy.savez, which keeps some names for its own arguments and adds a suffix."""
    from tensorize.measure.inputs import carrier_type

    with (
        replacing(path) as partial,
        partial.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as data:
                np.lib.format.write_array(data, np.asarray(array, carrier_type(array.dtype.name)))
