"""Whether the matcher uses a band where it is faster: filters with one, without, and its choice."""

import argparse
import statistics
from itertools import product
from typing import Any

from tensorize.frontend.load import load_workload
from tensorize.targets.parse import parse_target
from tensorize.workloads.benchmarks import driver
from tensorize.workloads.benchmarks.programs import timed

# Other sizes than those that the model's rates were fitted on.
FILTERS = [
    *(("O[y,x] += I[y+r,x+s] * W[r,s]", f"y=300,x=400,r={n},s={n}") for n in (3, 7, 11, 21)),
    *(("O[x] += I[x+s] * W[s]", f"x=100000,s={n}") for n in (5, 31, 127)),
    *(("O[y,x] += I[y+r,x] * W[r]", f"y=400,x=300,r={n}") for n in (5, 48)),
    *(("O[x] += I[4*x+s] * W[s]", f"x=40000,s={n}") for n in (12, 80)),
    ("O[c,y,x] += I[c,y+r,x+s] * W[c,r,s]", "c=48,y=28,x=28,r=5,s=5"),
]
TYPES = ("float32", "bfloat16", "I=uint8,W=int8")


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    family = parse_target("host").chip.instructions[0].family
    variants: dict[str, dict[str, Any]] = {
        "default": {},
        "band": {"instruction": family},
        "none": {"instruction": "none"},
    }
    filters: list[dict[str, Any]] = []
    db, counts = driver.database(arguments), driver.thread_counts(arguments)
    for (text, sizes), dtype, threads in product(FILTERS[: arguments.first], TYPES, counts):
        workload = load_workload(text, sizes=sizes, dtype=dtype)
        run = timed(workload, variants, db, threads, arguments.seconds)
        times, is_banded = run["median_ms"], run["ran"]["default"]["banded"]
        loss = times["band" if is_banded else "none"] / min(times["band"], times["none"])
        facts = {"expression": text, "sizes": sizes, "dtype": dtype, "threads": threads}
        filters.append(facts | {"chose_band": is_banded, "loss": loss, "median_ms": times})
    losses = [x["loss"] for x in filters]
    return {
        "chose_the_faster": losses.count(1),
        "mean_loss": statistics.geometric_mean(losses),
        "worst_loss": max(losses),
        "filters": filters,
    }


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument("--first", type=int, help="only so many of the filters")
    flags.add_argument("--seconds", type=float, default=0.05, help="for each form of each filter")
    driver.drive("bands", flags, measure)
