"""One tuning run: share out the budget, search, and check the finalists in the model."""

from __future__ import annotations

import functools
import math
import signal
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from tensorize.compiler.program import Program
from tensorize.kernels.kernel import Config
from tensorize.search.extract import extract
from tensorize.search.propose.explorer import Explorer
from tensorize.search.records.database import Database
from tensorize.search.records.record import HARDWARE, Record, standing, winners
from tensorize.search.records.shipped import shipped_records
from tensorize.search.result import Job, Trial, TunedKernel, Tuning
from tensorize.search.task import Task, most_promising
from tensorize.search.trials.isolation import Failure
from tensorize.search.trials.model_check import ModelCheck
from tensorize.search.trials.runner import Builder, OutOfTime, Runner, workshop_for
from tensorize.support import host

BATCH = 4
# With no budget given: so many trials for each task, within so many seconds.
USUAL_TRIALS, USUAL_SECONDS = 32, 300.0
# The check in the model gets at most this share of --time, and may run over by this share.
CHECK_SHARE, OVERRUN = 0.4, 0.06


class Session:
    def __init__(
        self, job: Job, programs: Sequence[Program], folder: Path, say: Callable[[str], None]
    ) -> None:
        self.job, self.say = job, say
        self.chip = programs[0].target.chip
        forms = extract(programs)
        self.tasks = {task.key: task for task in forms}
        unbounded = job.trials is None and job.seconds is None
        self.most_trials = USUAL_TRIALS * len(forms) if unbounded else job.trials
        self.seconds = USUAL_SECONDS if unbounded else job.seconds or math.inf
        self.deadline = job.started + self.seconds
        self.workshop = workshop_for(job, forms, folder)
        self.model_check = ModelCheck(programs, self.tasks, self.workshop)
        self.trials: Counter[str] = Counter()
        self.history: list[Trial] = []
        self.failed = self.reused = 0
        self.device, self.threads = "", 0

    @functools.cached_property
    def database(self) -> Database:
        """Opened on first use, so that a run which cannot start creates no file."""
        return Database(self.job.db, write=True)

    def run(self) -> Tuning:
        if self.tasks:
            self.device, self.threads = self.workshop.device(max(self.tasks.values(), key=_macs))
            self._recall()
            with suppress(OutOfTime):
                self._search()
            self.workshop.deadline = self.deadline + OVERRUN * self.seconds
            with suppress(OutOfTime):
                self._check_in_models()
        return self._result()

    def _recall(self) -> None:
        for task in self.tasks.values():
            task.space = task.space.on_threads(self.threads)
            for record in standing(self.database.records(self.chip.identity, task.key)):
                if self._is_ours(record) and task.applies(record.config):
                    task.remember(record)
            self.reused += len(task.records)

    def _is_ours(self, record: Record) -> bool:
        ours = self.chip.identity, (HARDWARE, self.device, self.threads)
        return record.key in self.tasks and (record.chip, record.conditions) == ours

    def _explorer(self) -> Explorer:
        others = [record for record in self.database.records() if not self._is_ours(record)]
        others += shipped_records()
        return Explorer(list(self.tasks.values()), self.job.seed, others, self.device, self.threads)

    def _search(self) -> None:
        if not self._next_batch_size():
            return
        with _ending_by(self.workshop.deadline):  # a large database takes long to learn from
            explorer = self._explorer()
        builder = Builder(self.workshop, explorer.traces)
        runner, unfinished = Runner(builder), list(self.tasks.values())
        started = time.monotonic()
        while unfinished and (count := self._next_batch_size()):
            task = most_promising(unfinished, list(self.tasks.values()))
            configs = explorer.propose(task, count)
            if len(configs) < count:
                unfinished.remove(task)
            if not configs:
                continue
            modules = [explorer.traces[task.key].schedule_of(config).mod for config in configs]
            builds = builder.build([ms.builder.BuilderInput(x, None) for x in modules])
            for config, build in zip(configs, builds, strict=True):
                result = build
                if not build.error_msg:
                    inputs = [ms.runner.RunnerInput(build.artifact_path, "", [])]
                    result = runner.run(inputs)[0].result()
                outcome = Failure(str(result.error_msg)) if result.error_msg else result.run_secs
                self._note(task, self._record(task, config, outcome))
                if isinstance(outcome, Failure):
                    self.failed += 1
                    self.say(f"A candidate for {task.name} failed: {outcome.message}")
                self._report_progress(started)

    def _note(self, task: Task, record: Record) -> None:
        self.database.add([record])
        self.trials[task.key] += 1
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
        wanted = size if self.most_trials is None else self.most_trials - self.trials.total()
        return min(size, wanted) if left > 0 else 0

    def _record(self, task: Task, config: Config, outcome: Any, in_model: bool = False) -> Record:
        failed = isinstance(outcome, Failure)
        record = Record(
            key=task.key,
            chip=self.chip.identity,
            device=self.device,
            threads=self.threads,
            config=config,
            default_config=task.default,
            seconds=None if failed else float(outcome[0]),
            default_seconds=None if failed else float(outcome[1]),
            failure=outcome.message if failed else None,
            features=task.features(config),
            in_model=in_model,
        )
        task.remember(record)
        return record

    def _seconds_to_check(self) -> float:
        left = self.deadline + OVERRUN * self.seconds - time.monotonic()
        return self.model_check.seconds_needed(min(CHECK_SHARE * self.seconds, left))

    def _check_in_models(self) -> None:
        programs = self.model_check.due() if self._seconds_to_check() else []
        # What is left of --time goes into a steadier measurement.
        has_time = self.job.seconds is not None and self.trials.total() != self.most_trials
        for done, program in enumerate(programs):
            self.say("Timing the best kernels inside the model")
            now = time.monotonic()
            deadline = now + (self.deadline - now) / (len(programs) - done)
            results = self.model_check.run(program, deadline, has_time)
            if isinstance(results, Failure):
                self.say(f"warning: the whole model could not be timed: {results.message}")
            else:
                self.database.add([self._record(*result, in_model=True) for result in results])

    def _report_progress(self, search_started: float) -> None:
        done, now = self.trials.total(), time.monotonic()
        left = self.deadline - now
        if self.most_trials is not None:
            left = min(left, (now - search_started) / done * (self.most_trials - done))
        self.say(
            f"Trial {done}{f' of {self.most_trials}' if self.most_trials else ''}: "
            f"{self.history[-1].overall:.2f}x the default's speed, "
            f"{self.failed} failed, about {max(left, 0):.0f} s left"
        )

    def _result(self) -> Tuning:
        def row(task: Task) -> TunedKernel:
            # From the database, where other runs and other thread counts have their say.
            stored = winners(self.database.records(self.chip.identity, task.key))
            best = next((record for record in stored if task.applies(record.config)), None)
            before = best.default_seconds if best else task.default_seconds
            after = best.seconds if best else before
            times = (None if x is None else x * 1e3 for x in (before, after))
            config = best.config if best else None
            return TunedKernel(
                task.name,
                task.key,
                task.uses,
                self.trials[task.key],
                next(times),
                next(times),
                config,
            )

        return Tuning(
            trials=self.trials.total(),
            reused=self.reused,
            failed=self.failed,
            evidence=HARDWARE,
            target=self.chip.name,
            db=str(self.database.path),
            threads=self.threads,
            seconds=time.monotonic() - self.job.started,
            kernels=tuple(map(row, self.tasks.values())),
            history=tuple(self.history),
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


def _macs(task: Task) -> int:
    return task.macs * task.uses
