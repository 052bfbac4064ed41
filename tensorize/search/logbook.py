"""What one run recalls from the database and adds to it, whether it measures or estimates."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from tensorize.graph.choices import OPTION, Choice
from tensorize.kernels.kernel import Config
from tensorize.rules.chip import Chip
from tensorize.search.job import Job
from tensorize.search.records.database import Database, path_of
from tensorize.search.records.record import Record, standing, winners
from tensorize.search.task import Task

# A configuration's time and the default's, or why it failed.
Outcome = tuple[float, float] | str


class Logbook:
    def __init__(self, job: Job, chip: Chip, evidence: str, say: Callable[[str], None]) -> None:
        self._job, self._chip, self._evidence, self._say = job, chip, evidence, say
        self.device, self.threads = "", 0
        self.trials: Counter[Task] = Counter()
        self.failed = self.reused = 0

    @functools.cached_property
    def database(self) -> Database:
        """Opened on first use, so that a run which cannot start creates no file."""
        return Database(self._job.db, write=True)

    def start(self, tasks: Iterable[Task], device: str, threads: int) -> None:
        """Give each task what earlier runs learnt of it under the same conditions."""
        self.device, self.threads = device, threads
        for task in tasks:
            for record in standing(self._stored(task.key)):
                if self.is_comparable(record) and task.applies(record.config):
                    task.remember(record)
            self.reused += len(task.records)

    def is_comparable(self, record: Record) -> bool:
        ours = self._evidence, self.device, self.threads
        return record.chip == self._chip.identity and record.conditions == ours

    def record(
        self, task: Task, config: Config, outcome: Outcome, in_model: bool = False
    ) -> Record:
        """The task remembers it. The caller stores it."""
        features = task.features(config)
        record = self._record(task.key, config, task.default, outcome, in_model, features)
        task.remember(record)
        return record

    def option_record(self, choice: Choice, name: str, outcome: Outcome) -> Record:
        return self._record(choice.key, {OPTION: name}, {OPTION: choice.options[0]}, outcome, True)

    def _record(
        self,
        key: str,
        config: Config,
        default: Config,
        outcome: Outcome,
        in_model: bool,
        features: tuple[float, ...] = (),
    ) -> Record:
        return Record(
            key=key,
            chip=self._chip.identity,
            evidence=self._evidence,
            device=self.device,
            threads=self.threads,
            config=config,
            default_config=default,
            seconds=None if isinstance(outcome, str) else float(outcome[0]),
            default_seconds=None if isinstance(outcome, str) else float(outcome[1]),
            failure=outcome if isinstance(outcome, str) else None,
            features=features,
            in_model=in_model,
        )

    def add_trial(self, task: Task, config: Config, outcome: Outcome) -> Record:
        self.database.add([record := self.record(task, config, outcome)])
        self.trials[task] += 1
        if isinstance(outcome, str):
            self.failed += 1
            self._say(f"A candidate for {task.name} failed: {outcome}")
        return record

    def in_use(self, task: Task) -> Record | None:
        """What `compile` will build. Other runs, thread counts and evidence have their say."""
        return next((x for x in winners(self._stored(task.key)) if task.applies(x.config)), None)

    def option_in_use(self, choice: Choice) -> Record | None:
        won = winners(self._stored(choice.key))
        return next((x for x in won if x.config.get(OPTION) in choice.options), None)

    def has_tried(self, choice: Choice, name: str) -> bool:
        tried = (x.config for x in self._stored(choice.key) if self.is_comparable(x))
        return {OPTION: name} in tried

    def retract(self, keys: Iterable[str], ratio: float) -> None:
        """Supersede all that wins for the keys, by what the whole model has shown."""
        won = [x for key in keys for x in winners(self._stored(key))]
        times = ((x, x.default_seconds or 0) for x in won)
        self.database.add(
            [
                self._record(
                    x.key, x.config, x.default_config or {}, (t * ratio, t), True, x.features
                )
                for x, t in times
            ]
        )

    def totals(self) -> dict[str, Any]:
        """The fields of `Tuning` that are not about single kernels."""
        return {
            "trials": self.trials.total(),
            "reused": self.reused,
            "failed": self.failed,
            "evidence": self._evidence,
            "target": self._chip.name,
            "db": str(self.database.path),
            "threads": self.threads,
            "seconds": time.monotonic() - self._job.started,
        }

    def _stored(self, key: str) -> list[Record]:
        exists = path_of(self._job.db).exists()
        return self.database.records(self._chip.identity, key) if exists else []
