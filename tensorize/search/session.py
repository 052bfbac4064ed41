"""One tuning run: share out the budget, search, and check the finalists in the model."""

from __future__ import annotations

import math
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tensorize.compiler.program import Program
from tensorize.search.extract import extract
from tensorize.search.farm.remote import RemoteWorkshop
from tensorize.search.job import Job
from tensorize.search.logbook import Logbook
from tensorize.search.propose.explorer import Explorer
from tensorize.search.records.record import HARDWARE, Record
from tensorize.search.records.shipped import shipped_records
from tensorize.search.result import Trial, TunedKernel, Tuning
from tensorize.search.task import Task, most_promising
from tensorize.search.trials.isolation import Failure
from tensorize.search.trials.model_check import ModelCheck
from tensorize.search.trials.workshop import OutOfTime, Workshop
from tensorize.support import host

BATCH = 4
# The check in the model gets at most this share of --time, and may run over by this share.
CHECK_SHARE, OVERRUN = 0.4, 0.06


class Session:
    def __init__(
        self, job: Job, programs: Sequence[Program], folder: Path, say: Callable[[str], None]
    ) -> None:
        self.job, self.say = job, say
        forms = extract(programs)
        self.tasks = {task.key: task for task in forms}
        self.most_trials, self.seconds = job.budget(len(forms))
        self.deadline = job.started + self.seconds
        self.workshop = (
            Workshop(forms, folder, job.threads)
            if job.runner == "local"
            else RemoteWorkshop(forms, folder, job.threads, job.runner)
        )
        self.model_check = ModelCheck(programs, self.tasks, self.workshop)
        self.logbook = Logbook(job, programs[0].target.chip, HARDWARE, say)
        self.history: list[Trial] = []

    def run(self) -> Tuning:
        if tasks := self.tasks.values():
            device, threads = self.workshop.device(max(tasks, key=lambda x: x.macs * x.uses))
            for task in tasks:
                task.space = task.space.on_threads(threads)
            self.logbook.start(tasks, device, threads)
            with suppress(OutOfTime):
                self._search()
            self.workshop.deadline = self.deadline + OVERRUN * self.seconds
            with suppress(OutOfTime):
                self._check_in_models()
        kernels = tuple(map(self._row, tasks))
        return Tuning(**self.logbook.totals(), kernels=kernels, history=tuple(self.history))

    @property
    def _trials_left(self) -> float:
        return self.most_trials - self.logbook.trials.total()

    def _explorer(self) -> Explorer:
        logbook, tasks = self.logbook, list(self.tasks.values())
        stored = logbook.database.records()
        others = [x for x in stored if not (x.key in self.tasks and logbook.is_comparable(x))]
        others += shipped_records()
        return Explorer(tasks, self.job.seed, others, logbook.device, logbook.threads)

    def _search(self) -> None:
        if not self._next_batch_size():
            return
        with _ending_by(self.workshop.deadline):  # a large database takes long to learn from
            explorer = self._explorer()
        unfinished, started = list(self.tasks.values()), time.monotonic()
        while unfinished and (count := self._next_batch_size()):
            task = most_promising(unfinished, list(self.tasks.values()))
            configs = explorer.propose(task, count)
            if len(configs) < count:
                unfinished.remove(task)
            if not configs:
                continue
            failures = self.workshop.build(task, [(config, 0) for config in configs])
            for config, failure in zip(configs, failures, strict=True):
                times = failure or self.workshop.trial(task, config)
                outcome = times.message if isinstance(times, Failure) else times
                self._note(task, self.logbook.add_trial(task, config, outcome))
                self._report_progress(started)

    def _note(self, task: Task, record: Record) -> None:
        weights = {x: (x.default_seconds or 0) * x.uses for x in self.tasks.values()}
        tuned = sum(weight * x.ratio_in_use for x, weight in weights.items())
        self.history.append(
            Trial(
                task.key,
                time.monotonic() - self.job.started,
                speedup=None if record.failure else 1 / record.ratio,
                best=1 / task.ratio_in_use,
                overall=sum(weights.values()) / tuned if tuned else 1.0,
            )
        )

    def _next_batch_size(self) -> int:
        self.workshop.deadline = self.deadline - self._seconds_to_check()
        left = self.workshop.deadline - time.monotonic()
        size = max(BATCH, min(host.cores(), 2 * BATCH))
        # Building a whole batch first would leave a short budget with nothing measured.
        size = 1 if left < 2 * size * statistics.mean(self.workshop.build_seconds) else size
        return int(min(size, self._trials_left)) if left > 0 else 0

    def _seconds_to_check(self) -> float:
        left = self.deadline + OVERRUN * self.seconds - time.monotonic()
        return self.model_check.seconds_needed(min(CHECK_SHARE * self.seconds, left))

    def _check_in_models(self) -> None:
        programs = self.model_check.due() if self._seconds_to_check() else []
        # What is left of --time goes into a steadier measurement.
        has_time = self.job.seconds is not None and self._trials_left > 0
        for done, program in enumerate(programs):
            self.say("Timing the best kernels inside the model")
            now = time.monotonic()
            deadline = now + (self.deadline - now) / (len(programs) - done)
            results = self.model_check.run(program, deadline, has_time)
            if isinstance(results, Failure):
                self.say(f"warning: the whole model could not be timed: {results.message}")
            else:
                records = [self.logbook.record(*result, in_model=True) for result in results]
                self.logbook.database.add(records)

    def _report_progress(self, search_started: float) -> None:
        done, now = self.logbook.trials.total(), time.monotonic()
        left = min(self.deadline - now, (now - search_started) / done * self._trials_left)
        total = "" if self.most_trials == math.inf else f" of {self.most_trials}"
        self.say(
            f"Trial {done}{total}: {self.history[-1].overall:.2f}x the default's speed, "
            f"{self.logbook.failed} failed, about {max(left, 0):.0f} s left"
        )

    def _row(self, task: Task) -> TunedKernel:
        best = self.logbook.in_use(task)
        before = best.default_seconds if best else task.default_seconds
        after = best.seconds if best else before
        return TunedKernel(
            task.name,
            task.key,
            task.uses,
            self.logbook.trials[task],
            default_ms=before and before * 1e3,
            tuned_ms=after and after * 1e3,
            config=best.config if best else None,
        )


@contextmanager
def _ending_by(deadline: float) -> Iterator[None]:
    def give_up(*_: Any) -> None:
        raise OutOfTime

    before = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, min(max(deadline - time.monotonic(), 1e-3), 1e6))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
