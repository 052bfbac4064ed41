"""Build candidates and race them against the default, each in a child process."""

from __future__ import annotations

import functools
import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensorize.compiler.build import build
from tensorize.compiler.code import Configs
from tensorize.compiler.program import Program
from tensorize.kernels.kernel import Config
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Artifact
from tensorize.search.extract import Form
from tensorize.search.records.record import spell
from tensorize.search.task import Task
from tensorize.search.trials.expected import Expected, expected_of
from tensorize.search.trials.isolation import Failure, isolated
from tensorize.search.trials.timing import check, describe, race, started_default
from tensorize.support import host
from tensorize.support.errors import TensorizeError

TIMING_SECONDS, CONFIRMING_SECONDS = 0.15, 0.4
BUILD_LIMIT_SECONDS, RUN_LIMIT_SECONDS, REFERENCE_LIMIT_SECONDS = 60.0, 10.0, 600.0
# A race may also take this many of the default's launches before it counts as hung.
RUN_LIMIT_LAUNCHES = 100
# Bounds the default's time until it is known.
SLOWEST_MACS_PER_SECOND = 1e9


class OutOfTime(Exception):
    """The budget ended while a candidate was under way, which says nothing about it."""


def save_build(program: Program, configs: Configs, path: Path) -> None:
    artifact, _ = build(program, configs)
    try:
        artifact.save(path)
    except TensorizeError as error:  # a full disk must not be stored as the candidate's failure
        raise OSError(f"cannot write {path}") from error


class Measurement(NamedTuple):
    """A call that must run where the chip is: `function(paths, *arguments)`, in plain values."""

    function: Callable[..., Any]
    paths: Sequence[Path]
    arguments: Sequence[Any]
    # After so many seconds it counts as hung.
    limit: float


def race_files(
    paths: Sequence[Path], threads: int | None, model_bytes: int, seconds: float, proof: bool
) -> tuple[float, float] | Failure:
    """The files are the default, the candidate, and what the candidate must compute."""
    default, candidate = map(Artifact.load, paths[:2])
    _keeps_the_device_open = started_default(default, threads)
    failure = check(candidate, Expected.load(paths[2], candidate.plan), threads)
    return failure or race(default, candidate, threads, model_bytes, seconds, proof)


def _save_expected(program: Program, path: Path) -> None:
    partial = path.with_suffix(".partial")  # the deadline may end this process midway
    expected_of(program).save(partial)
    partial.rename(path)


class Workshop:
    """It keeps the kernels' files in `folder`."""

    def __init__(self, forms: Mapping[Task, list[Form]], folder: Path, threads: int | None) -> None:
        self.forms, self.folder, self.threads, self.deadline = forms, folder, threads, math.inf
        # For each batch built so far: how long its slowest kernel took.
        self.build_seconds: list[float] = []

    def adopt(self, forms: Mapping[Task, list[Form]]) -> None:
        """A key may now have other forms than its files were built for."""
        for task in self.forms:
            self.discard(task, task.default)
        self.forms = forms

    @property
    def chip(self) -> Chip:
        return next(iter(self.forms.values()))[0].program.target.chip

    @property
    def conditions(self) -> tuple[int | None, list[str]]:
        """The arguments of `describe`."""
        return self.threads, sorted(self.chip.features)

    def measure(self, measurements: Sequence[Measurement]) -> list[Any]:
        """Each one's result, or its `Failure`."""
        calls = [(functools.partial(x.function, x.paths, *x.arguments), x) for x in measurements]
        return [self.in_children([call], x.limit)[0] for call, x in calls]

    def in_children(self, jobs: Sequence[Callable[[], Any]], limit: float) -> list[Any]:
        results = isolated(jobs, limit, self.deadline)
        is_late = time.monotonic() >= self.deadline
        if is_late and any(isinstance(x, Failure) and x.timed_out for x in results):
            raise OutOfTime
        return results

    def path(self, task: Task, config: Config, form: int = 0) -> Path:
        name = hashlib.sha256(f"{task.key}{spell(config)}".encode()).hexdigest()
        return self.folder / f"{name}-{form}.tzm"

    def build(self, task: Task, wanted: Sequence[tuple[Config, int]]) -> list[Failure | None]:
        """Each configuration on the form with that number, and the default on those forms."""
        forms = {0, *(form for _, form in wanted)}
        defaults = [form for form in forms if not self.path(task, task.default, form).exists()]
        jobs = [
            functools.partial(
                save_build,
                self.forms[task][form].program,
                {task.key: [config]},
                self.path(task, config, form),
            )
            for config, form in [*((task.default, form) for form in defaults), *wanted]
        ]
        results = []
        for first in range(0, len(jobs), host.cores()):
            start = time.monotonic()
            results += self.in_children(jobs[first : first + host.cores()], BUILD_LIMIT_SECONDS)
            self.build_seconds.append(time.monotonic() - start)
        for failure in filter(None, results[: len(defaults)]):
            raise TensorizeError(
                f"Cannot tune {task.name}, whose default kernel does not build: {failure.message}"
            )
        return results[len(defaults) :]

    def race(self, task: Task, config: Config, form: int, proof: bool) -> Any:
        return self.measure([self.race_of(task, config, form, proof)])[0]

    def race_of(self, task: Task, config: Config, form: int, proof: bool) -> Measurement:
        seconds = CONFIRMING_SECONDS / len(self.forms[task]) if proof else TIMING_SECONDS
        default = self.path(task, task.default, form)
        expected = default.with_suffix(".npz")
        if not expected.exists():
            job = functools.partial(_save_expected, self.forms[task][form].program, expected)
            if failure := self.in_children([job], REFERENCE_LIMIT_SECONDS)[0]:
                raise TensorizeError(
                    f"Cannot tune {task.name}, since its reference failed: {failure.message}"
                )
        launch = task.default_seconds or task.macs / SLOWEST_MACS_PER_SECOND
        return Measurement(
            race_files,
            [default, self.path(task, config, form), expected],
            [self.threads, self.forms[task][form].model_bytes, seconds, proof],
            RUN_LIMIT_SECONDS + RUN_LIMIT_LAUNCHES * launch,
        )

    def trial(self, task: Task, config: Config) -> tuple[float, float] | Failure:
        """The time of a configuration that is built, and the default's. Its files are removed."""
        times = self.race(task, config, 0, proof=False)
        if not isinstance(times, Failure) and task.is_finalist(times[0] / times[1]):
            times = self.confirm(task, config)
        self.discard(task, config)
        return times

    def confirm(self, task: Task, config: Config) -> tuple[float, float] | Failure:
        """Check and time it afresh, for longer, and on every form: the mean of one launch."""
        forms = self.forms[task]
        built = self.build(task, [(config, form) for form in range(1, len(forms))])
        if failure := next(filter(None, built), None):
            return failure
        ours = theirs = 0.0
        for number, form in enumerate(forms):
            times = self.race(task, config, number, proof=True)
            if isinstance(times, Failure):
                return times
            ours, theirs = ours + times[0] * form.uses, theirs + times[1] * form.uses
        return ours / task.uses, theirs / task.uses

    def discard(self, task: Task, config: Config) -> None:
        for form in range(len(self.forms[task])):
            self.path(task, config, form).unlink(missing_ok=True)

    def device(self, task: Task) -> tuple[str, int]:
        """What will run the kernels, and on how many threads."""
        self.build(task, [])
        paths = [self.path(task, task.default)]
        (found,) = self.measure(
            [Measurement(describe, paths, self.conditions, BUILD_LIMIT_SECONDS)]
        )
        if isinstance(found, Failure):
            raise TensorizeError(f"Cannot tune {task.name}, which does not load: {found.message}")
        return found[0], found[1]
