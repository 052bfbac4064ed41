"""Merge products of one tensor with weights of one shape, such as attention's Q, K and V.

They become one batched product: one launch, with tasks enough for more threads or blocks.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph, Node, Stage
from tensorize.graph.reads import redirected
from tensorize.graph.unify import Unifier, UnlikeError
from tensorize.sizes import Extent, is_fixed
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    dtype_of,
    index,
    load,
    shape_of,
    substitute,
    uncast,
    vars_in,
)

# All of a launch's results are in memory at once, and each place in it needs kernels of its own
# for its readers. So the many experts of a mixture are merged a few at a time.
MOST_MEMBERS = 4
OPTIONS = "merged", "apart"


def merge_siblings(graph: Graph) -> None:
    nodes: dict[int, Node] = dict(enumerate(graph.nodes))
    readers = graph.reader_positions()
    tables: dict[Hashable, Buffer] = {}
    for family in _families(graph):
        stages = [x for at in family if isinstance(x := nodes[at], Stage)]
        if not all(isinstance(nodes[at], Stage) for x in stages for at in readers[x.output]):
            continue
        record = stages[0].mapping and stages[0].mapping.instruction
        about, sources = (
            f"{len(stages)} {record.name if record else 'plain'}",
            [x.source for x in stages],
        )
        if graph.choices.pick("siblings", about, stages[0].all_axes, OPTIONS, sources) == "apart":
            continue
        try:
            steps = [_steps(x) for x in stages]
            stage = _merged(stages, graph, tables)
        except UnlikeError:
            continue
        for number, old in enumerate(stages):
            element = functools.partial(_element, stage.output, number, steps[number])
            for at in readers[old.output]:
                nodes[at] = redirected(nodes[at], old.output, element)
        for at in family[1:]:
            del nodes[at]
        nodes[family[0]] = stage
        for tensor in stage.reads:
            readers[tensor].difference_update(family[1:])
    graph.nodes = list(nodes.values())
    graph.remove_unused()


def _families(graph: Graph) -> list[list[int]]:
    """The positions of projections that read the same tensor, and otherwise only constants."""
    families: dict[Hashable, list[int]] = defaultdict(list)
    results = graph.results
    for at, node in enumerate(graph.nodes):
        if not isinstance(node, Stage) or not node.reduction or node.output in results:
            continue
        mapping = node.mapping
        if mapping is None or node.softmax or mapping.roles.batch or len(mapping.roles.k) != 1:
            continue
        a, b = uncast(node.term.a), uncast(node.term.b)
        computed = [x for x in node.reads if x not in graph.constants]
        is_plain = isinstance(a, TensorLoad) and isinstance(b, TensorLoad)
        # Stacking would expand quantised weights.
        is_floats = is_plain and b.source in graph.constants and not node.reduction.reads_codes
        if is_floats and len(computed) == 1:
            extents = tuple(axis.extent for axis in node.all_axes)
            name = mapping.instruction and mapping.instruction.name
            families[computed[0], extents, name].append(at)
    pieces = (
        family[start : start + MOST_MEMBERS]
        for family in families.values()
        for start in range(0, len(family), MOST_MEMBERS)
    )
    return [piece for piece in pieces if len(piece) > 1]


def _merged(stages: Sequence[Stage], graph: Graph, tables: dict[Hashable, Buffer]) -> Stage:
    first, member = stages[0], Axis.new("member", len(stages))
    assert first.mapping
    if len({dtype_of(stage.output) for stage in stages}) > 1:
        raise UnlikeError
    terms, values, origins = [], [], []
    for stage in stages:
        same = {x.var: y.var for x, y in zip(stage.all_axes, first.all_axes, strict=True)}
        terms.append(substitute(stage.term, same))
        values.append(substitute(stage.value, same | {stage.total: first.total}))
        origins += [(stage.origin, stage.source)] if stage.origin else []
    term, value = (Unifier(graph, member, tables).unified(x) for x in (terms, values))
    if member.var in vars_in(term.a) or member.var not in vars_in(term.b):
        raise UnlikeError
    merged = Stage.of(value, (member, *first.axes), first.output.name, first.source)
    mapping = replace(first.mapping, roles=replace(first.mapping.roles, batch=(member,)))
    merged = replace(merged, reduction=first.reduction).remapped(mapping)
    return merged.with_reduction(term=term, siblings=tuple(origins[1:]))


def _steps(stage: Stage) -> list[dict[int, Extent]]:
    """For each axis, how far it moves with each dimension of the output, as heads split it."""
    bounds, shape, steps = Bounds(stage.axes), shape_of(stage.output), []
    for axis in stage.axes:
        own: dict[int, Extent] = {}
        step: Extent = 1
        for d in reversed(range(len(shape))):
            if axis.var in vars_in(stage.indices[d]):
                own[d], step = step, step * shape[d]
        if len(own) > 1 and not is_fixed(step):
            raise UnlikeError
        if not bounds.are_equal(_along(own, stage.indices), axis.var):
            raise UnlikeError
        steps.append(own)
    return steps


def _along(steps: Mapping[int, Extent], indices: Sequence[Expr]) -> Expr:
    return sum((indices[d] * index(step) for d, step in steps.items()), index(0))


def _element(
    merged: Buffer, number: int, steps: Sequence[Mapping[int, Extent]], indices: Sequence[Expr]
) -> Expr:
    return load(merged, [number, *(_along(own, indices) for own in steps)])
