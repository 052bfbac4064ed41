"""Time work on a GPU by its own clock. Bundles carry this file."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorize.runtime.gpu.context import Context, Owned

ROUNDS = 9
# A graph repeats its work for about this long, so that the cost of starting it does not count.
GRAPH_SECONDS, MOST_REPEATS = 2e-3, 200
# It enqueues work.
Job = Callable[[], None]


def holding(context: Context, array: np.ndarray) -> Owned:
    memory = context.allocate(array.nbytes)
    context.upload(memory.handle, array)
    context.synchronize()
    return memory


def in_turns(
    context: Context, jobs: Sequence[Job], seconds: Callable[[Any], float]
) -> list[Sequence[float]]:
    """Samples of each job's time. They take turns, so that a drifting clock favours none."""

    def repeated(job: Job) -> tuple[Any, int]:
        def enqueue() -> None:
            for _ in range(count):
                job()

        single = context.capture(job)
        once = min(seconds(single) for _ in range(2))
        count = min(MOST_REPEATS, math.ceil(GRAPH_SECONDS / max(once, 1e-9)))
        return context.capture(enqueue), count

    graphs = [repeated(job) for job in jobs]
    rounds = [[seconds(x) / count for x, count in graphs] for _ in range(ROUNDS)]
    return list(zip(*rounds, strict=True))
