"""Models with branches, loops and sizes from the data: compile time, agreement and speed."""

import argparse
import functools
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tensorize
from tensorize.frontend.load import load_workload
from tensorize.measure.compare import error_of
from tensorize.measure.nodes import Nodes
from tensorize.measure.peers import onnxruntime_session
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.benchmarks.deployed_inputs import CASES, Arrays
from tensorize.workloads.benchmarks.models import watched
from tensorize.workloads.benchmarks.scale import model_file


def _error(ours: Arrays, theirs: list[np.ndarray]) -> float:
    """Rows of integers are finds, whose order near a tie is a matter of rounding."""

    def of(got: np.ndarray, wanted: np.ndarray) -> float:
        if got.dtype.kind != "i":
            return error_of(got, wanted)
        first, second = (set(map(tuple, x.tolist())) for x in (got, wanted))
        return len(first ^ second) / len(first | second)

    return max(of(*pair) for pair in zip(ours.values(), theirs, strict=True) if pair[1].size)


def _by_parts(path: Path, inputs: Arrays) -> dict[str, Any]:
    """A vocoder takes the sines of huge angles, and the phases of noise, which no two runs share.

    So what reads those, or a quantiser's codes, is given ONNX Runtime's.
    """
    model = onnx.load(path)
    sines = (x for x in model.graph.node if x.op_type == "Sin" and "sin_gen" in x.name)
    spectra = (x for x in model.graph.node if x.op_type == "STFT")
    cuts = {*(x.input[0] for x in sines), *(x.output[0] for x in spectra)}
    nodes = Nodes(load_workload(model), model, inputs, lambda x, _: tensorize.compile(x), 1e-3)
    found = nodes.between_quantisers(cuts)
    worst, differing = max(found, key=lambda x: x.error), [x.detail for x in found if not x.ok]
    return {"parts": len(found), "worst": worst.error, "at": worst.output, "differ": differing}


def _agreement(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    path, runs = model_file(name, arguments.scratch), {}
    for label, inputs in CASES[name](load_workload(path).inputs).items():
        runs[label] = _by_parts(path, inputs)
        print(name, label, runs[label], file=sys.stderr)
    return runs


def _emulated(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """At the least size, and for a decoder through both branches."""
    path, runs = model_file(name, arguments.scratch), {}
    model, session = (
        tensorize.compile(path, arguments.target, emulate=True),
        onnxruntime_session(path),
    )
    for label, inputs in list(CASES[name](model.inputs).items())[::3]:
        runs[label] = _error(model.run(inputs), session.run(None, inputs))
        print(name, label, runs[label], file=sys.stderr)
    return runs


def _model(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    path, artifact = model_file(name, arguments.scratch), arguments.scratch / "model.tzm"
    db, (*_, threads) = driver.database(arguments), driver.thread_counts(arguments)
    _, compiling = watched("compile", str(path), f"--db={db}", f"--output={artifact}")
    model, runs = tensorize.load(artifact, threads=threads), list[dict[str, Any]]()
    session, cases = onnxruntime_session(path, threads=threads), CASES[name](model.inputs)
    for label, inputs in cases.items():
        engines: dict[str, Any] = {
            "tensorize": functools.partial(model.run, inputs),
            "onnxruntime": functools.partial(session.run, None, inputs),
        }
        gap = _error(engines["tensorize"](), engines["onnxruntime"]())
        error = gap if math.isfinite(gap) else None  # their lengths differ
        if arguments.fixed and label == list(cases)[-2]:
            shapes = {key: x.shape for key, x in inputs.items()}
            fixed = tensorize.compile(path, db=db, shapes=shapes, threads=threads)
            engines["fixed"] = functools.partial(fixed.run, inputs)
        times = driver.median_ms(engines, threads, arguments.seconds)
        speed = times["onnxruntime"] / times["tensorize"]
        runs.append({"size": label, "error": error, "median_ms": times, "speed": speed})
        print(name, runs[-1], file=sys.stderr)
    found: dict[str, Any] = {
        "model": name,
        "file_mb": path.stat().st_size / 1e6,
        "compile": compiling,
    }
    found |= {"threads": threads, "speed": statistics.geometric_mean(x["speed"] for x in runs)}
    return found | {"runs": runs}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    names = arguments.models or CASES
    if arguments.parts:
        return {"models": {name: _agreement(name, arguments) for name in names}}
    if arguments.target:
        return {"evidence": "emulated", "models": {x: _emulated(x, arguments) for x in names}}
    models = [_model(name, arguments) for name in names]
    return {"speed": statistics.geometric_mean(x["speed"] for x in models), "models": models}


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument("models", nargs="*", help=f"default: {', '.join(CASES)}")
    flags.add_argument("--seconds", type=float, default=1.0, help="for each engine and size")
    flags.add_argument("--fixed", action="store_true", help="also fix the last size but one")
    flags.add_argument("--parts", action="store_true", help="only compare, and part by part")
    flags.add_argument("--target", help="only compare, under this target's emulator")
    driver.drive("deployed", flags, measure)
