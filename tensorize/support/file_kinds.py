"""Name a file that is something other than what was asked for, by its first bytes."""

import os
import re
import zipfile
from pathlib import Path

from tensorize.support.errors import TensorizeError

_START_BYTES = 512
_EXPORT = "Export the model to ONNX"
_TORCH = "a PyTorch checkpoint", "Load it in PyTorch, and export the model with torch.onnx.export"
_POINTERS = {
    rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)": (
        "a Git LFS pointer, not the file itself",
        "Run `git lfs pull` in its folder",
    ),
    rb"/annex/objects/": ("a git-annex pointer, not the file itself", "Run `git annex get` on it"),
}
_STARTS = _POINTERS | {
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": _TORCH,
    rb".{4}\0{4}\{\s*\"": ("a safetensors file, which has weights but no graph", _EXPORT),
    rb"\x80[\x02-\x05]": ("a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    rb"GGUF": ("a GGUF model", _EXPORT),
    rb"\x89HDF": ("an HDF5 file, such as a Keras model", _EXPORT),
    rb".{4}TFL3": ("a TensorFlow Lite model", _EXPORT),
    rb".{4}ORTM": ("a model in ONNX Runtime's own format", "Give the .onnx file that it came from"),
    rb"\x93NUMPY": ("one NumPy array", "Check the order of the arguments"),
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": ("an archive", "Unpack it first"),
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype|html))": (
        "a web page",
        "Download the file itself, and not the page that shows it",
    ),
}
# By a member's name.
_ZIPS = {
    r"(.*/)?(data\.pkl|archive_format)": _TORCH,
    r"weights\.bin": (
        "a compiled artifact, which only `run` and `bench` take",
        "Name the workload that it was compiled from",
    ),
    r"model\.weights\.h5": ("a Keras model", _EXPORT),
    r".*\.npy": ("a .npz file of arrays", "Give it after --inputs"),
    r".*": ("a ZIP archive", "Unpack it first"),
}


def refuse_pointer(path: str | Path) -> None:
    if os.path.islink(path) and not os.path.exists(path):
        raise TensorizeError(
            f"{path} is a link to {os.readlink(path)}, which does not exist. Fetch it, as with "
            "`dvc pull` or `git annex get`, or correct the link."
        )
    _refuse(path, _start_of(path), _POINTERS)


def refuse_other_kinds(path: str | Path) -> None:
    """For a file that should hold a workload. Nothing in it is unpickled or unpacked."""
    start = _start_of(path)
    _refuse(path, start, _STARTS)
    if not start.startswith(b"PK\x03\x04"):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, OSError, ValueError, RuntimeError):
        names = ["data.pkl" if b"data.pkl" in start else ""]
    for pattern, (kind, fix) in _ZIPS.items():
        if any(re.fullmatch(pattern, name, re.S) for name in names):
            raise TensorizeError(f"{path} is {kind}. {fix}.")


def _start_of(path: str | Path) -> bytes:
    """Nothing of a pipe, which can be read only once."""
    try:
        if not Path(path).is_file():
            return b""
        with open(path, "rb") as file:
            return file.read(_START_BYTES)
    except OSError:
        return b""  # whoever reads it next says why


def _refuse(path: str | Path, start: bytes, kinds: dict[bytes, tuple[str, str]]) -> None:
    for pattern, (kind, fix) in kinds.items():
        if re.match(pattern, start, re.S):
            raise TensorizeError(f"{path} is {kind}. {fix}.")
