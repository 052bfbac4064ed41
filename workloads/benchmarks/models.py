"""Whole models, through the command line: time and memory to compile, error, and speed."""

import argparse
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tensorize.workloads.benchmarks import driver

_SAMPLE_SECONDS = 0.05


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"models": [_model(name, arguments) for name in arguments.models]}


def _model(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    model, *bindings = name.split("@")
    workload = [model, *(f"--shape={binding}" for binding in bindings)]
    report, check = watched("check", *workload)
    runs = []
    for tuned, db in driver.databases(arguments).items():
        built, artifact = [*workload, f"--db={db}"], arguments.scratch / "model.tzm"
        _, compiling = watched("compile", *built, f"--output={artifact}")
        _, running = watched("run", str(artifact))
        verified = driver.answer("verify", *built)
        runs.append(
            {
                "tuned": tuned,
                "compile": compiling,
                "run": running,
                "artifact_mb": artifact.stat().st_size / 1e6,
                "reference": verified["reference"],
                "max_error": verified["max_error"],
                "bench": [_bench(built, n) for n in driver.thread_counts(arguments)],
            }
        )
    figures = {key: report["targets"][0][key] for key in ("macs", "coverage_by_unit")}
    return {"model": name, **figures, "check": check, "runs": runs}


def _bench(workload: list[str], threads: int) -> dict[str, Any]:
    timed = driver.answer("bench", *workload, "--against=onnxruntime", f"--threads={threads}")
    times = {x["engine"]: x["median_ms"] for x in timed["results"]}
    speed = times["onnxruntime"] / times["tensorize"]
    print(f"  {speed:.2f} times the speed of onnxruntime", file=sys.stderr)
    return {
        "threads": timed["threads"],
        "speed": speed,
        "median_ms": times,
        "quiet": timed["quiet"],
    }


def watched(*arguments: str) -> tuple[Any, dict[str, float]]:
    """The command's answer, and its wall time and the peak memory of all of its processes."""
    start, peaks = time.perf_counter(), [0]

    def watch(child: Any) -> None:
        while child.poll() is None:
            with suppress(psutil.Error, OSError):  # a process has just ended
                process = psutil.Process(child.pid)
                peaks.append(sum(x.memory_info().rss for x in [process, *process.children(True)]))
                peaks.append(_high_water_mark(child.pid))
            time.sleep(_SAMPLE_SECONDS)

    answer = driver.answer(*arguments, wait=watch)
    return answer, {"seconds": time.perf_counter() - start, "peak_mb": max(peaks) / 1e6}


def _high_water_mark(pid: int) -> int:
    """The kernel's own record, which has the peaks that fall between two samples."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument(
        "models",
        nargs="+",
        metavar="MODEL[@NAME=SIZE...]",
        help="an ONNX file or a catalog model, with a value of --shape after each @",
    )
    driver.drive("models", flags, measure)
