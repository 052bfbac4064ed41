"""Choose what runs an artifact: its chip where that is present, and otherwise an emulator.

It imports no compiler. Stored bundles call `start` by this name, for `--emulate`.
"""

import functools
from pathlib import Path

from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Executor
from tensorize.runtime.model import Model
from tensorize.support.errors import TensorizeError
from tensorize.support.scratch import explaining_full_disks
from tensorize.targets.platforms import platform_of


def load(
    path: str | Path,
    *,
    entry: str | None = None,
    threads: int | None = None,
    emulate: bool = False,
    vector_bits: int | None = None,
) -> Model:
    """Open an artifact. It holds machine code, so open only those that you trust."""
    return model_of(Artifact.load(path, entry), threads, emulate, vector_bits)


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
        _check_vector_bits(artifact.plan, vector_bits)
    starter = functools.partial(start, threads=threads, emulate=emulate, vector_bits=vector_bits)
    return Model(artifact, starter, sources)


@explaining_full_disks()
def start(
    artifact: Artifact,
    threads: int | None = None,
    emulate: bool = False,
    vector_bits: int | None = None,
) -> Executor:
    """A vector length asks for emulation, since a chip has only its own."""
    platform = platform_of(artifact.plan)
    on_chip = None if emulate or vector_bits else platform.on_hardware(artifact, threads)
    return on_chip or platform.emulated(artifact, threads, vector_bits)


def _check_vector_bits(plan: Plan, vector_bits: int) -> None:
    if not (lengths := platform_of(plan).vector_bits):
        raise TensorizeError(
            f"--vector-bits is for aarch64, and this artifact is for {plan.target}. Remove it."
        )
    if not isinstance(vector_bits, int) or vector_bits not in lengths:
        listed = ", ".join(map(str, lengths))
        raise TensorizeError(f"No Arm chip has {vector_bits!r}-bit vectors. Choose from {listed}.")
