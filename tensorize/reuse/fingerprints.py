"""All that an artifact depends on, as digests and plain values."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorize.frontend.folder import as_folder
from tensorize.frontend.torch.traced import Traced
from tensorize.support import host
from tensorize.support.notes import Stamp, stamp
from tensorize.targets.platforms import PLATFORMS

PACKAGE = Path(__file__).parents[1]
# The catalog's quantised models come from ONNX Runtime.
LIBRARIES = ("tvm", "tvm_ffi", "onnx", "numpy", "ml_dtypes", "onnxruntime", "torch", "onnxscript")
# What TVM, the vendors' compilers and the linker read.
SETTINGS = re.compile(r"TVM_|NVCC_|IGC_|OCL|NEO|GCC_|LD_|(C|C_INCLUDE_|LIBRARY_|COMPILER_)PATH")
PLUG_INS = "tensorize.instructions"
_IMPORTED_AT = time.time_ns()


class UnknownError(Exception):
    """What the artifact depends on cannot be told."""


def digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()


def plain(value: Any) -> Any:
    """An option as values whose `repr` says all about them."""
    if isinstance(value, Mapping):
        return {"mapping": [(plain(key), plain(x)) for key, x in value.items()]}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if value is None or type(value) in (str, int, bool, float):
        return value
    is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
    if is_scalar_type or isinstance(value, np.integer | np.dtype):
        return {"numpy": repr(value)}
    if (tvm := sys.modules.get("tvm")) and isinstance(value, tvm.target.Target):
        return {"target": str(value)}
    raise UnknownError


def _file_of(workload: Any) -> Path | None:
    if not isinstance(workload, str | os.PathLike):
        return None
    name = os.fsdecode(workload)
    is_as_written = isinstance(workload, str) and (os.path.exists(name) or name[:2] != "~/")
    path = Path(name if is_as_written else os.path.expanduser(name))
    return path if os.path.lexists(path) or not isinstance(workload, str) else None


def of_file(path: Path) -> tuple[str, str, str]:
    """With where its links lead, which decides the external data that may be read."""
    if not path.is_file():  # a pipe can be read only once
        raise UnknownError
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return os.path.realpath(path.parent), os.path.realpath(path), content


def of_workload(workload: Any) -> Any:
    """Files count once they are read. TVM's own forms are code, which may depend on anything."""
    if folder := as_folder(workload):
        return digest(folder.model.absolute(), folder)
    if path := _file_of(workload):
        if path.suffix.lower() in (".py", ".json"):
            raise UnknownError
        return {"file": str(path.absolute())}
    if isinstance(workload, str):
        return workload
    if isinstance(workload, Traced):
        return workload.digest()
    if (onnx := sys.modules.get("onnx")) and isinstance(workload, onnx.ModelProto):
        try:
            return hashlib.sha256(workload.SerializeToString()).digest()
        except Exception:  # over 2 GiB, for which each release of protobuf has another error
            raise UnknownError from None
    raise UnknownError


def of_compiler() -> Any:
    """An outside instruction's emitter is code too, and changes what any kernel may become."""
    registry = sys.modules.get("tensorize.intrin.registry")  # unloaded, it has had none registered
    if registry.outside() if registry else importlib.metadata.entry_points(group=PLUG_INS):
        raise UnknownError
    own = tuple((path, stamp(path)) for path in _files_under(str(PACKAGE)))
    others = [stamp(path) for name in LIBRARIES for path in _files_of_library(name)]
    if any(x[-1] > _IMPORTED_AT for x in (*others, *(x for _, x in own))):
        raise UnknownError  # this process may be running the code that was there before
    settings = sorted(x for x in os.environ.items() if SETTINGS.match(x[0]))
    return _of_contents(own), others, sys.version, settings


def _files_under(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda x: x.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _files_under(entry.path)
        elif entry.is_file():
            yield entry.path


def _files_of_library(name: str) -> list[Path]:
    found = importlib.util.find_spec(name)
    if not (found and found.origin):
        return []
    return [Path(found.origin), *sorted(Path(found.origin).parent.glob("lib/*.so"))]


@functools.lru_cache(1)
def _of_contents(files: tuple[tuple[str, Stamp], ...]) -> str:
    return digest([(path, hashlib.sha256(Path(path).read_bytes()).digest()) for path, _ in files])


def of_host() -> Any:
    sizes = host.cores(), host.l2_bytes(), host.streaming_vector_bytes()
    return host.architecture(), host.processor(), sorted(host.features()), sizes


def of_tools(platform: str) -> Any:
    """Those that a build would find now. A tool's folder changes when its helpers are replaced."""
    if platform not in PLATFORMS:
        raise UnknownError
    paths = [Path(x).resolve() for x in PLATFORMS[platform].tools()]
    return [(str(path), stamp(path), stamp(path.parent)) for path in paths]
