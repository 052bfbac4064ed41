"""The float32 GEMMs of gemm20, against the faster of ONNX Runtime and NumPy for each shape."""

import argparse
import copy
import itertools
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

import tensorize
from tensorize.frontend.load import load_workloads
from tensorize.frontend.workload import Workload
from tensorize.measure.benchmark import OURS, race
from tensorize.measure.inputs import made_up_inputs
from tensorize.measure.peers import peer_names
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    peers = peer_names("onnxruntime,numpy")
    with_inputs = load_workloads(arguments.workload)
    forms = {"constant": list(map(with_constant_b, with_inputs)), "input": with_inputs}
    runs = []
    for (tuned, db), form, threads in itertools.product(
        driver.databases(arguments).items(), arguments.b or forms, driver.thread_counts(arguments)
    ):
        print(f"B is {form}, threads={threads}, tuned={tuned}", file=sys.stderr)
        shapes = [_shape(x, db, threads, peers, arguments.seconds) for x in forms[form]]
        speeds = [shape["speed"] for shape in shapes]
        summary = {"geometric_mean": statistics.geometric_mean(speeds), "worst": min(speeds)}
        print(
            "  geometric mean {geometric_mean:.2f}, worst {worst:.2f}".format(**summary),
            file=sys.stderr,
        )
        runs.append({"b": form, "threads": threads, "tuned": tuned, **summary, "shapes": shapes})
    return {"runs": runs}


def with_constant_b(workload: Workload) -> Workload:
    """The right operand as a weight, which an engine may pack beforehand."""
    multiply, model = workload.numpy_peer, copy.deepcopy(workload.onnx_model)
    if multiply is None or not isinstance(model, onnx.ModelProto):
        raise TensorizeError(
            f"{workload.name} is no GEMM. Name a GEMM suite, or one of its members."
        )
    a, b = workload.inputs
    weight = made_up_inputs([b])[b.name]
    del model.graph.input[1]
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, b.name))
    return replace(
        workload,
        inputs=(a,),
        weights=(weight,),
        onnx_model=model,
        numpy_function=None,
        numpy_peer=lambda inputs: multiply({a.name: inputs[a.name], b.name: weight}),
    )


def _shape(
    workload: Workload, db: Path, threads: int, peers: list[str], seconds: float
) -> dict[str, Any]:
    model = tensorize.compile(workload, db=db, threads=threads)
    timed = race(model, workload, peers, seconds=seconds)
    if timed.disagreements:
        raise TensorizeError(f"{workload.name}: {timed.disagreements[0]}. Run `tensorize verify`.")
    times = {engine: timed.median_ms(engine) for engine in (OURS, *peers)}
    speed = min(times[peer] for peer in peers) / times[OURS]
    figures = "  ".join(f"{engine} {time:8.4f}" for engine, time in times.items())
    print(f"  {workload.name:25}{speed:5.2f}x  {figures}", file=sys.stderr)
    return {"workload": workload.name, "speed": speed, "median_ms": times, "quiet": timed.quiet}


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument("workload", nargs="?", default="gemm20", help="another suite, or a member")
    flags.add_argument(
        "--b", choices=("constant", "input"), action="append", help="default: both forms of B"
    )
    flags.add_argument("--seconds", type=float, default=0.3, help="for each engine and shape")
    driver.drive("gemm", flags, measure)
