"""Keep float32 sums from drifting: each addition to a large total may round the same way.

Plain loops and the CPU's vector tiles sum in blocks by themselves. Any other tile has one set of
accumulators, so a product whose k is too long for it becomes a batch of shorter ones and their sum.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.graph.ir import Combiner, Graph, Reduction, Stage
from tensorize.graph.mapping import Mapping
from tensorize.intrin.instruction import Form
from tensorize.intrin.operands import InVector
from tensorize.rules.contraction import operands
from tensorize.sizes import is_fixed, largest, typical
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Axis, Expr, dtype_of, extent_of, index, substitute

# The additions that one accumulator takes: in plain loops, in a block of a tile, and in a tile
# before it is worth cutting into a batch.
SHORT_CHAIN, BLOCK_CHAIN, LONGEST_CHAIN = 256, 1024, 4096


def may_drift(reduction: Reduction, additions: int, most: int) -> bool:
    is_sum = reduction.combiner is Combiner.SUM and dtype_of(reduction.total) == "float32"
    return is_sum and additions > most


def split_long_sums(graph: Graph) -> None:
    graph.rewrite(lambda x: _shortened(x, x.mapping) if x.mapping and _is_too_long(x) else x)


def _step(mapping: Mapping) -> int:
    return mapping.instruction.shape.k if mapping.instruction else 1


def _is_too_long(stage: Stage) -> bool:
    reduction, mapping = stage.reduction, stage.mapping
    assert reduction and mapping
    record, k = mapping.instruction, mapping.roles.shape.k
    if stage.softmax or mapping.form is Form.SCALED or (record and isinstance(record.c, InVector)):
        return False
    # Rounding the operands costs more than any length that is not far beyond the typical one.
    is_narrow = record and record.a.dtype != "float32"
    additions = (typical if is_narrow else largest)(k) // _step(mapping)
    return may_drift(reduction, additions, LONGEST_CHAIN)


def _shortened(stage: Stage, mapping: Mapping) -> tuple[Stage, Stage]:
    roles = mapping.roles
    cut = max(roles.k, key=lambda axis: largest(axis.extent))
    others = typical(extent_of(axis for axis in roles.k if axis is not cut))
    length = max(2, BLOCK_CHAIN * _step(mapping) // others)
    if is_fixed(cut.extent):  # parts of one length need no padding
        length = next(
            (n for n in range(length, max(1, length // 2), -1) if cut.extent % n == 0), length
        )
    return in_parts(stage, cut, length)


def in_parts(stage: Stage, cut: Axis, length: int) -> tuple[Stage, Stage]:
    """A stage that reduces each part of an axis, and one that joins the parts."""
    reduction, mapping, dtype = stage.reduction, stage.mapping, dtype_of(stage.total)
    assert reduction
    part, step = Axis.new("part", ceil_div(cut.extent, length)), Axis.new(cut.name, length)
    position = part.var * length + step.var

    def padded(value: Expr) -> Expr:
        value = substitute(value, {cut.var: position})
        if cut.extent % length == 0:
            return value
        nothing = reduction.combiner.identity(dtype)
        return tirx.if_then_else(position < index(cut.extent), value, nothing)

    def with_step(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(step if axis is cut else axis for axis in axes)

    parts = Stage.of(stage.total, (part, *stage.axes), "parts", stage.source)
    term = tirx.Mul(*map(padded, operands(stage))) if stage.is_product else padded(stage.term)
    parts = replace(parts, reduction=replace(reduction, axes=with_step(stage.reduced), term=term))
    if mapping:
        roles = mapping.roles
        roles = replace(roles, batch=(part, *roles.batch), k=with_step(roles.k))
        parts = parts.remapped(replace(mapping, roles=roles))
    joined = Reduction(reduction.combiner, (part,), parts.written, tirx.Var("total", dtype))
    return parts.simplified(), replace(stage.with_total(joined.total), reduction=joined)
