"""Run a launch plan on this machine's processor.

A kernel is `int kernel(void **arguments)`. The library's `tensorize_call` puts the inputs and
outputs in one table of addresses, follows the flow, and calls each step's kernel on its part of
that table. `tensorize_run` is the same for arrays that are known only by their handles.
"""

from __future__ import annotations

import copy
import ctypes
import time
from collections.abc import Sequence

import numpy as np

from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Evidence, Executor, Timed, follow, has_finished, raise_faults
from tensorize.runtime.library import Library
from tensorize.runtime.state import carried_over, new_state
from tensorize.runtime.steps import Launches, Place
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
    library = Library(artifact.files[LIBRARY], artifact.plan.facts.get("needs_tvm", True))
    return CpuExecutor(artifact, library, threads)


class CpuExecutor(Executor):
    evidence: Evidence = "hardware"
    takes_smaller = True

    def __init__(self, artifact: Artifact, library: Library, threads: int | None) -> None:
        self._plan, self._weights, self._library = artifact.plan, artifact.weights, library
        self._idle: list[_Workspace] = []
        self._state = new_state(self._plan)
        self.stop = library.stop
        self.threads = int(library.tensorize_use_threads(min(threads or host.cores(), 1 << 16)))
        library.tensorize_use_offsets(TUPLE_ITEMS, ARRAY_DATA)
        self._run = library.tensorize_run
        self._run.argtypes = [ctypes.c_void_p, ctypes.py_object, ctypes.py_object]

    def replanned(self, plan: Plan, is_fresh: bool = False) -> CpuExecutor:
        other = copy.copy(self)
        other._state = new_state(plan) if is_fresh else carried_over(self._state, self._plan, plan)
        other._plan, other._idle = plan, [_Workspace(plan, self._weights, other._state)]
        return other

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace(self._plan, self._weights, self._state)
        try:
            if self._run(workspace.address, tuple(inputs), tuple(outputs)):
                raise kernel_failure()
            if self._plan.guards and has_finished(self._plan, inputs):
                raise_faults(self._plan, workspace.arena)
        finally:
            self._idle.append(workspace)

    def timed_launches(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> Timed:
        """Unlike `run`, it follows a plan whose steps were changed."""
        plan, tensors = self._plan, {"input": inputs, "output": outputs}
        workspace = self._idle.pop() if self._idle else _Workspace(plan, self._weights, self._state)
        for slot, place in enumerate(places := plan.places):
            if place.region in tensors:
                workspace.table[slot] = tensors[place.region][place.at].ctypes.data
        calls, offset = [], 0
        for step in plan.steps:
            arguments = ctypes.byref(workspace.table, offset)
            calls.append((getattr(self._library, step.kernel), arguments))
            offset += 8 * len(step.arguments)
        # One thread's own clock stops while other processes have the core.
        clock = time.thread_time if self.threads == 1 else time.perf_counter
        timed: Timed = []

        def launch(steps: Launches) -> None:
            marks = [clock()]
            for kernel, arguments in calls[slice(*steps)]:
                if kernel(arguments):
                    raise kernel_failure()
                marks.append(clock())
            timed.extend(enumerate(np.diff(marks).tolist(), steps.first))

        def read(place: Place) -> int:
            return ctypes.c_int64.from_address(workspace.table[places.index(place)]).value

        follow(plan, inputs, launch, read)
        self._idle.append(workspace)
        return timed


class _Workspace:
    """The memory of one run in progress."""

    def __init__(self, plan: Plan, weights: np.ndarray, state: np.ndarray) -> None:
        self.arena, places = aligned_bytes(plan.arena_bytes), plan.places
        blocks = {"arena": self.arena, "weights": weights, "state": state}
        bases = {region: block.ctypes.data for region, block in blocks.items()}
        addresses = [bases[x.region] + x.at if x.region in bases else 0 for x in places]
        self.table = (ctypes.c_int64 * len(places))(*addresses)
        self.address = ctypes.addressof(self.table)


def kernel_failure() -> TensorizeError:
    return TensorizeError(
        "A kernel failed: it could not get its memory, or an assertion in its TensorIR function "
        "does not hold. Free some memory, or check the inputs."
    )
