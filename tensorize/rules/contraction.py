"""Classify a contraction's axes, after rewriting it so that each axis has one role."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.graph.expressions import (
    Axis,
    Expr,
    collect,
    constant,
    dtype_of,
    extent_of,
    load,
    new_buffer,
    substitute,
    vars_in,
)
from tensorize.graph.ir import Combiner, Graph, Node, Reduction, Stage
from tensorize.rules.mapping import Roles
from tensorize.rules.phases import split_by_phase


def operands(stage: Stage) -> tuple[Expr, Expr]:
    assert stage.reduction is not None
    return stage.reduction.term.a, stage.reduction.term.b


def with_operands(stage: Stage, a: Expr, b: Expr) -> Stage:
    assert stage.reduction is not None
    return replace(stage, reduction=replace(stage.reduction, term=tirx.Mul(a, b)))


def classify(stage: Stage) -> Roles:
    """An axis of the result that neither operand has counts as m: each row is then the same."""
    assert stage.reduction is not None
    in_a, in_b = map(vars_in, operands(stage))
    return Roles(
        batch=tuple(axis for axis in stage.axes if axis.var in in_a and axis.var in in_b),
        m=tuple(axis for axis in stage.axes if axis.var not in in_b),
        n=tuple(axis for axis in stage.axes if axis.var in in_b and axis.var not in in_a),
        k=stage.reduction.axes,
    )


def normalise(graph: Graph) -> None:
    nodes: list[Node] = []
    for node in graph.nodes:
        for part in split_by_phase(node) if isinstance(node, Stage) and node.origin else [node]:
            if isinstance(part, Stage) and part.origin:
                nodes += _sum_lone_axes_first(_split_groups(part))
            else:
                nodes.append(part)
    graph.nodes = nodes


def _split_groups(stage: Stage) -> Stage:
    """A grouped convolution reads its input by `f // 16`: that part of f is batch, the rest n."""
    for axis in classify(stage).batch:
        divisors = {
            int(division.b)
            for division in collect(operands(stage), tirx.FloorDiv)
            if division.a.same_as(axis.var) and isinstance(division.b, tirx.IntImm)
        }
        for size in sorted(d for d in divisors if 1 < d < axis.extent and axis.extent % d == 0):
            group = Axis.new(f"{axis.name}_group", axis.extent // size)
            member = Axis.new(axis.name, size)
            axes = tuple(y for x in stage.axes for y in ((group, member) if x is axis else (x,)))
            split = replace(stage, axes=axes).substituted({axis.var: group.var * size + member.var})
            split = split.simplified()
            if member not in classify(split).batch:
                return _split_groups(split)
    return stage


def _sum_lone_axes_first(stage: Stage) -> list[Stage]:
    """sum over k, j of a[k, j] * b[k] is sum over k of (sum over j of a[k, j]) * b[k]."""
    assert stage.reduction is not None
    factors, axes, stages = list(operands(stage)), stage.reduction.axes, []
    used = [vars_in(factor) for factor in factors]
    for side, factor in enumerate(factors):
        lone = tuple(x for x in axes if x.var in used[side] and x.var not in used[1 - side])
        if lone:
            kept = tuple(x for x in stage.all_axes if x.var in used[side] and x not in lone)
            stages.append(_partial_sum(factor, kept, lone, stage.source))
            factors[side] = load(stages[-1].output, [axis.var for axis in kept])
            axes = tuple(x for x in axes if x not in lone)
    idle = [x for x in axes if x.var not in used[0] | used[1]]
    total = stage.reduction.total
    value = stage.value
    if idle:
        value = substitute(value, {total: total * constant(extent_of(idle), dtype_of(total))})
    reduction = replace(stage.reduction, axes=tuple(x for x in axes if x not in idle))
    return [*stages, with_operands(replace(stage, value=value, reduction=reduction), *factors)]


def _partial_sum(term: Expr, kept: tuple[Axis, ...], over: tuple[Axis, ...], source: str) -> Stage:
    total = tirx.Var("total", dtype_of(term))
    output = new_buffer([axis.extent for axis in kept], dtype_of(term), "partial_sum")
    indices = tuple(axis.var for axis in kept)
    return Stage(output, indices, kept, total, source, Reduction(Combiner.SUM, over, term, total))
