"""Compare the estimates of `tune --runner estimate` with times on this processor."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

from tensorize.compiler.build import build
from tensorize.kernels.kernel import Config
from tensorize.search.estimate.costs import cost
from tensorize.search.estimate.run import BATCH, compile_all
from tensorize.search.estimate.shortlist import shortlist
from tensorize.search.extract import Form
from tensorize.search.job import USUAL_TRIALS
from tensorize.search.records.record import MARGIN
from tensorize.search.task import Task
from tensorize.search.trials import timing
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import awkward_shapes, driver, spaces

SHORTLIST, SECONDS = 8, 0.4


def _costs(task: Task, form: Form, configs: Sequence[Config]) -> list[float]:
    """Over the default's."""
    program: Any = form.program
    every, costs = [task.default, *configs], []
    for start in range(0, len(every), BATCH):
        batch = every[start : start + BATCH]
        compiled = compile_all(program.target, program.kernels[0], batch)
        costs += [cost(task.space, *pair) for pair in zip(batch, compiled, strict=True)]
    return [x / costs[0] for x in costs[1:]]


def _ranked(space: Mapping[str, Any]) -> dict[str, Any]:
    print(space["name"], file=sys.stderr)
    task, form = spaces.task_of(space["name"], "host")
    rows = [(task.space.normalise(config), time) for config, time in spaces.read(space)]
    configs, times = zip(*(row for row in rows if row[0]), strict=True)
    costs = _costs(task, form, configs)
    uncompiled = [cost(task.space, x) for x in configs]
    in_order = [time for _, time in sorted(zip(costs, times, strict=True), key=lambda x: x[0])]
    return {
        "name": space["name"],
        "configurations": len(configs),
        "rank_correlation": spearmanr(costs, times).statistic,
        "rank_correlation_uncompiled": spearmanr(uncompiled, times).statistic,
        "time_over_default": {
            "first": in_order[0],
            "best_of_shortlist": min(in_order[:SHORTLIST]),
            "best": min(times),
        },
        "costs": " ".join(f"{x:.4g}" for x in costs),
        "times": " ".join(map(str, times)),
    }


def _chosen(name: str) -> dict[str, Any]:
    """What `compile` builds after the usual number of estimated trials, timed on one thread."""
    print(name, file=sys.stderr)
    task, form = spaces.only_task(awkward_shapes.SHAPES[name](), "host")
    configs = list(itertools.islice(shortlist(task, 0), USUAL_TRIALS))
    least, config = min(zip(_costs(task, form, configs), configs, strict=True), key=lambda x: x[0])
    if least >= 1 - MARGIN:
        return {"name": name, "config": None, "cost": 1.0, "time_over_default": 1.0}
    default, ours = (build(form.program, {task.key: x})[0] for x in ([], [config]))
    times = timing.race(default, ours, 1, form.model_bytes, SECONDS, False)
    return {"name": name, "config": config, "cost": least, "time_over_default": times[0] / times[1]}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    cpu, grids = spaces.read_log(arguments.times)
    if cpu != host.processor():
        raise TensorizeError(
            f"{arguments.times} was measured on {cpu}. Run the benchmark `spaces` on this machine."
        )
    ranked, chosen = list(map(_ranked, grids)), list(map(_chosen, awkward_shapes.SHAPES))
    mean = statistics.geometric_mean(1 / x["time_over_default"] for x in chosen)
    return {"spaces": ranked, "chosen": chosen, "mean_speedup_of_chosen": mean}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("times", type=Path, help="the results of the benchmark `spaces`")
    driver.drive("estimates", flags, measure)
