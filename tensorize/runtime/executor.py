"""What runs a launch plan: the processor, a GPU, or an emulator."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import numpy as np

from tensorize.runtime.artifact import Guard, Plan
from tensorize.support.errors import TensorizeError
from tensorize.support.integers import NO_FAULT

Evidence = Literal["hardware", "emulated"]
# In place of the length of a table, where that varies.
UNKNOWN_LIMIT = -1


class Executor(Protocol):
    evidence: Evidence
    threads: int
    # How often each instruction ran in the last run, where that is counted.
    executed: dict[str, int] | None

    def run(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> None:
        """Fill the outputs. Each input is a checked, contiguous NumPy array.

        An executor with a `from_device(value, spec)` method also gets what that made of a
        DLPack tensor on another device. One with a `replanned(plan)` method, which gives
        another for the same steps at other places, also takes arrays smaller than the plan's.
        One with a `stop(thread)` method can be made to fail from another thread.
        """


def raise_faults(plan: Plan, arena: np.ndarray) -> None:
    for guard in plan.guards:
        raise_fault(guard, int(arena[guard.offset : guard.offset + 8].view(np.int64)[0]))


def raise_fault(guard: Guard, value: int) -> None:
    if value != NO_FAULT:
        raise TensorizeError(fault_message(guard, value))


def fault_message(guard: Guard, value: int | None = None) -> str:
    names = " and ".join(f"'{name}'" for name in guard.inputs)
    where = f"the input {names}" if names else "the model's constants"
    if guard.limit is None:
        return f"{guard.source} divides an integer by zero. Correct {where}."
    if value is None:
        found = "an index outside the ends"
    else:  # A negative index may have been wrapped once already, so its value would mislead.
        found = f"the index {value}, past the end" if value >= 0 else "an index before the start"
    if guard.limit == UNKNOWN_LIMIT:
        return f"{guard.source} was given {found} of its table. Correct {where}."
    return (
        f"{guard.source} was given {found} of its table of {guard.limit} entries. "
        f"Correct {where}, so that each index is from 0 to {guard.limit - 1}."
    )
