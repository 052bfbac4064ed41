"""What the drivers share: their flags, and results that say where they come from."""

import argparse
import datetime
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

from tensorize.cli.files import check_writable
from tensorize.measure.timing import interleave
from tensorize.search.records.database import Database
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.support.files import write_whole

_TURN_SECONDS = 0.004
_PACKAGES = ("tensorize", "apache-tvm", "onnxruntime", "numpy")


def parser(description: str | None, timing_flags: bool = True) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("-o", "--output", type=Path, help="the JSON file to write; default: stdout")
    flags.set_defaults(db=None)
    if timing_flags:
        flags.add_argument("--db", type=Path, help="also measure with this tuning database")
        flags.add_argument("--threads", type=int, action="append", help="default: 1, and all cores")
    return flags


def thread_counts(arguments: argparse.Namespace) -> list[int]:
    return arguments.threads or sorted({1, host.cores()})


def databases(arguments: argparse.Namespace) -> dict[bool, Path]:
    """By whether it is tuned. Untuned is an empty database, for the default may have records."""
    untuned = {False: Database(arguments.scratch / "empty.db", write=True).path}
    return untuned | ({True: Database(arguments.db).path} if arguments.db else {})


def database(arguments: argparse.Namespace) -> Path:
    return databases(arguments)[bool(arguments.db)]


def answer(*arguments: str, wait: Callable[[Any], object] = subprocess.Popen.wait) -> Any:
    """The JSON of a `tensorize` command. `wait` is given its process, and returns once it ends."""
    print("tensorize", *arguments, file=sys.stderr)
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "tensorize", *arguments, "--json"]
        wait(process := subprocess.Popen(command, stdout=output))
        output.seek(0)
        if status := process.returncode:
            raise TensorizeError(f"`tensorize {arguments[0]}` exited {status}: {output.read()}")
        return json.load(output)


def median_ms(
    engines: Mapping[str, Callable[[], object]], threads: int, seconds: float
) -> dict[str, float]:
    """Fine enough for differences of 1%, where one thread's own clock can be used.

    That clock stops while others have the core. Turns are short, and each time is taken as a
    share of its round's, which cancels a change of the processor's speed.
    """
    if threads > 1:
        samples = interleave(engines, seconds).samples
        return {name: 1e3 * statistics.median(x) for name, x in samples.items()}

    def turn(run: Callable[[], object]) -> float:
        run()
        start, calls = time.thread_time(), 0
        while (spent := time.thread_time() - start) < _TURN_SECONDS:
            run()
            calls += 1
        return 1e3 * spent / calls

    names, rounds, end = list(engines), [], time.thread_time() + seconds * len(engines)
    while time.thread_time() < end:
        names = [*names[1:], names[0]]
        rounds.append({name: turn(engines[name]) for name in names})
    levels = [statistics.mean(x.values()) for x in rounds]
    return {
        name: statistics.median(levels)
        * statistics.median(x[name] / level for x, level in zip(rounds, levels, strict=True))
        for name in engines
    }


def recorded(name: str, results: dict[str, Any]) -> dict[str, Any]:
    return {
        "command": shlex.join(["python", "-m", f"{__package__}.{name}", *sys.argv[1:]]),
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "cpu": host.processor(),
        "cores": host.cores(),
        # The environment can hold NumPy's library to older instructions.
        "blas": [x["architecture"] for x in threadpool_info() if "architecture" in x],
        "evidence": "hardware",
        "versions": {package: metadata.version(package) for package in _PACKAGES},
    } | results


def write(path: Path | None, record: dict[str, Any]) -> None:
    text = json.dumps(record, indent=1) + "\n"
    if path:
        write_whole(path, text)
    else:
        sys.stdout.write(text)


def drive(
    name: str,
    flags: argparse.ArgumentParser,
    measure: Callable[[argparse.Namespace], dict[str, Any]],
) -> None:
    """`measure` is given the flags, and an empty folder as `scratch`."""
    arguments = flags.parse_args()
    try:
        if arguments.output:
            check_writable(arguments.output, arguments.db)
        with tempfile.TemporaryDirectory(prefix="tensorize-") as scratch:
            arguments.scratch = Path(scratch)
            write(arguments.output, recorded(name, measure(arguments)))
    except TensorizeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
