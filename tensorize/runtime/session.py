"""A model's memory and state, for one run at a time. The C runtime plans them for every device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorize.runtime.cpu import CpuExecutor
from tensorize.runtime.executor import Executor, Lent, Timed
from tensorize.runtime.layout import Layout, fixed
from tensorize.runtime.native import _native
from tensorize.runtime.program import Program
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.integers import SIZE_TYPE
from tensorize.support.memory import aligned_bytes


class Session:
    handle: object
    executor: Executor
    # What the runtime calls with each new layout, where the memory is not its own.
    place: Callable[..., None] | None = None

    @property
    def table(self) -> np.ndarray:
        """It must not outlive the session."""
        return np.frombuffer(_native.table(self.handle), SIZE_TYPE)

    def run(self, inputs: list[Any], outputs: list[Any], lent: Lent, is_timed: bool) -> Timed:
        raise NotImplementedError


class CpuSession(Session):
    executor: CpuExecutor

    def __init__(self, executor: CpuExecutor) -> None:
        self.executor, self.handle = executor, executor.new_session()

    def run(self, inputs: list[Any], outputs: list[Any], lent: Lent, is_timed: bool) -> Timed:
        return self.executor.launch(self.handle, inputs, outputs, lent, is_timed)


class HostedSession(Session):
    """For an executor in Python, which is given a fixed plan for each layout."""

    def __init__(self, program: Program, executor: Executor, is_fork: bool) -> None:
        self.executor, self.handle = executor, _native.hosted_session(program.handle)
        self._program, self.plan, self._is_fresh = program, program.plan, is_fork

    def place(self, *layout: Any) -> None:
        varies = self._program.plan.variation
        if varies or self._is_fresh:
            plan = fixed(self._program, Layout(*layout)) if varies else self.plan
            self.executor = self.executor.replanned(plan, self._is_fresh)
            self.plan, self._is_fresh = plan, False

    def run(self, inputs: list[Any], outputs: list[Any], lent: Lent, is_timed: bool) -> Timed:
        executor, plan, made = self.executor, self.plan, outputs
        if self._program.plan.variation:
            if not executor.takes_smaller:
                inputs, made = _padded(plan.inputs, inputs), _padded(plan.outputs, outputs)
            inputs = [*inputs, self.table[: plan.inputs[-1].shape[0]]]
        if is_timed:
            return executor.timed_launches(inputs, made)
        if lent.stream is None:
            executor.run(inputs, made)
        else:
            executor.enqueue(inputs, made, lent.stream)
        for whole, array in zip(made, outputs, strict=True) if made is not outputs else ():
            array.reshape(-1)[:] = whole[: array.size]
        return []


def _padded(specs: Sequence[TensorSpec], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """As long as the plan's, for an executor that copies whole tensors."""
    wholes = [aligned_bytes(x.nbytes).view(x.dtype) for x in specs[: len(arrays)]]
    for whole, array in zip(wholes, arrays, strict=True):
        whole[: array.size] = array.reshape(-1)
    return wholes
