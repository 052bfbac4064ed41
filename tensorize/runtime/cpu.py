"""Run a launch plan on this machine's processor.

A kernel is `int kernel(void **arguments)`. The library's `tensorize_run` calls every step's
kernel on its part of one table of addresses.
"""

from __future__ import annotations

import ctypes
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tvm_ffi

from tensorize.errors import MissingToolError, TensorizeError
from tensorize.runtime import host
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Evidence, raise_faults
from tensorize.runtime.memory import aligned_bytes
from tensorize.workarounds.thread_pool import pool_size, runtime_library

LIBRARY = "library.so"
# NumPy's C interface puts an array's address right after the object's header. Asking through
# `array.ctypes` takes longer than a small product does.
DATA_FIELD = object.__basicsize__


def runs_here(artifact: Artifact) -> bool:
    facts = artifact.plan.facts
    fits = (
        facts["architecture"] == host.architecture() and set(facts["features"]) <= host.features()
    )
    return fits and LIBRARY in artifact.files


def open_library(content: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="tensorize-") as folder:
        path = Path(folder, LIBRARY)
        path.write_bytes(content)
        runtime_library()
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise MissingToolError(
                f"Cannot load the model's code: {error}. Set TMPDIR to a folder from which "
                "programs may run, or compile the model on this machine."
            ) from None


class _Workspace:
    """The memory of one run in progress."""

    def __init__(self, plan: Plan, weights: np.ndarray) -> None:
        self.arena = aligned_bytes(plan.arena_bytes)
        bases = {"arena": self.arena.ctypes.data, "weights": weights.ctypes.data}
        places = [place for step in plan.steps for place in step.arguments]
        addresses = [bases[x.region] + x.at if x.region in bases else 0 for x in places]
        self.table = (ctypes.c_int64 * len(places))(*addresses)
        # Where each of the inputs and then the outputs goes in the table.
        first = {"input": 0, "output": len(plan.inputs)}
        self.slots = [
            (slot, first[x.region] + x.at) for slot, x in enumerate(places) if x.region in first
        ]

    def bind(self, arrays: Sequence[np.ndarray]) -> None:
        table, read = self.table, ctypes.c_int64.from_address
        for slot, number in self.slots:
            table[slot] = read(id(arrays[number]) + DATA_FIELD).value


class CpuExecutor:
    evidence: Evidence = "hardware"
    executed: dict[str, int] | None = None

    def __init__(self, artifact: Artifact, library: ctypes.CDLL, threads: int | None) -> None:
        self._artifact, self._plan, self._library = artifact, artifact.plan, library
        self._idle: list[_Workspace] = []
        pool = pool_size(max(threads or 1, host.cores()))
        self.threads = min(threads or pool, pool)
        # Loading it as a module gives it TVM's allocator, and TVM's functions by name.
        self._module = tvm_ffi.load_module(library._name)
        launch = runtime_library().TVMBackendParallelLaunch
        library.tensorize_set_up(launch, 0 if 1 < self.threads == pool else self.threads)
        self._run = library.tensorize_run

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        workspace = self._take()
        workspace.bind([*inputs, *outputs])
        if self._run(workspace.table):
            raise _failed()
        try:
            if self._plan.guards:
                raise_faults(self._plan, workspace.arena)
        finally:
            self._idle.append(workspace)

    def time_steps(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
    ) -> list[float]:
        """Run once, and give the seconds of each step."""
        workspace = self._take()
        workspace.bind([*inputs, *outputs])
        calls, offset = [], 0
        for step in self._plan.steps:
            calls.append(
                (getattr(self._library, step.kernel), ctypes.byref(workspace.table, offset))
            )
            offset += 8 * len(step.arguments)
        # One thread's own clock stops while other processes have the core.
        clock = time.thread_time if self.threads == 1 else time.perf_counter
        marks = [clock()]
        for kernel, arguments in calls:
            if kernel(arguments):
                raise _failed()
            marks.append(clock())
        self._idle.append(workspace)
        return np.diff(marks).tolist()

    def _take(self) -> _Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return _Workspace(self._plan, self._artifact.weights)


def _failed() -> TensorizeError:
    return TensorizeError(
        "A kernel failed: it could not get its memory, or an assertion in its TensorIR function "
        "does not hold. Free some memory, or check the inputs."
    )
