"""What runs a launch plan: the processor, a GPU, or an emulator."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from tensorize.runtime.artifact import Plan
from tensorize.runtime.flow import STOP_WORDS
from tensorize.runtime.steps import Guard
from tensorize.sizes.tensors import TensorSpec
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.support.integers import NO_FAULT

Evidence = Literal["hardware", "emulated"]
Timed = list[tuple[int, float]]
# In place of the length of a table, where that varies.
UNKNOWN_LIMIT = -1


class Lent(NamedTuple):
    """What a caller gives one run to work with, in place of the executor's own."""

    threads: int | None = None
    # The addresses of an OpenMP's `GOMP_parallel` and `omp_get_thread_num`.
    team: tuple[int, int] | None = None
    stream: int | None = None


NOTHING_LENT = Lent()


class Executor(Protocol):
    """Every question that an executor is asked. One that inherits from this gets the defaults.

    It runs plans of fixed sizes. Started on another, it has room for the least sizes.
    """

    evidence: Evidence
    threads: int = 1
    # How often each instruction ran in the last run, where that is counted.
    executed: dict[str, int] | None = None
    # Likewise the requests to a GPU's global memory, their bytes and their sectors.
    memory: dict[str, int] | None = None
    # Makes the run in a given thread fail, from another thread.
    stop: Callable[[int], None] | None = None
    # Whether the arrays may be smaller than the plan's.
    takes_smaller: bool = False

    @property
    def device(self) -> str:
        """The name of what does the work."""
        return host.processor()

    def run(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Fill the outputs. A tensor is a checked, contiguous array, or from `from_device`.

        With a flow, the last input is the table of sizes, which the run changes.
        """

    def enqueue(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        """As `run`, but on the caller's stream if it has such, and then it may not have ended."""
        self.run(inputs, outputs)

    def timed_launches(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> Timed:
        """Run once, and give the number of each step that was launched, with its seconds."""
        raise TensorizeError("An emulator's times mean nothing. Time the model on its chip.")

    def time_steps(self, inputs: Sequence[Any], outputs: Sequence[np.ndarray]) -> list[float]:
        """The seconds of each step of a plan that has no flow."""
        return [seconds for _, seconds in self.timed_launches(inputs, outputs)]

    def from_device(self, value: Any, spec: TensorSpec, role: str, stream: int | None) -> Any:
        """For a DLPack tensor that is not in host memory; None if it takes none."""
        return None

    def replanned(self, plan: Plan, is_fresh: bool = False) -> "Executor":
        """One for the same steps at other places, with the same weights.

        It takes over the state, or if it is fresh has one of its own.
        """
        raise TypeError(f"The C runtime plans a {type(self).__name__}'s memory.")


def seconds_by_step(timed: Timed, steps: int) -> np.ndarray:
    """Of all its launches together."""
    numbers, seconds = np.reshape(timed, (-1, 2)).T
    return np.bincount(numbers.astype(int), seconds, steps)


def has_finished(plan: Plan, inputs: Sequence[np.ndarray]) -> bool:
    """Otherwise the table of sizes says why not, and the guards may never have been set."""
    return not (plan.flow and inputs[-1][-STOP_WORDS])


def raise_faults(plan: Plan, arena: np.ndarray) -> None:
    for guard in plan.guards:
        raise_fault(guard, int(arena[guard.offset : guard.offset + 8].view(np.int64)[0]))


def raise_fault(guard: Guard, value: int) -> None:
    if value != NO_FAULT:
        raise TensorizeError(fault_message(guard, value))


def fault_message(guard: Guard, value: int | None = None, spelling: str = "") -> str:
    """`spelling` stands for the value, where that is filled in later."""
    names = " and ".join(f"'{name}'" for name in guard.inputs)
    where = f"the input {names}" if names else "the model's constants"
    if guard.limit is None:
        return f"{guard.source} divides an integer by zero. Correct {where}."
    if value is None:
        found = "an index outside the ends"
    else:  # A negative index may have been wrapped once already, so its value would mislead.
        found = f"the index {spelling or value}, past the end"
        found = found if value >= 0 else "an index before the start"
    if guard.limit == UNKNOWN_LIMIT:
        return f"{guard.source} was given {found} of its table. Correct {where}."
    return (
        f"{guard.source} was given {found} of its table of {guard.limit} entries. "
        f"Correct {where}, so that each index is from 0 to {guard.limit - 1}."
    )
