"""MetaSchedule's evolutionary search over one task's configurations."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tensorize.kernels.kernel import Config
from tensorize.search.propose.cost_model import CostModel
from tensorize.search.propose.traces import Traces

POPULATION, PARENTS, GENERATIONS = 48, 24, 4
# The chance that a mutation changes a second knob: a taller tile must often be a narrower one.
SECOND_KNOB = 0.4


@derived_object
class ChangeKnobs(ms.mutator.PyMutator):
    """No stock mutator changes a general categorical decision."""

    def __init__(self, traces: Traces, rng: random.Random) -> None:
        self.traces, self.rng = traces, rng

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any = None) -> Any:
        return self.traces.mutated(trace, 1 + (self.rng.random() < SECOND_KNOB), self.rng)

    def clone(self) -> Any:
        return ChangeKnobs(self.traces, self.rng)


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
class Fitness(ms.cost_model.PyCostModel):
    """Notes every configuration that it is shown, since the search returns only the fittest."""

    def __init__(self, traces: Traces, model: CostModel, seen: list[Config]) -> None:
        self.traces, self.model, self.seen = traces, model, seen

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        task = self.traces.task
        configs = [self.traces.config_of_module(x.sch.mod) or task.default for x in candidates]
        self.seen += configs
        scores = self.model.scores(task, configs)
        # Parents are drawn in proportion to this. A loss of 7% halves it.
        return np.exp(10 * (scores - scores.max()))


@derived_object
class Parents(ms.database.PyDatabase):
    """The database as the search reads it: where the first generation comes from."""

    def __init__(self, traces: Traces, parents: Sequence[Config]) -> None:
        super().__init__()
        self.traces, self.parents = traces, parents

    def has_workload(self, mod: Any) -> bool:
        return True

    def commit_workload(self, mod: Any) -> Any:
        return ms.database.Workload(mod)

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        traces = (self.traces.schedule_of(config).trace for config in self.parents[:top_k])
        return [ms.database.TuningRecord(trace, workload, [1.0]) for trace in traces]

    def __len__(self) -> int:
        return len(self.parents)


def evolve(
    traces: Traces, parents: Sequence[Config], model: CostModel, rng: random.Random
) -> list[Config]:
    """All that a few generations bring forth, repeats and measured ones included."""
    parents, seen = parents[:PARENTS], list[Config]()
    context = ms.TuneContext(
        traces.module,
        # Only a placeholder: no code is built from these traces.
        target="llvm",
        space_generator=ms.space_generator.ScheduleFn(
            traces.sample,
            sch_rules=[],
            postprocs=[RejectInvalid(traces)],
            mutator_probs={ChangeKnobs(traces, rng): 1.0},
        ),
        search_strategy=ms.search_strategy.EvolutionarySearch(
            population_size=POPULATION,
            init_measured_ratio=PARENTS / POPULATION,
            init_min_unmeasured=1,
            genetic_num_iters=GENERATIONS,
            genetic_mutate_prob=0.95,
            genetic_max_fail_count=3,
            eps_greedy=0.0,
        ),
        rand_state=rng.randrange(1, 2**31 - 1),
        num_threads=1,
    )
    database = Parents(traces, parents)
    context.pre_tuning(1, 1, database=database, cost_model=Fitness(traces, model, seen))
    context.generate_measure_candidates()
    context.post_tuning()
    return seen
