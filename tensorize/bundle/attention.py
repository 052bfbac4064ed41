"""Attention in the forms that take the fused kernel down each of its paths."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from tensorize.frontend.load import load_workload
from tensorize.frontend.workload import Workload


class Form(NamedTuple):
    queries: int
    keys: int
    head_size: int
    # The heads of K and V, and those of Q that share each.
    groups: int
    members: int = 1
    # What is added to the scores of later keys, if anything.
    hidden: float | None = None
    has_bias: bool = False


FORMS = {
    "ragged_with_bias": Form(77, 141, 40, groups=3, has_bias=True),
    "grouped_causal": Form(150, 211, 64, groups=2, members=4, hidden=-np.inf),
    # The first rows see no key, and so average them all.
    "fully_masked_rows": Form(200, 170, 32, groups=2, hidden=float(np.finfo("float32").min)),
    "1024_by_64": Form(1024, 1024, 64, groups=16),
    "1024_by_128_causal": Form(1024, 1024, 128, groups=2, members=4, hidden=-np.inf),
}


def attention_workloads() -> Iterator[Workload]:
    for name, form in FORMS.items():
        yield replace(load_workload(_module(form)), name=f"attention/{name}")


def _module(form: Form) -> Any:
    queries, keys, size, groups, members, hidden, has_bias = form
    shapes = {"Q": (groups, members, queries, size)}
    shapes |= dict.fromkeys("KV", (groups, 1, keys, size))
    if has_bias:
        shapes["bias"] = groups, members, queries, keys
    inputs = [relax.Var(name, relax.TensorType(x, "float16")) for name, x in shapes.items()]
    builder = relax.BlockBuilder()
    with builder.function("main", inputs):
        q, k, v, *biases = (op.astype(x, "float32") for x in inputs)
        products = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2]))
        scores = op.multiply(products, relax.const(size**-0.5, "float32"))
        if hidden is not None:
            is_seen = np.tri(queries, keys, keys - queries, dtype=bool)
            biases.append(relax.const(np.where(is_seen, 0, hidden).astype("float32")))
        for bias in biases:
            scores = op.add(scores, bias)
        builder.emit_func_output(op.matmul(op.nn.softmax(scores), v))
    return builder.get()
