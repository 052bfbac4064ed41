"""Measure on this machine all that the manual's generated tables show, and rewrite them."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorize.support.errors import TensorizeError
from tensorize.support.files import write_whole
from tensorize.workloads.benchmarks import pages, peer_tables

Json = dict[str, Any]
SUMMARY = ["Against NumPy", "Cases", "Geometric mean", "Worst", "Slower than NumPy"]


def _summary(name: str, speeds: Mapping[str, float]) -> list[str]:
    worst = min(speeds, key=speeds.__getitem__)
    losses = ", ".join(f"`{x}` {speed:.2f}" for x, speed in speeds.items() if speed < 1)
    mean = statistics.geometric_mean(speeds.values())
    return [
        name,
        str(len(speeds)),
        f"{mean:.2f}",
        f"{speeds[worst]:.2f}, `{worst}`",
        losses or "None",
    ]


def _programs(log: Json) -> Iterator[str]:
    times = {x["workload"].partition("/")[2]: x["runs"][0]["median_ms"] for x in log["programs"]}
    variants = {"default": "As written", "bf16": "With `--precision bf16`"}
    rows = [
        _summary(label, {name: x["numpy"] / x[variant] for name, x in times.items()})
        for variant, label in variants.items()
    ]
    yield pages.table(SUMMARY, rows)


def _contractions(log: Json) -> Iterator[str]:
    rows = {x["workload"].partition("/")[2]: x for x in log["contractions"]}
    yield pages.table(SUMMARY, [_summary("TCCG", {x: y["speed"] for x, y in rows.items()})])
    shares = [x["share"] for x in rows.values()]
    yield (
        f"They run at {min(shares):.0%} to {max(shares):.0%} of their rooflines, "
        f"and half of them above {statistics.median(shares):.0%}."
    )


def _awkward(log: Json) -> Iterator[str]:
    (run,) = log["runs"]
    rows = [
        [
            x["shape"],
            f"{x['median_ms']['default']:.3f}",
            f"{x['speedup']:.2f}",
            f"{x['seconds']:.0f}",
        ]
        for x in run["shapes"]
    ]
    rows.append(["Geometric mean", "", f"{run['geometric_mean']:.2f}", ""])
    yield pages.table(["Shape, m x k x n", "Untuned, ms", "Gain", "Tuning, s"], rows)


def _against_stock(log: Json) -> Iterator[str]:
    headings = ["Shape", "Our rules, ms", "Trials", "Stock's, ms", "Trials", "`compile`, ms"]
    rows = []
    for x in log["shapes"]:
        ours, stock, compiled = (f"{x['median_ms'][n]:.3f}" for n in ("rules", "stock", "compile"))
        rows.append([x["shape"], ours, str(x["trials"]), stock, str(x["stock_trials"]), compiled])
    yield pages.table(headings, rows)
    if others := sorted({x["stock_searched_on"] for x in log["shapes"]} - {log["cpu"]}):
        yield f"Stock's search ran on an {' or an '.join(others)}; its best were timed again here."


def _measured(describe: Callable[[Json], Iterator[str]]) -> Callable[[Json], Iterator[str]]:
    def paragraphs(log: Json) -> Iterator[str]:
        yield from describe(log)
        _, _, module, *flags, _, path = shlex.split(log["command"])
        command = shlex.join([module.rpartition(".")[2], *flags])
        yield f"Measured on hardware on {log['date'][:10]}, {log['cpu']}: [`{command}`](../{path})."

    return paragraphs


# Each driver's flags, and the paragraphs for its log.
SECTIONS: dict[str, tuple[str, Callable[[Json], Iterator[str]]]] = {
    "against_peers": ("--seconds 1.5", peer_tables.sections),
    "programs": ("--threads 1 --seconds 0.1", _measured(_programs)),
    "contractions": ("", _measured(_contractions)),
    "awkward": ("--threads 2", _measured(_awkward)),
    "against_stock": ("logs/stock-search", _measured(_against_stock)),
}


def log_of(driver: str) -> Path:
    return Path("logs", f"{driver.replace('_', '-')}.json")


def rewritten(text: str, root: Path) -> str:
    for name, (_, paragraphs) in SECTIONS.items():
        log = json.loads((root / log_of(name)).read_text())
        text = pages.with_section(text, name, paragraphs(log))
    return text


def main() -> None:
    flags = argparse.ArgumentParser(description=f"{__doc__} Run it in the project's root.")
    flags.add_argument("--only", nargs="*", choices=SECTIONS, help="keep the others' logs")
    flags.add_argument("--docs", type=Path, default=Path("docs/performance.md"))
    arguments = flags.parse_args()
    for name in SECTIONS:
        pages.check_markers(arguments.docs, name)
    for name in SECTIONS if arguments.only is None else arguments.only:
        command = ["-m", f"{__package__}.{name}", *SECTIONS[name][0].split(), "-o", log_of(name)]
        if status := subprocess.run([sys.executable, *map(str, command)]).returncode:
            raise TensorizeError(f"{name} exited {status}. Name the rest with --only.")
    write_whole(arguments.docs, rewritten(arguments.docs.read_text(), Path()))


if __name__ == "__main__":
    try:
        main()
    except TensorizeError as error:
        sys.exit(f"error: {error}")
