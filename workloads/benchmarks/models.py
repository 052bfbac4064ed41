"""Whole models, through the command line: time and memory to compile, error, and speed."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver

_COMMAND = [sys.executable, "-m", "tensorize"]
_SAMPLE_SECONDS = 0.05


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return {"models": [_model(name, arguments, Path(scratch)) for name in arguments.models]}


def _model(name: str, arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    model, *bindings = name.split("@")
    workload = [model, *(f"--shape={binding}" for binding in bindings)]
    report, check = _watched("check", *workload)
    runs = []
    for tuned, db in driver.databases(arguments, scratch).items():
        built, artifact = [*workload, f"--db={db}"], scratch / "model.tzm"
        _, compiling = _watched("compile", *built, f"--output={artifact}")
        _, running = _watched("run", str(artifact))
        verified = _answer("verify", *built)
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
    timed = _answer("bench", *workload, "--against=onnxruntime", f"--threads={threads}")
    times = {x["engine"]: x["median_ms"] for x in timed["results"]}
    speed = times["onnxruntime"] / times["tensorize"]
    print(f"  {speed:.2f} times the speed of onnxruntime", file=sys.stderr)
    return {
        "threads": timed["threads"],
        "speed": speed,
        "median_ms": times,
        "quiet": timed["quiet"],
    }


def _answer(*arguments: str) -> Any:
    print("tensorize", *arguments, file=sys.stderr)
    done = subprocess.run([*_COMMAND, *arguments, "--json"], stdout=subprocess.PIPE)
    return _parsed(arguments[0], done.returncode, done.stdout)


def _watched(*arguments: str) -> tuple[Any, dict[str, float]]:
    """The command's answer, and its wall time and the peak memory of all of its processes."""
    print("tensorize", *arguments, file=sys.stderr)
    with tempfile.TemporaryFile() as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([*_COMMAND, *arguments, "--json"], stdout=output)
        while (status := process.poll()) is None:
            with suppress(psutil.Error, OSError):  # a process has just ended
                total = sum(x.memory_info().rss for x in [process, *process.children(True)])
                peak = max(peak, total, _high_water_mark(process.pid))
            time.sleep(_SAMPLE_SECONDS)
        cost = {"seconds": time.perf_counter() - start, "peak_mb": peak / 1e6}
        output.seek(0)
        return _parsed(arguments[0], status, output.read()), cost


def _high_water_mark(pid: int) -> int:
    """The kernel's own record, which has the peaks that fall between two samples."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))


def _parsed(command: str, status: int, output: bytes) -> Any:
    if status:
        raise TensorizeError(f"`tensorize {command}` ended with status {status}: {output.decode()}")
    return json.loads(output)


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument(
        "models",
        nargs="+",
        metavar="MODEL[@NAME=SIZE...]",
        help="an ONNX file or a catalog model, with a value of --shape after each @",
    )
    driver.drive("models", flags, measure)
