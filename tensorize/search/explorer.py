"""Choose what to measure next: MetaSchedule's evolutionary search, guided by XGBoost."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from tensorize.kernels.kernel import Config
from tensorize.search.record import Record, spell
from tensorize.search.task import Task
from tensorize.search.traces import Traces, key_of

POPULATION, PARENTS = 64, 12
# The stock model guesses at random until it has 100 samples.
WARM_UP = 8
# The share of a batch that tries the best configuration's neighbours, whatever the model says.
NEIGHBOURS = 0.25
# The most configurations to look through for a new one, when evolution finds none.
LONGEST_SCAN = 100_000


def _neighbours(task: Task, config: Config, rng: random.Random) -> Iterator[Config]:
    """The new configurations that differ in one knob, in random order."""
    changes = [(name, value) for name, values in task.space.knobs.items() for value in values]
    for name, value in rng.sample(changes, len(changes)):
        changed = task.space.normalise({**task.space.default, **config, name: value})
        if changed is not None and task.is_new(changed):
            yield changed


def _any_new(task: Task, rng: random.Random) -> Iterator[Config]:
    knobs = task.space.knobs
    rows: Iterable[Sequence[int | str]]
    if math.prod(map(len, knobs.values())) <= LONGEST_SCAN:
        rows = itertools.product(*(rng.sample(values, len(values)) for values in knobs.values()))
    else:
        rows = ([rng.choice(values) for values in knobs.values()] for _ in range(LONGEST_SCAN))
    for row in rows:
        config = task.space.normalise(dict(zip(knobs, row, strict=True)))
        if config is not None and task.is_new(config):
            yield config


@derived_object
class ChangeOneKnob(ms.mutator.PyMutator):
    """No stock mutator changes a general categorical decision."""

    def __init__(self, traces: Traces, rng: random.Random) -> None:
        self.traces, self.rng = traces, rng

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any = None) -> Any:
        parent = self.traces.choices_of_trace(trace)
        child = next(_neighbours(self.traces.task, parent, self.rng), None)
        return None if child is None else self.traces.schedule_of(child).trace

    def clone(self) -> Any:
        return ChangeOneKnob(self.traces, self.rng)


@derived_object
class RejectInvalid(ms.postproc.PyPostproc):
    def __init__(self, traces: Traces) -> None:
        self.traces = traces

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, sch: Any) -> bool:
        return self.traces.config_of_module(sch.mod) is not None

    def clone(self) -> Any:
        return RejectInvalid(self.traces)


@derived_object
class SpaceFeatures(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, traces: Mapping[str, Traces]) -> None:
        self.traces = traces

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        traces = self.traces[key_of(context.mod)]
        configs = (traces.config_of_module(candidate.sch.mod) for candidate in candidates)
        rows = (traces.task.space.features(config or traces.task.default) for config in configs)
        return [tvm.runtime.tensor(np.array([row], "float64")) for row in rows]


@derived_object
class StoredRecords(ms.database.PyDatabase):
    """The tuning database as the search reads it: the default, and all records that ran.

    Times are multiples of the default's, since only those compare from one moment to the next.
    """

    def __init__(self, traces: Mapping[str, Traces]) -> None:
        super().__init__()
        self.traces = traces

    def has_workload(self, mod: Any) -> bool:
        return key_of(mod) in self.traces

    def commit_workload(self, mod: Any) -> Any:
        return ms.database.Workload(mod)

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        traces = self.traces[key_of(workload.mod)]
        timed = [(1.0, traces.task.default), *((r.ratio, r.config) for r in traces.task.ranking)]
        return [
            ms.database.TuningRecord(traces.schedule_of(config).trace, workload, [ratio])
            for ratio, config in sorted(timed, key=lambda pair: pair[0])[:top_k]
        ]

    def __len__(self) -> int:
        return sum(len(traces.task.records) for traces in self.traces.values())


class Explorer:
    """One cost model serves all tasks, so what one teaches guides the first trials of the next."""

    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self.traces = {task.key: Traces(task) for task in tasks}
        self._rng = random.Random(seed)
        self._database = StoredRecords(self.traces)
        self._model = ms.cost_model.XGBModel(
            extractor=SpaceFeatures(self.traces),
            # Configurations differ by a few percent, which the stock gamma takes for no gain.
            config=XGBConfig(max_depth=5, gamma=1e-4, seed=self._rng.getrandbits(30), nthread=1),
            num_warmup_samples=WARM_UP,
            early_stopping_rounds=5,
        )
        self._contexts: dict[str, Any] = {}
        known = [task for task in tasks if task.records]
        for task in known:
            # The model trains only once it has grown past its last size: let it do so once.
            self._model.last_train_size = 0 if task is known[-1] else math.inf
            self.learn(task, list(task.records.values()))

    def propose(self, task: Task, count: int) -> list[Config]:
        """New configurations; fewer than `count` only if the space has no more."""
        best = task.ranking[0].config if task.best_ratio < 1 else task.default
        share = 1.0 if self._model.data_size < WARM_UP else NEIGHBOURS
        nearby = sum(self._rng.random() < share for _ in range(count))
        found: dict[str, Config] = {}
        for source, until in [
            (_neighbours(task, best, self._rng), nearby),
            (self._evolve(task, count), count),
            (_any_new(task, self._rng), count),
        ]:
            while len(found) < until and (config := next(source, None)) is not None:
                found[spell(config)] = config
        return list(found.values())

    def learn(self, task: Task, records: Sequence[Record]) -> None:
        timed = [(record.config, record.ratio) for record in records]
        if len(records) == len(task.records):  # the first of this task
            timed.append((task.default, 1.0))
        schedule_of = self.traces[task.key].schedule_of
        self._model.update(
            self._context(task),
            [ms.MeasureCandidate(schedule_of(config), []) for config, _ in timed],
            [ms.runner.RunnerResult([r] if math.isfinite(r) else None, None) for _, r in timed],
        )

    def _evolve(self, task: Task, count: int) -> Iterator[Config]:
        # The search cannot tell that a parent was measured, or that two spellings are one kernel.
        # So ask for many, and start afresh each time, lest it take the unused ones for measured.
        context, asked = self._context(task), PARENTS + 4 * count
        context.pre_tuning(asked, asked, database=self._database, cost_model=self._model)
        candidates = context.generate_measure_candidates() or []
        context.post_tuning()
        for candidate in candidates:
            config = self.traces[task.key].config_of_module(candidate.sch.mod)
            if config is not None and task.is_new(config):
                yield config

    def _context(self, task: Task) -> Any:
        if task.key not in self._contexts:
            traces = self.traces[task.key]
            self._contexts[task.key] = ms.TuneContext(
                traces.module,
                # Only a placeholder: the builder knows the real target.
                target="llvm",
                space_generator=ms.space_generator.ScheduleFn(
                    traces.sample,
                    sch_rules=[],
                    postprocs=[RejectInvalid(traces)],
                    mutator_probs={ChangeOneKnob(traces, self._rng): 1.0},
                ),
                search_strategy=ms.search_strategy.EvolutionarySearch(
                    population_size=POPULATION,
                    init_measured_ratio=PARENTS / POPULATION,
                    init_min_unmeasured=1,
                    genetic_num_iters=3,
                    genetic_max_fail_count=2,
                    eps_greedy=0.0,
                ),
                rand_state=self._rng.randrange(1, 2**31 - 1),
                num_threads=1,
            )
        return self._contexts[task.key]
