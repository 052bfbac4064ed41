"""The catalog's real models: each verified on the host, and built for every other family.

Rows that the output file already has are kept, unless they are made again.
"""

import argparse
import json
import os
import sys
from typing import Any

import tensorize
from tensorize.frontend.load import load_workload
from tensorize.frontend.workload import Workload
from tensorize.support.errors import TensorizeError
from tensorize.workloads.benchmarks import driver

MODELS = (
    *("minilm-published", "minilm-int8", "bert-base", "distilgpt2", "vit-base"),
    *("whisper-tiny-encoder", "resnet18", "resnet50-published", "resnet50-int8", "mobilenet-v2"),
)
# The precision that puts float32 models on each chip's matrix instructions.
TARGETS = {
    "host": "keep",
    "cuda:sm_80": "fp16",
    "rocm:gfx942": "fp16",
    "intel:pvc": "fp16",
    "aarch64:sme2": "keep",
}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    is_there = arguments.output and arguments.output.exists()
    earlier = json.loads(arguments.output.read_text())["models"] if is_there else {}
    for name in arguments.models or MODELS:
        workload = load_workload(name)
        for target in arguments.target or TARGETS:
            start = sum(os.times()[:4])
            try:
                row = _verified(workload) if target == "host" else _built(workload, target)
            except TensorizeError as error:
                row = {"ok": False, "error": str(error)}
            row["cpu_seconds"] = round(sum(os.times()[:4]) - start, 1)
            print(name, target, row, file=sys.stderr)
            earlier.setdefault(name, {})[target] = row
    return {"evidence": "as each row says", "models": earlier}


def _verified(workload: Workload) -> dict[str, Any]:
    result = tensorize.verify(workload).to_json()
    keys = "ok", "evidence", "reference", "max_error", "tolerance", "notes"
    return {key: result[key] for key in keys}


def _built(workload: Workload, target: str) -> dict[str, Any]:
    model = tensorize.compile(workload, target, precision=TARGETS[target])
    plan = model._artifact.plan
    return {
        "ok": not model._source_only,
        "evidence": "compiled only",
        "precision": TARGETS[target],
        "instructions": plan.instructions,
        "launches": len(plan.steps),
    }


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("models", nargs="*", metavar="MODEL", help="default: all ten")
    flags.add_argument("--target", action="append", choices=TARGETS, help="default: all five")
    driver.drive("families", flags, measure)
