"""Fuse the attention that a target has a kernel for."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.graph.ir import Combiner, Graph, Reduction, Stage
from tensorize.graph.layout import flatten
from tensorize.graph.mapping import Decision, Mapping, Refusal, Status
from tensorize.intrin.instruction import Instruction, Unit
from tensorize.kernels.attention import Attention
from tensorize.rules.attention.joining import join_attention
from tensorize.rules.chip import Chip
from tensorize.rules.matcher import HALVES, takes
from tensorize.sizes import largest
from tensorize.support.integers import round_up
from tensorize.targets.target import Target
from tensorize.tir.dtypes import exact_type, f32
from tensorize.tir.expressions import Axis, Expr, extent_of, load, new_buffer, shared, substitute
from tensorize.tir.functions import with_functions_defined
from tensorize.tir.indices import fused

# With so few, fusing is worth more than the stronger unit.
MOST_THIN_QUERIES = 4
# With more in the product with V, the scores are too many for storing them to be worth a trial.
MOST_STORED_TERMS = 1 << 26
SECTOR_FLOATS = 8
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
        matched, chosen = offer.instructions, None
        if not (all(matched) or graph.policy.instruction) and (
            record := _exact_record(stage, graph, target)
        ):
            chosen = target.attention_instructions(replace(offer, instructions=(record, record)))
        chosen = chosen or target.attention_instructions(offer)
        if chosen is None or (graph.policy.instruction and chosen != matched):
            return None
        weaker = [_strength(new) < _strength(old) for new, old in zip(chosen, matched, strict=True)]
        if any(weaker) and largest(offer.query.extent) > MOST_THIN_QUERIES:
            return None
        assert stage.softmax
        about = " ".join(x.name if x else "plain" for x in chosen)
        about += " causal" * bool(stage.softmax.causal)
        are_few = largest(extent_of([*stage.axes, *stage.reduced])) <= MOST_STORED_TERMS
        options, sources = ["fused", "apart"][: 1 + are_few], [stage.softmax.source, stage.source]
        if graph.choices.pick("attention", about, stage.all_axes, options, sources) == "apart":
            return None
        mappings = replace(offer, instructions=chosen).mappings
        first, second = (
            replace(product, decision=_decision(product, mapping, is_weaker, target.chip))
            for product, mapping, is_weaker in zip(stage.products, mappings, weaker, strict=True)
        )
        softmax = replace(stage.softmax, product=first)
        return replace(stage, reduction=replace(second, softmax=softmax))

    join_attention(graph, decided)


def _exact_record(stage: Stage, graph: Graph, target: Target) -> Instruction | None:
    """For a single query on a GPU, where even a tile of one row beats plain arithmetic."""
    softmax, policy = stage.softmax, graph.policy
    assert softmax
    q, k, v = map(exact_type, (softmax.product.term.a, softmax.product.term.b, stage.term.b))
    first, second = policy.lowered_type(softmax.source), policy.lowered_type(*stage.names)
    records = (x for x in target.chip.instructions if x.unit is Unit.MATRIX and target.device)
    narrow = (x for x in records if x.a.dtype in HALVES and x.a.dtype == x.b.dtype)
    exact = (x for x in narrow if takes(x, (q, k), first))
    return next((x for x in exact if takes(x, (softmax.rounded_to, v), second)), None)


def in_parts_of_keys(stage: Stage, count: int) -> list[Stage]:
    """On a flattened graph: blocks that each take some keys, and the stages that join them."""
    if count == 1:
        return [stage]
    softmax, source = stage.softmax, stage.source
    assert softmax
    rows = tuple(x for x in stage.axes if not x.var.same_as(softmax.value.var))
    part, value = Axis.new("part", count), softmax.value
    pitch = round_up(value.extent + 2, SECTOR_FLOATS)
    held = new_buffer([extent_of(rows) * count * pitch], "float32", "parts")
    own, largest_score, shares = (
        load(held, [fused([*rows, part]) * pitch + at])
        for at in (value.var, value.extent, value.extent + 1)
    )
    first = replace(stage, output=held, indices=tuple(own.indices), value=stage.total)
    first = replace(first, axes=(*rows, part, value)).with_reduction(
        softmax=replace(softmax, part=part)
    )

    def over_parts(how: Combiner, term: Expr, axes: tuple[Axis, ...], name: str) -> Stage:
        output = new_buffer([extent_of(axes)], "float32", name)
        made = Stage.reducing(how, term, axes, [part], name, source)
        return replace(made, output=output, indices=(fused(axes),))

    top = over_parts(Combiner.MAX, largest_score, rows, "largest")
    weight = with_functions_defined(tirx.exp(largest_score - top.written))
    kept = (
        shared(weight, lambda x: tirx.Select(tirx.EQ(x, x), x, f32(0)))
        if softmax.drops_nan
        else weight
    )
    total = over_parts(Combiner.SUM, kept * own, (*rows, value), "total")
    whole = over_parts(Combiner.SUM, weight * shares, rows, "shares")
    known = {stage.total: total.written, softmax.reciprocal: tirx.Div(f32(1), whole.written)}
    result = replace(
        stage, axes=(*rows, value), value=substitute(stage.value, known), reduction=None
    )
    return [
        first.simplified(),
        *(x.on_new_axes({}).simplified() for x in (top, total, whole, result)),
    ]


def _decision(product: Reduction, mapping: Mapping, is_weaker: bool, chip: Chip) -> Decision:
    assert product.decision
    status, refusal = product.decision.status, product.decision.refusal
    if mapping.instruction and mapping.instruction.unit is chip.strongest_unit:
        status, refusal = Status.MATCHED, None
    elif is_weaker:
        status, refusal = Status.UNPROFITABLE, THIN
    if old := product.mapping:
        mapping = replace(mapping, requested=old.requested, is_forced=old.is_forced)
    return Decision(mapping.roles, mapping, status, refusal)


def _strength(record: Instruction | None) -> int:
    return record.unit.strength if record else -len(Unit)
