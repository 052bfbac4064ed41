"""Choose what runs an artifact: its chip where that is present, and otherwise an emulator."""

import functools
import threading
from collections.abc import Sequence

import numpy as np

from tensorize.errors import MissingToolError, TensorizeError
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.cpu import LIBRARY, CpuExecutor, open_library, runs_here
from tensorize.runtime.executor import Executor
from tensorize.runtime.model import Model


def model_of(artifact: Artifact, threads: int | None = None, emulate: bool = False) -> Model:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise TensorizeError(f"Cannot run on {threads!r} threads. Give a whole number from 1 up.")
    return Model(artifact, functools.partial(start, threads=threads, emulate=emulate))


def start(artifact: Artifact, threads: int | None = None, emulate: bool = False) -> Executor:
    if artifact.plan.executor not in _STARTERS:
        raise TensorizeError(
            f"This artifact is for {artifact.plan.target}, which this tensorize cannot run. "
            "Upgrade tensorize."
        )
    return _STARTERS[artifact.plan.executor](artifact, threads, emulate)


class _EmulatedX86(CpuExecutor):
    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        from tensorize.emulate.x86 import Emulation

        self._emulation = Emulation(artifact.files, artifact.plan.facts["instructions"])
        self._counting = threading.Lock()
        super().__init__(artifact, self._emulation.library, threads)
        self.evidence = "emulated"

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        with self._counting:
            try:
                super().run(inputs, outputs)
            finally:
                self.executed = self._emulation.finish()


def _start_cpu(artifact: Artifact, threads: int | None, emulate: bool) -> Executor:
    if runs_here(artifact) and not emulate:
        return CpuExecutor(artifact, open_library(artifact.files[LIBRARY]), threads)
    if (architecture := artifact.plan.facts["architecture"]) != "x86_64":
        raise MissingToolError(
            f"This artifact holds {architecture} code, for which there is no emulator. "
            "Run it on such a machine, without --emulate."
        )
    return _EmulatedX86(artifact, threads)


def _start_cuda(artifact: Artifact, threads: int | None, emulate: bool) -> Executor:
    from tensorize.emulate.simt.executor import EmulatedCuda
    from tensorize.runtime.cuda.driver import find_driver
    from tensorize.runtime.cuda.executor import CudaExecutor

    driver = None if emulate else find_driver()
    return CudaExecutor(artifact, driver) if driver else EmulatedCuda(artifact, threads)


_STARTERS = {"cpu": _start_cpu, "cuda": _start_cuda}
