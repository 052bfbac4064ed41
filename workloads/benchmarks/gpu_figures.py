"""What can be told of untuned GPU kernels without a GPU: from their machine code, and emulated.

For each launch: its share of the processors, its main loop's instructions for each matrix
instruction, and its spills. Single operators and a few layers are also emulated launch by launch,
for the sectors that they touch and for bank conflicts. Nothing here is a time.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from tensorize.compiler.build import build
from tensorize.compiler.passes import prepare
from tensorize.emulate.simt.executor import EmulatedGpu
from tensorize.executors import start
from tensorize.frontend.load import load_workload, load_workloads
from tensorize.frontend.workload import Workload
from tensorize.graph.policy import Policy
from tensorize.measure.inputs import made_up_inputs
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.launches import launches_of
from tensorize.search.estimate.listing import read_kernel
from tensorize.support import packages
from tensorize.targets.parse import parse_target
from tensorize.workloads import operators
from tensorize.workloads.benchmarks import driver

MATRIX = r"\b([HIQDO]MMA|[HIQ]GMMA|UTC\w+MMA|v_mfma|v_wmma)"
TRITON = "triton==3.9.0"
MODELS = ("minilm", "resnet50", "mobilenet-v2")
# A launch has enough work if the chip's peaks need so long for it, in seconds; a large one, this.
ENOUGH, LARGE = 1e-6, 20e-6
FILLED, SECTORS_USED, LANE_BYTES = 0.8, 0.9, 8


def _workloads(groups: list[str]) -> Iterator[tuple[str, str, Workload]]:
    for name, make in operators.CASES.items() if "operators" in groups else ():
        yield "operators", name, load_workload(make())
    for batch, channels in product((16, 32), (64, 128, 256, 512)) if "layers" in groups else ():
        side = 56 * 64 // channels  # as in ResNet-50
        layer = operators.convolution((batch, channels, side, side), channels, 3, 1)
        yield "layers", f"n{batch}_c{channels}", load_workload(layer)
    for name in MODELS if "models" in groups else ():
        yield "models", name, load_workload(name)
    for suite, dtype in ("deepbench/gemm", "float16"), ("deepbench/conv", None):
        for workload in load_workloads(suite, dtype=dtype) if suite in groups else ():
            yield suite, workload.name, workload


def _emulated(artifact: Artifact, lanes: int) -> list[dict[str, Any]]:
    executor = start(artifact, emulate=True)
    assert isinstance(executor, EmulatedGpu)
    outputs = [np.empty(x.shape, x.dtype) for x in artifact.plan.outputs]
    counts = executor.counted(list(made_up_inputs(artifact.plan.inputs).values()), outputs)
    return [
        {
            "sectors_used": round(x.memory["bytes"] / 32 / x.memory["sectors"], 3),
            "lane_bytes": round(x.memory["bytes"] / lanes / x.memory["requests"], 1),
            "conflicts": x.conflicts.total(),
        }
        for x in counts
    ]


def _launches(workload: Workload, target: Any, emulates: bool) -> list[dict[str, Any]]:
    artifact, listings = build(prepare(workload, target, Policy("fp16")), {}, emit=True)
    rows, peaks = launches_of(artifact.plan), target.roofline
    counts = _emulated(artifact, target.device.lanes) if emulates else [{}] * len(rows)
    found: dict[str, dict[str, Any]] = {}
    for launch, counted in zip(rows, counts, strict=True):
        if (symbol := launch["kernel"]) in found:
            continue
        work, code = artifact.plan.facts["work"][symbol], read_kernel(listings, symbol, MATRIX)
        memory, arithmetic = (
            work["bytes"] / peaks.bandwidth / 1e9,
            2 * work.get("macs", 0) / peaks.two_bytes / 1e12,
        )
        mnemonic = code and code.loop_products and re.search(MATRIX, " ".join(code.main_loop))
        found[symbol] = {
            "kernel": symbol,
            "least_seconds": float(f"{max(memory, arithmetic):.3g}"),
            "bound": "memory" if memory > arithmetic else "arithmetic",
            "filled": round(min(1, launch["grid"][0] / target.device.processors), 2),
            "spill_bytes": launch["spill_bytes"],
            "unit": mnemonic[0] if mnemonic else None,
            "per_product": round(len(code.main_loop) / code.loop_products, 2)
            if code and mnemonic
            else None,
            **counted,
        }
    return list(found.values())


def _share(rows: list[dict[str, Any]], passes: Any) -> dict[str, Any]:
    missed = [f"{x['workload']} {x['kernel']}" for x in rows if not passes(x)]
    return {"of": len(rows), "met": len(rows) - len(missed), "missed": missed}


def _spread(rows: list[dict[str, Any]]) -> list[float]:
    """The least, the median and the most."""
    values = [x["per_product"] for x in rows if x["per_product"]]
    return [round(float(x), 2) for x in np.percentile(values, [0, 50, 100])] if values else []


def _beside_triton(target: Any, scratch: Path) -> dict[str, Any]:
    """Instructions for each matrix instruction, at Triton's best of a few usual tiles."""
    chip, name = target.architecture.name, TRITON.replace("==", "-")
    folder = packages.install(name, lambda into: packages.from_wheels([TRITON], into))
    settings = os.environ | {"PYTHONPATH": str(folder), "TRITON_HOME": str(folder)}
    (listings := scratch / chip).mkdir()
    script = Path(__file__).with_name("triton_kernels.py")
    subprocess.run([sys.executable, "-P", script, chip, listings], check=True, env=settings)
    ours = {
        "gemm": operators.operator("MatMul", (4096, 4096), (4096, 4096)),
        "convolution": operators.convolution((32, 256, 14, 14), 256, 3, 1),
    }
    found = {}
    for kernel, model in ours.items():
        texts = {x.stem.split()[1]: x.read_bytes() for x in listings.glob(f"{kernel} *.s")}
        codes = {tile: read_kernel({"k.s": text}, "k", MATRIX) for tile, text in texts.items()}
        theirs = {
            tile: round(len(x.main_loop) / x.loop_products, 2)
            for tile, x in codes.items()
            if x and x.loop_products
        }
        own = [
            x["per_product"] for x in _launches(load_workload(model), target, False) if x["unit"]
        ]
        found[kernel] = {"ours": own[0], "triton": dict(sorted(theirs.items()))}
    return found


def _chip(name: str, groups: list[str], scratch: Path) -> dict[str, Any]:
    target, rows = parse_target(name), []
    for group, label, workload in _workloads(groups):
        print(name, label, file=sys.stderr)
        launches = _launches(workload, target, emulates=group in ("operators", "models"))
        rows += [{"group": group, "workload": label, **x} for x in launches]
    enough = [x for x in rows if x["least_seconds"] >= ENOUGH]
    streams = [x for x in enough if x["bound"] == "memory" and "sectors_used" in x]
    large = [x for x in rows if x["bound"] == "arithmetic" and x["least_seconds"] >= LARGE]
    batches = [x for x in rows if x["group"] == "layers"]
    return {
        "chip": target.chip.name,
        "filled": _share(enough, lambda x: x["filled"] >= FILLED),
        "whole_sectors": _share(
            streams, lambda x: x["sectors_used"] >= SECTORS_USED and x["lane_bytes"] >= LANE_BYTES
        ),
        "no_spills": _share(rows, lambda x: not x["spill_bytes"]),
        "no_conflicts": _share([x for x in rows if "conflicts" in x], lambda x: not x["conflicts"]),
        "large_gemm_per_product": _spread([x for x in large if x["group"] == "deepbench/gemm"]),
        "convolution_per_product": _spread(batches),
        "beside_triton": _beside_triton(target, scratch) if "triton" in groups else None,
        "units_of_large_products": sorted({str(x["unit"]) for x in large}),
        "launches": [" ".join(map(str, x.values())) for x in rows],
    }


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    groups = arguments.group or GROUPS
    chips = [
        _chip(name, groups, arguments.scratch)
        for name in arguments.target or ["sm_80", "sm_90", "sm_100", "gfx942"]
    ]
    return {"evidence": "compiled and emulated", "chips": chips}


GROUPS = ["operators", "layers", "models", "deepbench/gemm", "deepbench/conv", "triton"]

if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("--target", action="append", help="default: sm_80, sm_90, sm_100 and gfx942")
    flags.add_argument("--group", action="append", choices=GROUPS, help="default: all")
    driver.drive("gpu_figures", flags, measure)
