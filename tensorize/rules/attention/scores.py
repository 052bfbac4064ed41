"""Write attention's score in terms of its product, and of nothing else that is as large."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.fuse import MOST_NODES
from tensorize.graph.ir import Graph, Reduction, Stage
from tensorize.rules.attention.masks import SquareConstants, folded, tidied
from tensorize.rules.attention.softmax import Tracer, unrounded
from tensorize.rules.contraction import operands
from tensorize.tir.dtypes import exact_type, holds
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    cast,
    dtype_of,
    is_float,
    load,
    loads_in,
    node_count,
    rewrite,
    sizes_in,
    substitute,
    uncast,
    vars_in,
)

# A score is followed through at most so many stages.
MOST_STEPS = 100
# A scale of Q or K moves into the score if the operand then keeps about the same range.
LARGEST_MOVED_SCALE = 64


def is_product(stage: Stage) -> bool:
    """Of float32 sums over one axis."""
    if not (stage.reduction and stage.is_product):
        return False
    is_plain = stage.reduction.only_if is None and len(stage.reduced) == 1
    return is_plain and dtype_of(stage.total) == "float32"


class Survey:
    """What is worked out once for a whole graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers = graph, dict(graph.readers())
        self.stages = {x.output: x for x in graph.stages}
        self.squares = SquareConstants(graph)
        # Whole numbers that are computed from positions alone, and what follows a product.
        self.positions: set[Buffer] = set()
        self.products: set[Buffer] = set()
        for output, stage in self.stages.items():
            if stage.reduction:
                self.products.update([output] if is_product(stage) else [])
            elif self.products.intersection(stage.reads):
                self.products.add(output)
            elif self.positions.issuperset(stage.reads) and not is_float(dtype_of(output)):
                self.positions.add(output)

    def tracer(self, axes: Sequence[Axis], key: Axis) -> Tracer:
        return Tracer(self.stages, self.graph.constants, Bounds(axes), key)


class Inlining:
    def __init__(self, survey: Survey, tracer: Tracer, query: Axis) -> None:
        self.survey, self.tracer, self.query, self.key = survey, tracer, query, tracer.key
        self.steps = 0
        # Its stage, its sum over our axes, and the scale that was taken from its operands.
        self.product: tuple[Stage, Reduction, float] | None = None
        self._point: dict[Var, Expr] = {}

    def whole(self, expr: Expr) -> Expr | None:
        """None if it is too long."""
        value = tidied(self.value(expr), self.tracer.bounds)
        return value if self.steps <= MOST_STEPS and node_count(value) <= MOST_NODES else None

    def value(self, expr: Expr) -> Expr:
        return rewrite(expr, TensorLoad, self._read)

    def _read(self, read: Expr) -> Expr:
        survey, buffer = self.survey, read.source
        read = load(buffer, map(self.tracer.bounds.simplify_index, read.indices))
        used = vars_in(read)
        is_square = {self.query.var, self.key.var} <= used
        if buffer in survey.graph.constants:
            return survey.squares.formula(read, self.query, self.key) if is_square else read
        may_be_scores = buffer in survey.products and self.key.var in used
        # With only the last query left, a mask is read at a row that follows from the sizes.
        is_last_row = self.key.var in used and any(
            sizes_in(x) and not vars_in(x) for x in read.indices
        )
        is_followed = is_square or is_last_row or may_be_scores or buffer in survey.positions
        if self.steps > MOST_STEPS or not is_followed:
            return read
        self.steps += 1
        if (inner := self.tracer.opened(read)) is not None:
            return self.value(inner)
        is_scores = may_be_scores and (is_square or self.query.extent == 1)
        return self._as_product(read) if is_scores else read

    def _as_product(self, read: Expr) -> Expr:
        stage, point = self.survey.stages[read.source], self.tracer.point(read)
        if point is None or not stage.reduction:
            return read
        if self.product is None and (found := self._sum_at(stage, point)):
            self.product, self._point = found, point
        if self.product is None or self.product[0] is not stage:
            return read
        if not all(self.tracer.bounds.are_equal(at, self._point[x]) for x, at in point.items()):
            return read
        return self.value(substitute(stage.value, point))

    def _sum_at(
        self, stage: Stage, point: dict[Var, Expr]
    ) -> tuple[Stage, Reduction, float] | None:
        assert stage.reduction
        self.tracer.bounds.add(depth := Axis.new("depth", stage.reduced[0].extent))
        point = point | {stage.reduced[0].var: depth.var}
        q, k = (self.tracer.bounds.simplify(substitute(x, point)) for x in operands(stage))
        q, k = (k, q) if self.key.var in vars_in(q) else (q, k)
        (q, q_scale), (k, k_scale) = self._unscaled(q, stage), self._unscaled(k, stage)
        if self.key.var in vars_in(q) or self.query.var in vars_in(k):
            return None
        product = replace(stage.reduction, axes=(depth,), term=tirx.Mul(q, k))
        return stage, product, q_scale * k_scale

    def _unscaled(self, operand: Expr, reader: Stage) -> tuple[Expr, float]:
        """PyTorch scales both Q and K, which would take a pass over each."""
        read = unrounded(operand)
        inner = self.tracer.opened(read)
        if inner is None or self.survey.readers[read.source] != [reader]:
            return operand, 1
        inner = unrounded(folded(inner))
        sides = [(inner.a, inner.b)] if isinstance(inner, tirx.Mul | tirx.Div) else []
        for value, number in sides + [x[::-1] for x in sides if isinstance(inner, tirx.Mul)]:
            number = uncast(number)
            is_moved = isinstance(number, tirx.FloatImm) and len(loads_in(value)) == 1
            is_moved = is_moved and isinstance(unrounded(value), TensorLoad)
            if is_moved and 1 / LARGEST_MOVED_SCALE <= number.value <= LARGEST_MOVED_SCALE:
                scale = number.value if isinstance(inner, tirx.Mul) else 1 / number.value
                if holds(exact_type(operand), exact_type(value)):
                    return cast("float32", value), scale
        return operand, 1
