"""`tune_tir` with our rules, beside stock's best and `tensorize.compile`, on one thread."""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms

import tensorize
from tensorize.measure.compare import error_of
from tensorize.measure.inputs import made_up_inputs
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.benchmarks.stock_search import (
    FINALISTS,
    SHAPES,
    on_one_thread,
    search,
    stock_target,
)


def _kernel(shape: Any, trace: Any) -> Callable[..., None]:
    schedule = tvm.s_tir.Schedule(tvm.IRModule({"main": shape.function()}))
    tvm.s_tir.Trace.apply_json_to_schedule(trace, schedule)
    return tvm.compile(schedule.mod, stock_target()).jit()["main"]


def _one_shape(log: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    shape, started = SHAPES[log["shape"]], time.monotonic()
    space = ms.space_generator.PostOrderApply(sch_rules=tensorize.schedule_rules("host"))
    records = search(shape, arguments.scratch / log["shape"], arguments.trials, space)
    seconds = round(time.monotonic() - started)
    db = driver.database(arguments)
    model = tensorize.compile(shape.expression, sizes=shape._asdict(), db=db, threads=1)
    inputs = made_up_inputs(model.inputs)
    (expected,) = model.run(inputs).values()
    engines: dict[str, Callable[[], object]] = {"compile": lambda: model.run(inputs)}
    finalists = {
        "stock": [json.loads(x)[0] for x in log["best_records"]],
        "rules": [x.trace.as_json() for x in records[:FINALISTS]],
    }
    for side, own in finalists.items():
        for rank, trace in enumerate(own):
            arrays = inputs["A"], inputs["B"], np.zeros_like(expected)
            tensors = list(map(tvm.runtime.tensor, arrays))
            engines[f"{side} {rank}"] = run = functools.partial(_kernel(shape, trace), *tensors)
            run()
            if error_of(tensors[-1].numpy(), expected) > 1e-4:
                raise TensorizeError(f"The kernel '{side} {rank}' gives another result.")
    times = driver.median_ms(engines, threads=1, seconds=0.6)
    sides = "compile", *finalists
    result = {
        "shape": log["shape"],
        "trials": len(records),
        "search_seconds": seconds,
        "stock_trials": log["trials"],
        "stock_searched_on": log["cpu"],
        "median_ms": {x: min(y for name, y in times.items() if name.startswith(x)) for x in sides},
    }
    print(result, file=sys.stderr)
    return result


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    on_one_thread()
    logs = [json.loads(path.read_text()) for path in sorted(arguments.logs.glob("*.json"))]
    if not logs:
        raise TensorizeError(f"{arguments.logs} holds no log. Run stock_search first.")
    return {"threads": 1, "shapes": [_one_shape(x, arguments) for x in logs]}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("logs", type=Path, help="the folder of what stock_search wrote")
    flags.add_argument("--trials", type=int, default=32)
    driver.drive("against_stock", flags, measure)
