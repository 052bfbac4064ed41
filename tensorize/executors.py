"""Choose what runs an artifact: its chip where that is present, and otherwise an emulator."""

import functools
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.cpu import LIBRARY, CpuExecutor, runs_here
from tensorize.runtime.executor import Executor
from tensorize.runtime.library import Library
from tensorize.runtime.model import Model
from tensorize.runtime.variable import VariableModel
from tensorize.sizes.tensors import name_narrow_types
from tensorize.support.errors import TensorizeError
from tensorize.support.scratch import explaining_full_disks

VECTOR_BITS = (128, 256, 512, 1024, 2048)


def model_of(
    artifact: Artifact,
    threads: int | None = None,
    emulate: bool = False,
    vector_bits: int | None = None,
    sources: tuple[Path, ...] = (),
) -> Model:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise TensorizeError(f"Cannot run on {threads!r} threads. Give a whole number from 1 up.")
    if vector_bits is not None:
        _check_vector_bits(artifact, vector_bits)
    starter = functools.partial(start, threads=threads, emulate=emulate, vector_bits=vector_bits)
    return (VariableModel if artifact.plan.variation else Model)(artifact, starter, sources)


@explaining_full_disks()
def start(
    artifact: Artifact,
    threads: int | None = None,
    emulate: bool = False,
    vector_bits: int | None = None,
) -> Executor:
    """A vector length asks for emulation, since a chip has only its own."""
    name_narrow_types()
    if artifact.plan.executor not in _STARTERS:
        raise TensorizeError(
            f"This artifact is for {artifact.plan.target}, which this tensorize cannot run. "
            "Upgrade tensorize."
        )
    if vector_bits is not None:
        return _emulated_arm(artifact, threads, vector_bits)
    return _STARTERS[artifact.plan.executor](artifact, threads, emulate)


def _check_vector_bits(artifact: Artifact, vector_bits: int) -> None:
    if artifact.plan.facts.get("architecture") != "aarch64":
        raise TensorizeError(
            f"--vector-bits is for aarch64, and this artifact is for {artifact.plan.target}. "
            "Remove it."
        )
    if not isinstance(vector_bits, int) or vector_bits not in VECTOR_BITS:
        lengths = ", ".join(map(str, VECTOR_BITS))
        raise TensorizeError(f"No Arm chip has {vector_bits!r}-bit vectors. Choose from {lengths}.")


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


def _emulated_arm(artifact: Artifact, threads: int | None, vector_bits: int | None) -> Executor:
    from tensorize.emulate.qemu import emulated

    return emulated(artifact, threads, vector_bits)


def _start_cpu(artifact: Artifact, threads: int | None, emulate: bool) -> Executor:
    if runs_here(artifact) and not emulate:
        return CpuExecutor(artifact, Library(artifact.files[LIBRARY]), threads)
    if artifact.plan.facts["architecture"] == "aarch64":
        return _emulated_arm(artifact, threads, None)
    return _EmulatedX86(artifact, threads)


def _start_cuda(artifact: Artifact, threads: int | None, emulate: bool) -> Executor:
    from tensorize.emulate.simt.cuda import emulated
    from tensorize.runtime.cuda.driver import find_driver
    from tensorize.runtime.cuda.executor import CudaExecutor

    driver = None if emulate else find_driver()
    return CudaExecutor(artifact, driver) if driver else emulated(artifact, threads)


def _start_rocm(artifact: Artifact, threads: int | None, emulate: bool) -> Executor:
    from tensorize.emulate.simt.rocm import emulated
    from tensorize.runtime.hip import on_hardware

    return (None if emulate else on_hardware(artifact)) or emulated(artifact, threads)


def _start_intel(artifact: Artifact, threads: int | None, emulate: bool) -> Executor:
    from tensorize.emulate.simt.opencl import emulated
    from tensorize.runtime.opencl import on_hardware

    return (None if emulate else on_hardware(artifact)) or emulated(artifact, threads)


_STARTERS = {"cpu": _start_cpu, "cuda": _start_cuda, "rocm": _start_rocm, "intel": _start_intel}
