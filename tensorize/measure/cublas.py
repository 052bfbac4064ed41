"""`bench --against cublas`: a compiled product beside cuBLAS's, both on the GPU's own clock."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from tensorize.frontend.workload import Arrays
from tensorize.intrin import registry
from tensorize.measure.benchmark import OURS, Race, inputs_for, require_hardware, result_of
from tensorize.measure.peers import CUBLAS
from tensorize.runtime.contexts import OPENERS
from tensorize.runtime.cuda.context import CudaContext
from tensorize.runtime.cuda.cublas import TYPES, Cublas, Gemm, Products
from tensorize.runtime.gpu.plan import LoadedPlan
from tensorize.runtime.gpu.timing import holding, in_turns
from tensorize.runtime.model import Model, artifact_of
from tensorize.support.errors import TensorizeError


def race_with_cublas(model: Model, blocks: Sequence[Any], given: Arrays | None) -> Race:
    """`blocks` are what `check` found. All our launches count, and cuBLAS has no epilogue."""
    artifact = artifact_of(model)
    plan = artifact.plan
    if plan.executor != "cuda":
        raise TensorizeError("cublas runs on NVIDIA's GPUs. Give one as --target, or remove it.")
    if len(blocks) != 1 or plan.variation:
        raise TensorizeError(
            f"cublas takes one product of fixed sizes, and this has {len(blocks)}"
            f"{', with sizes that vary' * bool(plan.variation)}. Give an expression such as "
            "'mk,nk->mn' with its --size, or a suite such as deepbench/gemm."
        )
    gemm = _gemm_of(blocks[0], model)
    require_hardware(model)
    arrays, context = inputs_for(model, given), OPENERS[plan.executor]([plan.facts])
    assert isinstance(context, CudaContext)
    with context.current():
        loaded = LoadedPlan(
            context, plan.facts, artifact.files, plan.steps, artifact.weights, plan.arena_bytes
        )
        inputs = [holding(context, arrays[x.name].reshape(-1)) for x in plan.inputs]
        outputs = [context.allocate(x.nbytes) for x in plan.outputs]
        reads, writes = ([x.handle for x in side] for side in (inputs, outputs))
        theirs = Products(cublas := Cublas(context), context, gemm)
        jobs = [lambda: loaded.enqueue(reads, writes), *theirs.checked_jobs()]
        ours, *layouts = in_turns(context, jobs, context.seconds)
    results = [
        result_of(OURS, metadata.version("tensorize"), None, ours),
        result_of(CUBLAS, str(cublas.version), None, min(layouts, key=sum)),
    ]
    return Race(model.threads, results, [])


def _gemm_of(block: Any, model: Model) -> Gemm:
    roles = "batch", "m", "n", "k"
    batch, m, n, k = (math.prod(x.extent for x in block.loops if x.role == y) for y in roles)
    given = registry.instruction(block.instruction).b if block.instruction else model.inputs[0]
    dtype = given.dtype.removeprefix("u")
    if dtype not in TYPES:
        raise TensorizeError(f"cublas has no product of {dtype} here. Remove it from --against.")
    narrow = f"{dtype}_to_{model.outputs[0].dtype}"
    return Gemm(batch, m, n, k, narrow if narrow in TYPES else dtype)
