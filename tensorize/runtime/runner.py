"""Run a started model on checked tensors, from any number of threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorize.runtime.artifact import Plan
from tensorize.runtime.cpu import CpuExecutor
from tensorize.runtime.executor import NOTHING_LENT, Executor, Lent, Timed
from tensorize.runtime.native._native import conclude, output_shapes, prepare, reserve
from tensorize.runtime.program import Program
from tensorize.runtime.session import CpuSession, HostedSession, Session
from tensorize.sizes import Symbol

Shapes = list[tuple[int, ...]]
# Gives the outputs for their shapes. One that is late is flat, and has room to spare.
Maker = Callable[[Shapes], list[Any]]


class Trace(NamedTuple):
    """What a timed run fills in."""

    times: Timed
    # As the run leaves them.
    sizes: dict[Symbol, int]


class Runner:
    def __init__(self, plan: Plan, executor: Executor, original: Runner | None = None) -> None:
        """A fork has an `original`."""
        self._executor = executor
        self._first: Session
        self._program: Program
        if isinstance(executor, CpuExecutor):
            self._program, self._first = executor.program, CpuSession(executor)
        else:
            self._program = original._program if original else Program(plan)
            self._first = HostedSession(self._program, executor, is_fork=bool(original))
        self.late = [at for at, x in enumerate(plan.outputs) if self._program.is_late(x)]
        # Runs that share a state or a device take turns. Others each take a session that is idle.
        takes_turns = self._program.has_state or isinstance(self._first, HostedSession)
        self._turn, self._idle = threading.Lock() if takes_turns else None, [self._first]

    @property
    def executor(self) -> Executor:
        return self._first.executor

    def fork(self, expected: Mapping[str, int]) -> Runner:
        other = Runner(self._program.plan, self._executor, self)
        if isinstance(other._first, CpuSession):
            sizes = tuple(expected.get(x.name, 0) for x in self._program.symbols)
            reserve(other._first.handle, None, sizes)
        return other

    def run(
        self,
        inputs: list[Any],
        make: Maker,
        lent: Lent = NOTHING_LENT,
        may_repeat: bool = True,
        trace: Trace | None = None,
    ) -> tuple[list[Any], Shapes] | None:
        """The outputs and their shapes; or None, if it needed more room and may not repeat."""
        if self._turn:
            with self._turn:
                return self._run(self._first, inputs, make, lent, may_repeat, trace)
        try:
            session = self._idle.pop()
        except IndexError:
            assert isinstance(self._executor, CpuExecutor)
            session = CpuSession(self._executor)
        try:
            return self._run(session, inputs, make, lent, may_repeat, trace)
        finally:
            self._idle.append(session)

    def _run(
        self,
        session: Session,
        inputs: list[Any],
        make: Maker,
        lent: Lent,
        may_repeat: bool,
        trace: Trace | None,
    ) -> tuple[list[Any], Shapes] | None:
        handle, place = session.handle, session.place
        shapes = prepare(handle, place, [x.shape for x in inputs])
        while True:
            times = session.run(inputs, outputs := make(shapes), lent, trace is not None)
            if (larger := conclude(handle, place)) is None:
                break
            if not may_repeat:
                return None
            shapes = larger
        if trace is not None:
            trace.times.extend(times)
            trace.sizes.update(zip(self._program.symbols, session.table.tolist(), strict=False))
        return outputs, output_shapes(handle) if self.late else shapes
