"""What one kernel moves and computes."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.expressions import (
    Buffer,
    Expr,
    as_choice,
    dtype_of,
    extent_of,
    loads_in,
)
from tensorize.graph.ir import Opaque
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.work import bytes_moved
from tensorize.report.roofline import Roofline
from tensorize.rules.mapping import Decision


class Demand(NamedTuple):
    bytes: int
    weight_bytes: int
    # As the bytes that the chip could move in the same time.
    arithmetic: float

    @property
    def cost(self) -> float:
        return max(self.bytes, self.arithmetic)


def demand_of(
    kernel: Kernel | Opaque, decisions: Mapping[Any, Decision], roofline: Roofline | None
) -> Demand:
    return Demand(*bytes_moved(kernel), _arithmetic(kernel, decisions, roofline) if roofline else 0)


def _arithmetic(
    kernel: Kernel | Opaque, decisions: Mapping[Any, Decision], roofline: Roofline
) -> float:
    """Only the terms of reductions count."""
    if isinstance(kernel, Opaque):
        sums = [
            (decisions[x].mapping if x in decisions else None, x.macs or 0, "float32")
            for x in kernel.products
        ]
    elif kernel.attention:
        sums = [(mapping, 0, "float32") for mapping in kernel.mappings]
    else:
        sums = [
            (kernel.mapping, x.points * extent_of(kernel.rows), dtype_of(x.reduction.total))
            for x in kernel.stages
            if x.reduction
        ]
    return sum(
        (mapping.issued_macs if mapping else terms)
        / roofline.macs_per_byte(mapping.instruction if mapping else None, dtype)
        for mapping, terms, dtype in sums
    )


def kind_of(kernel: Kernel | Opaque, checks: Container[Buffer]) -> str:
    if isinstance(kernel, Opaque):
        return "function"
    if kernel.stages[-1].output in checks:
        return "check"
    if any(loads_in(x.indices) for stage in kernel.stages for x in loads_in(stage.expressions)):
        return "gather"
    if any(stage.reduction for stage in kernel.stages):
        return "reduction"
    return "copy" if all(_only_moves(stage.value) for stage in kernel.stages) else "elementwise"


def _only_moves(value: Expr) -> bool:
    if isinstance(value, tirx.Cast):
        return _only_moves(value.value)
    if choice := as_choice(value):
        return not loads_in(choice[0]) and all(map(_only_moves, choice[1:]))
    return isinstance(value, TensorLoad | tirx.IntImm | tirx.FloatImm)
