"""How opening, looking up and merging grow with the records in a tuning database."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from tensorize.search.records.database import Database, best_configs
from tensorize.search.records.record import Record
from tensorize.search.records.upkeep import merge
from tensorize.workloads.benchmarks import driver

RECORDS_PER_KERNEL = 200


def _key(number: int) -> str:
    return f"avx512.fma.f32 batch=1 m={number} n=384 k=1536 a=float32[1536,1] b=constant c=[384,1]"


def _filled(path: Path, count: int) -> Path:
    Database(path, write=True).add(
        Record(
            key=_key(at % (count // RECORDS_PER_KERNEL)),
            chip="x86:znver4",
            device="made up",
            config={"rows": at % 14, "columns": at % 4, "depth": at},
            seconds=1e-3 + at % 97 * 1e-5,
            default_seconds=1.5e-3,
            features=tuple(at / (n + 1) for n in range(24)),
        )
        for at in range(count)
    )
    return path


def _one_size(folder: Path, count: int) -> dict[str, Any]:
    source, lookups = _filled(folder / f"{count}.db", count), []
    for number in range(21):
        start = time.perf_counter()
        assert best_configs(source, "x86:znver4")[_key(number)]
        lookups.append(time.perf_counter() - start)
    start = time.perf_counter()
    assert merge(folder / f"merged-{count}.db", [source])["added"] == count
    return {
        "records": count,
        "merge_us_per_record": (time.perf_counter() - start) / count * 1e6,
        "open_and_lookup_ms": statistics.median(lookups) * 1e3,
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"sizes": [_one_size(arguments.scratch, count) for count in (10_000, 30_000, 100_000)]}


if __name__ == "__main__":
    driver.drive("database", driver.parser(__doc__), measure)
