"""One artifact for all lengths, against one that is compiled for each."""

import argparse
import functools
import statistics
import sys
from typing import Any

import tensorize
from tensorize.measure.inputs import made_up_inputs
from tensorize.measure.timing import interleave
from tensorize.workloads.benchmarks import driver

LENGTHS = (16, 37, 128, 384)


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    runs, db = [], driver.database(arguments)
    for threads in driver.thread_counts(arguments):
        build = functools.partial(tensorize.compile, arguments.model, db=db, threads=threads)
        variable = build(shapes={"batch_size": "1..", "sequence_length": "1.."})
        for length in LENGTHS:
            fixed = build(shapes={"batch_size": 1, "sequence_length": length})
            inputs, models = made_up_inputs(fixed.inputs), {"fixed": fixed, "variable": variable}
            engines = {name: functools.partial(x.run, inputs) for name, x in models.items()}
            samples = interleave(engines, arguments.seconds).samples
            times = {name: statistics.median(x) * 1e3 for name, x in samples.items()}
            ratio = times["variable"] / times["fixed"]
            runs.append({"threads": threads, "length": length, "median_ms": times, "ratio": ratio})
            print(runs[-1], file=sys.stderr)
    return {"model": arguments.model, "runs": runs}


if __name__ == "__main__":
    flags = driver.parser(__doc__)
    flags.add_argument("model", nargs="?", default="minilm-published")
    flags.add_argument("--seconds", type=float, default=1.0, help="for each artifact and length")
    driver.drive("lengths", flags, measure)
