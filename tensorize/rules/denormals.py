"""Keep a bfloat16 model's denormals on chips whose bfloat16 instructions take them for zero.

Weights that hold such values go to a float32 instruction. The other operands are searched on each
run, and a row that has one is summed again by plain loops.
"""

from __future__ import annotations

import numpy as np
from tvm import tirx

from tensorize.graph.ir import Combiner, Constants, Graph, Stage
from tensorize.graph.mapping import Roles
from tensorize.rules.chip import Chip
from tensorize.rules.contraction import operands
from tensorize.tir.dtypes import exact_type, f32
from tensorize.tir.expressions import Axis, Expr, cast, constant, loads_in, vars_in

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
        if not (mapping and mapping.instruction) or stage.softmax or mapping.promotes:
            return [stage]
        is_asked_for = graph.policy.lowered_type(*stage.names) == "bfloat16"
        is_at_risk = mapping.instruction.a.dtype == "bfloat16" and not is_asked_for
        return _guarded(stage, mapping.roles, graph) if is_at_risk else [stage]

    if chip.flushes_bfloat16:
        graph.rewrite(guarded)


def _guarded(stage: Stage, roles: Roles, graph: Graph) -> list[Stage]:
    sides = operands(stage)
    known = [smallest_in(x, graph.constants) for x in sides]
    least = max([LEAST_USUAL, *(SMALLEST_NORMAL / x for x in known if x)])
    # A tile's vectors run along n, so B has one answer for all its columns.
    flagged = roles.batch + roles.m, roles.batch
    finders = [
        _finder(stage, value, kept, least)
        for value, smallest, kept in zip(sides, known, flagged, strict=True)
        if smallest is None and exact_type(value) == "bfloat16"
    ]
    if not finders:
        return [stage]
    return [*finders, *with_rare_sum(stage, stage, tirx.any(*(x.written > 0 for x in finders)))]


def with_rare_sum(stage: Stage, exact: Stage, is_needed: Expr) -> list[Stage]:
    """Where the condition holds, plain loops over the terms of `exact` give the stage's sum."""
    assert exact.reduction
    again = Stage.reducing(
        Combiner.SUM, exact.term, exact.axes, exact.reduced, "again", stage.source
    )
    again = again.with_reduction(
        only_if=is_needed, is_unread_elsewhere=True, reads_codes=exact.reduction.reads_codes
    )
    return [again, stage.with_total(tirx.if_then_else(is_needed, again.written, stage.total))]


def _finder(stage: Stage, operand: Expr, among: tuple[Axis, ...], least: float) -> Stage:
    used = vars_in(operand)
    kept = tuple(axis for axis in among if axis.var in used)
    searched = tuple(axis for axis in stage.all_axes if axis.var in used and axis not in kept)
    size = tirx.abs(operand)
    is_small = cast("int32", tirx.all(size > f32(0), size < constant(least, "float32")))
    return Stage.reducing(Combiner.MAX, is_small, kept, searched, "denormals", stage.source)
