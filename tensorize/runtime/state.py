"""Memory that outlives a run, for executors in Python. A buffer that grows keeps its bytes."""

from collections.abc import Iterator

import numpy as np

from tensorize.runtime.artifact import Plan
from tensorize.support.memory import aligned_bytes


def moves(old: Plan, new: Plan) -> Iterator[tuple[int, int, int]]:
    """For two plans of the same steps: each buffer's old start, new start, and bytes to keep."""
    for before, after in dict.fromkeys(zip(old.places, new.places, strict=True)):
        if before.region == "state":
            yield before.at, after.at, min(before.nbytes, after.nbytes)


def new_state(plan: Plan) -> np.ndarray:
    return aligned_bytes(plan.state_bytes)


def carried_over(state: np.ndarray, old: Plan, new: Plan) -> np.ndarray:
    made = new_state(new)
    for source, to, nbytes in moves(old, new):
        made[to : to + nbytes] = state[source : source + nbytes]
    return made
