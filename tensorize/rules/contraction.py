"""Classify a contraction's axes, after rewriting it so that each axis has one role."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.graph.ir import Graph, Stage
from tensorize.graph.mapping import Roles
from tensorize.rules.phases import split_by_phase
from tensorize.tir.expressions import (
    Axis,
    Expr,
    collect,
    constant,
    dtype_of,
    extent_of,
    load,
    substitute,
    vars_in,
)


def operands(stage: Stage) -> tuple[Expr, Expr]:
    assert stage.reduction is not None
    return stage.reduction.term.a, stage.reduction.term.b


def with_operands(stage: Stage, a: Expr, b: Expr) -> Stage:
    assert stage.reduction is not None
    return replace(stage, reduction=replace(stage.reduction, term=tirx.Mul(a, b)))


def classify(stage: Stage) -> Roles:
    assert stage.reduction is not None
    return Roles.of(stage.axes, stage.reduction.axes, *map(vars_in, operands(stage)))


def normalise(graph: Graph) -> None:
    graph.rewrite(lambda x: split_by_phase(x) if x.origin and x.origin.is_product else x)
    graph.rewrite(
        lambda x: _sum_lone_axes_first(_split_groups(x)) if x.origin and x.origin.is_product else x
    )


def _split_groups(stage: Stage) -> Stage:
    """A grouped convolution reads its input by `f // 16`: that part of f is batch, the rest n."""
    for axis in classify(stage).batch:
        divisors = {
            int(division.b)
            for division in collect(operands(stage), tirx.FloorDiv)
            if division.a.same_as(axis.var) and isinstance(division.b, tirx.IntImm)
        }
        for size in sorted(d for d in divisors if 1 < d != axis.extent and axis.extent % d == 0):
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
            stages.append(Stage.summing(factor, kept, lone, "partial_sum", stage.source))
            factors[side] = load(stages[-1].output, [axis.var for axis in kept])
            axes = tuple(x for x in axes if x not in lone)
    idle = [x for x in axes if x.var not in used[0] | used[1]]
    total = stage.reduction.total
    value = stage.value
    if idle:
        value = substitute(value, {total: total * constant(extent_of(idle), dtype_of(total))})
    reduction = replace(stage.reduction, axes=tuple(x for x in axes if x not in idle))
    return [*stages, with_operands(replace(stage, value=value, reduction=reduction), *factors)]
