"""What `python BUNDLE` runs. It needs only NumPy and the driver. Bundles carry this file."""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import time
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from tensorize.bundle.format import Bundle, Json
from tensorize.bundle.progress import Item, Progress
from tensorize.bundle.summary import failures, summarise
from tensorize.bundle.worker import serve
from tensorize.report.text import visible
from tensorize.support.errors import MissingToolError, TensorizeError

# For the driver to start, or to load kernels, which it may have to compile.
DRIVER_SECONDS = 300
# A kernel has hung after so long, and what its case would take at this rate.
KERNEL_SECONDS, SLOWEST_MACS_PER_SECOND = 10, 1e10
DAY_SECONDS = 86400


def main(path: str, arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        f"python {Path(path).name}", description="Check and time this bundle's kernels on a GPU."
    )
    add = parser.add_argument
    add("-o", "--output", default="results.json", metavar="FILE", help="default: results.json")
    add("--only", action="append", metavar="GLOB", help="run the cases of this name; repeatable")
    add("--check-only", action="store_true", help="time nothing, as under compute-sanitizer")
    add("--emulate", action="store_true", help="check without a GPU, where tensorize is installed")
    waiting = f"until a kernel counts as hung; default: {KERNEL_SECONDS}"
    add("--patience", type=_seconds, default=KERNEL_SECONDS, metavar="SECONDS", help=waiting)
    stopping = "start no case after so long; the same command goes on from there"
    add("--minutes", type=_minutes, default=math.inf, metavar="N", help=stopping)
    add("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.serve is not None:
        serve(path, options.serve)
        return 0
    try:
        results = (supervisor := Supervisor(path, options)).run()
    except TensorizeError as error:
        print(f"error: {visible(str(error))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    print(summarise(results))
    if supervisor.has_stopped_early:
        print("The time is up. The same command goes on from here.")
    print(f"Wrote {options.output}. Next: tensorize bundle import {options.output}")
    return int(bool(failures(results)))


class Supervisor:
    """Gives the work to a worker, and what is left to a new one whenever a kernel ends the last."""

    def __init__(self, path: str, options: argparse.Namespace) -> None:
        _check_whole(path)
        self._path, self._options, manifest = path, options, Bundle(path).manifest
        self._timed = not (options.check_only or options.emulate)
        wanted = [
            number
            for number, case in enumerate(manifest["cases"])
            if any(fnmatchcase(case["name"], glob) for glob in options.only or ["*"])
        ]
        if not wanted:
            raise TensorizeError(
                f"No case is named {' or '.join(options.only)}. Give a pattern for names such as "
                f"'{manifest['cases'][0]['name']}'."
            )
        self._progress = Progress(options.output, manifest, wanted, self._timed)
        self._deadline, self.has_stopped_early = time.monotonic() + 60 * options.minutes, False

    def run(self) -> Json:
        if self._progress.resumes:
            print(f"Going on from {self._options.output}.", file=sys.stderr)
        while not self.has_stopped_early and (work := self._progress.work_left()):
            ours, theirs = Pipe()
            command = [sys.executable, self._path, "--serve", str(theirs.fileno())]
            command += ["--emulate"] * self._options.emulate  # it decides whose code runs
            # In a session of its own, so that Ctrl-C reaches only this process.
            with subprocess.Popen(
                command, pass_fds=[theirs.fileno()], start_new_session=True
            ) as worker:
                theirs.close()
                try:
                    request = {"work": work, "time": self._timed, "emulate": self._options.emulate}
                    ours.send_bytes(json.dumps(request).encode())
                    self._follow(ours, items=sum(len(items) for _, items in work))
                finally:
                    worker.kill()
        return self._progress.results

    def _follow(self, link: Connection, items: int) -> None:
        current: tuple[int, Item] | None = None
        # What the GPU is busy with, in words.
        running: str | None = None
        progressed = False
        while items:
            seconds = self._patience(current[0] if current and running else None)
            message: Json = {"broken": f"it hung, and was ended after {seconds or 0:.0f} s"}
            try:
                if link.poll(seconds):
                    message = json.loads(link.recv_bytes())
            except (EOFError, ConnectionError):
                if current is None and progressed:
                    return
                message = {"broken": "it ended the process"}
            if "fatal" in message:
                is_missing = message["status"] == MissingToolError.exit_status
                raise (MissingToolError if is_missing else TensorizeError)(message["fatal"])
            if "device" in message:
                self._progress.on_device(message["device"])
            elif "start" in message:
                current = message["start"]
                # Between cases, and after at least one, so that every run gets further.
                if progressed and message["start"][1] == 0 and time.monotonic() > self._deadline:
                    self.has_stopped_early = True
                    return
            elif "running" in message:
                running = message["running"]
            elif current is None:
                raise MissingToolError(
                    f"The process that uses the GPU could not start: {message['broken']}. "
                    "Check the GPU with its driver's tool: nvidia-smi, rocminfo or clinfo."
                )
            elif "broken" in message:
                failure = ": ".join(filter(None, [running, message["broken"]]))
                return self._record(*current, {"failure": failure})
            else:
                self._record(*current, message["result"])
                current, running, progressed, items = None, None, True, items - 1

    def _patience(self, running_case: int | None) -> float | None:
        """Seconds until the worker counts as hung. What stands in for a GPU is slower than one."""
        if self._options.emulate:
            return None
        if running_case is None or self._progress.results["evidence"] != "hardware":
            return max(DRIVER_SECONDS, self._options.patience)
        macs = self._progress.case(running_case)["macs"]
        return self._options.patience + macs / SLOWEST_MACS_PER_SECOND

    def _record(self, number: int, item: Item, result: Json) -> None:
        self._progress.record(number, item, result)
        outcome = result.get("failure") or result.get("skipped") or "ok"
        name = self._progress.case(number)["name"]
        print(visible(f"{name} [{item}]: {outcome}"), file=sys.stderr)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= DAY_SECONDS:
            return float(text)
    raise argparse.ArgumentTypeError(f"give more than 0 seconds, and at most {DAY_SECONDS}")


def _minutes(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError("give more than 0 minutes")


def _check_whole(path: str) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            is_whole = archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        is_whole = False
    if not is_whole:
        raise TensorizeError(f"{path} is damaged. Copy it to this machine again.")
