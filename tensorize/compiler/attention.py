"""Fuse the attention that a target has a kernel for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensorize.graph.expressions import Var
from tensorize.graph.ir import Graph, Stage
from tensorize.graph.layout import flatten
from tensorize.intrin.instruction import Instruction, Unit
from tensorize.kernels.attention import Attention, instructions_of
from tensorize.kernels.kernel import FusesAttention
from tensorize.rules.attention.joining import fuse_attention
from tensorize.rules.mapping import Decision, Refusal, Status
from tensorize.rules.policy import Policy
from tensorize.sizes import largest
from tensorize.targets.target import Target

# With so few, fusing is worth more than the stronger unit.
MOST_THIN_QUERIES = 4
THIN = Refusal(
    "thin",
    "With so few queries, reading K and V takes all the time. One fused kernel reads them "
    "once, where they lie; nothing to change.",
)


def decide_attention(
    graph: Graph, decisions: Mapping[Var, Decision], target: Target, policy: Policy
) -> dict[Var, Decision]:
    """Change the graph, and give new decisions for the products that were fused."""
    if not isinstance(target, FusesAttention):
        return {}
    fused: dict[Var, Decision] = {}

    def is_wanted(stage: Stage) -> bool:
        (flat,) = flatten(Graph({}, {}, {}, [stage]), {}).nodes
        assert isinstance(flat, Stage)
        matched = instructions_of(stage, decisions)
        offer = Attention.of(flat, matched, tuple(dict.fromkeys([*flat.reads, flat.output])))
        chosen = target.attention_instructions(offer)
        if chosen is None or (policy.instruction and chosen != matched):
            return False
        weaker = [_strength(new) < _strength(old) for new, old in zip(chosen, matched, strict=True)]
        if any(weaker) and largest(offer.query.extent) > MOST_THIN_QUERIES:
            return False
        mappings = replace(offer, instructions=chosen).mappings
        totals = offer.product, offer.total
        for total, mapping, is_weaker in zip(totals, mappings, weaker, strict=True):
            if before := decisions[total].mapping:  # so that `check` says what became of them
                mapping = replace(mapping, requested=before.requested)
            fused[total] = replace(decisions[total], roles=mapping.roles, mapping=mapping)
            if mapping.instruction and mapping.instruction.unit is target.chip.strongest_unit:
                fused[total] = Decision(mapping.roles, mapping, Status.MATCHED)
            elif is_weaker:
                fused[total] = Decision(mapping.roles, mapping, Status.UNPROFITABLE, THIN)
        return True

    fuse_attention(graph, is_wanted)
    return fused


def _strength(record: Instruction | None) -> int:
    return record.unit.strength if record else -len(Unit)
