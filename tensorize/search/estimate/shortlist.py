"""Which configurations are worth compiling, by the analytic model alone."""

from __future__ import annotations

import heapq
import random
from collections.abc import Iterator

from tensorize.kernels.kernel import Config
from tensorize.search.estimate.costs import cost
from tensorize.search.records.record import spell
from tensorize.search.task import Task

# How many spellings are looked at before each configuration is given out, and before the first.
LOOKS, FIRST_LOOKS = 40, 1200
RANDOM_STARTS = 60
# Each chosen one that differs in a single knob raises a cost by this share. The model cannot tell
# such neighbours apart, so a list of them all would try one idea many times.
SAMENESS = 0.03


def shortlist(task: Task, seed: int) -> Iterator[Config]:
    """Those that have no record, roughly from the cheapest up, until the space runs out."""
    knobs, rng = task.space.knobs, random.Random(f"{seed} {task.key}")
    tried: set[str] = set()
    known: dict[str, Config] = {}
    # Both hold a cost, a random number for ties, and a spelling.
    unexplored: list[tuple[float, float, str]] = []
    waiting: list[tuple[float, float, str]] = []

    def look_at(proposal: Config) -> None:
        if (name := spell(proposal)) in tried:
            return
        tried.add(name)
        config = task.space.normalise(proposal)
        if config is not None and (name := spell(config)) not in known:
            known[name] = config
            entry = (cost(task.space, config), rng.random(), name)
            heapq.heappush(unexplored, entry)
            if task.is_new(config):
                heapq.heappush(waiting, entry)

    def explore(looks: int) -> None:
        enough = len(tried) + looks
        while unexplored and (len(tried) < enough or not waiting):
            full = task.in_full(known[heapq.heappop(unexplored)[2]])
            for knob, values in knobs.items():
                for value in values:
                    look_at({**full, knob: value})

    for start in (task.default, *task.space.starts):
        look_at(start)
    for _ in range(RANDOM_STARTS):
        look_at({knob: rng.choice(values) for knob, values in knobs.items()})
    explore(FIRST_LOOKS)
    chosen = [task.in_full(x) for x in (task.default, *(r.config for r in task.records.values()))]
    while waiting:
        _, tie, name = heapq.heappop(waiting)
        full = task.in_full(known[name])
        alike = sum(sum(full[knob] != other[knob] for knob in knobs) == 1 for other in chosen)
        entry = (cost(task.space, known[name]) * (1 + SAMENESS * alike), tie, name)
        if waiting and waiting[0] < entry:
            heapq.heappush(waiting, entry)
            continue
        chosen.append(full)
        yield known[name]
        explore(LOOKS)
