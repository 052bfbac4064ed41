"""Run a GPU artifact's launch plan on the emulator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorize.emulate.simt.cuda import CudaProgram
from tensorize.emulate.simt.cuda.tensor_map import tensor_map
from tensorize.emulate.simt.device import POISON, Counts, Launch, Memory, Program, Span, run
from tensorize.runtime.artifact import Artifact, Place, Step
from tensorize.runtime.cuda.context import capability_of
from tensorize.runtime.executor import Evidence, raise_faults
from tensorize.support import host
from tensorize.support.interrupts import Threads

# A vendor's front end: it compiles one unit, given an artifact's facts and files.
Loader = Callable[[Mapping[str, Any], Mapping[str, bytes], str], Program]


def load_cuda(facts: Mapping[str, Any], files: Mapping[str, bytes], unit: str) -> Program:
    return CudaProgram(files[f"{unit}.cu"].decode(), capability_of(facts), f"{unit}.cu")


class EmulatedPlan:
    """Steps over weights, an arena, inputs and outputs, of the given sizes in bytes."""

    def __init__(
        self,
        facts: Mapping[str, Any],
        files: Mapping[str, bytes],
        steps: Sequence[Step],
        weights: np.ndarray,
        arena_bytes: int,
        input_bytes: Sequence[int],
        output_bytes: Sequence[int],
        threads: int | None = None,
        load: Loader = load_cuda,
    ) -> None:
        self.threads = threads or host.cores()
        self._memory = Memory([weights.nbytes, arena_bytes, *input_bytes, *output_bytes])
        self._weights, self._arena, *tensors = self._memory.spans
        self._inputs, self._outputs = tensors[: len(input_bytes)], tensors[len(input_bytes) :]
        self._memory[self._weights][:] = weights

        kernels = [facts["kernels"][symbol] for symbol, _, _ in steps]
        units = list(dict.fromkeys(kernel["file"] for kernel in kernels))
        with Threads(self.threads) as pool:
            loaded = pool.map(lambda unit: load(facts, files, unit), units)
            programs = dict(zip(units, loaded, strict=True))
        self._launches = [
            Launch(
                programs[kernel["file"]],
                symbol,
                kernel["grid"],
                kernel["block"],
                kernel["shared_bytes"],
                self._arguments(kernel, places),
                source,
            )
            for kernel, (symbol, places, source) in zip(kernels, steps, strict=True)
        ]

    @property
    def arena(self) -> np.ndarray:
        return self._memory[self._arena]

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> Counts:
        for span, array in zip(self._inputs, inputs, strict=True):
            self._memory[span][:] = array.reshape(-1).view(np.uint8)
        for span in (self._arena, *self._outputs):
            self._memory[span].fill(POISON)
        counts = run(self._memory, self._launches, self.threads)
        for span, array in zip(self._outputs, outputs, strict=True):
            array.reshape(-1).view(np.uint8)[:] = self._memory[span]
        return counts

    def _arguments(self, kernel: Mapping[str, Any], places: Sequence[Place]) -> list[Span]:
        spans = [self._span(Place(*place)) for place in places]
        maps = kernel.get("tensor_maps", ())
        return [*spans, *(spans[x["argument"]]._replace(record=tensor_map(x)) for x in maps)]

    def _span(self, place: Place) -> Span:
        if place.region in ("input", "output"):
            start = (self._inputs if place.region == "input" else self._outputs)[place.at].offset
        else:
            start = (self._weights if place.region == "weights" else self._arena).offset + place.at
        return Span(start, place.nbytes, writable=place.region in ("output", "arena"))


class EmulatedGpu:
    evidence: Evidence = "emulated"
    executed: dict[str, int] | None = None

    def __init__(self, artifact: Artifact, threads: int | None, load: Loader) -> None:
        self._plan = plan = artifact.plan
        self._emulated = EmulatedPlan(
            plan.facts,
            artifact.files,
            plan.steps,
            artifact.weights,
            plan.arena_bytes,
            [spec.nbytes for spec in plan.inputs],
            [spec.nbytes for spec in plan.outputs],
            threads,
            load,
        )
        self.threads = self._emulated.threads
        self._running = threading.Lock()

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        with self._running:
            self.executed = dict(sorted(self._emulated.run(inputs, outputs).executed.items()))
            raise_faults(self._plan, self._emulated.arena)


class EmulatedCuda(EmulatedGpu):
    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        super().__init__(artifact, threads, load_cuda)
