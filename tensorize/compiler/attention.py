"""Fuse the attention that a target has a kernel for."""

from __future__ import annotations

from dataclasses import replace

from tensorize.graph.ir import Graph, Reduction, Stage
from tensorize.graph.layout import flatten
from tensorize.graph.mapping import Decision, Mapping, Refusal, Status
from tensorize.intrin.instruction import Instruction, Unit
from tensorize.kernels.attention import Attention
from tensorize.rules.attention.joining import join_attention
from tensorize.rules.chip import Chip
from tensorize.sizes import largest
from tensorize.targets.target import Target

# With so few, fusing is worth more than the stronger unit.
MOST_THIN_QUERIES = 4
THIN = Refusal(
    "thin",
    "With so few queries, reading K and V takes all the time. One fused kernel reads them "
    "once, where they lie; nothing to change.",
)


def fuse_attention(graph: Graph, target: Target) -> None:

    def decided(stage: Stage) -> Stage | None:
        alone = Graph({}, {}, {}, [stage])
        flatten(alone, {})
        (flat,) = alone.stages
        offer = Attention.of(flat, tuple(dict.fromkeys([*flat.reads, flat.output])))
        chosen, matched = target.attention_instructions(offer), offer.instructions
        if chosen is None or (graph.policy.instruction and chosen != matched):
            return None
        weaker = [_strength(new) < _strength(old) for new, old in zip(chosen, matched, strict=True)]
        if any(weaker) and largest(offer.query.extent) > MOST_THIN_QUERIES:
            return None
        mappings = replace(offer, instructions=chosen).mappings
        first, second = (
            replace(product, decision=_decision(product, mapping, is_weaker, target.chip))
            for product, mapping, is_weaker in zip(stage.products, mappings, weaker, strict=True)
        )
        assert stage.softmax
        softmax = replace(stage.softmax, product=first)
        return replace(stage, reduction=replace(second, softmax=softmax))

    join_attention(graph, decided)


def _decision(product: Reduction, mapping: Mapping, is_weaker: bool, chip: Chip) -> Decision:
    assert product.decision
    status, refusal = product.decision.status, product.decision.refusal
    if mapping.instruction and mapping.instruction.unit is chip.strongest_unit:
        status, refusal = Status.MATCHED, None
    elif is_weaker:
        status, refusal = Status.UNPROFITABLE, THIN
    if product.mapping and product.mapping.requested:
        message = f"Its fused kernel has no form for {product.mapping.requested[0].family}."
        refusal = Refusal("fallback", message)
    return Decision(mapping.roles, mapping, status, refusal)


def _strength(record: Instruction | None) -> int:
    return record.unit.strength if record else -len(Unit)
