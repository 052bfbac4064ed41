"""Compare Intel's main loops by what they must move, and by their machine code. Nothing is run."""

import argparse
import re
from dataclasses import replace
from typing import Any

from tensorize.compiler.build import build
from tensorize.compiler.operands import copy_operands
from tensorize.compiler.passes import PASSES, program_of
from tensorize.frontend.load import load_workload
from tensorize.graph.lift import lift
from tensorize.graph.policy import Policy
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.key import contraction_key
from tensorize.kernels.simt.contraction import Matrix
from tensorize.kernels.simt.runs import item_bytes
from tensorize.kernels.simt.tiling import Tiling
from tensorize.search.estimate.listing import read_kernel
from tensorize.support.errors import MissingToolError
from tensorize.targets.intel import tools
from tensorize.targets.parse import parse_target
from tensorize.tir.expressions import dtype_of, loads_in, size_of
from tensorize.workloads.benchmarks import driver

WORKLOADS = {
    "plain": ("C[m,n] += A[m,k] * B[k,n]", "float16"),
    "scaled": ("C[m,n] += A[m,k] * W[k,n] * S[k//128,n]", "A=float16,W=int8,S=float16"),
}


def _traffic(tiling: Tiling, is_staged: bool) -> dict[str, float]:
    """Over the whole launch. Scales and results are left out."""
    problem = tiling.problem
    loaded = local = conversions = 0.0
    sides: list[tuple[Matrix, int, int]] = [
        (problem.a, tiling.counts.n, tiling.warps_n),
        (problem.b, tiling.counts.m, tiling.warps_m),
    ]
    for matrix, blocks, warps in sides:
        read = max(loads_in(matrix.value), key=lambda x: size_of(x.source))
        elements, readings = size_of(read.source), blocks * (1 if is_staged else warps)
        loaded += elements * item_bytes(read) * readings
        local += is_staged * elements * matrix.operand.staged_bytes * blocks * (1 + warps)
        if dtype_of(read) != matrix.operand.carrier:
            conversions = readings
    return {
        "global_gb": round(loaded / 1e9, 2),
        "local_gb": round(local / 1e9, 2),
        "conversions_per_weight": conversions,
        "barriers_per_work_group": tiling.counts.k * is_staged,
    }


def _compare(chip: str, name: str, size: int) -> list[dict[str, Any]]:
    expression, dtype = WORKLOADS[name]
    workload = load_workload(expression, sizes=dict.fromkeys("mnk", size), dtype=dtype)
    target: Any = parse_target(f"intel:{chip}")
    # The loops differ most on an operand that they compute, so it is not copied first.
    passes = [x for x in PASSES if x.name != copy_operands.__name__]
    program = program_of(workload, replace(lift(workload), policy=Policy("fp16")), target, passes)
    (kernel,) = program.kernels
    assert isinstance(kernel, Kernel)
    space, rows = target.space(kernel), []
    for loop in space.knobs["loop"]:
        config = space.default_of(loop)
        artifact, listings = build(program, {contraction_key(kernel): [config]}, emit=True)
        if why := artifact.plan.facts.get("source_only"):
            raise MissingToolError(f"There is no machine code to read: {why}. Use a newer ocloc.")
        ((symbol, facts),) = artifact.plan.facts["kernels"].items()
        code, tiling = read_kernel(listings, symbol, r"\bdpas\."), space.tiling(config)
        assert code is not None
        rows.append(
            {"chip": chip, "workload": name, "is_default": config == space.default}
            | {"config": config, "block": list(tiling.block), "resident": tiling.resident}
            | _traffic(tiling, loop != "direct")
            | {key: facts[key] for key in ("registers", "spill_bytes", "local_bytes")}
            | {"dpas": code.loop_products, "instructions": len(code.main_loop)}
            | {"sends": sum(bool(re.search(r"\bsend\.", line)) for line in code.main_loop)}
        )
    return rows


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    pairs = [(chip, name) for chip in arguments.chip or ("pvc", "dg2") for name in WORKLOADS]
    rows = [row for chip, name in pairs for row in _compare(chip, name, arguments.size)]
    return {"evidence": "compiled", "ocloc": tools.ocloc().version_text, "kernels": rows}


if __name__ == "__main__":
    flags = driver.parser(__doc__, timing_flags=False)
    flags.add_argument("--chip", action="append", help="default: pvc and dg2")
    flags.add_argument("--size", type=int, default=4096, help="of m, n and k")
    driver.drive("intel_loops", flags, measure)
