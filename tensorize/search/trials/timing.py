"""Check a candidate kernel and time it in turns with the default. This runs in a child process."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorize import executors
from tensorize.measure.inputs import made_up_inputs
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.executor import Executor
from tensorize.runtime.gpu.context import DriverError
from tensorize.search.trials.expected import Expected
from tensorize.search.trials.isolation import Failure, off_the_clock
from tensorize.support import host
from tensorize.support.errors import MissingToolError
from tensorize.support.integers import round_up
from tensorize.support.memory import aligned_bytes

TURN_SECONDS, MOST_LAUNCHES = 0.002, 64
FEWEST_ROUNDS, FEWEST_ROUNDS_OF_PROOF = 5, 10
# A candidate that takes this many times the default's time needs no closer look.
HOPELESS = 1.3
# A launch this long does not notice what the caches held when it began.
LONG_SECONDS = 0.05
USUAL_CACHE_BYTES = 32 << 20
# A coarse clock may read no time at all.
TICK = 1e-9


def poisoned_outputs(plan: Plan) -> list[np.ndarray]:
    """NaN or -1 throughout, so that an element left unwritten shows."""
    blocks = [aligned_bytes(spec.nbytes) for spec in plan.outputs]
    for block in blocks:
        block.fill(0xFF)
    return [x.view(s.dtype).reshape(s.shape) for x, s in zip(blocks, plan.outputs, strict=True)]


def started(artifact: Artifact, threads: int | None) -> Executor:
    """A driver may take a minute to start, and more to build source. That is no kernel's fault."""
    with off_the_clock():
        return executors.start(artifact, threads)


def started_default(default: Artifact, threads: int | None) -> Executor:
    """If the driver refuses even this, as a busy GPU does, no candidate is to blame."""
    try:
        return started(default, threads)
    except DriverError as error:
        raise MissingToolError(str(error)) from None


def describe(
    paths: Sequence[Path], threads: int | None, features: Sequence[str]
) -> tuple[str, int]:
    """What runs the first artifact here, and on how many threads. Its chip has `features`."""
    artifact = Artifact.load(paths[0])
    target = artifact.plan.target
    # A processor may run some of another's code, but its times would not be that one's.
    if artifact.plan.executor == "cpu" and (lacking := host.lacking(features)):
        raise _absent(target, f" (its processor lacks {', '.join(sorted(lacking))})")
    executor = started_default(artifact, threads)
    if executor.evidence != "hardware":
        raise _absent(target)
    return executor.device, executor.threads


def _absent(target: str, lacking: str = "") -> MissingToolError:
    otherwise = "" if lacking else f" `tensorize bundle pack --target {target}` packs candidates."
    return MissingToolError(
        f"Tuning times kernels on their chip, and this machine has no {target}{lacking}. Tune on "
        "a machine that has one, reach one with --runner rpc://HOST:PORT/KEY, or rank candidates "
        f"here with --runner estimate.{otherwise} `compile` needs no chip, and no tuning."
    )


def check(candidate: Artifact, expected: Expected, threads: int | None) -> Failure | None:
    outputs = poisoned_outputs(candidate.plan)
    started(candidate, threads).run(expected.inputs, outputs)
    fault = expected.fault(outputs[0])
    return Failure(f"its output is wrong ({fault})") if fault else None


def race(
    default: Artifact,
    candidate: Artifact,
    threads: int | None,
    model_bytes: int,
    seconds: float,
    proof: bool,
) -> tuple[float, float]:
    """The candidate's time and the default's.

    `model_bytes` of other weights are read between two uses of this kernel's.
    """
    inputs = list(made_up_inputs(default.plan.inputs).values())
    outputs = poisoned_outputs(default.plan)
    baseline = started(default, threads)
    baseline.run(inputs, outputs)
    one_launch = max(TICK, sum(baseline.time_steps(inputs, outputs)))
    # The first launch of a turn brings the activations into the cache, and is not counted.
    warm_ups = int(one_launch < LONG_SECONDS)
    launches = warm_ups + int(np.clip(TURN_SECONDS / one_launch, 1, MOST_LAUNCHES))
    cold_bytes = min(model_bytes, 2 * (host.cache_bytes() or USUAL_CACHE_BYTES))
    rotating = [rotated(x, launches, cold_bytes // 2) for x in (default, candidate)]
    sides = [started(artifact, threads) for artifact in rotating]
    unread = cold_bytes - sum(artifact.weights.size for artifact in rotating)
    other_weights = np.ones(max(0, unread) // 8 if default.weights.size else 0, np.int64)

    def turn(side: Executor) -> float:
        by_launch = np.reshape(side.time_steps(inputs, outputs), (launches, -1)).sum(axis=1)
        return float(np.median(by_launch[warm_ups:]))

    times: list[list[float]] = []
    deadline = time.monotonic() + seconds
    fewest = FEWEST_ROUNDS_OF_PROOF if proof else FEWEST_ROUNDS
    while len(times) < fewest or time.monotonic() < deadline:
        other_weights[::8].sum()  # one read of each cache line
        times.append(in_turns(sides, turn, first=len(times)))
        best_default, best_candidate = np.min(times, axis=0)
        if len(times) >= 3 and best_candidate > HOPELESS * best_default:
            break
    theirs, ours = np.transpose(times)
    return cautious_times(ours, theirs, proof)


def in_turns(sides: Sequence[Any], turn: Callable[[Any], Any], first: int) -> list[Any]:
    """One turn for each side. Changing `first` each round cancels any gain from going first."""
    results = {
        at % len(sides): turn(sides[at % len(sides)]) for at in range(first, first + len(sides))
    }
    return [results[at] for at in range(len(sides))]


def cautious_times(candidate: np.ndarray, default: np.ndarray, proof: bool) -> tuple[float, float]:
    """From times by round: a gain counts only as far as both quiet and typical rounds show it.

    With `proof`, it counts only as far as a sign test at two standard deviations bears it out.
    """
    candidate, default = np.maximum(candidate, TICK), np.maximum(default, TICK)
    quiet_default, ratios = float(np.quantile(default, 0.25)), np.sort(candidate / default)
    ratio = max(np.quantile(candidate, 0.25) / quiet_default, np.median(ratios))
    if proof:
        count = len(ratios)
        ratio = max(ratio, min(1.0, ratios[min(count - 1, math.ceil(count / 2 + count**0.5))]))
    return float(ratio * quiet_default), quiet_default


def rotated(artifact: Artifact, launches: int, most_bytes: int) -> Artifact:
    """The same steps several times over, each time on the next copy of the weights."""
    stride = round_up(artifact.weights.size)
    copies = int(np.clip(most_bytes // max(stride, 1), 1, launches))
    weights = aligned_bytes(copies * stride)
    weights.reshape(copies, stride)[:, : artifact.weights.size] = artifact.weights
    steps = tuple(
        step._replace(
            arguments=tuple(
                x._replace(at=x.at + launch % copies * stride) if x.region == "weights" else x
                for x in step.arguments
            )
        )
        for launch in range(launches)
        for step in artifact.plan.steps
    )
    return Artifact(replace(artifact.plan, steps=steps), weights, artifact.files)
