"""Checks of each thing that a ring's main loop takes from the specification on trust."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

from tensorize.bundle.contractions import Contraction
from tensorize.bundle.fused import program_of
from tensorize.compiler.program import Program
from tensorize.graph.policy import Policy
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.kernel import Config, Kernel
from tensorize.targets.target import Target

# Of the many widths: one that every type has, and one whose tiles are barely swizzled across k.
WIDTHS = {"wgmma": (128, 24), "tcgen05": (128, 16)}
# Each is tried on top of the default, as far as the family has its knobs.
CHANGES: tuple[Config, ...] = (
    {"consumers": 1, "depth": 1, "relay": 0},
    {"consumers": 2, "alternate": 0, "rows": 64, "depth": 2, "slots": 2},
    {"consumers": 2, "alternate": 1, "rows": 64, "columns": 32, "relay": 1},
    {"consumers": 2, "alternate": 0, "rows": 128, "columns": 64, "slots": 3},
    {"consumers": 1, "rows": 64, "columns": 64, "relay": 1, "cluster": 2},
)
# An image with its channels last, the filter's sides, and what differs between the dimensions.
CONVOLUTIONS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "conv1d": ((2, 150, 24), (5,), {"padding": (3, 1), "dilation": 2}),
    "conv2d": ((3, 19, 23, 72), (3, 5), {"padding": (1, 2, 0, 3), "strides": (2, 1)}),
    "conv2d_1x1": ((2, 15, 17, 64), (1, 1), {"strides": (2, 2)}),
    "conv3d": ((1, 5, 8, 11, 16), (2, 3, 3), {"padding": (0, 1, 2, 1, 1, 0), "strides": (1, 1, 2)}),
}


def products_for(record: Instruction) -> dict[str, tuple[tuple[int, int, int], str, str]]:
    """As `suite.PRODUCTS`, but with rows that TMA can take."""
    if record.shape.n not in WIDTHS[record.family]:
        return {}
    across = "kn" if record.b.staged_bytes == 2 else "nk"
    return {
        "aligned": ((128, 256, 256), "mk", "nk"),
        "ragged": ((67, 296, 176), "mk", across),
        "transposed": ((144, 80, 208), "km", across),
    }


def loop_checks(target: Target) -> Iterator[Contraction]:
    for name, program in _programs(target):
        (kernel,) = (x for x in program.kernels if isinstance(x, Kernel) and x.mapping)
        space = target.space(kernel)
        changed = (space.normalise({**space.default, **change}) for change in CHANGES)
        configs = {str(x): x for x in (space.default, *changed) if x}
        constants, name = program.graph.constants, f"instruction/{_family(target)}/{name}"
        yield Contraction(name, kernel, list(configs.values()), constants, timed=False)


def _family(target: Target) -> str:
    return target.chip.on_request[0].family


def _programs(target: Target) -> Iterator[tuple[str, Program]]:
    policy = Policy("fp16", instruction=_family(target))

    def weight(*shape: int) -> Any:
        return relax.const(np.ones(shape, "float16"))

    # More tiles than blocks, so that the ring runs on from one into the next.
    inputs = {"a": ((3, 1100, 200), "float16"), "b": ((3, 200, 136), "float16")}
    batched = partial(relax.op.matmul, out_dtype="float32")
    yield "batched", program_of(batched, inputs, target, policy)

    # A result of 16 bits, which TMA can store.
    yield "stored", program_of(relax.op.matmul, inputs, target, policy)

    def converted(x: Any) -> Any:
        return relax.op.matmul(x, relax.op.astype(weight(164, 200), "float32"))

    yield "converted", program_of(converted, {"x": ((1500, 164), "float32")}, target, policy)

    for name, (image, sides, options) in CONVOLUTIONS.items():
        letters, operator = "DHW"[-len(sides) :], getattr(relax.op.nn, f"conv{len(sides)}d")
        options = options | {"data_layout": f"N{letters}C", "kernel_layout": f"{letters}IO"}
        filters = weight(*sides, image[-1], 40)
        body = partial(operator, weight=filters, out_dtype="float32", **options)
        yield name, program_of(body, {"image": (image, "float16")}, target, policy)
