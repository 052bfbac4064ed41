"""Run a GPU artifact's launch plan on the emulator."""

from __future__ import annotations

import copy
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorize.emulate.simt import cuda
from tensorize.emulate.simt.arguments import POISON, Memory, Span
from tensorize.emulate.simt.device import Counts, Launch, Program, run
from tensorize.runtime.artifact import Artifact, Plan, plan_of_bytes
from tensorize.runtime.executor import Evidence, Executor, has_finished, raise_faults
from tensorize.runtime.layout import with_least_room
from tensorize.runtime.program import Follower
from tensorize.runtime.state import carried_over, new_state
from tensorize.runtime.steps import Launches, Place
from tensorize.support import host
from tensorize.support.interrupts import Threads
from tensorize.support.memory import check_room

# A vendor's front end: it compiles one unit, given an artifact's facts and files.
Loader = Callable[[Mapping[str, Any], Mapping[str, bytes], str], Program]


class EmulatedGpu(Executor):
    evidence: Evidence = "emulated"

    def __init__(self, artifact: Artifact, threads: int | None, load: Loader) -> None:
        self._artifact, self._running = artifact, threading.Lock()
        plan = with_least_room(artifact.plan)
        self.threads, self._state = threads or host.cores(), new_state(plan)
        units = list(dict.fromkeys(plan.facts["kernels"][x.kernel]["file"] for x in plan.steps))
        with Threads(self.threads) as pool:
            loaded = pool.map(lambda unit: load(plan.facts, artifact.files, unit), units)
            self._programs = dict(zip(units, loaded, strict=True))
        self._lay_out(plan)

    def replanned(self, plan: Plan, is_fresh: bool = False) -> EmulatedGpu:
        other = copy.copy(self)
        other._state = new_state(plan) if is_fresh else carried_over(self._state, self._plan, plan)
        other._lay_out(plan)
        return other

    def _lay_out(self, plan: Plan) -> None:
        self._plan, weights = plan, self._artifact.weights
        blocks = {"weights": weights.nbytes, "arena": plan.arena_bytes, "state": plan.state_bytes}
        sizes = [*blocks.values(), *(spec.nbytes for spec in (*plan.inputs, *plan.outputs))]
        check_room(sum(sizes))
        self._memory = Memory(sizes)
        self._blocks = dict(zip(blocks, self._memory.spans, strict=False))
        tensors = self._memory.spans[len(blocks) :]
        self._inputs, self._outputs = tensors[: len(plan.inputs)], tensors[len(plan.inputs) :]
        self._memory[self._blocks["weights"]][:] = weights
        self._launches, self._follow = [], Follower(plan)
        for symbol, places, source in plan.steps:
            kernel = plan.facts["kernels"][symbol]
            program = self._programs[kernel["file"]]
            measures = kernel["grid"], kernel["block"], kernel["shared_bytes"]
            arguments = program.arguments(kernel, [self._span(x) for x in places])
            self._launches.append(Launch(program, symbol, *measures, arguments, source))

    def run(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
        self.counted(inputs, outputs, one_by_one=False)

    def counted(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], one_by_one: bool = True
    ) -> list[Counts]:
        """Run, and give the counts of each launch."""
        plan, memory, executed, every = self._plan, self._memory, Counter[str](), []
        traffic = Counter(dict.fromkeys(("requests", "bytes", "sectors"), 0))

        def launch(steps: Launches) -> None:
            if plan.flow:
                memory[self._inputs[-1]][:] = inputs[-1].view(np.uint8)
            own = self._launches[slice(*steps)]
            for group in [[x] for x in own] if one_by_one else [own]:
                every.append(counts := run(memory, group, self.threads))
                executed.update(counts.executed)
                traffic.update(counts.memory)

        def read(place: Place) -> int:
            return int(memory[self._span(place)].view(np.int64)[0])

        with self._running:
            for span, array in zip(self._inputs, inputs, strict=True):
                memory[span][:] = array.reshape(-1).view(np.uint8)
            for span in (self._blocks["arena"], *self._outputs):
                memory[span].fill(POISON)
            memory[self._blocks["state"]][:] = self._state
            self._follow(inputs, launch, read)
            self._state[:] = memory[self._blocks["state"]]
            for span, array in zip(self._outputs, outputs, strict=True):
                array.reshape(-1).view(np.uint8)[:] = memory[span]
            self.executed, self.memory = dict(sorted(executed.items())), dict(traffic)
            if has_finished(plan, inputs):
                raise_faults(plan, memory[self._blocks["arena"]])
        return every

    def _span(self, place: Place) -> Span:
        if place.region in self._blocks:
            start = self._blocks[place.region].offset + place.at
        else:
            start = (self._inputs if place.region == "input" else self._outputs)[place.at].offset
        return Span(start, place.nbytes, writable=place.region not in ("input", "weights"))


class EmulatedPlan(EmulatedGpu):
    """What the earliest stored bundles call, by this name, for `--emulate`."""

    def __init__(
        self, facts: Any, files: Any, steps: Any, weights: np.ndarray, *sizes: Any
    ) -> None:
        plan = plan_of_bytes("", "cuda", facts, steps, *sizes)
        super().__init__(Artifact(plan, weights, files), None, cuda.load)
