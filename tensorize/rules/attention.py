"""Join a product, a softmax of its scores and a second product into one stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tvm import tirx
from tvm.ir import Call, TensorLoad

from tensorize.graph.dtypes import exact_type, holds
from tensorize.graph.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    as_choice,
    cast,
    collect,
    constant,
    dtype_of,
    is_float,
    load,
    loads_in,
    node_count,
    rewrite,
    substitute,
    uncast,
    vars_in,
)
from tensorize.graph.fuse import MOST_NODES
from tensorize.graph.ir import Combiner, Graph, Node, Reduction, Softmax, Stage
from tensorize.rules.contraction import operands
from tensorize.rules.masks import SquareConstants, causal_bound, folded, tidied
from tensorize.rules.softmax import Tracer, unrounded
from tensorize.sizes import proven

# A score is followed through at most so many stages.
MOST_STEPS = 100
# A scale of Q or K moves into the score if the operand then keeps about the same range.
LARGEST_MOVED_SCALE = 64


def fuse_attention(graph: Graph, is_wanted: Callable[[Stage], bool]) -> None:
    """Offer each attention as its one stage. Those that are not wanted stay as they are."""
    if not any(_combiner(node) is Combiner.MAX for node in graph.nodes):
        return
    finder, constants = _Finder(graph), set(graph.constants)
    changes: dict[Node, Node] = {}
    for node in graph.nodes:
        if isinstance(node, Stage) and _is_product(node):
            found = finder.stages_for(node, *operands(node))
            found = found or finder.stages_for(node, *operands(node)[::-1])
            if found and is_wanted(found[node]):
                changes.update(found.items())
    # What was unused before is kept, since `check` reports on models that import in part.
    kept = graph.results | {b for x in graph.nodes for b in x.writes if b not in finder.readers}
    nodes = []
    for node in reversed(graph.nodes):
        if kept.intersection(node.writes):
            nodes.append(changes.get(node, node))
            kept.update(nodes[-1].reads)
    graph.nodes = nodes[::-1]
    kept |= constants - finder.readers.keys()
    graph.constants = {b: array for b, array in graph.constants.items() if b in kept}


def _combiner(node: Node) -> Combiner | None:
    return node.reduction.combiner if isinstance(node, Stage) and node.reduction else None


def _is_product(stage: Stage) -> bool:
    """Of float32 sums over one axis."""
    if not (stage.reduction and stage.origin and stage.origin.is_product):
        return False
    is_plain = stage.reduction.only_if is None and len(stage.reduction.axes) == 1
    return is_plain and dtype_of(stage.reduction.total) == "float32"


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers = graph, dict(graph.readers())
        self.stages = {x.output: x for x in graph.nodes if isinstance(x, Stage)}
        self.squares = SquareConstants(graph)
        # Whole numbers that are computed from positions alone, and what follows a product.
        self.positions: set[Buffer] = set()
        self.products: set[Buffer] = set()
        for output, stage in self.stages.items():
            if stage.reduction:
                self.products.update([output] if _is_product(stage) else [])
            elif self.products.intersection(stage.reads):
                self.products.add(output)
            elif self.positions.issuperset(stage.reads) and not is_float(dtype_of(output)):
                self.positions.add(output)

    def stages_for(self, second: Stage, p: Expr, v: Expr) -> dict[Stage, Stage] | None:
        """What replaces which stage, if `p` is a softmax of a product."""
        assert second.reduction
        (key,), in_p, in_v = second.reduction.axes, vars_in(p), vars_in(v)
        values = [x for x in second.axes if x.var not in in_p]
        queries = [x for x in second.axes if x.var not in in_v]
        source = self.stages.get(getattr(unrounded(p), "source", None))
        if len(values) != 1 or source is None or source.reduction or not proven(key.extent - 1):
            return None
        tracer = Tracer(self.stages, self.graph.constants, Bounds(second.all_axes), key)
        if (shares := tracer.shares(p)) is None:
            return None
        query = queries[-1] if queries else Axis.new("query", 1)
        inlining = _Inlining(self, tracer, query)
        score = tidied(inlining.value(cast("float32", shares.score)), tracer.bounds)
        if (
            inlining.product is None
            or inlining.steps > MOST_STEPS
            or node_count(score) > MOST_NODES
        ):
            return None
        first, product, scale = inlining.product
        if any(product.total in vars_in(x) for x in collect(score, Call) if as_choice(x)):
            return None  # the scores are padded or concatenated, so K has fewer rows than V
        if scale != 1:
            score = substitute(score, {product.total: product.total * constant(scale, "float32")})
        softmax = Softmax(
            share=tirx.Var("share", "float32"),
            query=query,
            value=values[0],
            product=product,
            source=first.source,
            score=score,
            zeroes_nan_rows=shares.zeroes_nan_rows,
            causal=causal_bound(score, query, key, tracer.bounds),
        )
        total = mean = second.reduction.total
        for condition in shares.blanks:
            mean = tirx.Select(condition, constant(0, "float32"), mean)
        reduction = replace(
            second.reduction, term=tirx.Mul(softmax.share, v), is_tiled=True, softmax=softmax
        )
        value = substitute(second.value, {total: mean})
        changes = {second: replace(second, value=value, reduction=reduction).simplified()}
        if not shares.is_divided:
            if (division := self._without_division(second, p, key)) is None:
                return None
            changes |= division
        return changes if self._drops(first, changes) else None

    def _without_division(self, second: Stage, p: Expr, key: Axis) -> dict[Stage, Stage] | None:
        """Where the product is divided by the sum only afterwards."""
        assert second.reduction
        reader, *others = self.readers.get(second.output, [None])
        is_sole = not others and second.output not in self.graph.results
        is_plain = unrounded(second.value).same_as(second.reduction.total)
        if not (is_sole and is_plain and isinstance(reader, Stage)) or reader.reduction:
            return None
        tracer = Tracer(self.stages, self.graph.constants, Bounds([*reader.axes, key]), key)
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
        waiting, seen, results = [first.output], set(), self.graph.results
        kept = {b for stage in changes.values() for b in stage.reads}
        while waiting and len(seen) <= MOST_STEPS:
            buffer = waiting.pop()
            if buffer in results or buffer in kept or buffer not in self.readers:
                return False
            later = {b for x in self.readers[buffer] if x not in changes for b in x.writes} - seen
            waiting += later
            seen |= later
        return not waiting


class _Inlining:
    """Writes a score in terms of its product, and of nothing that is as large as the product."""

    def __init__(self, finder: _Finder, tracer: Tracer, query: Axis) -> None:
        self.finder, self.tracer, self.query, self.key = finder, tracer, query, tracer.key
        self.steps = 0
        # Its stage, its sum over our axes, and the scale that was taken from its operands.
        self.product: tuple[Stage, Reduction, float] | None = None
        self._point: dict[Var, Expr] = {}

    def value(self, expr: Expr) -> Expr:
        return rewrite(expr, TensorLoad, self._read)

    def _read(self, read: Expr) -> Expr:
        finder, buffer = self.finder, read.source
        read = load(buffer, map(self.tracer.bounds.simplify_index, read.indices))
        used = vars_in(read)
        is_square = {self.query.var, self.key.var} <= used
        if buffer in finder.graph.constants:
            return finder.squares.formula(read, self.query, self.key) if is_square else read
        may_be_scores = buffer in finder.products and self.key.var in used
        if self.steps > MOST_STEPS or not (
            is_square or may_be_scores or buffer in finder.positions
        ):
            return read
        self.steps += 1
        if (inner := self.tracer.opened(read)) is not None:
            return self.value(inner)
        is_scores = may_be_scores and (is_square or self.query.extent == 1)
        return self._as_product(read) if is_scores else read

    def _as_product(self, read: Expr) -> Expr:
        stage, point = self.finder.stages[read.source], self.tracer.point(read)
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
        self.tracer.bounds.add(depth := Axis.new("depth", stage.reduction.axes[0].extent))
        point = point | {stage.reduction.axes[0].var: depth.var}
        q, k = (self.tracer.bounds.simplify(substitute(x, point)) for x in operands(stage))
        q, k = (k, q) if self.key.var in vars_in(q) else (q, k)
        if self.key.var in vars_in(q) or self.query.var in vars_in(k):
            return None
        (q, q_scale), (k, k_scale) = self._unscaled(q, stage), self._unscaled(k, stage)
        product = replace(stage.reduction, axes=(depth,), term=tirx.Mul(q, k), is_tiled=True)
        return stage, product, q_scale * k_scale

    def _unscaled(self, operand: Expr, reader: Stage) -> tuple[Expr, float]:
        """PyTorch scales both Q and K, which would take a pass over each."""
        read = unrounded(operand)
        inner = self.tracer.opened(read)
        if inner is None or self.finder.readers[read.source] != [reader]:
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
