"""Time the search's finalists inside the whole model, which has the last word.

A kernel that is timed alone finds its input in its own core's cache, and leaves its output to
no one. In a model it may gain less than that promises, or slow down the next kernel.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import numpy as np

from tensorize.kernels.kernel import Config
from tensorize.search.extract import key_of_kernel
from tensorize.search.task import FINALISTS, Task
from tensorize.search.trials.isolation import Failure
from tensorize.search.trials.timing import cautious_times
from tensorize.search.trials.whole_model import Variant, WholeModel, times_of
from tensorize.search.trials.workshop import Workshop

TIMING_SECONDS, LONGEST_TIMING_SECONDS = 5.0, 60.0
# For the last comparison: this, or as long as the untuned model takes for so many runs.
VERDICT_SECONDS, VERDICT_RUNS = 0.6, 100


class ModelCheck:
    def __init__(
        self, models: Sequence[WholeModel], tasks: Mapping[str, Task], workshop: Workshop
    ) -> None:
        self._tasks, self._workshop = tasks, workshop
        self._keys = {x: list(map(key_of_kernel, x.program.kernels)) for x in models}

    def due(self) -> list[WholeModel]:
        """A program of one kernel has been timed as it runs already."""
        return [x for x, keys in self._keys.items() if keys[1:] and self._unchecked(x)]

    def seconds_needed(self, most: float) -> float:
        """For as many finalists as `most` seconds allow; 0 if they allow none."""
        due = self.due()
        costs = [
            sum(x.seconds_to_build(self._workshop, 1 + finalists) + TIMING_SECONDS for x in due)
            for finalists in range(1, FINALISTS + 1)
        ]
        return max((cost for cost in costs if cost <= most), default=0.0)

    def run(
        self, model: WholeModel, deadline: float, until_deadline: bool
    ) -> list[tuple[Task, Config, tuple[float, float]]] | Failure:
        """Each finalist that there is time for, with its time and the default's."""
        finalists = {task.key: task.finalists for task in self._unchecked(model)}
        # The first variant is the default, the second has each task's best, and so on.
        variants: list[Variant] = [{}] + [
            {key: x[rank].config for key, x in finalists.items() if rank < len(x)}
            for rank in range(max(map(len, finalists.values()), default=0))
        ]
        whole = [{**model.decided, **x} for x in variants]
        paths = model.build(self._workshop, whole, deadline - TIMING_SECONDS / 2)
        if isinstance(paths, Failure):
            return paths
        most = LONGEST_TIMING_SECONDS if until_deadline else TIMING_SECONDS
        times = times_of(self._workshop, paths, min(most, deadline - time.monotonic()))
        if isinstance(times, Failure):
            return times
        results = []
        for configs, tuned in zip(variants[1:], times[1:], strict=False):
            changed = [key if key in configs else None for key in self._keys[model]]
            for key, pair in times_by_key(tuned, times[0], changed).items():
                results.append((self._tasks[key], configs[key], pair))
        return results

    def tasks_of(self, model: WholeModel) -> list[Task]:
        keys = filter(None, dict.fromkeys(self._keys[model]))
        return [self._tasks[key] for key in keys if key in self._tasks]

    def seconds_for_verdict(self, model: WholeModel) -> float:
        return model.seconds_to_build(self._workshop, 2) + self._verdict_timing(model)

    def verdict(self, model: WholeModel, tuned: Variant) -> tuple[float, float] | Failure:
        """The time of the model as `compile` will build it, and with no records at all."""
        paths = model.build(self._workshop, [{}, tuned], self._workshop.deadline)
        if isinstance(paths, Failure):
            return paths
        # Where its memory happens to lie changes a model's time, so each is loaded twice.
        paths = paths * (2 if model.room >= 4 else 1)
        times = times_of(self._workshop, paths, self._verdict_timing(model))
        if isinstance(times, Failure):
            return times
        default, ours = (sum(x.sum(axis=1) for x in times[side::2]) for side in (0, 1))
        before = float(np.median(default)) * 2 / len(times)
        return before * float(np.median(ours / default)), before

    def _verdict_timing(self, model: WholeModel) -> float:
        run = sum((x.default_seconds or 0) * x.uses for x in self.tasks_of(model))
        return max(VERDICT_SECONDS, min(VERDICT_RUNS * run, 2 * TIMING_SECONDS))

    def _unchecked(self, model: WholeModel) -> list[Task]:
        """The tasks that have a finalist which was only ever timed alone."""
        return [x for x in self.tasks_of(model) if not all(y.in_model for y in x.finalists)]


def times_by_key(
    tuned: np.ndarray, default: np.ndarray, changed: Sequence[str | None]
) -> Mapping[str, tuple[float, float]]:
    """For one launch, the tuned time and the default's, from seconds by round and step.

    `changed` has the key of each step whose configuration differs. A key is charged for any time
    that the steps right after its own have lost.
    """
    times = {}
    for key in filter(None, dict.fromkeys(changed)):
        own = [at for at, other in enumerate(changed) if other == key]
        if not default[:, own].any():  # it lies in a branch that was not taken
            continue
        after = [at + 1 for at in own if at + 1 < len(changed) and changed[at + 1] is None]
        ours, theirs = cautious_times(tuned[:, own].sum(axis=1), default[:, own].sum(axis=1), True)
        lost = float(np.median((tuned - default)[:, after].sum(axis=1)))
        times[key] = (ours + max(0.0, lost)) / len(own), theirs / len(own)
    return times
