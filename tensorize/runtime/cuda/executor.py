"""Run an artifact on an NVIDIA GPU, replaying its launch plan as a CUDA graph."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.cuda import dlpack
from tensorize.runtime.cuda.context import Context, Owned, choose_gpu
from tensorize.runtime.cuda.driver import Driver
from tensorize.runtime.cuda.plan import LoadedPlan
from tensorize.runtime.executor import Evidence, raise_fault
from tensorize.tensors import TensorSpec

# Kernels load 16 bytes at a time.
ARGUMENT_ALIGNMENT = 16
# A graph holds its addresses, and callers' allocators tend to go round a few.
GRAPHS_KEPT = 8


class CudaExecutor:
    evidence: Evidence = "hardware"
    executed: dict[str, int] | None = None
    threads = 1

    def __init__(self, artifact: Artifact, driver: Driver) -> None:
        self._plan = plan = artifact.plan
        self._context = context = Context(driver, choose_gpu(driver, plan.facts))
        with context.current():
            self._loaded = LoadedPlan(
                context, plan.facts, artifact.files, plan.steps, artifact.weights, plan.arena_bytes
            )
            self._inputs = [context.allocate(spec.nbytes) for spec in plan.inputs]
            self._outputs = [context.allocate(spec.nbytes) for spec in plan.outputs]
        self._graphs: dict[tuple[int, ...], Owned] = {}
        self._running = threading.Lock()
        self.device = context.gpu.name

    def from_device(self, value: Any, spec: TensorSpec) -> Any:
        with self._running:  # the producer touches our stream, which may be capturing
            return dlpack.borrow(value, spec, self._context.gpu.ordinal, self._context.stream)

    def run(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> None:
        context, guards = self._context, self._plan.guards
        values = np.empty((len(guards), 1), np.int64)
        with self._running, context.current():
            try:
                context.replay(self._graph(self._place(inputs)))
                for array, memory in zip(outputs, self._outputs, strict=True):
                    context.download(array, memory.handle)
                for value, guard in zip(values, guards, strict=True):
                    context.download(value, self._loaded.arena.handle + guard.offset)
            finally:  # the arrays must outlive the work that is queued on them
                context.synchronize()
        for value, guard in zip(values, guards, strict=True):
            raise_fault(guard, int(value[0]))

    def time_steps(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> list[float]:
        """Run once, leaving the outputs on the GPU, and give the seconds of each step."""
        context, results = self._context, [memory.handle for memory in self._outputs]
        with self._running, context.current():
            events = [context.event() for _ in range(len(self._plan.steps) + 1)]
            addresses = self._place(inputs)

            # In a graph, since Python takes longer to launch a small kernel than it takes to run.
            def enqueue() -> None:
                context.mark_in_graph(events[0])
                for at, event in enumerate(events[1:]):
                    self._loaded.enqueue(addresses, results, slice(at, at + 1))
                    context.mark_in_graph(event)

            graph = context.capture(enqueue)
            context.replay(graph)
            context.synchronize()
            return [context.between(*pair) for pair in itertools.pairwise(events)]

    def _place(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        addresses = []
        for value, own, spec in zip(inputs, self._inputs, self._plan.inputs, strict=True):
            if not isinstance(value, dlpack.DeviceTensor):
                self._context.upload(own.handle, value)
            elif value.address % ARGUMENT_ALIGNMENT:
                self._context.copy(own.handle, value.address, spec.nbytes)
            else:
                addresses.append(value.address)
                continue
            addresses.append(own.handle)
        return tuple(addresses)

    def _graph(self, inputs: tuple[int, ...]) -> Owned:
        outputs = [memory.handle for memory in self._outputs]
        graph = self._graphs.pop(inputs, None) or self._context.capture(
            lambda: self._loaded.enqueue(inputs, outputs)
        )
        self._graphs[inputs] = graph
        if len(self._graphs) > GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        return graph
