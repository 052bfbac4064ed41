"""TCCG's contractions against NumPy's `einsum`, which goes through BLAS, and against a roofline.

The two take turns, and each call makes a fresh result. The roofline is the longer of the products
at the measured peak and of each tensor's bytes at the measured bandwidth of reading.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensorize
from tensorize.frontend.load import load_workload, suite_members
from tensorize.frontend.workload import Arrays
from tensorize.measure.peaks import PeakMeter, Peaks
from tensorize.measure.timing import wait_until_quiet
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver

AHEAD, NEAR_ROOFLINE = 1.2, 0.8


def _timed(run: Callable[[], Arrays]) -> tuple[float, np.ndarray]:
    """With a sample of the result."""
    wait_until_quiet(1)
    start = time.perf_counter()
    (result,) = run().values()
    return time.perf_counter() - start, result.ravel()[::997].copy()


def _row(name: str, db: Path, peaks: Peaks, seconds: float) -> dict[str, Any]:
    workload, random = load_workload(name), np.random.default_rng(0)
    assert workload.numpy_peer
    model, macs = tensorize.compile(workload, db=db), tensorize.check(workload).macs
    inputs = {x.name: random.random(x.shape, "float32") for x in model.inputs}
    engines: dict[str, Callable[[], Arrays]] = {
        "ours": partial(model.run, inputs),
        "numpy": partial(workload.numpy_peer, inputs),
    }
    times: dict[str, list[float]] = {x: [] for x in engines}
    for run in engines.values():  # the first call also maps its memory
        run()
    while sum(map(sum, times.values())) < seconds or not times["ours"]:
        turns = {x: _timed(run) for x, run in engines.items()}
        if not np.allclose(turns["ours"][1], turns["numpy"][1], rtol=1e-4):
            raise TensorizeError(f"{name} differs from NumPy's result.")
        for x, (spent, _) in turns.items():
            times[x].append(spent)
    ours, theirs = map(statistics.median, times.values())
    nbytes = sum(x.nbytes for x in (*model.inputs, *model.outputs))
    products = 2 * macs / peaks.arithmetic["fp32"][1]
    share = max(products, nbytes / peaks.bandwidth_for(nbytes)) / ours
    print(f"{name:26}{1e3 * ours:7.0f} ms {theirs / ours:6.2f} x {share:5.0%}", file=sys.stderr)
    figures = {"ms": 1e3 * ours, "numpy_ms": 1e3 * theirs, "speed": theirs / ours, "share": share}
    return {"workload": name, "turns": len(times["ours"]), **figures}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    meter = PeakMeter(["fp32"], host.cores(), 1 << 30)
    for _ in range(5):
        meter.sample()
    peaks = meter.peaks()
    names, db = arguments.workloads or suite_members("tccg"), driver.database(arguments)
    rows = [_row(name, db, peaks, arguments.seconds) for name in names]
    return {
        "geometric_mean": statistics.geometric_mean(x["speed"] for x in rows),
        "missed": [
            x["workload"] for x in rows if x["speed"] < AHEAD and x["share"] < NEAR_ROOFLINE
        ],
        "contractions": rows,
    }


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("workloads", nargs="*", help="default: all of tccg")
    flags.add_argument("--seconds", type=float, default=1.0, help="for each; one turn at least")
    driver.drive("contractions", flags, measure)
