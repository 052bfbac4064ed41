"""Instructions that are used only on request. Whether one can serve depends on the layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

from tensorize.graph.expressions import Var
from tensorize.graph.ir import Graph, Opaque, Stage
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.kernel import Kernel
from tensorize.rules.mapping import Decision, Refusal
from tensorize.targets.target import Target

CODE = "fallback"


@runtime_checkable
class TakesRequests(Protocol):
    def requested_for(self, kernel: Kernel) -> Instruction | str:
        """Which of its mapping's `requested` the kernel uses by default, or why it can use none."""


def settle(kernels: Sequence[Kernel | Opaque], target: Target) -> list[Kernel | Opaque]:
    def settled(kernel: Kernel | Opaque) -> Kernel | Opaque:
        if isinstance(kernel, Opaque) or not (kernel.mapping and kernel.mapping.requested):
            return kernel
        assert isinstance(target, TakesRequests)
        answer = target.requested_for(kernel)
        if isinstance(answer, str):
            mapping = replace(kernel.mapping, requested=(), declined=Refusal(CODE, answer))
        else:
            mapping = replace(kernel.mapping, instruction=answer)
        return replace(kernel, mapping=mapping)

    return [settled(kernel) for kernel in kernels]


def with_outcomes(
    decisions: Mapping[Var, Decision], kernels: Sequence[Kernel | Opaque], graph: Graph
) -> dict[Var, Decision]:
    """The decisions for a graph as its settled kernels carry them out, for the report."""
    own = {
        origin: kernel.mapping
        for kernel in kernels
        if isinstance(kernel, Kernel) and kernel.mapping
        for stage in kernel.stages
        if stage.reduction
        for origin in (stage.origin, *stage.reduction.siblings)
    }
    stages = [x for x in graph.nodes if isinstance(x, Stage)]
    carried = {x.reduction.total: own[x.origin] for x in stages if x.reduction and x.origin in own}
    # The phases of one product share their origin, and each has a kernel.
    for kernel in kernels:
        if isinstance(kernel, Kernel) and kernel.mapping and kernel.stages[0].reduction:
            carried[kernel.stages[0].reduction.total] = kernel.mapping
    outcomes = dict(decisions)
    for total, decision in decisions.items():
        mapping = decision.mapping
        if mapping is None or not (mapping.requested or mapping.declined):
            continue
        if total in carried:
            mapping = replace(carried[total], roles=mapping.roles)
        elif mapping.requested:
            message = f"Its fused kernel has no form for {mapping.requested[0].family}."
            mapping = replace(mapping, declined=Refusal(CODE, message))
        outcomes[total] = replace(decision, mapping=mapping, refusal=mapping.declined)
    return outcomes
