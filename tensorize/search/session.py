"""One tuning run: settle the model's decisions, search for kernels, and check the result."""

from __future__ import annotations

import math
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from tensorize.graph.choices import OPTION, PREFIX
from tensorize.kernels.kernel import Config
from tensorize.search.decisions import try_options
from tensorize.search.extract import extract
from tensorize.search.farm.remote import RemoteWorkshop
from tensorize.search.job import Job
from tensorize.search.logbook import Logbook
from tensorize.search.propose.explorer import Explorer
from tensorize.search.records.record import HARDWARE, Record
from tensorize.search.records.shipped import shipped_records
from tensorize.search.result import Trial, TunedDecision, TunedKernel, TunedModel, Tuning
from tensorize.search.task import Task, most_promising
from tensorize.search.trials.isolation import Failure
from tensorize.search.trials.model_check import ModelCheck
from tensorize.search.trials.whole_model import WholeModel
from tensorize.search.trials.workshop import OutOfTime, Workshop
from tensorize.support import host

Result = TypeVar("Result")
BATCH = 4
# The check in the model gets at most this share of --time, and may run over by this share.
CHECK_SHARE, OVERRUN = 0.4, 0.06
# So do the decisions, which a run of fewer trials leaves alone, and the last comparison.
DECISIONS_SHARE, FEWEST_TRIALS_FOR_DECISIONS, VERDICT_SHARE = 0.3, 16, 0.25


class Session:
    def __init__(
        self, job: Job, models: Sequence[WholeModel], folder: Path, say: Callable[[str], None]
    ) -> None:
        self.job, self.models, self.say = job, models, say
        forms = extract([x.program for x in models])
        self.most_trials, self.seconds = job.budget(len(forms))
        self.deadline = job.started + self.seconds
        self.workshop = (
            Workshop(forms, folder, job.threads)
            if job.runner == "local"
            else RemoteWorkshop(forms, folder, job.threads, job.runner)
        )
        self.logbook = Logbook(job, models[0].program.target.chip, HARDWARE, say)
        self.tasks = {task.key: task for task in forms}
        self.history: list[Trial] = []
        self.verdicts: list[TunedModel] = []
        self.has_news = False

    def run(self) -> Tuning:
        if self.tasks:
            largest = max(self.tasks.values(), key=lambda x: x.macs * x.uses)
            device, threads = self.workshop.device(largest)
            self.logbook.start((), device, threads)
            with suppress(OutOfTime):
                self._decide()
            self._take_decisions()
            for task in self.tasks.values():
                task.space = task.space.on_threads(threads)
            self.logbook.start(self.tasks.values(), device, threads)
            self.model_check = ModelCheck(self.models, self.tasks, self.workshop)
            with suppress(OutOfTime):
                self._search()
            self.workshop.deadline = self.deadline + OVERRUN * self.seconds
            with suppress(OutOfTime):
                self._check_in_models()
                self._compare_with_untuned()
        return Tuning(
            **self.logbook.totals(),
            kernels=tuple(map(self._row, self.tasks.values())),
            decisions=tuple(self._decisions()),
            models=tuple(self.verdicts),
            history=tuple(self.history),
        )

    def _decide(self) -> None:
        if self.most_trials < FEWEST_TRIALS_FOR_DECISIONS:
            return
        self.workshop.deadline = self.deadline
        end = time.monotonic() + DECISIONS_SHARE * self.seconds
        for model in (x for x in self.models if x.program.graph.choices.offered):
            if time.monotonic() + 2 * model.seconds_to_build(self.workshop, 1) > end:
                continue
            self.say("Timing other algorithms, layouts and fusions inside the model")
            tried = try_options(model, self.workshop, lambda x: not self.logbook.has_tried(*x), end)
            if results := self._unless_failed(tried):
                self.logbook.database.add([self.logbook.option_record(*x, y) for x, y in results])
                self.has_news = True

    def _take_decisions(self) -> None:
        """They change the kernels, and one may bring up others."""
        for model in self.models:
            while not (won := self._options_in_use(model)).items() <= model.decided.items():
                model.decided = {**model.decided, **won}
        if any(x.decided for x in self.models):
            self.workshop.adopt(forms := extract([x.program for x in self.models]))
            self.tasks = {task.key: task for task in forms}

    def _options_in_use(self, model: WholeModel) -> dict[str, Config]:
        records = map(self.logbook.option_in_use, model.program.graph.choices.offered.values())
        return {x.key: x.config for x in records if x}

    def _decisions(self) -> Iterator[TunedDecision]:
        offered = {k: x for y in self.models for k, x in y.program.graph.choices.offered.items()}
        for x in offered.values():
            if (won := self.logbook.option_in_use(x)) and won.seconds and won.default_seconds:
                options = x.options[0], str(won.config[OPTION])
                times = 1e3 * won.default_seconds, 1e3 * won.seconds
                yield TunedDecision(x.sources[0], x.key, x.kind, x.uses, *options, *times)

    def _unless_failed(self, result: Result | Failure) -> Result | None:
        if not isinstance(result, Failure):
            return result
        self.say(f"warning: the whole model could not be timed: {result.message}")
        return None

    @property
    def _trials_left(self) -> float:
        return self.most_trials - self.logbook.trials.total()

    def _explorer(self) -> Explorer:
        logbook, tasks = self.logbook, list(self.tasks.values())
        stored = logbook.database.records()
        stored = [x for x in stored if not x.key.startswith(PREFIX)]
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
        self.workshop.deadline = self.deadline - self._seconds_to_check() - self._verdict_seconds()
        left = self.workshop.deadline - time.monotonic()
        size = max(BATCH, min(host.cores(), 2 * BATCH))
        # Building a whole batch first would leave a short budget with nothing measured.
        size = 1 if left < 2 * size * statistics.mean(self.workshop.build_seconds) else size
        return int(min(size, self._trials_left)) if left > 0 else 0

    def _seconds_to_check(self) -> float:
        left = self.deadline + OVERRUN * self.seconds - time.monotonic()
        return self.model_check.seconds_needed(min(CHECK_SHARE * self.seconds, left))

    def _verdict_seconds(self) -> float:
        check = self.model_check
        tuned = (x for x in self.models if x.decided or any(y.finalists for y in check.tasks_of(x)))
        seconds = sum(map(check.seconds_for_verdict, tuned))
        return seconds if seconds <= VERDICT_SHARE * self.seconds else 0.0

    def _check_in_models(self) -> None:
        models = self.model_check.due() if self._seconds_to_check() else []
        # What is left of --time goes into a steadier measurement.
        has_time = self.job.seconds is not None and self._trials_left > 0
        end = self.deadline - self._verdict_seconds()
        for done, model in enumerate(models):
            self.say("Timing the best kernels inside the model")
            now = time.monotonic()
            deadline = now + (end - now) / (len(models) - done)
            if results := self._unless_failed(self.model_check.run(model, deadline, has_time)):
                self.logbook.database.add([self.logbook.record(*x, in_model=True) for x in results])
                self.has_news = True

    def _compare_with_untuned(self) -> None:
        """Records that each won, and together make the model no faster, are all taken back."""
        for model in self.models if self.has_news or self.history else ():
            records = map(self.logbook.in_use, self.model_check.tasks_of(model))
            tuned = {**model.decided, **{x.key: x.config for x in records if x}}
            end = time.monotonic() + self.model_check.seconds_for_verdict(model) / 2
            if not tuned or end > self.workshop.deadline:
                continue
            self.say("Timing the tuned model beside the untuned")
            if times := self._unless_failed(self.model_check.verdict(model, tuned)):
                after, before = times
                if after >= before:
                    self.logbook.retract(tuned, after / before)
                row = model.workload.name, 1e3 * before, 1e3 * min(before, after)
                self.verdicts.append(TunedModel(*row))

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
