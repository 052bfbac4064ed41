"""A product with bias and GELU in one kernel, beside cuBLAS's and a kernel for the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from tensorize.bundle.data import SMALL_INTEGERS, repeating
from tensorize.bundle.format import Json
from tensorize.bundle.writer import Writer
from tensorize.compiler.build import build
from tensorize.compiler.passes import prepare
from tensorize.compiler.program import Program
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.targets.target import Target

# m, n and k: a large product, and BERT-base's feed-forward layer at two batch sizes.
SHAPES = ((8192, 4096, 4096), (16384, 3072, 768), (512, 3072, 768))


def program_of(
    body: Callable[..., Any], inputs: dict[str, tuple[Any, str]], target: Target, policy: Policy
) -> Program:
    """`inputs` gives the shape and the type of each of the body's parameters."""
    builder = relax.BlockBuilder()
    variables = [relax.Var(name, relax.TensorType(*kind)) for name, kind in inputs.items()]
    with builder.function("main", variables):
        builder.emit_func_output(builder.emit(body(*variables), "out"))
    return prepare(load_workload(builder.get()), target, policy)


def _finished(product: Any, bias: Any) -> Any:
    total = relax.op.add(relax.op.astype(product, "float32"), bias)
    return relax.op.astype(relax.op.nn.gelu(total), "float16")


def fused_program(target: Target, m: int, n: int, k: int) -> Program:
    def layer(x: Any, weight: Any, bias: Any) -> Any:
        return _finished(relax.op.matmul(x, relax.op.permute_dims(weight), "float32"), bias)

    inputs = {"x": ((m, k), "float16"), "weight": ((n, k), "float16"), "bias": ((n,), "float32")}
    return program_of(layer, inputs, target, Policy())


def second_kernel(writer: Writer, target: Target, m: int, n: int) -> Json:
    """A case with one variant, whose first input is the product in float16."""
    inputs = {"product": ((m, n), "float16"), "bias": ((n,), "float32")}
    artifact, _ = build(program_of(_finished, inputs, target, Policy()), {})
    arrays = np.zeros(m * n, "float16"), repeating(SMALL_INTEGERS.astype("float32"), n, 0)
    return {
        "inputs": [writer.blob(x) for x in arrays],
        "outputs": [{"nbytes": arrays[0].nbytes}],
        "variants": [writer.whole(artifact)],
    }
