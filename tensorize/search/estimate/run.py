"""`tune --runner estimate`: rank configurations by their compiled code, and run none of them."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorize.compiler.program import Program
from tensorize.kernels.kernel import Config, Kernel
from tensorize.search.estimate.costs import Compiled, compiled_figures, cost
from tensorize.search.estimate.shortlist import shortlist
from tensorize.search.extract import extract
from tensorize.search.records.database import Database, default_path
from tensorize.search.records.record import ESTIMATED, Record, standing, winners
from tensorize.search.result import Job, TunedKernel, Tuning
from tensorize.search.session import USUAL_SECONDS, USUAL_TRIALS
from tensorize.search.task import Task
from tensorize.search.trials.isolation import Failure, isolated
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.targets.target import Target

# What a record names as its device.
DEVICE = "estimate"
# A GPU's compiler takes long to start, so it gets several kernels at once.
BATCH, BUILD_LIMIT_SECONDS = 7, 240.0


@dataclass(frozen=True)
class EstimatedKernel(TunedKernel):
    # Of the best estimate, over the default's.
    relative_cost: float


@dataclass(frozen=True)
class Estimates(Tuning):
    kernels: tuple[EstimatedKernel, ...]

    def __str__(self) -> str:
        if not self.kernels:
            return super().__str__()
        rows = [
            f"{x.relative_cost:>13.2f}  {x.uses:>4}  {x.trials:>6}  {x.source}"
            for x in sorted(self.kernels, key=lambda x: x.relative_cost)
        ]
        return "\n".join(
            [
                "relative cost  uses  trials  kernel",
                *rows,
                "",
                "Nothing ran: costs are estimated from the compiled code. The default's is 1.",
                f"Trials: {self.trials} in {self.seconds:.0f} s, {self.failed} failed, "
                f"{self.reused} reused. Evidence: {self.evidence}. Records are in {self.db}.",
            ]
        )


def compile_all(target: Target, kernel: Kernel, configs: Sequence[Config]) -> list[Compiled]:
    functions = {f"trial_{at}": target.generate(kernel, x).function for at, x in enumerate(configs)}
    built = target.build(functions, [], True)
    return [compiled_figures(kernel, built, symbol) for symbol in functions]


def run_estimate(
    job: Job, programs: Sequence[Program], folder: Path, say: Callable[[str], None]
) -> Tuning:
    return _Run(job, programs, say).run()


class _Run:
    def __init__(self, job: Job, programs: Sequence[Program], say: Callable[[str], None]) -> None:
        self.job, self.say, self.target = job, say, programs[0].target
        self.kernels: dict[Task, Any] = {
            task: forms[0].program.kernels[0] for task, forms in extract(programs).items()
        }
        unbounded = job.trials is None and job.seconds is None
        most = USUAL_TRIALS * len(self.kernels) if unbounded else job.trials
        self.most_trials = math.inf if most is None else most
        self.deadline = job.started + (USUAL_SECONDS if unbounded else job.seconds or math.inf)
        for task in self.kernels:
            # Only a measurement may choose an instruction that the user did not ask for.
            task.space = task.space.without_requests().on_threads(job.threads)
        self.threads = max((task.space.threads for task in self.kernels), default=0)
        self.default_costs: dict[Task, float] = {}
        self.trials: Counter[Task] = Counter()
        self.failed = 0
        # Of one kernel in the last batch. Until that is known, a short --time gets small batches.
        self.build_seconds = 3.0

    def run(self) -> Estimates:
        # A run that lacks its compiler should leave no new file.
        path = default_path() if self.job.db is None else Path(self.job.db).expanduser()
        for task in self.kernels if path.exists() else ():
            for record in standing(self.database.records(self.target.chip.identity, task.key)):
                is_ours = record.conditions == (ESTIMATED, DEVICE, self.threads)
                if is_ours and task.applies(record.config):
                    task.remember(record)
        reused = sum(len(task.records) for task in self.kernels)
        self._search()
        return Estimates(
            trials=self.trials.total(),
            reused=reused,
            failed=self.failed,
            evidence=ESTIMATED,
            target=self.target.chip.name,
            db=str(self.database.path),
            threads=self.threads,
            seconds=time.monotonic() - self.job.started,
            kernels=tuple(map(self._row, self.kernels)),
        )

    @functools.cached_property
    def database(self) -> Database:
        return Database(self.job.db, write=True)

    def _search(self) -> None:
        sources = {task: shortlist(task, self.job.seed) for task in self.kernels}
        while sources and self.trials.total() < self.most_trials and self._seconds_left() > 0:
            batches: list[tuple[Task, list[Config]]] = []
            while sources and len(batches) < host.cores() and (size := self._batch_size(batches)):
                planned = Counter(task for task, configs in batches for _ in configs)
                task = max(
                    sources,
                    key=lambda x: math.sqrt(x.macs * x.uses) / (1 + len(x.records) + planned[x]),
                )
                if configs := list(itertools.islice(sources[task], size)):
                    batches.append((task, configs))
                else:
                    del sources[task]
            self._try(batches)

    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _batch_size(self, planned: Sequence[tuple[Task, list[Config]]]) -> int:
        if self._seconds_left() <= 0:
            return 0
        wanted = self.most_trials - self.trials.total() - sum(len(x) for _, x in planned)
        share, affordable = self.most_trials / len(self.kernels), self._seconds_left() / 2
        return int(min(wanted, max(1, min(BATCH, share, affordable / self.build_seconds))))

    def _try(self, batches: Sequence[tuple[Task, list[Config]]]) -> None:
        """A batch that fails is tried again one by one, so that only the culprit is blamed."""
        if not batches or self._seconds_left() <= 0:
            return
        lists = [x if task in self.default_costs else [task.default, *x] for task, x in batches]
        jobs = [
            functools.partial(compile_all, self.target, self.kernels[task], configs)
            for (task, _), configs in zip(batches, lists, strict=True)
        ]
        started = time.monotonic()
        results = isolated(jobs, min(BUILD_LIMIT_SECONDS, self._seconds_left()))
        self.build_seconds = (time.monotonic() - started) / max(map(len, lists))
        for (task, _), configs, result in zip(batches, lists, results, strict=True):
            if not isinstance(result, Failure):
                self._store(task, configs, result)
            elif result.timed_out and self._seconds_left() <= 0:
                continue
            elif len(configs) > 1:
                if task not in self.default_costs:
                    self._try([(task, [])])
                for config in (x for x in configs if x != task.default):
                    self._try([(task, [config])])
            elif configs == [task.default]:
                raise TensorizeError(
                    f"Cannot tune {task.name}, whose default kernel does not build: "
                    f"{result.message}"
                )
            else:
                self.failed += 1
                self.say(f"A candidate for {task.name} failed: {result.message}")
                self._store(task, configs, [result])

    def _store(
        self, task: Task, configs: Sequence[Config], outcomes: Sequence[Compiled | Failure]
    ) -> None:
        records = []
        for config, outcome in zip(configs, outcomes, strict=True):
            if isinstance(outcome, Failure):
                records.append(self._record(task, config, None, outcome.message))
            elif config == task.default:
                self.default_costs[task] = cost(task.space, config, outcome)
            else:
                ratio = cost(task.space, config, outcome) / self.default_costs[task]
                records.append(self._record(task, config, ratio, None))
        self.database.add(records)
        self.trials[task] += len(records)
        total = "" if self.most_trials == math.inf else f" of {self.most_trials}"
        self.say(
            f"Trial {self.trials.total()}{total}: {task.name} has an estimated "
            f"{task.best_ratio:.2f} of its default's cost, {self.failed} failed"
        )

    def _record(self, task: Task, config: Config, ratio: float | None, why: str | None) -> Record:
        record = Record(
            key=task.key,
            chip=self.target.chip.identity,
            device=DEVICE,
            threads=self.threads,
            evidence=ESTIMATED,
            config=config,
            default_config=task.default,
            # No time is known, so these hold only the ratio.
            seconds=ratio and round(ratio, 4),
            default_seconds=ratio and 1.0,
            failure=why,
            features=task.features(config),
        )
        task.remember(record)
        return record

    def _row(self, task: Task) -> EstimatedKernel:
        # From the database, where measurements have the last word.
        stored = winners(self.database.records(self.target.chip.identity, task.key))
        config = next((record.config for record in stored if task.applies(record.config)), None)
        counts = task.uses, self.trials[task]
        return EstimatedKernel(task.name, task.key, *counts, None, None, config, task.best_ratio)
