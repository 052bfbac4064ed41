"""`--precision split`: a float32 product as six of bfloat16, with float32's accuracy and range.

A float32 is exactly the sum of three bfloat16 parts. Of the nine products of parts, the smallest
three are below float32's own rounding. The others become one more axis of k, smallest first.
Rows in which a part could overflow or vanish, or that hold a NaN, are summed again in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.fold import can_fold, fold_stage
from tensorize.graph.ir import Combiner, Graph, Stage
from tensorize.graph.mapping import Roles
from tensorize.graph.policy import SPLIT
from tensorize.intrin.instruction import Unit
from tensorize.rules.chip import Chip
from tensorize.rules.contraction import operands
from tensorize.rules.denormals import with_rare_sum
from tensorize.rules.matcher import decide
from tensorize.sizes import typical
from tensorize.tir.dtypes import exact_type, f32, holds, unpadded
from tensorize.tir.expressions import (
    Axis,
    Expr,
    cast,
    dtype_of,
    index,
    load,
    loads_in,
    new_buffer,
    rewrite,
    shape_of,
    vars_in,
)

PARTS = 3
# Between these, a value's parts are finite and normal, and so are those of a product.
LEAST, MOST = 2.0**-100, 2.0**127
# A shorter side leaves a matrix unit too idle to make up for six products.
LEAST_SIDE = 8


def split_floats(graph: Graph, chip: Chip) -> None:
    def chosen(stage: Stage) -> Sequence[Stage]:
        if not _may_split(stage, graph):
            return [stage]
        assert stage.reduction
        counts = [1 if holds("bfloat16", exact_type(x)) else PARTS for x in operands(stage)]
        pairs = sorted((x for x in product(*map(range, counts)) if sum(x) < PARTS), key=sum)[::-1]
        pair = Axis.new("pair", len(pairs))
        sides = [
            _in_parts(x, [own[side] for own in pairs], pair, stage)
            for side, x in enumerate(operands(stage))
        ]
        made = [x for x, _ in sides if not can_fold(x, graph)]
        for parts in (x for x, _ in sides if x not in made):
            fold_stage(parts, graph)
            graph.recipes.pop(parts.output, None)
        assert stage.origin
        origin = replace(stage.origin, macs=stage.origin.macs or stage.points, rewrite=SPLIT)
        term = tirx.Mul(*(x for _, x in sides))
        split = decide(
            stage.with_reduction(axes=(pair, *stage.reduced), term=term, origin=origin), graph, chip
        )
        mapping = split[-1].mapping
        record = mapping and mapping.instruction
        if not (mapping and record and record.unit is Unit.MATRIX and record.a.dtype == "bfloat16"):
            return [stage]
        guards, is_needed = _guards(stage, mapping.roles, graph)
        if not guards:
            return [stage]
        last = split[-1].remapped(replace(mapping, promotes=True))
        return [*made, *guards, *split[:-1], *with_rare_sum(last, stage, is_needed)]

    if graph.policy.precision == SPLIT:
        graph.rewrite(chosen)
        graph.remove_unused()


def _may_split(stage: Stage, graph: Graph) -> bool:
    mapping = stage.mapping
    if not (stage.is_product and mapping) or graph.policy.exempts(*stage.names):
        return False
    if stage.softmax or not stage.points or min(map(typical, mapping.roles.shape[:2])) < LEAST_SIDE:
        return False
    assert stage.reduction
    values = [unpadded(x)[0] for x in operands(stage)]
    return (
        not stage.reduction.reads_codes
        and dtype_of(stage.total) == "float32"
        and any(exact_type(x) == "float32" for x in values)
        and all(len(loads_in(x)) == 1 for x in operands(stage))
        and all(vars_in(x) <= vars_in(loads_in(x)) and _is_converted_read(x) for x in values)
    )


def _is_converted_read(value: Expr) -> bool:
    if isinstance(value, tirx.Cast):
        return holds(dtype_of(value), dtype_of(value.value)) and _is_converted_read(value.value)
    return isinstance(value, TensorLoad)


def _in_parts(operand: Expr, numbers: list[int], pair: Axis, stage: Stage) -> tuple[Stage, Expr]:
    """A tensor with the part that each pair takes, and the operand as a read of that."""
    (read,), (value, conditions) = loads_in(operand), unpadded(operand)
    tensor = new_buffer([pair.extent, *shape_of(read.source)], "bfloat16", "parts")

    def element(at: list[Expr]) -> Expr:
        rest = cast("float32", rewrite(value, TensorLoad, lambda x: load(x.source, at[1:])))
        for number in range(max(numbers)):
            is_later = tirx.any(
                *(tirx.EQ(at[0], index(i)) for i, x in enumerate(numbers) if x > number)
            )
            rest = rest - tirx.Select(is_later, cast("float32", cast("bfloat16", rest)), f32(0))
        return cast("bfloat16", rest)

    part = cast("float32", load(tensor, [pair.var, *read.indices]))
    for condition in reversed(conditions):
        part = tirx.if_then_else(condition, part, f32(0))
    return Stage.over(tensor, element, stage.source), part


def _guards(stage: Stage, roles: Roles, graph: Graph) -> tuple[list[Stage], Expr]:
    """They find each operand's least size but 0, or give 0 for one that is too large.

    A tile's vectors run along n, so that side has one answer for all its columns.
    """
    stages, sizes = [], []
    for operand in operands(stage):
        used, size = vars_in(operand), tirx.abs(operand)
        if graph.is_constant(operand):
            array = np.abs(np.asarray(graph.constants[loads_in(operand)[0].source], "float32"))
            sizes.append(f32(array.min(initial=1, where=array > 0) if (array < MOST).all() else 0))
            continue
        kept = tuple(x for x in roles.batch + roles.m if x.var in used)
        searched = tuple(x for x in stage.all_axes if x.var in used and x not in kept)
        term = tirx.Select(size < f32(MOST), tirx.Select(size > f32(0), size, f32(1)), f32(0))
        stages.append(Stage.reducing(Combiner.MIN, term, kept, searched, "least", stage.source))
        sizes.append(stages[-1].written)
    least = tirx.min(sizes[0] * sizes[1], tirx.min(*sizes))
    return stages, least < f32(LEAST)
