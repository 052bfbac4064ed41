"""Stages that prove, on each run, when the keys beyond a causal diagonal add nothing to a row."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tensorize.graph.ir import Causal, Combiner, Stage
from tensorize.sizes import Extent, proven
from tensorize.sizes.tir import to_extent
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Axis,
    Expr,
    as_choice,
    call_name,
    children,
    constant,
    index,
    substitute,
    vars_in,
)

# The exponential of a score that is so far below the largest is 0 in float32.
MARGIN = 128
_MONOTONIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max, tirx.Cast)


def is_monotonic(score: Expr, product: Expr) -> bool:
    """Whether the score only rises or only falls with the product, wherever it is taken."""
    if product not in vars_in(score) or score.same_as(product):
        return True
    if choice := as_choice(score):
        return product not in vars_in(choice[0]) and all(
            is_monotonic(x, product) for x in choice[1:]
        )
    parts = [x for x in children(score) if product in vars_in(x)]
    if len(parts) > 1 or (isinstance(score, tirx.Div) and product in vars_in(score.b)):
        return False
    is_known = isinstance(score, _MONOTONIC) or call_name(score) == "tanh"
    return is_known and is_monotonic(parts[0], product)


def with_floor(attention: Stage, causal: Causal, hidden: Expr) -> list[Stage]:
    """The stages that find each head's floor, and then the attention that reads it.

    `hidden` is the score beyond the diagonal. A key there has no share if that is low enough for
    any product that Q and K could have. Its V must be finite too, since 0 times infinity is NaN.
    """
    softmax = attention.softmax
    assert softmax
    (key,), (depth,), query = attention.reduced, softmax.product.axes, softmax.query
    q, k, v = softmax.product.term.a, softmax.product.term.b, attention.term.b
    others = [x for x in attention.axes if x not in (query, softmax.value)]
    heads = [x for x in others if x.var in vars_in([k, v])]
    members, source = [x for x in others if x not in heads], attention.source
    later = _keys_ever_hidden(key, query, causal)
    at_later = {key.var: later.var + (key.extent - later.extent)}
    operands = [(tirx.Mul(substitute(v, at_later), f32(0)), [later, softmax.value])]
    if softmax.product.total in vars_in(hidden):
        operands += [(q, [*members, query, depth]), (substitute(k, at_later), [later, depth])]
    peaks = _peaks(operands, heads, source)
    peak = functools.reduce(tirx.Max, (x.written for x in peaks))
    # Twice the bound, for the roundings of the operands and of their sum.
    most = peak * peak * constant(2 * depth.extent, "float32")
    ends = (substitute(hidden, {softmax.product.total: x}) for x in (most, -most))
    ceiling, used = tirx.Max(*ends), vars_in(hidden)
    if {query.var, key.var} <= used:
        is_hidden = key.var > query.var + causal.offset
        ceiling = tirx.if_then_else(is_hidden, ceiling, f32(-math.inf))
    highest = _largest(ceiling, heads, [x for x in (*members, query, key) if x.var in used], source)
    floor, endless = highest.value + f32(MARGIN), f32(math.inf)
    is_finite = tirx.all(peak < endless, floor < endless)
    highest = replace(highest, value=tirx.Select(is_finite, floor, endless))
    softmax = replace(softmax, causal=replace(causal, floor=highest.written))
    stages = [x.on_new_axes({}).simplified() for x in (*peaks, highest)]
    return [*stages, attention.with_reduction(softmax=softmax)]


def _keys_ever_hidden(key: Axis, query: Axis, causal: Causal) -> Axis:
    """The last so many. A decoder's step then need not read its whole cache again."""
    offset, earlier = to_extent(causal.offset), key.extent - query.extent
    is_short = offset is not None and proven(earlier) and proven(offset + 1 - earlier)
    return Axis.new("key", query.extent if is_short else key.extent)


def _peaks(
    operands: Sequence[tuple[Expr, list[Axis]]], heads: list[Axis], source: str
) -> list[Stage]:
    """The largest magnitudes. Operands of one shape share a stage."""
    alike: dict[tuple[Extent, ...], list[tuple[Expr, list[Axis]]]] = defaultdict(list)
    for value, axes in operands:
        alike[tuple(axis.extent for axis in axes)].append((value, axes))
    stages = []
    for group in alike.values():
        common = group[0][1]
        sizes = (
            tirx.abs(substitute(value, {a.var: b.var for a, b in zip(axes, common, strict=True)}))
            for value, axes in group
        )
        stage = _largest(functools.reduce(tirx.Max, sizes), heads, common, source)
        stages.append(stage.with_reduction(takes_rounded_values=True) if stage.reduction else stage)
    return stages


def _largest(term: Expr, kept: list[Axis], reduced: list[Axis], source: str) -> Stage:
    term = substitute(term, {axis.var: index(0) for axis in reduced if axis.extent == 1})
    if axes := [x for x in reduced if x.extent != 1]:
        return Stage.reducing(Combiner.MAX, term, kept, axes, "bound", source)
    return Stage.of(term, kept, "bound", source)
