"""A compiled model: binaries, weights and a launch plan, in one ZIP file."""

from __future__ import annotations

import json
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorize.sizes import Extent, Symbol
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.stored import decode, encode
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.support.files import replacing
from tensorize.support.memory import aligned_bytes
from tensorize.support.text import what_it_holds

# Version 2 adds sizes that vary, and 3 kernels that take tensor maps. Each holds all of the last.
FORMAT_VERSION = 3
MANIFEST, WEIGHTS, FILES = "manifest.json", "weights.bin", "files/"
CHUNK = 1 << 22


class Place(NamedTuple):
    """A kernel's argument: an input or output by number, or a byte offset in a block of memory."""

    region: Literal["input", "output", "weights", "arena"]
    at: int
    nbytes: int


class Step(NamedTuple):
    kernel: str
    arguments: tuple[Place, ...]
    # The name of the node that the user knows.
    source: str


class Guard(NamedTuple):
    """An int64 in the arena that the run sets to `NO_FAULT`, or to the value at fault."""

    offset: int
    source: str
    # The length of the table that is indexed; None where the value is a divisor.
    limit: int | None
    inputs: tuple[str, ...]


class Variation(NamedTuple):
    """With one, a plan's extents and byte counts may be sizes, its arena places and guards hold
    the numbers of buffers, and the input after its last is the value of each symbol.
    """

    symbols: tuple[Symbol, ...]
    requirements: tuple[Requirement, ...]
    # For each GPU kernel whose grid varies.
    blocks: Mapping[str, Extent]


@dataclass(frozen=True)
class Plan:
    target: str
    executor: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arena_bytes: int
    steps: tuple[Step, ...]
    guards: tuple[Guard, ...]
    # The instructions that the kernels were built on.
    instructions: tuple[str, ...]
    # What the executor must know besides; each executor defines its own.
    facts: Mapping[str, Any]
    variation: Variation | None = None

    @property
    def platform(self) -> str:
        """The executor, or for a CPU the architecture."""
        return self.facts.get("architecture", self.executor)

    def to_json(self) -> dict[str, Any]:
        data = asdict(replace(self, variation=None)) | {"variation": self.variation}
        return {key: value for key, value in data.items() if value is not None}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Plan:
        def specs(key: str) -> tuple[TensorSpec, ...]:
            return tuple(TensorSpec(**(x | {"shape": tuple(x["shape"])})) for x in data[key])

        variation = None
        if data.get("variation"):
            symbols, requirements, blocks = data["variation"]
            variation = Variation(
                tuple(symbols), tuple(Requirement(*x) for x in requirements), blocks
            )
        return Plan(
            target=data["target"],
            executor=data["executor"],
            inputs=specs("inputs"),
            outputs=specs("outputs"),
            arena_bytes=data["arena_bytes"],
            steps=_steps(data["steps"]),
            guards=tuple(
                Guard(at, source, n, tuple(names)) for at, source, n, names in data["guards"]
            ),
            instructions=tuple(data["instructions"]),
            facts=data["facts"],
            variation=variation,
        )


def plan_of_bytes(
    target: str,
    executor: str,
    facts: Mapping[str, Any],
    steps: Sequence[Any],
    arena_bytes: int,
    *tensor_bytes: Sequence[int],
) -> Plan:
    """As a bundle holds one: the steps as JSON, then the sizes of the inputs and of the outputs."""
    inputs, outputs = (tuple(TensorSpec("", (n,), "uint8") for n in x) for x in tensor_bytes)
    return Plan(target, executor, inputs, outputs, arena_bytes, _steps(steps), (), (), facts)


def _steps(listed: Sequence[Any]) -> tuple[Step, ...]:
    return tuple(
        Step(kernel, tuple(Place(*place) for place in places), source)
        for kernel, places, source in listed
    )


@dataclass(frozen=True, eq=False)
class Artifact:
    plan: Plan
    weights: np.ndarray
    files: Mapping[str, bytes]

    def __deepcopy__(self, _: Any) -> Artifact:
        return self  # it never changes, and its weights are large

    def __reduce__(self) -> tuple[Any, ...]:
        plan = json.dumps(self.plan.to_json(), default=encode)
        return _unpickled, (plan, self.weights, dict(self.files))

    def save(self, path: str | Path) -> None:
        manifest = {"format": "tensorize", "version": FORMAT_VERSION, **self.plan.to_json()}
        with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            archive.writestr(MANIFEST, json.dumps(manifest, default=encode), zipfile.ZIP_DEFLATED)
            for name, content in self.files.items():
                archive.writestr(FILES + name, content, zipfile.ZIP_DEFLATED)
            with archive.open(WEIGHTS, "w", force_zip64=True) as stream:
                stream.write(self.weights.data)

    @staticmethod
    def load(path: str | Path) -> Artifact:
        try:
            with zipfile.ZipFile(path) as archive:
                return _read(archive, path)
        except OSError as error:
            if not Path(path).is_file() or isinstance(error, PermissionError):
                raise TensorizeError(
                    f"Cannot read the artifact {path}: {error.strerror}. "
                    f"Give the file that `tensorize compile -o` wrote.{what_it_holds(path)}"
                ) from None
            raise _damaged(path, error) from None
        except _DAMAGE as error:
            raise _damaged(path, error) from None


def _unpickled(plan: str, weights: np.ndarray, files: Mapping[str, bytes]) -> Artifact:
    aligned = aligned_bytes(weights.size)
    aligned[:] = weights
    return Artifact(Plan.from_json(json.loads(plan, object_hook=decode)), aligned, files)


_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError, RuntimeError)


def _damaged(path: str | Path, error: Exception) -> TensorizeError:
    return TensorizeError(
        f"{path} is not a tensorize artifact, or is damaged or cut short ({error}). "
        f"Make it with `tensorize compile WORKLOAD -o FILE`.{what_it_holds(path)}"
    )


def _read(archive: zipfile.ZipFile, path: str | Path) -> Artifact:
    manifest = json.loads(archive.read(MANIFEST), object_hook=decode)
    if manifest["version"] > FORMAT_VERSION:
        raise TensorizeError(
            f"{path} has format version {manifest['version']}, and this tensorize reads up to "
            f"{FORMAT_VERSION}. Upgrade tensorize, or compile the model again."
        )
    for name in archive.namelist():  # nothing that writes its files out need then mind their names
        if name.startswith("/") or ".." in re.split(r"[/\\]", name) or name.startswith(FILES + "/"):
            raise ValueError(f"its member {name!r} leads outside it")
    weights = aligned_bytes(archive.getinfo(WEIGHTS).file_size)
    with archive.open(WEIGHTS) as stream:  # in pieces, so that the weights are held only once
        for start in range(0, weights.size, CHUNK):
            weights[start : start + CHUNK] = np.frombuffer(stream.read(CHUNK), np.uint8)
    names = [name for name in archive.namelist() if name.startswith(FILES)]
    files = {name.removeprefix(FILES): archive.read(name) for name in names}
    return Artifact(Plan.from_json(manifest), weights, files)
