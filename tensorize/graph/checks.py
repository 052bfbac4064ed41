"""Guard the operations that a model's data can drive out of range.

An index that is computed from a tensor's contents is clamped, and an integer divisor is kept
from zero, so that no run can crash. A further stage finds any value at fault, and the run then
fails with an error that names it.
"""

from dataclasses import replace

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Check, Combiner, Control, Graph, Node, Stage
from tensorize.sizes import Extent, proven
from tensorize.support.integers import NO_FAULT
from tensorize.tir.expressions import (
    Bounds,
    Expr,
    as_choice,
    cast,
    children,
    collect,
    constant,
    dtype_of,
    index,
    is_float,
    loads_in,
    rebuild,
    shape_of,
    vars_in,
)

DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


def add_checks(graph: Graph) -> None:
    graph.remove_unused()  # only what is computed may fail
    origins = {b: frozenset([name]) for name, b in graph.inputs.items()}
    origins = origins if graph.origins is None else dict.fromkeys(origins, graph.origins)
    # What sizes were computed from. It answers for a tensor that is made from sizes alone.
    counted = graph.origins or frozenset()
    nodes: list[Node] = []
    for node in graph.nodes:
        inputs = frozenset().union(*(origins.get(buffer, ()) for buffer in node.reads))
        origins.update(dict.fromkeys(node.writes, inputs))
        if isinstance(node, Control):
            counted |= inputs
            node = replace(node, bodies=tuple(replace(x, origins=inputs) for x in node.bodies))
        elif isinstance(node, Stage) and _may_fault(node):
            guard = _Guard(node)
            node = node.map(guard.secure)
            for finder, limit in guard.finders:
                names = frozenset().union(*(origins.get(buffer, ()) for buffer in finder.reads))
                blamed = tuple(sorted(names or counted))
                graph.checks.append(Check(finder.output, node.source, limit, blamed))
                nodes.append(finder)
        nodes.append(node)
    graph.nodes = nodes


def _may_fault(stage: Stage) -> bool:
    return any(loads_in(read.indices) for read in loads_in(stage.expressions)) or any(
        map(_divides_by_data, collect(stage.expressions, DIVISIONS))
    )


def _divides_by_data(expr: Expr) -> bool:
    if not isinstance(expr, DIVISIONS) or is_float(dtype_of(expr)):
        return False
    return expr.b.value in (0, -1) if isinstance(expr.b, tirx.IntImm) else bool(loads_in(expr.b))


class _Guard:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.bounds = Bounds(stage.all_axes)
        self.finders: list[tuple[Stage, Extent | None]] = []
        self.terms: list[Expr] = []

    def secure(self, expr: Expr, conditions: tuple[Expr, ...] = ()) -> Expr:
        """`conditions` all hold wherever the value of `expr` is used."""
        if choice := as_choice(expr):
            test = self.secure(choice[0], conditions)
            then = self.secure(choice[1], (*conditions, test))
            otherwise = self.secure(choice[2], (*conditions, tirx.Not(test)))
            return rebuild(expr, [test, then, otherwise])
        parts = [self.secure(part, conditions) for part in children(expr)]
        if isinstance(expr, TensorLoad):
            extents = shape_of(expr.source)
            clamped = [self._clamp(*x, conditions) for x in zip(parts, extents, strict=True)]
            triples = zip(parts, clamped, extents, strict=True)
            # An empty table has no element to clamp to.
            filled = [index(n) > 0 for x, y, n in triples if x is not y and not proven(n - 1)]
            read, nothing = rebuild(expr, clamped), cast(dtype_of(expr), constant(0, "int32"))
            return tirx.if_then_else(tirx.all(*filled), read, nothing) if filled else read
        if _divides_by_data(expr):
            return self._divide(expr, parts[0], parts[1], conditions)
        return rebuild(expr, parts)

    def _clamp(self, position: Expr, extent: Extent, conditions: tuple[Expr, ...]) -> Expr:
        if not loads_in(position) or self.bounds.is_within(position, extent):
            return position
        outside = tirx.Or(tirx.LT(position, index(0)), tirx.GE(position, index(extent)))
        self._find(tirx.Max(position, index(NO_FAULT + 1)), (*conditions, outside), extent)
        return tirx.Max(tirx.Min(position, index(extent - 1)), index(0))

    def _divide(self, expr: Expr, a: Expr, b: Expr, conditions: tuple[Expr, ...]) -> Expr:
        dtype = dtype_of(expr)
        zero, one = constant(0, dtype), constant(1, dtype)
        self._find(index(0), (*conditions, tirx.EQ(b, zero)), None)
        traps = tirx.EQ(b, zero)
        if dtype.startswith("int"):  # so does the lowest value over -1, which wraps to itself
            lowest = tirx.EQ(a, tirx.min_value(dtype))
            traps = tirx.Or(traps, tirx.And(lowest, tirx.EQ(b, constant(-1, dtype))))
        return rebuild(expr, [a, tirx.Select(traps, one, b)])

    def _find(self, value: Expr, conditions: tuple[Expr, ...], limit: int | None) -> None:
        term = cast("int64", value)
        for condition in reversed(conditions):
            term = tirx.if_then_else(condition, term, index(NO_FAULT))
        if any(tvm_ffi.structural_equal(term, known) for known in self.terms):
            return
        self.terms.append(term)
        used = vars_in(term)
        axes = tuple(axis for axis in self.stage.all_axes if axis.var in used)
        finder = Stage.reducing(Combiner.MAX, term, (), axes, "fault", self.stage.source)
        self.finders.append((finder, limit))
