"""Run an artifact on a GPU, replaying each run of launches as a graph."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Executor, Timed, follow, has_finished, raise_fault
from tensorize.runtime.gpu import dlpack
from tensorize.runtime.gpu.context import Context
from tensorize.runtime.gpu.plan import LoadedPlan
from tensorize.runtime.gpu.streams import StreamContext
from tensorize.runtime.state import moves
from tensorize.runtime.steps import Launches, Place
from tensorize.sizes.tensors import TensorSpec

# Kernels load 16 bytes at a time.
ARGUMENT_ALIGNMENT = 16
# A graph holds its addresses, and callers' allocators tend to go round a few.
GRAPHS_KEPT = 8
# A loop that reads nothing back runs no further ahead of the device.
MOST_QUEUED_TABLES = 256


class GpuExecutor(Executor):
    def __init__(self, artifact: Artifact, context: Context) -> None:
        self._artifact, self._context, self._running = artifact, context, threading.Lock()
        self.evidence = context.evidence
        self._sent: list[np.ndarray] = []
        self._load(artifact.plan, None)

    def _load(self, plan: Plan, earlier: LoadedPlan | None) -> None:
        self._plan, context, artifact = plan, self._context, self._artifact
        memory = artifact.weights, plan.arena_bytes, plan.state_bytes
        with self._running, context.current():
            self._loaded = LoadedPlan(
                context, plan.facts, artifact.files, plan.steps, *memory, earlier
            )
            self._inputs = [context.allocate(spec.nbytes) for spec in plan.inputs]
            self._outputs = [context.allocate(spec.nbytes) for spec in plan.outputs]
        self._results = [memory.handle for memory in self._outputs]
        self._graphs: dict[tuple[int, ...], dict[Launches, Any]] = {}

    def replanned(self, plan: Plan, is_fresh: bool = False) -> GpuExecutor:
        other, context = copy.copy(self), self._context
        other._load(plan, self._loaded)
        if plan.state_bytes and not is_fresh:
            with self._running, context.current():
                for source, to, nbytes in moves(self._plan, plan):
                    old, new = self._loaded.state, other._loaded.state
                    context.copy(new.address(to), old.address(source), nbytes)
                context.synchronize()
        return other

    @property
    def device(self) -> str:
        return self._context.name

    def run(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> None:
        context, guards = self._context, self._plan.guards
        values = np.empty((len(guards), 1), np.int64)
        with self._running, context.current():
            try:
                self._follow(inputs, lambda *what: context.replay(self._graph(*what)))
                if not has_finished(self._plan, inputs):
                    return
                for array, address in zip(outputs, self._results, strict=True):
                    context.download(array, address)
                for value, guard in zip(values, guards, strict=True):
                    context.download(value, self._loaded.arena.address(guard.offset))
            finally:  # the arrays must outlive the work that is queued on them
                context.synchronize()
        for value, guard in zip(values, guards, strict=True):
            raise_fault(guard, int(value[0]))

    def _follow(
        self, inputs: Sequence[Any], launch: Callable[[tuple[int, ...], Launches], None]
    ) -> None:
        """Only counts and conditions come back from the device, and only sizes go to it."""
        context, sent = self._context, self._sent
        # The flow changes its table while uploads of it are still queued.
        sent[:] = [inputs[-1].copy()] if self._plan.flow else []
        addresses = self._place([*inputs[:-1], *sent] if sent else inputs)

        def launch_with_sizes(steps: Launches) -> None:
            if sent and not np.array_equal(sent[-1], inputs[-1]):
                if len(sent) == MOST_QUEUED_TABLES:
                    context.synchronize()
                    sent.clear()
                sent.append(inputs[-1].copy())
                context.upload(addresses[-1], sent[-1])
            launch(addresses, steps)

        def read(place: Place) -> int:
            value = np.empty(1, np.int64)
            context.download(value, self._loaded.address(place, addresses, self._results))
            context.synchronize()
            return int(value[0])

        follow(self._plan, inputs, launch_with_sizes, read)

    def timed_launches(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> Timed:
        """The outputs stay on the GPU."""
        timed: Timed = []

        def launch(addresses: tuple[int, ...], steps: Launches) -> None:
            enqueue = functools.partial(self._loaded.enqueue, addresses, self._results)
            jobs = [functools.partial(enqueue, slice(at, at + 1)) for at in range(*steps)]
            timed.extend(enumerate(self._context.seconds_of_each(jobs), steps.first))

        with self._running, self._context.current():
            self._follow(inputs, launch)
        return timed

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

    def _graph(self, inputs: tuple[int, ...], steps: Launches) -> Any:
        self._graphs[inputs] = graphs = self._graphs.pop(inputs, {})
        if len(self._graphs) > GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        if steps not in graphs:
            graphs[steps] = self._context.capture(
                lambda: self._loaded.enqueue(inputs, self._results, slice(*steps))
            )
        return graphs[steps]
