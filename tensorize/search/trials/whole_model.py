"""Build variants of a whole model, and time them in turns, kernel by kernel."""

from __future__ import annotations

import functools
import hashlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from tensorize import executors
from tensorize.compiler.passes import prepare
from tensorize.compiler.program import Program
from tensorize.frontend.workload import Workload
from tensorize.graph.choices import PREFIX
from tensorize.graph.policy import Policy
from tensorize.kernels.kernel import Config, Kernel
from tensorize.kernels.key import Signature
from tensorize.measure.benchmark import tolerance_between_engines
from tensorize.measure.compare import compare
from tensorize.measure.inputs import made_up_inputs
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.executor import seconds_by_step
from tensorize.runtime.model import artifact_of, launch_of
from tensorize.search.extract import weight_bytes
from tensorize.search.records.record import spell
from tensorize.search.trials.isolation import Failure
from tensorize.search.trials.timing import FEWEST_ROUNDS, in_turns
from tensorize.search.trials.workshop import Measurement, Workshop, save_build
from tensorize.support import host
from tensorize.targets.target import Target

LIMIT_SECONDS = 3600.0
# What a kernel without a contraction takes to build, as a share of what one with takes.
PLAIN_BUILD = 0.25

# By key, the configurations and options that differ from the defaults.
Variant = Mapping[str, Config]


class WholeModel:
    def __init__(self, workload: Workload, target: Target, policy: Policy, number: int) -> None:
        self.workload, self._target, self._policy, self._number = workload, target, policy, number
        self._programs: dict[str, Program] = {}
        # The options that the search for kernels takes as given.
        self.decided: Variant = {}

    @property
    def program(self) -> Program:
        return self.program_with(self.decided)

    def program_with(self, variant: Variant) -> Program:
        options = {key: x for key, x in variant.items() if key.startswith(PREFIX)}
        if (name := _spelt(options)) not in self._programs:
            self._programs[name] = prepare(
                self.workload, self._target, self._policy, _as_records(options)
            )
        return self._programs[name]

    @functools.cached_property
    def _size_in_builds(self) -> float:
        distinct = {Signature(x): x for x in self.program.kernels if isinstance(x, Kernel)}
        return sum(1 if kernel.mappings else PLAIN_BUILD for kernel in distinct.values())

    def seconds_to_build(self, workshop: Workshop, variants: int) -> float:
        rounds = -(-variants // host.cores())
        return rounds * self._size_in_builds * statistics.median(workshop.build_seconds)

    @property
    def room(self) -> int:
        """How many variants fit in memory."""
        return int(psutil.virtual_memory().available // (2 * weight_bytes(self.program) + 1))

    def build(
        self, workshop: Workshop, variants: Sequence[Variant], deadline: float
    ) -> list[Path] | Failure:
        """The first two, and as many more as there is time and memory for."""
        if self.room < 2:
            return Failure("two copies of it do not fit in memory")
        paths = {self._path(workshop, x): x for x in variants[: self.room]}
        for path in set(workshop.folder.glob(f"model-{self._number}-*")) - set(paths):
            if path != self._path(workshop, {}):
                path.unlink()
        due = [x for x in paths if not x.exists()]
        for first in range(0, len(due), host.cores()):
            start, batch = time.monotonic(), due[first : first + host.cores()]
            jobs: list[Callable[[], Any]] = [
                functools.partial(self._save, paths[x], x) for x in batch
            ]
            if failure := next(filter(None, workshop.in_children(jobs, LIMIT_SECONDS)), None):
                return failure
            built, now = list(paths).index(batch[-1]) + 1, time.monotonic()
            if built > 1 and now + (now - start) > deadline:
                return list(paths)[:built]
        return list(paths)

    def _path(self, workshop: Workshop, variant: Variant) -> Path:
        name = hashlib.sha256(_spelt(variant).encode()).hexdigest()
        return workshop.folder / f"model-{self._number}-{name}.tzm"

    def _save(self, variant: Variant, path: Path) -> None:
        save_build(self.program_with(variant), _as_records(variant), path)

    def agreeing(self, workshop: Workshop, paths: Sequence[Path]) -> list[bool] | Failure:
        """Whether each gives the first one's results."""
        arguments = (
            workshop.threads,
            tolerance_between_engines(self.workload, self._policy.coarsest),
        )
        return workshop.measure([Measurement(compare_models, paths, arguments, LIMIT_SECONDS)])[0]


def times_of(
    workshop: Workshop, paths: Sequence[Path], seconds: float
) -> list[np.ndarray] | Failure:
    """For each variant, its seconds by round and step."""
    timing = Measurement(time_models, paths, [workshop.threads, seconds], LIMIT_SECONDS)
    (times,) = workshop.measure([timing])
    return times if isinstance(times, Failure) else list(map(np.asarray, times))


def _spelt(variant: Variant) -> str:
    return repr(sorted((key, spell(config)) for key, config in variant.items()))


def _as_records(variant: Variant) -> dict[str, list[Config]]:
    return {key: [config] for key, config in variant.items()}


def compare_models(paths: Sequence[Path], threads: int | None, tolerance: float) -> list[bool]:
    """This runs in a child process."""
    models = [executors.model_of(Artifact.load(path), threads) for path in paths]
    inputs = made_up_inputs(models[0].inputs)
    outputs = [model.run(inputs) for model in models]
    return [all(x.ok for x in compare(own, outputs[0], tolerance)) for own in outputs]


def time_models(paths: Sequence[Path], threads: int | None, seconds: float) -> list[np.ndarray]:
    """This runs in a child process."""
    deadline = time.monotonic() + seconds
    models = [executors.model_of(Artifact.load(path), threads) for path in paths]
    inputs = made_up_inputs(models[0].inputs)
    sides = [(launch_of(x, inputs), len(artifact_of(x).plan.steps)) for x in models]

    def turn(side: Any) -> list[float]:
        launch, steps = side
        launch.timed()  # leaves the caches as a model that runs alone finds them
        return seconds_by_step(launch.timed(), steps).tolist()

    rounds: list[list[list[float]]] = []
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < deadline:
        rounds.append(in_turns(sides, turn, first=len(rounds)))
    return [np.array(own) for own in zip(*rounds, strict=True)]
