"""What the thirty programs match on each target, and their speed on this machine."""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

from threadpoolctl import threadpool_limits

import tensorize
from tensorize.frontend.load import load_workload, suite_members
from tensorize.frontend.workload import Arrays, Workload
from tensorize.measure.compare import compare, default_tolerance
from tensorize.measure.inputs import made_up_inputs
from tensorize.measure.timing import interleave
from tensorize.report.report import Report
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver

# Each with the precision that opens its matrix unit to float32 programs.
TARGETS = {
    "x86:sapphirerapids": "bf16",
    "cuda:sm_80": "fp16",
    "rocm:gfx942": "fp16",
    "intel:pvc": "fp16",
    "aarch64:sme": "keep",
}
SHAPE_SUITES = ("tccg", "deepbench/gemm", "deepbench/conv")
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "bf16": {"precision": "bf16"},
    "none": {"instruction": "none"},
}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    programs, tuned, db = [], bool(arguments.db), driver.database(arguments)
    for name in suite_members(arguments.workload) or [arguments.workload]:
        workload = load_workload(name)
        counts = driver.thread_counts(arguments)
        runs = [timed(workload, VARIANTS, db, n, arguments.seconds) for n in counts]
        matches = {
            x: _outcome(tensorize.check(workload, x, precision=y)) for x, y in TARGETS.items()
        }
        programs.append({"workload": name, "targets": matches, "runs": runs})
    suites = {name: _counts(name) for name in SHAPE_SUITES if arguments.shapes}
    return {"precisions": TARGETS, "tuned": tuned, "programs": programs, "shapes": suites}


def timed(
    workload: Workload, variants: dict[str, dict[str, Any]], db: Path, threads: int, seconds: float
) -> dict[str, Any]:
    """Each variant's options and NumPy take turns, once their answers are seen to be right."""
    if workload.numpy_peer is None or workload.numpy_function is None:
        raise TensorizeError(f"{workload.name} has no NumPy form. Name a program or an expression.")
    models = {
        x: tensorize.compile(workload, db=db, threads=threads, **y) for x, y in variants.items()
    }
    inputs = made_up_inputs(next(iter(models.values())).inputs)
    engines: dict[str, Callable[[], Arrays]] = {
        name: partial(model.run, inputs) for name, model in models.items()
    }
    engines["numpy"] = partial(workload.numpy_peer, inputs)
    expected = workload.numpy_function(inputs)
    for name, run in engines.items():
        tolerance = default_tolerance(workload, variants.get(name, {}).get("precision", "keep"))
        for difference in compare(run(), expected, tolerance):
            if not difference.ok:
                raise TensorizeError(f"{workload.name}, {name}: {difference.detail}.")
    with threadpool_limits(threads, user_api="blas"):
        timings = interleave(engines, seconds, thread_time if threads == 1 else perf_counter)
    times = {name: 1e3 * statistics.median(samples) for name, samples in timings.samples.items()}
    ran = {name: _outcome(tensorize.check(workload, **x)) for name, x in variants.items()}
    figures = "  ".join(f"{name} {time:8.3f}" for name, time in times.items())
    print(f"{workload.name:36}{figures}", file=sys.stderr)
    least = {name: 1e3 * min(samples) for name, samples in timings.samples.items()}
    return {"threads": threads, "median_ms": times, "min_ms": least, "ran": ran}


def _outcome(report: Report) -> dict[str, Any]:
    """The share that matched, and what the blocks run on or why not."""
    blocks = report.blocks
    return {
        "macs": report.macs,
        "coverage": report.coverage,
        "units": sorted({block.unit or "loops" for block in blocks}),
        "instructions": sorted({block.instruction for block in blocks if block.instruction}),
        "reasons": sorted({block.reason.code for block in blocks if block.reason}),
        "banded": any(loop.name.endswith("_band") for block in blocks for loop in block.loops),
    }


def _counts(suite: str) -> dict[str, Any]:
    """How many of a suite's shapes have each status. One at a time, since some are large."""
    statuses: dict[str, list[str]] = {target: [] for target in TARGETS}
    for workload in map(load_workload, suite_members(suite)):
        for target, precision in TARGETS.items():
            blocks = tensorize.check(workload, target, precision=precision).blocks
            statuses[target] += [block.status for block in blocks]
    return {
        target: {x: found.count(x) for x in sorted({*found})} for target, found in statuses.items()
    }


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument("workload", nargs="?", default="programs", help="the suite, or a member")
    flags.add_argument("--seconds", type=float, default=0.15, help="for each engine and program")
    flags.add_argument("--shapes", action="store_true", help="also check TCCG and DeepBench whole")
    driver.drive("programs", flags, measure)
