"""Our search's kernel against the best in stock MetaSchedule's log, in turns on one thread."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm

import tensorize
from tensorize.measure.compare import error_of
from tensorize.measure.inputs import made_up_inputs
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.benchmarks.stock_search import SHAPES, on_one_thread, stock_target


def _stock_kernel(shape: Any, record: str) -> Callable[..., None]:
    schedule = tvm.s_tir.Schedule(tvm.IRModule({"main": shape.function()}))
    tvm.s_tir.Trace.apply_json_to_schedule(json.loads(record)[0], schedule)
    return tvm.compile(schedule.mod, stock_target()).jit()["main"]


def _one_shape(log: dict[str, Any], trials: int, db: Path) -> dict[str, Any]:
    if log["features"] != sorted(host.features()):
        raise TensorizeError(
            f"Stock searched {log['shape']} on an {log['cpu']}. Run stock_search on this machine."
        )
    shape = SHAPES[log["shape"]]
    options: dict[str, Any] = {"sizes": shape._asdict(), "db": db, "threads": 1}
    tuning = tensorize.tune(shape.expression, trials=trials, **options)
    model = tensorize.compile(shape.expression, **options)
    inputs = made_up_inputs(model.inputs)
    (ours,) = model.run(inputs).values()
    engines: dict[str, Callable[[], object]] = {"tensorize": lambda: model.run(inputs)}
    for rank, record in enumerate(log["best_records"]):
        tensors = [tvm.runtime.tensor(x) for x in (inputs["A"], inputs["B"], np.zeros_like(ours))]
        engines[f"stock {rank}"] = run = functools.partial(_stock_kernel(shape, record), *tensors)
        run()
        if error_of(tensors[-1].numpy(), ours) > 1e-4:
            raise TensorizeError(f"Stock TVM's kernel {rank} gives another result.")
    times = driver.median_ms(engines, threads=1, seconds=0.6)
    ours_ms = times.pop("tensorize")
    result = {
        "shape": log["shape"],
        "trials": tuning.trials,
        "search_seconds": round(tuning.seconds),
        "median_ms": ours_ms,
        "stock_trials": log["trials"],
        "stock_median_ms": min(times.values()),
        "speed": min(times.values()) / ours_ms,
    }
    print(result, file=sys.stderr)
    return result


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    on_one_thread()
    logs = [json.loads(path.read_text()) for path in arguments.logs]
    results = [_one_shape(x, arguments.trials, arguments.scratch / x["shape"]) for x in logs]
    return {"threads": 1, "shapes": results}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("logs", nargs="+", type=Path, help="what stock_search wrote")
    flags.add_argument("--trials", type=int, default=32)
    driver.drive("against_stock", flags, measure)
