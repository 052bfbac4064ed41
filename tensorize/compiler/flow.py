"""Cut a graph and its bodies into kernels, and write down the control flow between them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tensorize.frontend.actions import (
    Assign,
    Branch,
    Extend,
    Keep,
    Recall,
    Repeat,
    argument,
    result,
)
from tensorize.graph.ir import Control, Graph, Opaque, Stage
from tensorize.kernels.grouping import buffers_of, group, kernel_of
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.small import with_small_ones_joined
from tensorize.runtime.steps import If, Launches, Let, Loop
from tensorize.sizes import Extent
from tensorize.tir.expressions import Axis, Buffer, buffer_like, dtype_of, index, load, size_of
from tensorize.tir.storage import storage_type


@dataclass
class Schedule:
    # In the order in which they are written.
    kernels: list[Kernel | Opaque] = field(default_factory=list)
    # A flow's block, with buffers for places and a graph's checks for guards.
    block: tuple[Any, ...] = ()
    # A buffer that is the same memory as another.
    homes: dict[Buffer, Buffer] = field(default_factory=dict)
    # The buffers that outlive a run.
    state: dict[str, Buffer] = field(default_factory=dict)
    is_open_ended: bool = False

    @property
    def is_straight(self) -> bool:
        return all(isinstance(item, Launches) for item in self.block)

    def home_of(self, buffer: Buffer) -> Buffer:
        return self.home_of(self.homes[buffer]) if buffer in self.homes else buffer


def schedule_of(graph: Graph, joins_small_kernels: bool) -> Schedule:
    scheduler = _Scheduler(joins_small_kernels)
    scheduler.made.block = _joined(scheduler.items(graph))
    return scheduler.made


def _joined(items: Iterable[Any]) -> tuple[Any, ...]:
    block: list[Any] = []
    for item in items:
        if isinstance(item, Launches) and block and isinstance(block[-1], Launches):
            item = item._replace(first=block.pop().first)
        block.append(item)
    return tuple(block)


def _with_flushing(kernel: Kernel | Opaque, graph: Graph) -> Kernel | Opaque:
    """`--precision bf16` gives up the denormals of operands, but not those of a result."""
    if isinstance(kernel, Opaque) or graph.policy.precision != "bf16":
        return kernel
    has_narrow_result = storage_type("bfloat16") in map(dtype_of, graph.results)
    return replace(kernel, may_flush=not has_narrow_result)


class _Scheduler:
    def __init__(self, joins_small_kernels: bool) -> None:
        self.made, self._joins = Schedule(), joins_small_kernels

    def items(self, graph: Graph) -> Iterator[Any]:
        kept, launches = [], group(graph)
        for node in with_small_ones_joined(launches) if self._joins else launches:
            if not isinstance(node, Control):
                yield self._launched(_with_flushing(node, graph))
            elif isinstance(node.action, Keep):
                kept.append((node, self.made.state[node.action.name]))
            else:
                yield from self._control(node, graph)
        for node, home in kept:  # last, since a run that stops is started again
            yield from self._copied(node.reads[0], home, graph, node.source)

    def _launched(self, kernel: Kernel | Opaque) -> Launches:
        self.made.kernels.append(kernel)
        return Launches(len(self.made.kernels) - 1, len(self.made.kernels))

    def _control(self, node: Control, graph: Graph) -> Iterator[Any]:
        action = node.action
        if isinstance(action, Assign):
            yield Let(action.symbol, node.reads[0] if node.reads else action.value, node.source)
        elif isinstance(action, Recall | Extend):
            (buffer,) = node.writes
            if not (home := self.made.state.setdefault(action.name, buffer)).same_as(buffer):
                self.made.homes[buffer] = home
        elif isinstance(action, Branch):
            for body in node.bodies:
                self.made.homes |= {x: node.results[name] for name, x in body.outputs.items()}
            yield If(action.condition, *(_joined(self._body(node, x)) for x in node.bodies))
        elif isinstance(action, Repeat):
            self.made.is_open_ended |= action.is_open_ended
            for at in range(action.carried):
                start, home = node.arguments[argument(at)], node.results[result(at)]
                yield from self._copied(start, home, graph, node.source)
            yield Loop(action.condition, _joined(self._iteration(node, action)))
        else:
            yield action

    def _body(self, node: Control, body: Graph) -> Iterator[Any]:
        tensors = {**node.arguments, **node.results}
        self.made.homes |= {x: tensors[name] for name, x in body.inputs.items()}
        yield from self.items(body)
        yield from body.checks

    def _iteration(self, node: Control, action: Repeat) -> Iterator[Any]:
        (body,), first = node.bodies, len(self.made.kernels)
        yield from self._body(node, body)
        launched = [buffers_of(x) for x in self.made.kernels[first:]]
        is_plain = not any(isinstance(x, Control) and x.reads + x.writes for x in body.nodes)
        for at, (name, new) in enumerate(body.outputs.items()):
            home = node.results[name]
            if at >= action.carried:
                yield from self._copied(new, home, body, node.source, action.iteration.size)
            elif is_plain and _is_done_with(body.inputs.get(name), new, launched):
                self.made.homes[new] = home
            else:
                yield from self._copied(new, home, body, node.source)
        yield from (Let(x.symbol, x.value, node.source) for x in action.updates)

    def _copied(
        self, source: Buffer, home: Buffer, graph: Graph, name: str, row: Extent | None = None
    ) -> Iterator[Launches]:
        """To the start of `home`, or to a row of it."""
        if not (count := size_of(source)):
            return
        if row is None:  # the symbols of its shape may not have their new values yet
            self.made.homes[view := buffer_like(source)] = home
            home = view
        axes = () if count == 1 else (Axis.new("i", count),)
        at = axes[0].var if axes else index(0)
        stage = Stage(home, (index((row or 0) * count) + at,), axes, load(source, [at]), name)
        yield self._launched(kernel_of([stage.simplified()], graph))


def _is_done_with(old: Buffer | None, new: Buffer, launched: list[tuple[Buffer, ...]]) -> bool:
    """Whether the last kernel that reads a carried tensor comes before any that writes the next."""
    first = next((at for at, buffers in enumerate(launched) if new in set(buffers)), 0)
    return not any(old in set(buffers) for buffers in launched[first:])
