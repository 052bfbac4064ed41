"""Run an artifact on a GPU, replaying its launch plan as a graph."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import Executor, raise_fault
from tensorize.runtime.gpu import dlpack
from tensorize.runtime.gpu.context import Context
from tensorize.runtime.gpu.plan import LoadedPlan
from tensorize.runtime.gpu.streams import StreamContext
from tensorize.sizes.tensors import TensorSpec

# Kernels load 16 bytes at a time.
ARGUMENT_ALIGNMENT = 16
# A graph holds its addresses, and callers' allocators tend to go round a few.
GRAPHS_KEPT = 8


class GpuExecutor(Executor):
    def __init__(self, artifact: Artifact, context: Context) -> None:
        self._plan = plan = artifact.plan
        self._context = context
        with context.current():
            self._loaded = LoadedPlan(
                context, plan.facts, artifact.files, plan.steps, artifact.weights, plan.arena_bytes
            )
            self._inputs = [context.allocate(spec.nbytes) for spec in plan.inputs]
            self._outputs = [context.allocate(spec.nbytes) for spec in plan.outputs]
        self._results = [memory.handle for memory in self._outputs]
        self._graphs: dict[tuple[int, ...], Any] = {}
        self._running = threading.Lock()
        self.evidence = context.evidence

    @property
    def device(self) -> str:
        return self._context.name

    def run(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> None:
        context, guards = self._context, self._plan.guards
        values = np.empty((len(guards), 1), np.int64)
        with self._running, context.current():
            try:
                context.replay(self._graph(self._place(inputs)))
                for array, address in zip(outputs, self._results, strict=True):
                    context.download(array, address)
                for value, guard in zip(values, guards, strict=True):
                    context.download(value, self._loaded.arena.address(guard.offset))
            finally:  # the arrays must outlive the work that is queued on them
                context.synchronize()
        for value, guard in zip(values, guards, strict=True):
            raise_fault(guard, int(value[0]))

    def time_steps(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> list[float]:
        """Run once, leaving the outputs on the GPU, and give the seconds of each step."""
        with self._running, self._context.current():
            enqueue = functools.partial(self._loaded.enqueue, self._place(inputs), self._results)
            steps = (slice(at, at + 1) for at in range(len(self._plan.steps)))
            return self._context.seconds_of_each([functools.partial(enqueue, x) for x in steps])

    def from_device(self, value: Any, spec: TensorSpec) -> Any:
        if not isinstance(self._context, StreamContext):
            return None
        with self._running:  # the producer touches our stream, which may be capturing
            return dlpack.borrow(value, spec, self._context)

    def _place(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        triples = zip(inputs, self._inputs, self._plan.inputs, strict=True)
        return tuple(self._address(value, own.handle, spec) for value, own, spec in triples)

    def _address(self, value: Any, own: int, spec: TensorSpec) -> int:
        if not isinstance(value, dlpack.DeviceTensor):
            self._context.upload(own, value)
        elif value.address % ARGUMENT_ALIGNMENT:
            self._context.copy(own, value.address, spec.nbytes)
        else:
            return value.address
        return own

    def _graph(self, inputs: tuple[int, ...]) -> Any:
        graph = self._graphs.pop(inputs, None) or self._context.capture(
            lambda: self._loaded.enqueue(inputs, self._results)
        )
        self._graphs[inputs] = graph
        if len(self._graphs) > GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        return graph
