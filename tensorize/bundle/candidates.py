"""Choose the configurations to measure, with no measurement to guide the choice on the way."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence

from tensorize.kernels.kernel import Config
from tensorize.search.records.record import Record, spell
from tensorize.search.task import Task

# Tries at each distance, before going further from the best configuration.
TRIES = 400
# An estimate is on the shortlist if it is within this factor of the best.
SHORTLISTED = 1.25


def choose_candidates(
    estimates: Mapping[Task, Sequence[Record]], count: int, seed: int
) -> dict[Task, list[Config]]:
    """Configurations that were never measured. The tasks with more work get more of them."""
    rng = random.Random(seed)
    chosen: dict[Task, list[Config]] = {task: [] for task in estimates}
    sources = {task: _candidates(task, records, rng) for task, records in estimates.items()}

    def priority(task: Task) -> tuple[bool, float]:
        """Every task tries its other main loop before any gets more."""
        lacks_a_loop = not chosen[task] and any(map(task.is_new, task.space.starts[:1]))
        return lacks_a_loop, math.sqrt(task.macs * task.uses) / (len(chosen[task]) + 1)

    while sources and sum(map(len, chosen.values())) < count:
        task = max(sources, key=priority)
        if (config := next(sources[task], None)) is None:
            del sources[task]
        else:
            chosen[task].append(config)
    return chosen


def _candidates(task: Task, estimates: Sequence[Record], rng: random.Random) -> Iterator[Config]:
    """The shortlist of `tune --runner estimate`, best first, and then the best one's neighbours."""
    limit = SHORTLISTED * min([1.0, *(record.ratio for record in estimates)])
    ranked = sorted((x for x in estimates if x.ratio <= limit), key=lambda record: record.ratio)
    # One that did not build for its estimate would not build for the bundle.
    given = {spell(record.config) for record in estimates if record.failure}
    best = task.ranking[0].config if task.best_ratio < 1 else task.default
    sources = [itertools.chain((record.config for record in ranked), _outwards(task, best, rng))]
    # Until something has been measured, nothing says which main loop deserves the trials.
    if starts := task.space.starts:
        neighbours = () if task.best_ratio < 1 else _outwards(task, starts[0], rng)
        sources.insert(0, itertools.chain(starts, neighbours))
    for config in itertools.chain.from_iterable(itertools.zip_longest(*sources)):
        if config and task.is_new(config) and spell(config) not in given:
            given.add(spell(config))
            yield config


def _outwards(task: Task, best: Config, rng: random.Random) -> Iterator[Config]:
    """Those one step of a knob from `best`, then two steps, and so on."""
    # The knobs of another main loop lead nowhere.
    knobs, seen = {x: values for x, values in task.space.knobs.items() if x in best}, set()
    most_steps = sum(len(values) - 1 for values in knobs.values())
    for steps, _ in itertools.product(range(1, 2 * most_steps + 1), range(TRIES)):
        moved = task.in_full(best)
        for name in rng.choices(list(knobs), k=steps):
            values = knobs[name]
            at = values.index(moved[name]) + rng.choice((-1, 1))
            moved[name] = values[min(max(at, 0), len(values) - 1)]
        if (walked := spell(moved)) in seen:
            continue
        config = task.space.normalise(moved)
        if config is not None and spell(config) not in seen and task.is_new(config):
            seen.add(spell(config))
            yield config
        seen.add(walked)
