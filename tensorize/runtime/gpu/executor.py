"""Run an artifact on a GPU, replaying each run of launches as a graph."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Executor, Timed, has_finished, raise_fault
from tensorize.runtime.gpu.context import Context, Owned
from tensorize.runtime.gpu.dlpack import DeviceTensor, borrow
from tensorize.runtime.gpu.plan import LoadedPlan
from tensorize.runtime.gpu.streams import StreamContext
from tensorize.runtime.layout import with_least_room
from tensorize.runtime.program import Follower
from tensorize.runtime.state import moves
from tensorize.runtime.steps import Launches, Place
from tensorize.sizes.tensors import TensorSpec

# Kernels load 16 bytes at a time.
ARGUMENT_ALIGNMENT = 16
# A graph holds its addresses, and callers' allocators tend to go round a few.
GRAPHS_KEPT = 8
# A loop that reads nothing back runs no further ahead of the device.
MOST_QUEUED_TABLES = 256
# Of the inputs, and of the outputs.
Addresses = tuple[tuple[int, ...], tuple[int, ...]]


class GpuExecutor(Executor):
    takes_smaller = True

    def __init__(self, artifact: Artifact, context: Context) -> None:
        self._artifact, self._context, self._running = artifact, context, threading.Lock()
        self.evidence = context.evidence
        self._sent: list[np.ndarray] = []
        self._left: dict[int, Owned] = {}
        self._load(with_least_room(artifact.plan), None)

    def _load(self, plan: Plan, earlier: LoadedPlan | None) -> None:
        self._plan, context, artifact = plan, self._context, self._artifact
        memory = artifact.weights, plan.arena_bytes, plan.state_bytes
        with self._turn():
            self._loaded = LoadedPlan(
                context, plan.facts, artifact.files, plan.steps, *memory, earlier
            )
            self._inputs = [context.allocate(spec.nbytes) for spec in plan.inputs]
            self._outputs = [context.allocate(spec.nbytes) for spec in plan.outputs]
        self._graphs: dict[Addresses, dict[Launches, Any]] = {}
        self._follower = Follower(plan)

    @contextmanager
    def _turn(self, stream: int | None = None) -> Iterator[None]:
        with self._running, self._context.current(), self._context.queueing_on(stream, self._left):
            yield

    def replanned(self, plan: Plan, is_fresh: bool = False) -> GpuExecutor:
        other, context = copy.copy(self), self._context
        other._load(plan, self._loaded)
        if plan.state_bytes and not is_fresh:
            with self._turn():
                for source, to, nbytes in moves(self._plan, plan):
                    old, new = self._loaded.state, other._loaded.state
                    context.copy(new.address(to), old.address(source), nbytes)
                context.synchronize()
        return other

    @property
    def device(self) -> str:
        return self._context.name

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.enqueue(inputs, outputs, None)

    def enqueue(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int | None) -> None:
        context, plan = self._context, self._plan
        values = np.empty((len(plan.guards), 1), np.int64)
        # A driver reads pageable memory, as the table of sizes is, before its call returns.
        tensors = *inputs[: len(self._artifact.plan.inputs)], *outputs
        must_wait = stream is None or values.size or any(isinstance(x, np.ndarray) for x in tensors)
        with self._turn(stream):
            try:
                results = self._results(inputs, outputs)
                self._follow(inputs, results, lambda *what: context.replay(self._graph(*what)))
                if not has_finished(plan, inputs):
                    return
                for output, address in zip(outputs, results, strict=True):
                    if not isinstance(output, DeviceTensor):
                        context.download(output, address)
                    elif output.address != address:
                        context.copy(output.address, address, output.nbytes)
                for value, guard in zip(values, plan.guards, strict=True):
                    context.download(value, self._loaded.arena.address(guard.offset))
            finally:
                if must_wait:  # the arrays must outlive the work that is queued on them
                    context.synchronize()
        for value, guard in zip(values, plan.guards, strict=True):
            raise_fault(guard, int(value[0]))

    def _results(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[int, ...]:
        """Where the kernels write."""
        read = [x for x in inputs if isinstance(x, DeviceTensor)]
        return tuple(
            x.address if _is_usable(x) and not any(map(x.overlaps, read)) else own.handle
            for x, own in zip(outputs, self._outputs, strict=True)
        )

    def _follow(
        self,
        inputs: Sequence[Any],
        results: tuple[int, ...],
        launch: Callable[[Addresses, Launches], None],
    ) -> None:
        """Only counts and conditions come back from the device, and only sizes go to it."""
        context, sent = self._context, self._sent
        # The flow changes its table while uploads of it are still queued.
        sent[:] = [inputs[-1].copy()] if self._plan.flow else []
        given = zip([*inputs[:-1], *sent] if sent else inputs, self._inputs, strict=True)
        addresses = tuple(self._placed(value, own) for value, own in given)

        def launch_with_sizes(steps: Launches) -> None:
            if sent and not np.array_equal(sent[-1], inputs[-1]):
                if len(sent) == MOST_QUEUED_TABLES:
                    context.synchronize()
                    sent.clear()
                sent.append(inputs[-1].copy())
                context.upload(addresses[-1], sent[-1])
            launch((addresses, results), steps)

        def read(place: Place) -> int:
            value = np.empty(1, np.int64)
            context.download(value, self._loaded.address(place, addresses, results))
            context.synchronize()
            return int(value[0])

        self._follower(inputs, launch_with_sizes, read)

    def timed_launches(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Timed:
        """The outputs stay on the GPU."""
        timed: Timed = []

        def launch(addresses: Addresses, steps: Launches) -> None:
            enqueue = functools.partial(self._loaded.enqueue, *addresses)
            jobs = [functools.partial(enqueue, slice(at, at + 1)) for at in range(*steps)]
            timed.extend(enumerate(self._context.seconds_of_each(jobs), steps.first))

        with self._turn():
            self._follow(inputs, tuple(x.handle for x in self._outputs), launch)
        return timed

    def from_device(self, value: Any, spec: TensorSpec, role: str, stream: int | None) -> Any:
        if not isinstance(context := self._context, StreamContext):
            return None
        with self._running:  # the producer touches our stream, which may be capturing
            queue = context.stream if stream is None else stream
            return borrow(value, spec, role, context.memories, queue)

    def _placed(self, value: Any, own: Owned) -> int:
        if _is_usable(value):
            return value.address
        if isinstance(value, DeviceTensor):
            self._context.copy(own.handle, value.address, value.nbytes)
        else:
            self._context.upload(own.handle, value)
        return own.handle

    def _graph(self, addresses: Addresses, steps: Launches) -> Any:
        self._graphs[addresses] = graphs = self._graphs.pop(addresses, {})
        if len(self._graphs) > GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        if steps not in graphs:
            graphs[steps] = self._context.capture(
                lambda: self._loaded.enqueue(*addresses, slice(*steps))
            )
        return graphs[steps]


def _is_usable(tensor: Any) -> bool:
    """An empty one may have no address."""
    is_on_device = isinstance(tensor, DeviceTensor)
    return is_on_device and tensor.nbytes > 0 and not tensor.address % ARGUMENT_ALIGNMENT
