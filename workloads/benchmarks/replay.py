"""Replay searches on measured spaces: the trials that each needs to come within 3% of the best."""

import argparse
import random
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tensorize.kernels.kernel import Config, Knobs, Space
from tensorize.search.propose.explorer import Explorer
from tensorize.search.records.record import Record, spell
from tensorize.search.records.shipped import shipped_records
from tensorize.search.session import BATCH
from tensorize.search.task import Task
from tensorize.support.errors import TensorizeError
from tensorize.workarounds.stock_intrinsics import hide_stock_intrinsics
from tensorize.workloads.benchmarks import driver, spaces

NEAR, SEEDS = 1.03, 20


class MeasuredSpace(Space):
    """The part of a space that has times. A value off its grid stands for the nearest on it."""

    def __init__(self, whole: Any, timed: Sequence[tuple[Config, float]]) -> None:
        self.whole, self._timed = whole, [config for config, _ in timed]
        self.ratios = {spell(whole.normalise(config)): ratio for config, ratio in timed}

    @cached_property
    def knobs(self) -> Knobs:
        return {x: tuple(sorted({config[x] for config in self._timed})) for x in self._timed[0]}

    @property
    def default(self) -> Config:
        return self.whole.default

    @cached_property
    def starts(self) -> list[Config]:
        return list(filter(None, map(self.normalise, self.whole.starts)))

    def features(self, config: Config) -> list[float]:
        return self.whole.features(config)

    def normalise(self, config: Config) -> Config | None:
        def nearest(value: Any, values: Sequence[Any]) -> Any:
            if isinstance(value, str):
                return value if value in values else values[0]
            return min(values, key=lambda x: abs(x - value))

        exact = self.whole.normalise(config)
        if exact is None or spell(exact) not in self.ratios:
            moved = {x: nearest(config.get(x, v[0]), v) for x, v in self.knobs.items()}
            exact = self.whole.normalise(moved)
        return exact if exact and spell(exact) in self.ratios else None


def _guided(
    key: str, space: Any, seed: int, known: Sequence[Record], device: str
) -> Iterator[float]:
    task = Task(key, space, macs=1)
    explorer = Explorer([task], seed, known, device, threads=1)
    while batch := explorer.propose(task, BATCH):
        for config in batch:
            times: Any = {"seconds": space.ratios[spell(config)], "default_seconds": 1.0}
            task.remember(Record(key=key, chip=device, device=device, config=config, **times))
            yield times["seconds"]


def _random(space: MeasuredSpace, seed: int) -> list[float]:
    others = [ratio for name, ratio in space.ratios.items() if name != spell(space.default)]
    return random.Random(seed).sample(others, len(others))


def _replay(measured: Mapping[str, Any], device: str, target: str) -> dict[str, Any]:
    task, known = spaces.task_of(measured["name"], target)[0], shipped_records()
    if task.key != measured["key"] or any(record.key == task.key for record in known):
        raise TensorizeError(
            f"{measured['name']} was measured on another instruction than {target} has, or the "
            "package carries records for it. Give the --target on which it was measured."
        )
    space = MeasuredSpace(task.space, spaces.read(measured))
    enough = NEAR * min(space.ratios.values())

    def needed(ratios: Iterable[float]) -> int:
        """Both searches have the default for nothing."""
        return 0 if enough >= 1 else next(n for n, x in enumerate(ratios, 1) if x <= enough)

    seeds = range(SEEDS)
    trials = {
        "random": [needed(_random(space, seed)) for seed in seeds],
        "guided": [needed(_guided(task.key, space, seed, known, device)) for seed in seeds],
        "guided_without_records": [needed(_guided(task.key, space, x, [], device)) for x in seeds],
    }
    means = {name: statistics.mean(counts) for name, counts in trials.items()}
    print(f"  {measured['name']:30}{means}", file=sys.stderr)
    return {
        "name": measured["name"],
        "configurations": len(space.ratios),
        "near_the_best": sum(ratio <= enough for ratio in space.ratios.values()),
        "best_speedup": NEAR / enough,
        "mean_trials": means,
        "trials_by_seed": {name: " ".join(map(str, counts)) for name, counts in trials.items()},
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    hide_stock_intrinsics()
    device, measured = spaces.read_log(arguments.log)
    return {"spaces": [_replay(space, device, arguments.target) for space in measured]}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("log", type=Path, help="what the `spaces` driver wrote")
    flags.add_argument("--target", default="host", help="the chip on which it was measured")
    driver.drive("replay", flags, measure)
