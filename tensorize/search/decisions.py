"""Time the options that the passes offer, inside the whole model.

One variant of the model tries an option for many decisions at once, provided that they concern
different nodes. Each is judged by the kernels of its own nodes, and by the one that follows them.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorize.graph.choices import OPTION, Choice
from tensorize.runtime.artifact import Artifact
from tensorize.search.trials.isolation import Failure
from tensorize.search.trials.timing import cautious_times
from tensorize.search.trials.whole_model import WholeModel, times_of
from tensorize.search.trials.workshop import Workshop

# A decision with less of the model's time is left to the estimate.
LEAST_SHARE = 0.005
MOST_VARIANTS, PROFILE_SECONDS, TIMING_SECONDS = 5, 0.3, 1.5


class Option(NamedTuple):
    choice: Choice
    name: str


def try_options(
    model: WholeModel, workshop: Workshop, is_new: Callable[[Option], bool], deadline: float
) -> list[tuple[Option, tuple[float, float] | str]] | Failure:
    """Each that there was time for, with one use's time and the default's, or why it failed."""
    offered = model.program_with({}).graph.choices.offered.values()
    options = list(filter(is_new, (Option(x, name) for x in offered for name in x.options[1:])))
    if not options:
        return []
    paths = model.build(workshop, [{}], deadline)
    profile = paths if isinstance(paths, Failure) else times_of(workshop, paths, PROFILE_SECONDS)
    if isinstance(profile, Failure):
        return profile
    sources, seconds = _sources(paths[0]), np.median(profile[0], axis=0)  # type: ignore[index]
    shares = {x: seconds[_steps(x, sources, sources)].sum() / seconds.sum() for x in offered}
    options = [x for x in options if shares[x.choice] >= LEAST_SHARE]
    groups = _apart(sorted(options, key=lambda x: -shares[x.choice]))[:MOST_VARIANTS]
    return _race(model, workshop, groups, deadline) if groups else []


def _apart(options: Sequence[Option]) -> list[list[Option]]:
    """Each goes to the first group in which no other has any of its nodes."""
    groups: list[list[Option]] = []
    for option in options:
        own = set(option.choice.sources)
        free = (x for x in groups if all(own.isdisjoint(y.choice.sources) for y in x))
        if (group := next(free, None)) is None:
            groups.append(group := [])
        group.append(option)
    return groups


def _race(
    model: WholeModel, workshop: Workshop, groups: Sequence[list[Option]], deadline: float
) -> list[tuple[Option, tuple[float, float] | str]] | Failure:
    variants = [{x.choice.key: {OPTION: x.name} for x in group} for group in groups]
    paths = model.build(workshop, [{}, *variants], deadline - 2 * TIMING_SECONDS)
    if isinstance(paths, Failure):
        return paths
    if isinstance(agreeing := model.agreeing(workshop, paths), Failure):
        return agreeing
    times = times_of(workshop, paths, min(TIMING_SECONDS * len(paths), deadline - time.monotonic()))
    if isinstance(times, Failure):
        return times
    usual = _sources(paths[0])

    def outcomes(number: int) -> Iterator[tuple[Option, tuple[float, float] | str]]:
        own = _sources(paths[number])
        for option in groups[number - 1]:
            ours = times[number][:, _steps(option.choice, own, usual)].sum(axis=1)
            theirs = times[0][:, _steps(option.choice, usual, own)].sum(axis=1)
            pair = cautious_times(ours / option.choice.uses, theirs / option.choice.uses, True)
            yield option, pair if agreeing[number] else "the model's outputs changed"

    return [x for number in range(1, len(paths)) for x in outcomes(number)]


def _sources(path: Path) -> list[str]:
    return [step.source for step in Artifact.load(path).plan.steps]


def _steps(choice: Choice, sources: Sequence[str], others: Sequence[str]) -> list[int]:
    """Those of its nodes, those after them that the `others` lack, and the next."""
    own, common, steps, is_open = set(choice.sources), set(others), [], False
    for at, source in enumerate(sources):
        if is_open or source in own:
            steps.append(at)
            is_open = source in own or source not in common
    return steps
