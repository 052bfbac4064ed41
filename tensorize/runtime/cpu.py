"""Run a launch plan on this machine's processor, where the C runtime does all the work."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import NOTHING_LENT, Evidence, Executor, Lent, Timed
from tensorize.runtime.library import Library
from tensorize.runtime.native import _native
from tensorize.runtime.program import Program
from tensorize.support import host

LIBRARY = "library.so"
# As native/cpu.h has it.
MOST_THREADS = 256
# Each call borrows the same signal.
_stopping = threading.Lock()


def runs_here(artifact: Artifact) -> bool:
    facts = artifact.plan.facts
    fits = facts["architecture"] == host.architecture() and not host.lacking(facts["features"])
    return fits and LIBRARY in artifact.files


def on_hardware(artifact: Artifact, threads: int | None) -> Executor | None:
    if not runs_here(artifact):
        return None
    library = Library(artifact.files[LIBRARY], artifact.plan.facts.get("needs_tvm", True))
    return CpuExecutor(artifact, library, threads)


def _stop(thread: int) -> None:
    with _stopping:
        _native.stop(thread)


class CpuExecutor(Executor):
    evidence: Evidence = "hardware"

    def __init__(self, artifact: Artifact, library: Library, threads: int | None) -> None:
        self.program, self._weights = Program(artifact.plan), artifact.weights
        self._library, self._kernels = library, _native.kernels(self.program.handle, library.handle)
        self.threads, self.stop = min(threads or host.cores(), MOST_THREADS), _stop
        self._own, self._running = self.new_session(), threading.Lock()

    def new_session(self) -> object:
        return _native.cpu_session(self.program.handle, self._kernels, self._weights)

    def launch(
        self, session: object, inputs: list[Any], outputs: list[Any], lent: Lent, is_timed: bool
    ) -> Timed:
        threads = lent.threads or self.threads
        return _native.run(session, inputs, outputs, threads, lent.team, is_timed)

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._run(inputs, outputs, is_timed=False)

    def timed_launches(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Timed:
        return self._run(inputs, outputs, is_timed=True)

    def _run(self, inputs: Sequence[Any], outputs: Sequence[Any], is_timed: bool) -> Timed:
        with self._running:
            _native.prepare(self._own, None, None)
            timed = self.launch(self._own, [*inputs], [*outputs], NOTHING_LENT, is_timed)
            _native.conclude(self._own, None)
        return timed
