"""Fit the GPU estimate's constants to cuBLAS's measured times, and test it on other shapes.

The times are those of the package aiconfigurator-core (Apache-2.0), for bfloat16 under vLLM. They
are cuBLAS's and not ours, so they show how well the estimate knows the chip, and nothing of our
kernels' speed. No width of weights that is fitted is also tested.
"""

import argparse
import copy
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from tensorize.compiler.passes import prepare
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.simt.device import Pace
from tensorize.kernels.work import bytes_moved
from tensorize.search.estimate.times import seconds_of
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.targets.parse import parse_target
from tensorize.workloads.benchmarks import driver

SYSTEMS = {"a100": "a100_sxm", "h100": "h100_sxm", "b200": "b200_sxm"}
SHAPES = 160


class Launch(NamedTuple):
    nbytes: int
    # Of a product.
    tiling: Any


def _measured(folder: Path, system: str) -> dict[tuple[int, int, int], float]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise MissingToolError(f"Run: {sys.executable} -m pip install pyarrow") from None
    files = sorted(folder.glob(f"{system}/gemm/vllm/*/gemm_perf.parquet"))
    if not files:
        raise TensorizeError(f"{folder} has no {system}/gemm. Give the package's systems/data.")
    rows = parquet.read_table(files[-1]).to_pylist()
    return {
        (x["m"], x["n"], x["k"]): x["latency"] / 1e3 for x in rows if x["gemm_dtype"] == "bfloat16"
    }


def _launches(shape: Sequence[int], target: Any) -> list[Launch]:
    sizes = dict(zip("mnk", shape, strict=True))
    program = prepare(load_workload("mk,nk->mn", sizes=sizes, dtype="bfloat16"), target, Policy())
    launches = []
    for kernel in program.kernels:
        assert isinstance(kernel, Kernel)
        space = kernel.mapping and target.space(kernel)
        # An expression's result is float32, and the library's is half as large.
        spared = 2 * shape[0] * shape[1] * (kernel is program.kernels[-1])
        launches.append(
            Launch(bytes_moved(kernel)[0] - spared, space and space.tiling(space.default))
        )
    return launches


def _estimate(launches: Sequence[Launch], target: Any, pace: Pace) -> float:
    device, seconds = replace(target.device, pace=pace), 0.0
    for nbytes, tiling in launches:
        if tiling:
            (problem := copy.copy(tiling.problem)).device = device
            tiling = replace(tiling, problem=problem)
        seconds += seconds_of(tiling.cycles if tiling else 0, nbytes, pace, target.roofline)
    return seconds


def _errors(cases: Mapping[Any, tuple[list[Launch], float]], target: Any, pace: Pace) -> np.ndarray:
    return np.log([_estimate(x, target, pace) / seconds for x, seconds in cases.values()])


def _summary(errors: np.ndarray) -> dict[str, float]:
    shares = np.expm1(np.abs(errors))
    return {
        name: round(float(np.percentile(shares, at)), 3)
        for name, at in (("median", 50), ("p90", 90), ("worst", 100))
    }


def _fitted(folder: Path, chip: str) -> dict[str, Any]:
    print(chip, file=sys.stderr)
    target: Any = parse_target(chip)
    times, draw = _measured(folder, SYSTEMS[chip]), random.Random(0)
    widths = sorted({shape[1:] for shape in times})
    fitted_widths = set(draw.sample(widths, len(widths) // 2))
    fit, held_out = (
        {
            shape: (_launches(shape, target), times[shape])
            for shape in draw.sample(
                sorted(x for x in times if (x[1:] in fitted_widths) is side), SHAPES
            )
        }
        for side in (True, False)
    )
    start = np.log(Pace())
    best = least_squares(
        lambda x: _errors(fit, target, Pace(*np.exp(x))),
        start,
        bounds=(start - 1, start + 1),
        loss="soft_l1",
        f_scale=0.1,
    )
    pace = Pace(*(float(f"{x:.2g}") for x in np.exp(best.x)))
    paces = {"round_figures": Pace(), "fitted": pace, "shipped": target.device.pace}
    return {
        "chip": chip,
        "fitted": pace._asdict(),
        "shapes_each": SHAPES,
        "error_held_out": {
            name: _summary(_errors(held_out, target, x)) for name, x in paces.items()
        },
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    chips = [_fitted(arguments.data, chip) for chip in arguments.chip or SYSTEMS]
    return {"evidence": "estimated", "chips": chips}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("data", type=Path, help="the package's folder systems/data")
    flags.add_argument("--chip", choices=SYSTEMS, action="append", help="default: all")
    driver.drive("library_times", flags, measure)
