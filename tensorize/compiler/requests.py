"""Instructions that are used only on request. Whether one can serve depends on the layouts."""

from dataclasses import replace

from tensorize.graph.ir import Graph, Stage
from tensorize.graph.mapping import Refusal
from tensorize.kernels.grouping import tiled_kernel
from tensorize.targets.target import Target


def settle_requests(graph: Graph, target: Target) -> None:
    def settled(stage: Stage) -> Stage:
        if not (stage.reduction and stage.mapping and stage.mapping.requested):
            return stage
        answer, refusal = target.requested_for(tiled_kernel(stage, graph)), None
        if isinstance(answer, str):
            mapping, refusal = replace(stage.mapping, requested=()), Refusal("fallback", answer)
        else:
            mapping = replace(stage.mapping, instruction=answer)
        assert stage.reduction.decision
        decision = replace(stage.reduction.decision, mapping=mapping, refusal=refusal)
        return stage.with_reduction(decision=decision)

    graph.rewrite(settled)
