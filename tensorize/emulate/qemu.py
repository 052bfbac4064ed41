"""Run an AArch64 artifact's own library under QEMU, with a guard page beside every buffer."""

from __future__ import annotations

import copy
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from tensorize.emulate import qemu_tools
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.cpu import LIBRARY, MOST_THREADS
from tensorize.runtime.executor import Evidence, Executor, has_finished, raise_fault
from tensorize.runtime.layout import with_least_room
from tensorize.runtime.program import Program
from tensorize.runtime.state import carried_over, new_state
from tensorize.runtime.steps import Place
from tensorize.support import host
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.integers import ALIGNMENT, round_up
from tensorize.support.memory import check_room
from tensorize.support.scratch import scratch_folder

DEFAULT_VECTOR_BITS = 512
# These are the runner's.
FENCE = 1 << 16
KERNEL_FAILED, SIGNALLED = 10, 11
# A processor with little more than an artifact's features is emulated, so that others trap.
PROCESSORS = {
    # The C library of some Arm systems needs Armv8.2, as this has.
    "a64fx,sve=off": {"neon"},
    "neoverse-n1": {"neon", "dotprod"},
    "max,sve=off,sme=off": {"neon", "dotprod", "i8mm", "bf16"},
}


class QemuExecutor(Executor):
    """Each run is a process of its own."""

    evidence: Evidence = "emulated"

    def __init__(
        self, artifact: Artifact, threads: int | None, bits: int | None, guard_before: bool = False
    ) -> None:
        """Each buffer ends at a guard page, or with `guard_before` starts at one."""
        plan, self._guard_before = with_least_room(artifact.plan), guard_before
        self._artifact = replace(artifact, plan=plan)
        self.threads = min(threads or host.cores(), MOST_THREADS)
        self._qemu, bits = qemu_tools.qemu(), bits or DEFAULT_VECTOR_BITS
        with_sme = {self._qemu.sme_cpu(bits): set(host.ARM_FEATURES.values())}
        fitting = (
            x for x, has in (PROCESSORS | with_sme).items() if has >= {*plan.facts["features"]}
        )
        # An outside instruction may need anything.
        self._cpu = next(fitting, f"max,sme-default-vector-length={bits // 8}")
        library = artifact.files[LIBRARY]
        # Those that TVM's own pipeline built. They may call its runtime, and count on alignment.
        kernels = {step.kernel for step in plan.steps}
        self._packed = {x for x in kernels if f"__tvm_ffi_{x}\0".encode() in library}
        needs_tvm = self._packed and plan.facts.get("needs_tvm", True)
        self._tvm = qemu_tools.tvm_runtime() if needs_tvm else []
        self._state = new_state(plan)

    def replanned(self, plan: Plan, is_fresh: bool = False) -> QemuExecutor:
        check_room(plan.arena_bytes)
        other, old = copy.copy(self), self._artifact.plan
        other._artifact = replace(self._artifact, plan=plan)
        other._state = new_state(plan) if is_fresh else carried_over(self._state, old, plan)
        return other

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        plan, weights = self._artifact.plan, self._artifact.weights
        slots = plan.places
        given = {Place("input", at, x.nbytes): x for at, x in enumerate(inputs)}
        results = {Place("output", at, x.nbytes): x for at, x in enumerate(outputs)}
        kept = {x: self._state[x.at : x.at + x.nbytes] for x in slots if x.region == "state"}
        kept |= dict(list(given.items())[-1:] if plan.flow else [])
        constants = {x: weights[x.at : x.at + x.nbytes] for x in slots if x.region == "weights"}
        table = [*slots, *given, *results]
        starts, fences = self._lay_out(table)
        counts = [self._guard_before, len(slots), len(fences)]
        header = np.array([*counts, *(starts[place] for place in slots), *fences], np.int64)
        try:
            with scratch_folder() as folder, (folder / "memory").open("w+b", buffering=0) as memory:
                memory.truncate(fences[-1] + FENCE)
                _write(memory, 0, header)
                for place, array in (given | results | constants | kept).items():
                    _write(memory, starts[place], array)
                (folder / LIBRARY).write_bytes(self._artifact.files[LIBRARY])
                (folder / "program").write_bytes(Program(plan).packed())
                arguments = [f"./{LIBRARY}", "program", "memory", str(self.threads)]
                arguments += map(str, self._tvm)
                runner = self._qemu.compiler.runner_in(folder)
                done = self._qemu.run(self._cpu, runner, arguments)
                if done.returncode:
                    raise self._failure(done, starts)
                for place, array in (results | kept).items():
                    _read(memory, starts[place], array)
                for guard in plan.guards if has_finished(plan, inputs) else ():
                    _read(memory, starts[guard.place], value := np.zeros(1, np.int64))
                    raise_fault(guard, int(value[0]))
        except OSError as error:
            raise MissingToolError(
                f"Cannot write the emulated model's memory: {error.strerror}. "
                "Set TMPDIR to a folder that has room for it."
            ) from None

    def _lay_out(self, table: list[Place]) -> tuple[dict[Place, int], list[int]]:
        """Where each buffer starts, and each fence. Buffers that share the arena are parted."""
        fences, starts = [round_up(8 * (2 * len(table) + 6), FENCE)], {}
        steps = self._artifact.plan.steps
        aligned = {place for x in steps if x.kernel in self._packed for place in x.arguments}
        for place in dict.fromkeys(table):
            size = round_up(place.nbytes, ALIGNMENT if place in aligned else 1)
            fences.append(fences[-1] + FENCE + round_up(size, FENCE))
            starts[place] = fences[-2] + FENCE if self._guard_before else fences[-1] - size
        return starts, fences

    def _failure(
        self, done: subprocess.CompletedProcess[str], starts: dict[Place, int]
    ) -> TensorizeError:
        if done.returncode == KERNEL_FAILED:
            return TensorizeError(qemu_tools.last_line(done))
        if done.returncode == SIGNALLED:
            number, offset = map(int, done.stdout.split()[-2:])
        elif -done.returncode in (signal.SIGSEGV, signal.SIGILL):  # a worker blocks its signals
            number, offset = -done.returncode, -FENCE
        else:
            return MissingToolError(
                f"{self._qemu.path} could not run the model: {qemu_tools.last_line(done)}. "
                f"{qemu_tools.INSTALL}, or compile the model again on this machine."
            )
        cause = "an illegal instruction" if number == signal.SIGILL else "a wrong address"
        for place, start in starts.items():
            if start - FENCE // 2 <= offset < start + place.nbytes + FENCE // 2:
                cause = f"byte {offset - start} of {place.nbytes} in the {place.region}"
        return TensorizeError(
            f"A kernel would fault on the real processor ({cause}). "
            "This is a defect in the kernel; compile with another --instruction to avoid it."
        )


def _write(memory: BinaryIO, start: int, array: np.ndarray) -> None:
    memory.seek(start)
    rest = array.reshape(-1).view(np.uint8).data
    while rest:
        rest = rest[memory.write(rest) :]


def _read(memory: BinaryIO, start: int, array: np.ndarray) -> None:
    memory.seek(start)
    array.reshape(-1).view(np.uint8)[:] = np.fromfile(memory, np.uint8, array.nbytes)
