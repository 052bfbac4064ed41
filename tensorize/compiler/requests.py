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
        else:  # attention's two products have an instruction each, which its code names
            mapping = stage.mapping if stage.softmax else replace(stage.mapping, instruction=answer)
        assert stage.reduction.decision
        decision = replace(stage.reduction.decision, mapping=mapping, refusal=refusal)
        if (softmax := stage.softmax) and (first := softmax.product.decision):
            product = replace(softmax.product, decision=replace(first, refusal=refusal))
            stage = stage.with_reduction(softmax=replace(softmax, product=product))
        return stage.with_reduction(decision=decision)

    graph.rewrite(settled)
