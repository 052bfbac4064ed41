"""Keep a bfloat16 model's denormals on chips whose bfloat16 instructions take them for zero.

Weights that hold such values go to a float32 instruction. The other operands are searched on each
run, and a row that has one is summed again by plain loops.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorize.graph.ir import Combiner, Constants, Graph, Stage
from tensorize.graph.mapping import Roles
from tensorize.rules.chip import Chip
from tensorize.rules.contraction import operands
from tensorize.tir.dtypes import exact_type
from tensorize.tir.expressions import (
    Axis,
    Expr,
    cast,
    constant,
    load,
    loads_in,
    substitute,
    vars_in,
)

# No product of two values of at least this size is a denormal.
LEAST_SAFE = 2.0**-63
# A softmax or an activation gives values below that every day, beside larger ones that dwarf them.
LEAST_USUAL = 2.0**-100
SMALLEST_NORMAL = 2.0**-126


def smallest_in(operand: Expr, constants: Constants) -> float | None:
    """The least size but 0 in a bfloat16 operand. None if it is not constant."""
    reads = loads_in(operand)
    if not all(read.source in constants for read in reads):
        return None
    sizes = (np.abs(np.asarray(constants[read.source], "float32")) for read in reads)
    return min((float(x.min(initial=1, where=x > 0)) for x in sizes), default=1)


def guard_denormals(graph: Graph, chip: Chip) -> None:
    def guarded(stage: Stage) -> list[Stage]:
        mapping = stage.mapping
        if not (mapping and mapping.instruction) or stage.softmax:
            return [stage]
        is_asked_for = graph.policy.lowered_type(*stage.names) == "bfloat16"
        is_at_risk = mapping.instruction.a.dtype == "bfloat16" and not is_asked_for
        return _guarded(stage, mapping.roles, graph) if is_at_risk else [stage]

    if chip.flushes_bfloat16:
        graph.rewrite(guarded)


def _guarded(stage: Stage, roles: Roles, graph: Graph) -> list[Stage]:
    assert stage.reduction
    sides = operands(stage)
    known = [smallest_in(x, graph.constants) for x in sides]
    least = max([LEAST_USUAL, *(SMALLEST_NORMAL / x for x in known if x)])
    # A tile's vectors run along n, so B has one answer for all its columns.
    finders = [
        _finder(stage, value, kept, least)
        for value, smallest, kept in zip(
            sides, known, (roles.batch + roles.m, roles.batch), strict=True
        )
        if smallest is None and exact_type(value) == "bfloat16"
    ]
    if not finders:
        return [stage]
    is_needed = tirx.any(*(load(x.output, x.indices) > 0 for x in finders))
    again = Stage.reducing(
        Combiner.SUM,
        stage.reduction.term,
        stage.axes,
        stage.reduction.axes,
        "denormals",
        stage.source,
    ).with_reduction(
        only_if=is_needed, is_unread_elsewhere=True, reads_codes=stage.reduction.reads_codes
    )
    chosen = tirx.if_then_else(is_needed, load(again.output, again.indices), stage.reduction.total)
    return [
        *finders,
        again,
        replace(stage, value=substitute(stage.value, {stage.reduction.total: chosen})),
    ]


def _finder(stage: Stage, operand: Expr, among: tuple[Axis, ...], least: float) -> Stage:
    used = vars_in(operand)
    kept = tuple(axis for axis in among if axis.var in used)
    searched = tuple(axis for axis in stage.all_axes if axis.var in used and axis not in kept)
    size = tirx.abs(operand)
    is_small = tirx.all(size > constant(0, "float32"), size < constant(least, "float32"))
    found = cast("int32", is_small)
    return Stage.reducing(Combiner.MAX, found, kept, searched, "denormals", stage.source)
