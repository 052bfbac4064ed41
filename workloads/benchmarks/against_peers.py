"""The catalog's models against ONNX Runtime and OpenVINO, and large GEMMs against the peak."""

import argparse
import importlib.util
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tensorize import api
from tensorize.cli.files import check_writable
from tensorize.frontend.load import load_workload
from tensorize.intrin import registry
from tensorize.intrin.instruction import Unit
from tensorize.measure.benchmark import differences_from, tolerance_between_engines
from tensorize.measure.inputs import made_up_inputs
from tensorize.measure.peaks import type_name
from tensorize.measure.peers import first_line, peer_names, start_peer
from tensorize.measure.profile import profile
from tensorize.measure.timing import interleave
from tensorize.search.records.database import Database
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.workloads import catalog
from tensorize.workloads.benchmarks import driver, pages, peer_tables
from tensorize.workloads.benchmarks.deployed_inputs import CASES
from tensorize.workloads.benchmarks.gemm import with_constant_b

Json = dict[str, Any]
TYPES = ("fp32", "bf16", "int8")
# m, n, k
GEMMS = ((512, 3072, 768), (1024, 1024, 1024), (2048, 2048, 2048))
MOST_TUNING_SECONDS = 300
# Less than this goes on starting the tuner.
_LEAST_TUNING_SECONDS = 10
# What a model takes besides its tuning, until some have been seen.
_USUAL_SECONDS = 25.0
_PRELOADED = [
    "tensorize.compiler.build",
    "tensorize.compiler.passes",
    "tensorize.frontend.load",
    "tensorize.measure.profile",
]


def measure(arguments: argparse.Namespace) -> Json:
    if not 0 <= arguments.tune <= MOST_TUNING_SECONDS:
        raise TensorizeError(f"--tune is {arguments.tune:g}. Give 0 to {MOST_TUNING_SECONDS}.")
    if arguments.docs:
        pages.check_markers(arguments.docs, peer_tables.NAME)
        check_writable(arguments.docs)
    end = time.monotonic() + 60 * (arguments.minutes or float("inf"))
    has_openvino = importlib.util.find_spec("openvino")
    peers = peer_names(arguments.against or "onnxruntime" + ",openvino" * bool(has_openvino))
    threads, types = arguments.threads or host.cores(), arguments.type or _native_types()
    log = _earlier(arguments, threads) or {"threads": threads, "gemms": [], "models": []}

    def save() -> None:
        record = driver.recorded("against_peers", log)
        if arguments.output:
            driver.write(arguments.output, record)
        if arguments.docs:
            peer_tables.write(arguments.docs, record)

    def add(kind: str, case: Json, measured: Callable[[], Json]) -> None:
        start = time.monotonic()
        log[kind].append(case | _apart(measured) | {"seconds": time.monotonic() - start})
        print(peer_tables.progress(log[kind][-1]), file=sys.stderr)
        save()

    def left(kind: str, cases: list[Json]) -> list[Json]:
        return [x for x in cases if not any(x.items() <= done.items() for done in log[kind])]

    shapes = GEMMS if arguments.gemm is None else arguments.gemm
    for case in left("gemms", [{"shape": list(x), "type": t} for t in types for x in shapes]):
        add("gemms", case, partial(_gemm, case, threads, arguments.seconds))
    names = arguments.models or [x for x in catalog.names() if x not in (*catalog.SUITES, *CASES)]
    cases = [{"model": x, "type": t} for t in types for x in names if _has_type(x, t)]
    cases = left("models", cases)
    for done, case in enumerate(cases):
        besides = [x["seconds"] - x.get("tuning_seconds", 0) for x in log["models"]]
        usual = statistics.mean([_USUAL_SECONDS] * 3 + besides)
        spare = (end - time.monotonic()) / (len(cases) - done) - usual
        tuning = min(arguments.tune, spare if spare >= _LEAST_TUNING_SECONDS else 0)
        tuning *= not arguments.tuned or f"{case['model']}:{case['type']}" in arguments.tuned
        add("models", case, partial(_model, case, peers, threads, tuning, arguments.seconds))
    save()
    for miss in peer_tables.misses(log):
        print(f"Missed: {miss}.", file=sys.stderr)
    return log


def _native_types() -> list[str]:
    records = registry.available(host.features())
    found = {type_name(x.a.dtype) for x in records if x.unit is not Unit.VECTOR}
    return [name for name in TYPES if name == "fp32" or name in found]


def _has_type(model: str, name: str) -> bool:
    return Path(model).stem.endswith("int8") == (name == "int8")


def _earlier(arguments: argparse.Namespace, threads: int) -> Json | None:
    """With --resume, what the output already holds, but for its failures."""
    if not (arguments.resume and arguments.output and arguments.output.exists()):
        return None
    try:
        log = json.loads(arguments.output.read_text())
        fits = (log["cpu"], log["threads"]) == (host.processor(), threads)
        kept = {kind: [x for x in log[kind] if "failure" not in x] for kind in ("gemms", "models")}
    except (ValueError, KeyError, TypeError):
        fits = False
    if not fits:
        raise TensorizeError(
            f"{arguments.output} holds no results of this processor on {threads} threads. "
            "Remove --resume, or name another file."
        )
    return {"threads": threads, **kept}


def _apart(measured: Callable[[], Json]) -> Json:
    """In a process of its own, so that a crash loses nothing else and no thread stays behind."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(1, context) as worker:
        try:
            return worker.submit(_uncached, measured).result()
        except Exception as error:  # whatever it was, the other cases can still be measured
            return {"failure": first_line(error)}


def _uncached(measured: Callable[..., Json]) -> Json:
    os.environ["TENSORIZE_NO_CACHE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        return measured(Database(Path(scratch, "empty.db"), write=True).path)


def _precision(case: Json) -> str:
    return "bf16" if case["type"] == "bf16" else "keep"


def _gemm(case: Json, threads: int, seconds: float, db: Path) -> Json:
    sizes = dict(zip("mnk", case["shape"], strict=True))
    dtype = {"A": "uint8", "B": "int8"} if case["type"] == "int8" else None
    workload = with_constant_b(load_workload("mk,kn->mn", sizes=sizes, dtype=dtype))
    model = api.compile(workload, db=db, threads=threads, precision=_precision(case))
    found = profile(model, None, seconds)
    rate = 2 * sizes["m"] * sizes["n"] * sizes["k"] / found["total_ms"] / 1e6
    (peak,) = (x for x in found["peaks"]["arithmetic"] if x["type"] == case["type"])
    return {"median_ms": found["total_ms"], "gop_per_s": rate, "peak": peak}


def _model(
    case: Json, peers: list[str], threads: int, tuning: float, seconds: float, db: Path
) -> Json:
    workload, precision = load_workload(case["model"]), _precision(case)
    options: Json = {"db": db, "threads": threads, "precision": precision}
    ours, result = {"untuned": api.compile(workload, **options)}, {}
    if tuning:
        tuned = api.tune(case["model"], time=tuning, **options)
        changed = sum(x.config is not None for x in tuned.kernels) + len(tuned.decisions)
        result = {"tuning_seconds": tuned.seconds, "trials": tuned.trials, "changed": changed}
        ours |= {"tuned": api.compile(workload, **options)} if changed else {}
    inputs = made_up_inputs(ours["untuned"].inputs)
    runs: dict[str, Callable[[], Any]] = {x: partial(ours[x].run, inputs) for x in ours}
    outputs, facts = [run() for run in runs.values()], {}
    with ExitStack() as stack:
        for name in peers:
            try:
                peer = stack.enter_context(start_peer(name, workload, inputs, threads, precision))
            except TensorizeError as error:
                facts[name] = {"failure": str(error).removesuffix(" Remove it from --against.")}
                continue
            runs[name] = peer.run
            found = (differences_from(peer, got, workload, precision, inputs) for got in outputs)
            errors = [x.error for differences in found for x in differences]
            difference = min(max(errors), sys.float_info.max)  # JSON has no infinity
            facts[name] = {"version": peer.version, "precision": peer.precision}
            facts[name] |= {"difference": difference}  # type: ignore[dict-item]
        if len(runs) == len(ours):
            raise TensorizeError(facts[peers[0]]["failure"])
        timings = interleave(runs, seconds)
    kernels = profile(ours["untuned"], inputs, seconds)["kernels"]
    return result | {
        "share_of_peak": sum(x["share"] * (x["share_of_peak"] or 0) for x in kernels),
        "tolerance": tolerance_between_engines(workload, precision),
        "peers": facts,
        "median_ms": {name: 1e3 * statistics.median(x) for name, x in timings.samples.items()},
        "samples": {name: len(x) for name, x in timings.samples.items()},
        "quiet": timings.quiet,
    }


def _shape(text: str) -> tuple[int, int, int]:
    m, n, k = map(int, text.split("x"))
    return m, n, k


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    add = flags.add_argument
    add("models", nargs="*", help="default: the catalog's; a name that ends in int8 is quantised")
    add("--docs", type=Path, help="a page whose tables, between their markers, are rewritten")
    add("--threads", type=int, help="default: all cores")
    add("--type", choices=TYPES, action="append", help="default: those the CPU has a unit for")
    add("--against", help="default: onnxruntime, and openvino if it is installed")
    add("--gemm", type=_shape, nargs="*", metavar="MxNxK", help="in place of the large ones")
    add("--tune", type=float, default=MOST_TUNING_SECONDS, help="seconds for each model; 0: none")
    add("--tuned", nargs="+", metavar="MODEL:TYPE", help="the rows to tune; default: all")
    add("--minutes", type=float, help="shorten the tuning so that the run takes about this long")
    add("--seconds", type=float, default=1.0, help="of timing, for each engine on each model")
    add("--resume", action="store_true", help="keep the results that the output already holds")
    driver.drive("against_peers", flags, measure)
