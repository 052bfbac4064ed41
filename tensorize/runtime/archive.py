"""An artifact's ZIP file: a manifest, each entry's files, and weights that can be mapped."""

from __future__ import annotations

import json
import mmap
import os
import re
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tensorize.sizes.stored import decode, encode
from tensorize.support.errors import TensorizeError, did_you_mean
from tensorize.support.files import replacing
from tensorize.support.integers import ALIGNMENT
from tensorize.support.memory import aligned_bytes
from tensorize.support.text import what_it_holds

FORMAT_VERSION = 6
MANIFEST, WEIGHTS, FILES = "manifest.json", "weights.bin", "files/"
MAIN = "main"
CHUNK = 1 << 22
# Less is copied: looking at the file on each run would cost more than it saves.
LEAST_MAPPED_BYTES = 1 << 24
# A member's header, which ends with the lengths of its name and of its extra fields.
_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD_BYTES, _PADDING_FIELD = 20, 0xD935
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, RuntimeError)


class Entry(NamedTuple):
    plan: Mapping[str, Any]
    files: Mapping[str, bytes]


class MappedFile:
    """Replacing or deleting the file does no harm. Writing over it changes the weights."""

    def __init__(self, file: BinaryIO) -> None:
        self._path, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check(self) -> None:
        if self._current_stamp() != self._stamp:
            raise TensorizeError(
                f"{self._path} has been written to since it was loaded, and the model's weights "
                "are mapped from it. Load it again. To update a file that is in use, rename the "
                "new one over it."
            )


def write(path: str | Path, entries: Mapping[str, Entry], weights: np.ndarray) -> None:
    listed = [
        {"name": name, "folder": f"{FILES}{number}/", **entry.plan}
        for number, (name, entry) in enumerate(entries.items())
    ]
    manifest = {"format": "tensorize", "version": FORMAT_VERSION, "entries": listed}
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        _reserve(archive, weights.nbytes)
        # First, so that where its bytes start is known.
        member = zipfile.ZipInfo(WEIGHTS)
        padding = -(_HEADER.size + len(WEIGHTS) + _ZIP64_FIELD_BYTES + 4) % ALIGNMENT
        member.extra = struct.pack(f"<HH{padding}x", _PADDING_FIELD, padding)
        with archive.open(member, "w", force_zip64=True) as stream:
            stream.write(weights.data)
        archive.writestr(MANIFEST, json.dumps(manifest, default=encode), zipfile.ZIP_DEFLATED)
        for described, entry in zip(listed, entries.values(), strict=True):
            for name, content in entry.files.items():
                archive.writestr(described["folder"] + name, content, zipfile.ZIP_DEFLATED)


def _reserve(archive: zipfile.ZipFile, nbytes: int) -> None:
    """A file system writes much faster into room that it has found at once."""
    assert archive.fp
    with suppress(OSError):  # a device has none to give, and a full disk fails the writing too
        os.posix_fallocate(archive.fp.fileno(), 0, nbytes)


@contextmanager
def explaining_damage(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, *DAMAGE) as error:
        is_absent = not Path(path).is_file() or isinstance(error, PermissionError)
        if isinstance(error, OSError) and is_absent:
            raise TensorizeError(
                f"Cannot read the artifact {path}: {error.strerror}. "
                f"Give the file that `tensorize compile -o` wrote.{what_it_holds(path)}"
            ) from None
        raise TensorizeError(
            f"{path} is not a tensorize artifact, or is damaged or cut short ({error}). "
            f"Make it with `tensorize compile WORKLOAD -o FILE`.{what_it_holds(path)}"
        ) from None


def is_artifact(path: str | Path) -> bool:
    if (suffix := Path(path).suffix.lower()) in (".onnx", ".pt2", ".py", ".json"):
        return False
    return suffix == ".tzm" or (os.path.isfile(path) and zipfile.is_zipfile(path))


def entry_names(path: str | Path) -> list[str]:
    with explaining_damage(path), zipfile.ZipFile(path) as archive:
        return [x["name"] for x in _entries(archive, path)]


def read(path: str | Path, name: str | None) -> tuple[Entry, np.ndarray, MappedFile | None]:
    """With no name, the first entry."""
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        entries = {x["name"]: x for x in _entries(archive, path)}
        for member in archive.namelist():  # nothing that writes files out need then mind names
            if re.search(r"^/|//|(^|[/\\])\.\.($|[/\\])", member):
                raise ValueError(f"its member {member!r} leads outside it")
        if name is not None and name not in entries:
            raise TensorizeError(
                f"{path} has no entry '{name}'.{did_you_mean(str(name), entries)} "
                f"Its entries are {', '.join(entries)}."
            )
        plan, *_ = entries.values() if name is None else [entries[name]]
        own = [x for x in archive.namelist() if x.startswith(plan["folder"])]
        files = {x.removeprefix(plan["folder"]): archive.read(x) for x in own}
        return Entry(plan, files), *_weights(archive, file)


def _entries(archive: zipfile.ZipFile, path: str | Path) -> list[dict[str, Any]]:
    manifest = json.loads(archive.read(MANIFEST), object_hook=decode)
    if manifest["version"] > FORMAT_VERSION:
        raise TensorizeError(
            f"{path} has format version {manifest['version']}, and this tensorize reads up to "
            f"{FORMAT_VERSION}. Upgrade tensorize, or compile the model again."
        )
    if manifest["version"] < 4:  # the manifest was the one plan
        return [manifest | {"name": MAIN, "folder": FILES}]
    return manifest["entries"]


def _weights(archive: zipfile.ZipFile, file: BinaryIO) -> tuple[np.ndarray, MappedFile | None]:
    member = archive.getinfo(WEIGHTS)
    with archive.open(member) as stream:
        header = os.pread(file.fileno(), _HEADER.size, member.header_offset)
        start = member.header_offset + _HEADER.size + sum(_HEADER.unpack(header))
        is_plain = member.compress_type == zipfile.ZIP_STORED and start % ALIGNMENT == 0
        if not is_plain or member.file_size < LEAST_MAPPED_BYTES:
            weights = aligned_bytes(member.file_size)
            for at in range(0, weights.size, CHUNK):  # in pieces, so that they are held only once
                weights[at : at + CHUNK] = np.frombuffer(stream.read(CHUNK), np.uint8)
            return weights, None
    mapped = MappedFile(file)
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    weights = np.frombuffer(pages, np.uint8, member.file_size, start)
    if zlib.crc32(weights.data) != member.CRC:
        raise ValueError("its weights have a wrong checksum")
    return weights, mapped
