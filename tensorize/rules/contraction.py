"""Classify a contraction's axes, after rewriting it so that each axis has one role."""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.graph.ir import Graph, Stage
from tensorize.graph.mapping import Roles
from tensorize.rules.phases import split_by_phase
from tensorize.tir.expressions import Axis, Expr, constant, dtype_of, extent_of, load, vars_in
from tensorize.tir.indices import divisors_of


def operands(stage: Stage) -> tuple[Expr, Expr]:
    return stage.term.a, stage.term.b


def classify(stage: Stage) -> Roles:
    return Roles.of(stage.axes, stage.reduced, *map(vars_in, operands(stage)))


def normalise(graph: Graph) -> None:
    graph.rewrite(lambda x: split_by_phase(x) if x.is_product else x)
    graph.rewrite(lambda x: _sum_lone_axes_first(_split_groups(x)) if x.is_product else x)


def _split_groups(stage: Stage) -> Stage:
    """A grouped convolution reads its input by `f // 16`: that part of f is batch, the rest n."""
    for axis in classify(stage).batch:
        for size in sorted(set(divisors_of(axis, stage.term, tirx.FloorDiv))):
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
    factors, axes, stages = list(operands(stage)), stage.reduced, []
    used = [vars_in(factor) for factor in factors]
    for side, factor in enumerate(factors):
        lone = tuple(x for x in axes if x.var in used[side] and x.var not in used[1 - side])
        if lone:
            kept = tuple(x for x in stage.all_axes if x.var in used[side] and x not in lone)
            stages.append(Stage.summing(factor, kept, lone, "partial_sum", stage.source))
            factors[side] = load(stages[-1].output, [axis.var for axis in kept])
            axes = tuple(x for x in axes if x not in lone)
    idle = [x for x in axes if x.var not in used[0] | used[1]]
    if idle:
        stage = stage.with_total(stage.total * constant(extent_of(idle), dtype_of(stage.total)))
    axes = tuple(x for x in axes if x not in idle)
    return [*stages, stage.with_reduction(axes=axes, term=tirx.Mul(*factors))]
