"""Artifacts in the user's cache folder.

Some of what an artifact depends on is known only once it has been compiled: the files that were
read, its tuning records and its tools. So the request's digest names a *recipe*, which lists these,
and the artifact is named by the digest of the request, the recipe, and what they are now.
"""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tensorize.reuse import fingerprints
from tensorize.reuse.fingerprints import UnknownError, digest
from tensorize.reuse.folder import Folder
from tensorize.reuse.kernels import reusing_kernels
from tensorize.runtime.artifact import Artifact
from tensorize.search.records.database import best_configs
from tensorize.support import notes
from tensorize.support.errors import TensorizeError
from tensorize.support.files import write_whole
from tensorize.support.interrupts import Threads

SWITCH = "TENSORIZE_NO_CACHE"
ARTIFACTS = Folder("artifacts", 4 << 30, 2000)
# Beyond this, keeping one would push out most of the others.
LARGEST_WEIGHTS = ARTIFACTS.most_bytes // 2

Configs = Mapping[str, Sequence[Any]]
# It is given what opens the tuning records of a chip.
Compiler = Callable[[Callable[[str], Configs]], Artifact]
# Compiling then gives the error, if it is one.
_NO_ENTRY = (UnknownError, TensorizeError, OSError, ValueError, TypeError)
_background: ContextVar[Threads | None] = ContextVar("background", default=None)


@dataclass(frozen=True)
class _Recipe:
    # The model and its external data.
    files: list[str]
    # The contraction keys that were looked up, by chip.
    records: dict[str, list[str]]
    toolchain: str
    members: list[str]
    warnings: list[str]


def reused(workload: Any, options: Any, db: str | Path | None, compiler: Compiler) -> Artifact:
    """What `compiler` gives or gave. `options` must hold all that it takes besides."""
    records = functools.cache(functools.partial(best_configs, db))
    entry = None
    if os.environ.get(SWITCH, "") in ("", "0"):
        with suppress(*_NO_ENTRY):
            entry = _Entry(workload, (options, str(db)), records)
    return compiler(records) if entry is None else entry.found() or entry.made(compiler)


@contextmanager
def keeping_meanwhile() -> Iterator[None]:
    """For a caller that has more to do: artifacts are in the cache only when the block ends."""
    with Threads(1) as pool:
        token = _background.set(pool)
        try:
            yield
        finally:
            _background.reset(token)


class _Entry:
    def __init__(self, workload: Any, options: Any, records: Callable[[str], Configs]) -> None:
        given = fingerprints.plain(options), fingerprints.of_workload(workload)
        self._records, self._compiler = records, fingerprints.of_compiler()
        self._request = digest(given, fingerprints.of_host(), self._compiler)
        self._recipe_path = ARTIFACTS.path / f"{self._request}.json"

    def found(self) -> Artifact | None:
        try:
            recipe = _Recipe(**json.loads(self._recipe_path.read_bytes()))
            artifact = Artifact.load(path := self._artifact_path(recipe))
        except (*_NO_ENTRY, AttributeError, RecursionError):
            return None
        if list(artifact.files) != recipe.members:  # no checksum covers a ZIP file's directory
            return None
        with suppress(OSError):
            # Other processes may have it mapped, and take a new time of change for new weights.
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            os.utime(self._recipe_path)
        for name in recipe.files:
            notes.reading(Path(name))
        for message in recipe.warnings:
            notes.warn(message)
        return artifact

    def made(self, compiler: Compiler) -> Artifact:
        asked: dict[str, list[str]] = {}
        with notes.taking() as taken, reusing_kernels(self._compiler):
            artifact = compiler(lambda x: _Watched(self._records(x), asked.setdefault(x, [])))
        if artifact.weights.nbytes <= LARGEST_WEIGHTS:

            def keep() -> None:
                with suppress(*_NO_ENTRY):
                    self._keep(artifact, taken, asked)

            if pool := _background.get():
                pool.submit(keep)
            else:
                keep()
        return artifact

    def _keep(self, artifact: Artifact, taken: notes.Notes, asked: dict[str, list[str]]) -> None:
        recipe = _Recipe(
            files=[str(x) for x in taken.files],
            records=asked,
            toolchain=artifact.plan.platform,
            members=list(artifact.files),
            warnings=taken.warnings,
        )
        path = self._artifact_path(recipe)
        is_changed = any(notes.stamp(x) != was for x, was in taken.files.items())
        if is_changed or fingerprints.of_compiler() != self._compiler:
            return
        ARTIFACTS.make()
        artifact.save(path)
        write_whole(self._recipe_path, json.dumps(asdict(recipe)))
        ARTIFACTS.trim()

    def _artifact_path(self, recipe: _Recipe) -> Path:
        data = [fingerprints.of_file(Path(name)) for name in recipe.files]
        opened = [(self._records(chip), keys) for chip, keys in recipe.records.items()]
        records = [configs.get(key) for configs, keys in opened for key in keys]
        tools = fingerprints.of_tools(recipe.toolchain)
        return ARTIFACTS.path / f"{digest(self._request, recipe, data, records, tools)}.tzm"


class _Watched(Configs):
    def __init__(self, configs: Configs, asked: list[str]) -> None:
        self._configs, self._asked = configs, asked

    def __getitem__(self, key: str) -> Sequence[Any]:
        self._asked.append(key)
        return self._configs[key]

    def __iter__(self) -> Iterator[str]:
        raise NotImplementedError("An artifact may depend on single keys only.")

    def __len__(self) -> int:
        raise NotImplementedError("An artifact may depend on single keys only.")
