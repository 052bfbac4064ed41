"""Run a launch plan on this machine's processor.

A kernel is `int kernel(void **arguments)`. The library's `tensorize_run` puts the inputs and
outputs in one table of addresses, and calls every step's kernel on its part of that.
"""

from __future__ import annotations

import copy
import ctypes
import time
from collections.abc import Sequence

import numpy as np

from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Evidence, Executor, raise_faults
from tensorize.runtime.library import Library
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.support.memory import aligned_bytes

LIBRARY = "library.so"
# Where the C interfaces of Python and NumPy put a tuple's items and an array's address. The
# library reads them there: asking `array.ctypes` takes longer than a small product does.
TUPLE_ITEMS, ARRAY_DATA = tuple.__basicsize__, object.__basicsize__


def runs_here(artifact: Artifact) -> bool:
    facts = artifact.plan.facts
    fits = facts["architecture"] == host.architecture() and not host.lacking(facts["features"])
    return fits and LIBRARY in artifact.files


def on_hardware(artifact: Artifact, threads: int | None) -> Executor | None:
    if not runs_here(artifact):
        return None
    return CpuExecutor(artifact, Library(artifact.files[LIBRARY]), threads)


class CpuExecutor(Executor):
    evidence: Evidence = "hardware"
    takes_smaller = True

    def __init__(self, artifact: Artifact, library: Library, threads: int | None) -> None:
        self._plan, self._weights, self._library = artifact.plan, artifact.weights, library
        self._idle: list[_Workspace] = []
        self.stop = library.stop
        self.threads = int(library.tensorize_use_threads(min(threads or host.cores(), 1 << 16)))
        library.tensorize_use_offsets(TUPLE_ITEMS, ARRAY_DATA)
        self._run = library.tensorize_run
        self._run.argtypes = [ctypes.c_void_p, ctypes.py_object, ctypes.py_object]

    def replanned(self, plan: Plan) -> CpuExecutor:
        other = copy.copy(self)
        other._plan, other._idle = plan, []
        return other

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._plan, self._weights)
        try:
            if self._run(workspace.address, tuple(inputs), tuple(outputs)):
                raise kernel_failure()
            if self._plan.guards:
                raise_faults(self._plan, workspace.arena)
        finally:
            self._idle.append(workspace)

    def time_steps(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
    ) -> list[float]:
        """The seconds of each step. Unlike `run`, it follows a plan whose steps were changed."""
        workspace = self._idle.pop() if self._idle else _Workspace(self._plan, self._weights)
        tensors = {"input": inputs, "output": outputs}
        for slot, place in enumerate(x for step in self._plan.steps for x in step.arguments):
            if place.region in tensors:
                workspace.table[slot] = tensors[place.region][place.at].ctypes.data
        calls, offset = [], 0
        for step in self._plan.steps:
            arguments = ctypes.byref(workspace.table, offset)
            calls.append((getattr(self._library, step.kernel), arguments))
            offset += 8 * len(step.arguments)
        # One thread's own clock stops while other processes have the core.
        clock = time.thread_time if self.threads == 1 else time.perf_counter
        marks = [clock()]
        for kernel, arguments in calls:
            if kernel(arguments):
                raise kernel_failure()
            marks.append(clock())
        self._idle.append(workspace)
        return np.diff(marks).tolist()


class _Workspace:
    """The memory of one run in progress."""

    def __init__(self, plan: Plan, weights: np.ndarray) -> None:
        self.arena = aligned_bytes(plan.arena_bytes)
        bases = {"arena": self.arena.ctypes.data, "weights": weights.ctypes.data}
        places = [place for step in plan.steps for place in step.arguments]
        addresses = [bases[x.region] + x.at if x.region in bases else 0 for x in places]
        self.table = (ctypes.c_int64 * len(places))(*addresses)
        self.address = ctypes.addressof(self.table)


def kernel_failure() -> TensorizeError:
    return TensorizeError(
        "A kernel failed: it could not get its memory, or an assertion in its TensorIR function "
        "does not hold. Free some memory, or check the inputs."
    )
