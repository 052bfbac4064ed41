"""Changes that tests make inside the tuning worker, so that no test depends on a real time."""

import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np

from tensorize.runtime.artifact import Artifact
from tensorize.search import decisions, session
from tensorize.search.trials import model_check, whole_model
from tensorize.search.trials import workshop as trials
from tensorize.support import host
from tensorize.support.errors import TensorizeError


def _counter(name):
    """Counts across the worker's children, which share only its folder."""
    for number in itertools.count():
        try:
            Path(os.environ["TMPDIR"], f"{name}-{number}").touch(exist_ok=False)
        except FileExistsError:
            continue
        return number


def bad_candidates():
    """Of seven candidates: one crashes when built, one is wrong, one crashes, and one hangs."""
    build, race, start_race = trials.build, trials.race, trials.Workshop.race
    first_races = itertools.count()

    def faulty_build(program, configs):
        (task_configs,) = configs.values()
        is_default = task_configs[0] == program.target.space(program.kernels[0]).default
        number = None if is_default else _counter("build")
        if number == 0:
            os.kill(os.getpid(), signal.SIGABRT)
        artifact, listings = build(program, configs)
        if number == 1:
            artifact.weights[:64] = 0
        return artifact, listings

    def faulty_race(workshop, task, config, form, proof):
        number = None if proof else next(first_races)
        trials.race, trials.RUN_LIMIT_SECONDS = race, 600
        if number == 3:
            trials.race = lambda *_: os.kill(os.getpid(), signal.SIGSEGV)
        if number == 4:
            trials.race, trials.RUN_LIMIT_SECONDS = lambda *_: time.sleep(3600), 0.1
        return start_race(workshop, task, config, form, proof)

    trials.build, trials.Workshop.race = faulty_build, faulty_race


def scripted_times(first, again, in_model):
    """Every candidate takes these multiples of the default's time."""

    def race(default, candidate, threads, model_bytes, seconds, proof):
        return (again if proof else first) * 1e-3, 1e-3

    def time_models(*arguments):
        paths, times = arguments[0], real_time_models(*arguments)
        shares = (1 if path == paths[0] else in_model for path in paths)
        return [np.full(x.shape, share * 1e-3) for x, share in zip(times, shares, strict=True)]

    real_time_models = whole_model.time_models
    trials.race, whole_model.time_models, model_check.TIMING_SECONDS = race, time_models, 0.01


def out_of_time_in_the_second_race():
    """The deadline comes while a candidate runs."""
    race, started = trials.Workshop.race, itertools.count()

    def late(workshop, *arguments, **options):
        if next(started):
            workshop.deadline = time.monotonic()
        return race(workshop, *arguments, **options)

    scripted_times(1.5, 1.5, 1.5)
    hurried = trials.race
    trials.Workshop.race, trials.race = late, lambda *x: time.sleep(0.5) or hurried(*x)


def full_disk():
    def save(artifact, path):
        if _counter("save"):
            raise TensorizeError(f"Cannot write {path}: No space left on device.")
        real_save(artifact, path)

    real_save, Artifact.save = Artifact.save, save


def without_amx():
    features = host.features() - {"amx-tile"}
    host.features = lambda: features


def killed_after_two_trials():
    def report(self, started):
        if self.logbook.trials.total() == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    session.Session._report_progress = report


def slow_to_learn():
    session.shipped_records = lambda: time.sleep(3600)
    start = session.Session._next_batch_size

    def hurried(self):
        self.deadline = time.monotonic() + 0.2
        return start(self)

    session.Session._next_batch_size = hurried


def scripted_models(in_race, at_the_end, agrees=True):
    """No kernel gains. Another variant of the model takes these multiples of the first's time."""
    comparisons = itertools.count()

    def times_of(workshop, paths, seconds):
        share = in_race if len(paths) > 1 and not next(comparisons) else at_the_end
        steps = (len(Artifact.load(x).plan.steps) for x in paths)
        pairs = zip(paths, steps, strict=True)
        return [np.full((12, n), (1 if x == paths[0] else share) * 1e-3 / n) for x, n in pairs]

    trials.race = lambda *_: (1e-3, 1e-3)
    decisions.times_of = model_check.times_of = times_of
    if not agrees:
        whole_model.compare_models = lambda paths, *_: [x == paths[0] for x in paths]
