"""Time the search's finalists inside the whole model, which has the last word.

A kernel that is timed alone finds its input in its own core's cache, and leaves its output to
no one. In a model it may gain less than that promises, or slow down the next kernel.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tensorize import executors
from tensorize.compiler.program import Program
from tensorize.kernels.kernel import Config, Kernel
from tensorize.kernels.key import Signature
from tensorize.measure.inputs import made_up_inputs
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import seconds_by_step
from tensorize.runtime.model import artifact_of, launch_of
from tensorize.search.extract import key_of_kernel, weight_bytes
from tensorize.search.task import FINALISTS, Task
from tensorize.search.trials.isolation import Failure
from tensorize.search.trials.timing import FEWEST_ROUNDS, cautious_times, in_turns
from tensorize.search.trials.workshop import Measurement, Workshop, save_build
from tensorize.support import host

TIMING_SECONDS, LONGEST_TIMING_SECONDS, LIMIT_SECONDS = 5.0, 60.0, 3600.0
# What a kernel without a contraction takes to build, as a share of what one with takes.
PLAIN_BUILD = 0.25


class ModelCheck:
    def __init__(
        self, programs: Sequence[Program], tasks: Mapping[str, Task], workshop: Workshop
    ) -> None:
        self._tasks, self._workshop = tasks, workshop
        # A program of one kernel has been timed as it runs already.
        self._keys = {x: list(map(key_of_kernel, x.kernels)) for x in programs if x.kernels[1:]}
        self._builds = {program: _size_in_builds(program) for program in self._keys}

    def due(self) -> list[Program]:
        return [program for program in self._keys if self._unchecked(program)]

    def seconds_needed(self, most: float) -> float:
        """For as many finalists as `most` seconds allow; 0 if they allow none."""
        due = self.due()
        build = sum(map(self._builds.__getitem__, due))
        build *= statistics.median(self._workshop.build_seconds)
        costs = [
            -(-(1 + finalists) // host.cores()) * build + TIMING_SECONDS * len(due)
            for finalists in range(1, FINALISTS + 1)
        ]
        return max((cost for cost in costs if cost <= most), default=0.0)

    def run(
        self, program: Program, deadline: float, until_deadline: bool
    ) -> list[tuple[Task, Config, tuple[float, float]]] | Failure:
        """Each finalist that there is time for, with its time and the default's."""
        finalists = {task.key: task.finalists for task in self._unchecked(program)}
        # The first variant is the default, the second has each task's best, and so on.
        variants: list[dict[str, list[Config]]] = [{}] + [
            {key: [x[rank].config] for key, x in finalists.items() if rank < len(x)}
            for rank in range(max(map(len, finalists.values()), default=0))
        ]
        room = psutil.virtual_memory().available // (2 * weight_bytes(program) + 1)
        if room < 2:
            return Failure("two copies of it do not fit in memory")
        paths = self._build(program, variants[:room], deadline)
        if isinstance(paths, Failure):
            return paths
        most = LONGEST_TIMING_SECONDS if until_deadline else TIMING_SECONDS
        seconds = min(most, deadline - time.monotonic())
        timing = Measurement(time_models, paths, [self._workshop.threads, seconds], LIMIT_SECONDS)
        (times,) = self._workshop.measure([timing])
        if isinstance(times, Failure):
            return times
        results, times = [], np.asarray(times)
        for configs, tuned in zip(variants[1:], times[1:], strict=False):
            changed = [key if key in configs else None for key in self._keys[program]]
            for key, pair in times_by_key(tuned, times[0], changed).items():
                results.append((self._tasks[key], configs[key][0], pair))
        return results

    def _build(
        self, program: Program, variants: Sequence[Mapping[str, list[Config]]], deadline: float
    ) -> list[Path] | Failure:
        """The first two variants, and as many more as there is time for."""
        paths = [self._workshop.folder / f"model-{at}.tzm" for at in range(len(variants))]
        pairs = zip(variants, paths, strict=True)
        jobs = [functools.partial(save_build, program, *pair) for pair in pairs]
        for first in range(0, len(jobs), host.cores()):
            start, built = time.monotonic(), first + host.cores()
            failures = self._workshop.in_children(jobs[first:built], LIMIT_SECONDS)
            if failure := next(filter(None, failures), None):
                return failure
            now = time.monotonic()
            if built > 1 and now + (now - start) + TIMING_SECONDS / 2 > deadline:
                return paths[:built]
        return paths

    def _unchecked(self, program: Program) -> list[Task]:
        """The tasks that have a finalist which was only ever timed alone."""
        keys = filter(None, dict.fromkeys(self._keys[program]))
        tasks = (self._tasks[key] for key in keys if key in self._tasks)
        return [task for task in tasks if not all(record.in_model for record in task.finalists)]


def _size_in_builds(program: Program) -> float:
    distinct = {Signature(x): x for x in program.kernels if isinstance(x, Kernel)}
    return sum(1 if kernel.mappings else PLAIN_BUILD for kernel in distinct.values())


def time_models(paths: Sequence[Path], threads: int | None, seconds: float) -> np.ndarray:
    """Seconds by artifact, round and step. This runs in a child process."""
    deadline = time.monotonic() + seconds
    models = [executors.model_of(Artifact.load(path), threads) for path in paths]
    inputs, count = made_up_inputs(models[0].inputs), len(artifact_of(models[0]).plan.steps)
    sides = [launch_of(model, inputs) for model in models]

    def turn(side: Any) -> list[float]:
        side.timed()  # leaves the caches as a model that runs alone finds them
        return seconds_by_step(side.timed(), count).tolist()

    rounds: list[list[list[float]]] = []
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < deadline:
        rounds.append(in_turns(sides, turn, first=len(rounds)))
    return np.transpose(rounds, (1, 0, 2))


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
