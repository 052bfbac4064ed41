"""Join a product, a softmax of its scores and a second product into one stage."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import Call, TensorLoad

from tensorize.graph.ir import Combiner, Graph, Softmax, Stage
from tensorize.rules.attention.hidden_keys import with_floor
from tensorize.rules.attention.masks import causal_bound
from tensorize.rules.attention.scores import MOST_STEPS, Inlining, Survey, is_product
from tensorize.rules.attention.softmax import unrounded
from tensorize.rules.contraction import operands
from tensorize.sizes import proven
from tensorize.tir.dtypes import exact_type, f32
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    as_choice,
    cast,
    collect,
    constant,
    dtype_of,
    index,
    loads_in,
    substitute,
    vars_in,
)


def join_attention(graph: Graph, decide: Callable[[Stage], Stage | None]) -> None:
    """Offer each attention as its one stage. Where `decide` gives None, it stays as it is."""
    if not any(x.reduction and x.reduction.combiner is Combiner.MAX for x in graph.stages):
        return
    finder = _Finder(graph)
    changes: dict[Stage, Sequence[Stage]] = {}
    for stage in filter(is_product, graph.stages):
        found = finder.stages_for(stage, *operands(stage))
        found = found or finder.stages_for(stage, *operands(stage)[::-1])
        if found and (decided := decide(found[stage][-1])):
            changes |= found | {stage: [*found[stage][:-1], decided]}
            finder.products.discard(stage.output)  # it cannot be another's scores as well
    graph.rewrite(lambda stage: changes.get(stage, stage))
    graph.remove_unused()


class _Finder(Survey):
    def stages_for(self, second: Stage, p: Expr, v: Expr) -> dict[Stage, list[Stage]] | None:
        """What replaces which stage, if `p` is a softmax of a product."""
        (key,), in_p, in_v = second.reduced, vars_in(p), vars_in(v)
        values = [x for x in second.axes if x.var not in in_p]
        queries = [x for x in second.axes if x.var not in in_v]
        source = (
            self.stages.get(read.source) if isinstance(read := unrounded(p), TensorLoad) else None
        )
        if len(values) != 1 or source is None or source.reduction or key.extent == 0:
            return None
        tracer = self.tracer(second.all_axes, key)
        if (shares := tracer.shares(p)) is None:
            return None
        query = queries[-1] if queries else Axis.new("query", 1)
        inlining = Inlining(self, tracer, query)
        score = inlining.whole(cast("float32", shares.score))
        if score is None or inlining.product is None:
            return None
        first, product, scale = inlining.product
        if self.graph.is_constant(product.term.b) or self.graph.is_constant(v):
            return None  # weights are best packed ahead, and their number does not grow
        if any(product.total in vars_in(x) for x in collect(score, Call) if as_choice(x)):
            return None  # the scores are padded or concatenated, so K has fewer rows than V
        if scale != 1:
            score = substitute(score, {product.total: product.total * constant(scale, "float32")})
        softmax = Softmax(
            share=tirx.Var("share", "float32"),
            reciprocal=tirx.Var("reciprocal", "float32"),
            query=query,
            value=values[0],
            product=product,
            source=first.source,
            score=score,
            drops_nan=shares.zeroes_nan_rows or bool(shares.blanks),
            rounded_to=exact_type(p),
        )
        # A row that is set to 0 is still multiplied by V, whose NaNs and infinities then show.
        factor, zero = softmax.reciprocal, f32(0)
        if shares.zeroes_nan_rows:
            factor = tirx.Select(factor < f32(math.inf), factor, zero)
        for condition in shares.blanks:
            factor = tirx.Select(condition, zero, factor)
        if not proven(key.extent - 1) and key.extent != query.extent:  # a sum of nothing is 0
            factor = tirx.Select(index(key.extent) > 0, factor, zero)
        joined = second.with_reduction(term=tirx.Mul(softmax.share, v), softmax=softmax)
        changes = {second: joined.with_total(tirx.Mul(second.total, factor)).simplified()}
        if not shares.is_divided:
            if (division := self._without_division(second, p, key)) is None:
                return None
            changes |= division
        if not self._drops(first, changes):
            return None
        changes |= dict(self._row_tests(shares.blanks, key))
        stages = {old: [new] for old, new in changes.items()}
        if causal := causal_bound(score, product.total, query, key, tracer.bounds):
            stages[second] = with_floor(changes[second], *causal)
        return stages

    def _row_tests(self, conditions: Sequence[Expr], key: Axis) -> Iterator[tuple[Stage, Stage]]:
        """What finds the rows that are all masked must not keep the mask in memory either."""
        waiting = [read.source for read in loads_in(conditions)]
        for _ in range(MOST_STEPS):
            stage = self.stages.get(waiting.pop()) if waiting else None
            if stage is None or not stage.axes or stage.is_product:
                continue
            if not (reduction := stage.reduction):
                waiting += stage.reads
            elif [axis.extent for axis in reduction.axes] == [key.extent]:
                tracer = self.tracer(stage.all_axes, reduction.axes[0])
                inlining = Inlining(self, tracer, stage.axes[-1])
                if (term := inlining.whole(reduction.term)) is not None and not inlining.product:
                    yield stage, stage.with_reduction(term=term)

    def _without_division(self, second: Stage, p: Expr, key: Axis) -> dict[Stage, Stage] | None:
        """Where the product is divided by the sum only afterwards."""
        reader, *others = self.readers.get(second.output, [None])
        is_sole = not others and second.output not in self.graph.results
        is_plain = unrounded(second.value).same_as(second.total)
        if not (is_sole and is_plain and isinstance(reader, Stage)) or reader.reduction:
            return None
        tracer = self.tracer([*reader.axes, key], key)
        for dividend, divisor in tracer.quotients(unrounded(reader.value)):
            read = unrounded(dividend)
            if not (isinstance(read, TensorLoad) and read.source.same_as(second.output)):
                continue
            point = tracer.point(read)
            if point and tracer.is_sum_of(divisor, tracer.bounds.simplify(substitute(p, point))):
                return {reader: replace(reader, value=cast(dtype_of(reader.value), dividend))}
        return None

    def _drops(self, first: Stage, changes: dict[Stage, Stage]) -> bool:
        """Whether nothing would still need the scores."""
        waiting, results = [first.output], self.graph.results
        seen: set[Buffer] = set()
        kept = {b for stage in changes.values() for b in stage.reads}
        while waiting and len(seen) <= MOST_STEPS:
            buffer = waiting.pop()
            if buffer in results or buffer in kept or buffer not in self.readers:
                return False
            later = {b for x in self.readers[buffer] if x not in changes for b in x.writes} - seen
            waiting += later
            seen |= later
        return not waiting
