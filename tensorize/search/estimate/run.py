"""`tune --runner estimate`: rank configurations by their compiled code, and run none of them."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tensorize.compiler.program import Program
from tensorize.kernels.kernel import Config, Kernel
from tensorize.search.estimate.costs import Compiled, compiled_figures, cost
from tensorize.search.estimate.shortlist import shortlist
from tensorize.search.extract import extract
from tensorize.search.job import Job
from tensorize.search.logbook import Logbook
from tensorize.search.records.record import ESTIMATED
from tensorize.search.result import EstimatedKernel, Estimates
from tensorize.search.task import Task
from tensorize.search.trials.isolation import Failure, isolated
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.targets.target import Target

# What a record names as its device.
DEVICE = "estimate"
# A GPU's compiler takes long to start, so it gets several kernels at once.
BATCH, BUILD_LIMIT_SECONDS = 7, 240.0


def compile_all(target: Target, kernel: Kernel, configs: Sequence[Config]) -> list[Compiled]:
    functions = {f"trial_{at}": target.generate(kernel, x).function for at, x in enumerate(configs)}
    built = target.build(functions, [], True)
    return [compiled_figures(kernel, built, symbol) for symbol in functions]


class Estimation:
    def __init__(self, job: Job, programs: Sequence[Program], say: Callable[[str], None]) -> None:
        self.job, self.say, self.target = job, say, programs[0].target
        self.kernels: dict[Task, Any] = {
            task: forms[0].program.kernels[0] for task, forms in extract(programs).items()
        }
        self.most_trials, seconds = job.budget(len(self.kernels))
        self.deadline = job.started + seconds
        self.logbook = Logbook(job, self.target.chip, ESTIMATED, say)
        self.default_costs: dict[Task, float] = {}
        # Of one kernel in the last batch. Until that is known, a short --time gets small batches.
        self.build_seconds = 3.0

    def run(self) -> Estimates:
        for task in self.kernels:
            task.space = task.space.on_threads(self.job.threads)
        threads = max((task.space.threads for task in self.kernels), default=0)
        self.logbook.start(self.kernels, DEVICE, threads)
        self._search()
        return Estimates(**self.logbook.totals(), kernels=tuple(map(self._row, self.kernels)))

    def _search(self) -> None:
        sources = {task: shortlist(task, self.job.seed) for task in self.kernels}
        while sources and self._trials_left() > 0 and self._seconds_left() > 0:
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

    def _trials_left(self) -> float:
        return self.most_trials - self.logbook.trials.total()

    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _batch_size(self, planned: Sequence[tuple[Task, list[Config]]]) -> int:
        if self._seconds_left() <= 0:
            return 0
        wanted = self._trials_left() - sum(len(x) for _, x in planned)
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
                self.logbook.add_trial(task, configs[0], result.message)
                self._report_progress(task)

    def _store(self, task: Task, configs: Sequence[Config], results: Sequence[Compiled]) -> None:
        for config, compiled in zip(configs, results, strict=True):
            cycles = cost(task.space, config, compiled)
            if config == task.default:
                self.default_costs[task] = cycles
            else:  # no time is known, so the record holds only the ratio
                ratio = round(cycles / self.default_costs[task], 4)
                self.logbook.add_trial(task, config, (ratio, 1.0))
        self._report_progress(task)

    def _report_progress(self, task: Task) -> None:
        total = "" if self.most_trials == math.inf else f" of {self.most_trials}"
        self.say(
            f"Trial {self.logbook.trials.total()}{total}: {task.name} has an estimated "
            f"{task.best_ratio:.2f} of its default's cost, {self.logbook.failed} failed"
        )

    def _row(self, task: Task) -> EstimatedKernel:
        best = self.logbook.in_use(task)
        counts, config = (task.uses, self.logbook.trials[task]), best.config if best else None
        return EstimatedKernel(task.name, task.key, *counts, None, None, config, task.best_ratio)
