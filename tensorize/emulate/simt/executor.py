"""Run a GPU artifact's launch plan on the emulator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorize.emulate.simt import cuda
from tensorize.emulate.simt.device import POISON, Launch, Memory, Program, Span, run
from tensorize.runtime.artifact import Artifact, Place, plan_of_bytes
from tensorize.runtime.executor import Evidence, Executor, raise_faults
from tensorize.support import host
from tensorize.support.interrupts import Threads

# A vendor's front end: it compiles one unit, given an artifact's facts and files.
Loader = Callable[[Mapping[str, Any], Mapping[str, bytes], str], Program]


class EmulatedGpu(Executor):
    evidence: Evidence = "emulated"

    def __init__(self, artifact: Artifact, threads: int | None, load: Loader) -> None:
        self._plan = plan = artifact.plan
        self._running = threading.Lock()
        self.threads = threads or host.cores()
        tensor_bytes = (spec.nbytes for spec in (*plan.inputs, *plan.outputs))
        self._memory = Memory([artifact.weights.nbytes, plan.arena_bytes, *tensor_bytes])
        self._weights, self._arena, *tensors = self._memory.spans
        self._inputs, self._outputs = tensors[: len(plan.inputs)], tensors[len(plan.inputs) :]
        self._memory[self._weights][:] = artifact.weights

        kernels = [plan.facts["kernels"][step.kernel] for step in plan.steps]
        units = list(dict.fromkeys(kernel["file"] for kernel in kernels))
        with Threads(self.threads) as pool:
            loaded = pool.map(lambda unit: load(plan.facts, artifact.files, unit), units)
            programs = dict(zip(units, loaded, strict=True))
        self._launches = [
            Launch(
                programs[kernel["file"]],
                symbol,
                kernel["grid"],
                kernel["block"],
                kernel["shared_bytes"],
                programs[kernel["file"]].arguments(kernel, [self._span(x) for x in places]),
                source,
            )
            for kernel, (symbol, places, source) in zip(kernels, plan.steps, strict=True)
        ]

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        with self._running:
            for span, array in zip(self._inputs, inputs, strict=True):
                self._memory[span][:] = array.reshape(-1).view(np.uint8)
            for span in (self._arena, *self._outputs):
                self._memory[span].fill(POISON)
            counts = run(self._memory, self._launches, self.threads)
            for span, array in zip(self._outputs, outputs, strict=True):
                array.reshape(-1).view(np.uint8)[:] = self._memory[span]
            self.executed = dict(sorted(counts.executed.items()))
            raise_faults(self._plan, self._memory[self._arena])

    def _span(self, place: Place) -> Span:
        if place.region in ("input", "output"):
            start = (self._inputs if place.region == "input" else self._outputs)[place.at].offset
        else:
            start = (self._weights if place.region == "weights" else self._arena).offset + place.at
        return Span(start, place.nbytes, writable=place.region in ("output", "arena"))


class EmulatedPlan(EmulatedGpu):
    """What the earliest stored bundles call, by this name, for `--emulate`."""

    def __init__(
        self, facts: Any, files: Any, steps: Any, weights: np.ndarray, *sizes: Any
    ) -> None:
        plan = plan_of_bytes("", "cuda", facts, steps, *sizes)
        super().__init__(Artifact(plan, weights, files), None, cuda.load)
