"""Time the search's finalists inside the whole model, which has the last word.

A kernel that is timed alone finds its input in its own core's cache, and leaves its output to
no one. In a model it may gain less than that promises, or slow down the next kernel.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorize import executors
from tensorize.measure.inputs import made_up_inputs
from tensorize.runtime.artifact import Artifact
from tensorize.search.timing import FEWEST_ROUNDS, cautious_times, in_turns, poisoned_outputs


def time_models(paths: Sequence[Path], threads: int | None, seconds: float) -> np.ndarray:
    """Seconds by artifact, round and step. This runs in a child process."""
    deadline = time.monotonic() + seconds
    artifacts = [Artifact.load(path) for path in paths]
    sides = [executors.start(artifact, threads) for artifact in artifacts]
    plan = artifacts[0].plan
    inputs, outputs = list(made_up_inputs(plan.inputs).values()), poisoned_outputs(plan)

    def turn(side: Any) -> list[float]:
        side.time_steps(inputs, outputs)  # leaves the caches as a model that runs alone finds them
        return side.time_steps(inputs, outputs)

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
    for key in filter(None, set(changed)):
        own = [at for at, other in enumerate(changed) if other == key]
        after = [at + 1 for at in own if at + 1 < len(changed) and changed[at + 1] is None]
        ours, theirs = cautious_times(tuned[:, own].sum(axis=1), default[:, own].sum(axis=1))
        lost = float(np.median((tuned - default)[:, after].sum(axis=1)))
        times[key] = (ours + max(0.0, lost)) / len(own), theirs / len(own)
    return times
