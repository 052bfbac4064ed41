"""One distinct contraction of a model, and what is known of its configurations."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorize.kernels.kernel import Config, Space
from tensorize.search.records.record import MARGIN, Record, spell, winners

# So many of a task's best are measured a second time, and then inside the model.
FINALISTS = 3
# The share of its time that a task is expected to gain: at least, and before it is first timed.
LEAST_HOPE, FIRST_HOPE = 0.1, 0.5


@dataclass(eq=False)
class Task:
    key: str
    space: Space
    # Multiply-accumulates of one launch, padding included, and launches in one run of the model.
    macs: int
    uses: int = 1
    # What the user calls its first use.
    name: str = ""
    instruction: str = ""
    # By `spell`: the last record of each configuration, on this device with these threads.
    records: dict[str, Record] = field(default_factory=dict)

    @functools.cached_property
    def default(self) -> Config:
        return self.space.normalise(self.space.default) or self.space.default

    def in_full(self, config: Config) -> dict[str, int | str]:
        """With every knob. One that a configuration leaves out has the first of its values."""
        return {**{name: values[0] for name, values in self.space.knobs.items()}, **config}

    def fitted(self, config: Config) -> Config | None:
        """This space's nearest to a configuration, which may be another's."""
        full = self.in_full({**self.default, **config})
        return self._normalised({name: full[name] for name in self.space.knobs})

    def _normalised(self, config: Config) -> Config | None:
        try:
            return self.space.normalise(config)
        except (KeyError, TypeError, ValueError):
            return None

    def features(self, config: Config) -> tuple[float, ...]:
        """To three digits, which keeps records short."""
        return tuple(float(f"{x:.3g}") for x in self.space.features(config))

    def remember(self, record: Record) -> None:
        self.records[spell(record.config)] = record

    def is_new(self, config: Config) -> bool:
        return config != self.default and spell(config) not in self.records

    def applies(self, config: Config) -> bool:
        """Whether a stored configuration, maybe of another release, is one of this space's."""
        return self._normalised(config) == config

    @property
    def ranking(self) -> list[Record]:
        """The configurations that ran, fastest first."""
        ran = (record for record in self.records.values() if record.failure is None)
        return sorted(ran, key=lambda record: record.ratio)

    @property
    def best_ratio(self) -> float:
        return min([1.0, *(record.ratio for record in self.records.values())])

    @property
    def finalists(self) -> list[Record]:
        """The first is what `compile` would use now."""
        return winners(self.records.values())[:FINALISTS]

    @property
    def ratio_in_use(self) -> float:
        return next((record.ratio for record in self.finalists), 1.0)

    def is_finalist(self, ratio: float) -> bool:
        ahead = sum(record.ratio <= ratio for record in self.finalists)
        return ratio < 1 - MARGIN and ahead < FINALISTS

    @property
    def default_seconds(self) -> float | None:
        times = sorted(r.default_seconds for r in self.records.values() if r.default_seconds)
        return times[len(times) // 2] if times else None


def most_promising(choices: Sequence[Task], everyone: Sequence[Task]) -> Task:
    """The task with the most of the model's time to gain, for each trial that it has had.

    A task can hope to reach the best rate that any task has shown on its instruction.
    """
    rates = {t: t.default_seconds * t.best_ratio / t.macs for t in everyone if t.default_seconds}
    usual_rate = statistics.median(rates.values() or [1.0])

    def priority(task: Task) -> float:
        hope = FIRST_HOPE
        if task in rates:
            best = min(x for other, x in rates.items() if other.instruction == task.instruction)
            # Where the default has been beaten, there is usually more to find.
            hope = LEAST_HOPE + max(1 - best / rates[task], 1 - task.best_ratio)
        seconds = rates.get(task, usual_rate) * task.macs * task.uses
        return seconds * hope / (2 + len(task.records))

    return max(choices, key=priority)
