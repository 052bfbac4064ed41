"""Tune in a worker process, which keeps TVM's stubs, logging and aborts out of the user's."""

from __future__ import annotations

import math
import numbers
import os
import pickle
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import cloudpickle

from tensorize.intrin import registry
from tensorize.report.text import visible
from tensorize.search.farm.address import parse_farm
from tensorize.search.job import Job
from tensorize.search.result import Tuning
from tensorize.search.trials.isolation import describe_exit
from tensorize.support.errors import TensorizeError

# Not multiprocessing, whose workers would run the user's script again.
WORKER = (
    "from tensorize.workarounds.eager_torch import keep_torch_from_tvm; keep_torch_from_tvm(); "
    "from tensorize.search.worker import main; main()"
)
# The worker forks, so its libraries must start no threads.
SINGLE_THREADED = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")
LOG_EVERY_SECONDS = 5.0


def run_job(job: Job) -> Tuning:
    _check(job)
    job = replace(job, runner=_runner(job.runner))
    with tempfile.TemporaryDirectory(prefix="tensorize-", ignore_cleanup_errors=True) as folder:
        # Files and not pipes, so that neither process ever waits for the other to read.
        request, log = Path(folder, "job"), Path(folder, "log")
        request.write_bytes(_pickled(job))
        ours, theirs = os.pipe()
        paths = os.pathsep.join(path or os.getcwd() for path in sys.path)
        with request.open("rb") as stdin, log.open("wb") as output, open(ours, "rb") as messages:
            try:
                worker = subprocess.Popen(
                    [sys.executable, "-P", "-c", WORKER, folder, str(theirs)],
                    stdin=stdin,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs],
                    env=os.environ | SINGLE_THREADED | {"PYTHONPATH": paths, "TMPDIR": folder},
                )
            finally:
                os.close(theirs)
            try:
                if result := _listen(messages):
                    return result
                status = worker.wait()
            finally:
                worker.kill()
                worker.wait()
        last_words = log.read_text(errors="replace").strip()[-1500:]
    raise TensorizeError(
        f"The tuning process ended early ({describe_exit(status)}). What it measured is in the "
        f"database; run the same command to go on.\n{last_words}".strip()
    )


def _check(job: Job) -> None:
    def is_number(value: Any, kind: type) -> bool:
        return isinstance(value, kind) and not isinstance(value, bool)

    for flag, value, least in [("trials", job.trials, 0), ("threads", job.threads, 1)]:
        if value is not None and not (is_number(value, int) and value >= least):
            raise TensorizeError(f"--{flag} is {value!r}. Give a whole number from {least} up.")
    if not is_number(job.seed, int):
        raise TensorizeError(f"--seed is {job.seed!r}. Give a whole number.")
    seconds = job.seconds
    if seconds is not None and not (is_number(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise TensorizeError(f"--time is {seconds!r}. Give a number of seconds above 0.")


def _runner(name: Any) -> str:
    text = str(name).strip()
    if text.lower() in ("local", "estimate"):
        return text.lower()
    if not text.lower().startswith("rpc://"):
        raise TensorizeError(
            f"There is no runner '{name}'. Use --runner local, estimate or rpc://HOST:PORT/KEY."
        )
    parse_farm(text)
    return text


def _pickled(job: Job) -> bytes:
    try:
        return cloudpickle.dumps((job, registry.registered()))
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        raise TensorizeError(
            f"The workload, its options or a registered instruction cannot be sent to the tuning "
            f"process ({error}). Give a file's path, an onnx.ModelProto, an IRModule or a "
            "PrimFunc, and plain values."
        ) from None


def _listen(messages: IO[bytes]) -> Tuning | None:
    """Show progress until the result comes: on one line in a terminal, and sparingly in a log."""
    in_terminal, last_logged = sys.stderr.isatty(), -math.inf
    wipe = "\r\x1b[K" if in_terminal else ""
    try:
        while isinstance(message := pickle.load(messages), str):
            passing = message.startswith("Trial")
            if in_terminal or not passing or time.monotonic() > last_logged + LOG_EVERY_SECONDS:
                end = "" if in_terminal and passing else "\n"
                print(wipe + visible(message), end=end, file=sys.stderr, flush=True)
                last_logged = time.monotonic()
    except (EOFError, pickle.UnpicklingError):
        return None
    finally:
        print(wipe, end="", file=sys.stderr, flush=True)
    if isinstance(message, TensorizeError):
        raise message
    return message
