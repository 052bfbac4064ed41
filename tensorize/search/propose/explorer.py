"""Choose what to measure next."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

from tensorize.kernels.kernel import Config
from tensorize.search.propose.cost_model import CostModel
from tensorize.search.propose.evolution import PARENTS, evolve
from tensorize.search.propose.nearest import best_of_each, nearest
from tensorize.search.propose.traces import Traces
from tensorize.search.records.record import Record, spell
from tensorize.search.task import Task

# So many of the nearest shapes' best, and of a space's own starts, are tried on trust.
NEAREST, STARTS = 3, 4
# What a candidate's score loses for each measured one that differs from it in so many knobs.
CROWDING = {1: 0.012, 2: 0.004}
# The most configurations to look through for a new one, when evolution finds none.
LONGEST_SCAN = 100_000


class Explorer:
    """One cost model serves all tasks, so what one teaches guides the first trials of the next.

    `others` are the records that the tasks do not hold: of other shapes, devices or threads.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        seed: int,
        others: Sequence[Record] = (),
        device: str = "",
        threads: int = 0,
    ) -> None:
        self._traces = {task.key: Traces(task) for task in tasks}
        self._tasks, self._threads, self._rng = tasks, threads, random.Random(seed)
        self._model = CostModel(tasks, others, device, threads, self._rng.getrandbits(30))
        self._winners = best_of_each(others)
        self._knobs_to_turn: dict[Task, list[str]] = {task: [] for task in tasks}

    def propose(self, task: Task, count: int) -> list[Config]:
        """New configurations; fewer than `count` only if the space has no more."""
        self._model.forget_corrections()
        found: dict[str, Config] = {}
        borrowed, starts = self._borrowed(task), task.space.starts
        seeds = itertools.chain(*itertools.zip_longest(borrowed[:NEAREST], starts[:STARTS]))
        bred = self._bred(task, [*borrowed[: PARENTS // 4], *starts[: PARENTS // 4]], found)
        turned, drawn = self._turned(task), _any(task, self._rng)
        # Half of the trials follow the model, and half find out what it cannot know.
        turns = [[seeds, bred], [bred, seeds], [bred, seeds], [turned, bred]]
        for trial in range(len(task.records), len(task.records) + count):
            for config in itertools.chain(*turns[trial % len(turns)], turned, drawn):
                if config is not None and task.is_new(config) and spell(config) not in found:
                    found[spell(config)] = config
                    break
        return list(found.values())

    def _borrowed(self, task: Task) -> list[Config]:
        ours = [x.finalists[0] for x in self._tasks if x is not task and x.finalists]
        records = nearest(task.key, self._threads, [*ours, *self._winners])
        fitted = (task.fitted(record.config) for record in records[:PARENTS])
        return _distinct(x for x in fitted if x is not None and x != task.default)

    def _bred(self, task: Task, seeds: list[Config], found: dict[str, Config]) -> Iterator[Config]:
        """The model's favourites, but not many of a kind: it cannot tell those apart."""
        if not self._model.has_learnt(task):
            return
        measured = [task.default, *(record.config for record in task.ranking)]
        parents = _distinct([*measured[: PARENTS // 2], *seeds])
        bred = evolve(self._traces[task.key], parents, self._model, self._rng)
        pool = _distinct(x for x in bred if task.is_new(x))
        scores, counted = self._model.scores(task, pool), 0
        settings = [set(task.in_full(x).items()) for x in pool]
        while pool:
            tried = [*measured[1:], *found.values()]
            for other in (set(task.in_full(x).items()) for x in tried[counted:]):
                scores -= [CROWDING.get(len(x - other), 0.0) for x in settings]
            counted, best = len(tried), int(scores.argmax())
            if scores[best] == -math.inf:
                return
            scores[best] = -math.inf
            yield pool[best]

    def _turned(self, task: Task) -> Iterator[Config]:
        """The best so far with one knob changed: each in turn, to the value that looks best.

        The next knob may change with it, since a tile's height limits its width.
        """
        best = task.in_full(task.ranking[0].config if task.best_ratio < 1 else task.default)
        knobs, waiting = task.space.knobs, self._knobs_to_turn[task]
        for _ in range(2 * len(knobs)):
            if not waiting:
                waiting += self._rng.sample(list(knobs), len(knobs))
            name = waiting.pop()
            pair = list(knobs)[list(knobs).index(name) :][:2]
            rows = list(itertools.product(*(knobs[x] for x in pair)))
            self._rng.shuffle(rows)
            changed = (task.fitted(best | dict(zip(pair, row, strict=True))) for row in rows)
            new = (x for x in changed if x is not None and task.is_new(x))
            if options := [x for x in new if task.in_full(x)[name] != best[name]]:
                yield options[int(self._model.scores(task, options).argmax())]


def _distinct(configs: Iterable[Config]) -> list[Config]:
    return list({spell(config): config for config in configs}.values())


def _any(task: Task, rng: random.Random) -> Iterator[Config | None]:
    knobs = task.space.knobs
    rows: Iterable[Sequence[int | str]]
    if math.prod(map(len, knobs.values())) <= LONGEST_SCAN:
        rows = itertools.product(*(rng.sample(values, len(values)) for values in knobs.values()))
    else:
        rows = ([rng.choice(values) for values in knobs.values()] for _ in range(LONGEST_SCAN))
    for row in rows:
        yield task.space.normalise(dict(zip(knobs, row, strict=True)))
