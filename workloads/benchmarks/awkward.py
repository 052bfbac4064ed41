"""What 64 trials gain over the default on ten awkward shapes, timed afresh as whole models."""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import tensorize
from tensorize.frontend.workload import Workload
from tensorize.measure.inputs import made_up_inputs
from tensorize.search.records.database import Database
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.benchmarks.awkward_shapes import SHAPES


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    runs = []
    for threads in driver.thread_counts(arguments):
        shapes = [_shape(name, make(), threads, arguments) for name, make in SHAPES.items()]
        gains = [shape["speedup"] for shape in shapes]
        seconds, trials = (sum(shape[x] for shape in shapes) for x in ("seconds", "trials"))
        summary = {
            "geometric_mean": statistics.geometric_mean(gains),
            "worst": min(gains),
            "seconds_per_trial": seconds / max(trials, 1),
        }
        print(f"threads={threads}: {summary}", file=sys.stderr)
        runs.append({"threads": threads, **summary, "shapes": shapes})
    return {"runs": runs}


def _shape(
    name: str, workload: Workload, threads: int, arguments: argparse.Namespace
) -> dict[str, Any]:
    empty = Database(arguments.scratch / "empty.db", write=True).path
    db = arguments.db or Path(tempfile.mkdtemp(dir=arguments.scratch), "tuned.db")
    tuning = tensorize.tune(workload, db=db, trials=arguments.trials, threads=threads)
    if not tensorize.verify(workload, db=db).ok:
        raise TensorizeError(f"The tuned {name} is wrong. Run `tensorize verify`.")
    models = {
        side: tensorize.compile(workload, db=path, threads=threads)
        for side, path in {"default": empty, "tuned": db}.items()
    }
    inputs = made_up_inputs(workload.inputs)
    engines = {side: partial(model.run, inputs) for side, model in models.items()}
    times = driver.median_ms(engines, threads, seconds=1.0)
    (kernel,) = tuning.kernels
    options = {x.kind: x.option for x in tuning.decisions}
    # Where the default stays, both sides are the same code.
    speedup = times["default"] / times["tuned"] if kernel.config or options else 1.0
    print(f"  {name:40}{speedup:5.2f}x in {tuning.seconds:.0f} s", file=sys.stderr)
    return {
        "shape": name,
        "speedup": speedup,
        "median_ms": times,
        "config": kernel.config,
        "options": options,
        **{x: getattr(tuning, x) for x in ("trials", "reused", "failed", "seconds")},
    }


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument("--trials", type=int, default=64, help="for each shape")
    driver.drive("awkward", flags, measure)
