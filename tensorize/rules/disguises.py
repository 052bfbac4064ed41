"""Rewrite every sum of products, however it is written, as contractions of two operands."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import tvm_ffi
from tvm import tirx

from tensorize.graph.fold import can_fold, fold_stage
from tensorize.graph.ir import Combiner, Control, Graph, Origin, Stage
from tensorize.rules.lookalikes import look_alike
from tensorize.rules.order import Tree, best_order
from tensorize.rules.products import Producers, Product, TermReader
from tensorize.sizes import typical
from tensorize.tir.dtypes import exact_type
from tensorize.tir.expressions import Axis, Expr, collect, constant, dtype_of, extent_of, vars_in


def unmask(graph: Graph) -> None:
    producers, results = Producers(graph), graph.results

    def unmasked(stage: Stage) -> list[Stage]:
        is_exempt = not stage.reduced or stage.output in results  # such a result is a check's
        return [stage] if is_exempt else _unmasked(TermReader(stage, producers), graph)

    graph.rewrite(unmasked)
    # What was seen through has lost its readers. What never had any is still to be reported.
    needed, nodes, graph.nodes = results, graph.nodes, []
    for node in reversed(nodes):
        is_kept = any(x in needed or not producers.reader_count[x] for x in node.writes)
        if is_kept or isinstance(node, Control):
            needed.update(node.reads)
            graph.nodes.append(node)
    graph.nodes.reverse()


def _unmasked(reader: TermReader, graph: Graph) -> list[Stage]:
    stage = reader.stage
    assert stage.reduction
    written = reader.as_written()
    if stage.reduction.combiner is Combiner.SUM:
        products = reader.expanded(written)
        if len(products) > 1 and any(reader.is_product(x) for x in products):
            return _Writer(reader, graph, "expanded").stages(products)
    if refused := look_alike(reader, written, graph.constants):
        return [stage.with_reduction(origin=refused)]
    if stage.reduction.combiner is not Combiner.SUM:
        return [stage]
    if reader.is_product(written) and not _are_narrow(reader, written):
        unscaled = reader.to_the_roots()
        if _are_narrow(reader, unscaled):
            return _Writer(reader, graph, "scaled").stages([unscaled])
    if stage.origin and (len(written.parts) > 2 or written.divisors):
        return _Writer(reader, graph, "reordered").stages([written])
    if not stage.origin and reader.is_product(written):
        return _Writer(reader, graph, "broadcast").stages([written])
    return [stage]


def _are_narrow(reader: TermReader, product: Product) -> bool:
    """Whether there are two operands, and faster instructions than float32's may take them."""
    operands = [x for x in product.parts if vars_in(x) & reader.reduced]
    is_pair = len(operands) == len(reader.moving(product)) == 2
    return is_pair and all(np.dtype(exact_type(x)).itemsize <= 2 for x in operands)


class _Writer:
    """Writes the stages that take the place of one."""

    def __init__(self, reader: TermReader, graph: Graph, rewrite: str) -> None:
        self.reader, self.stage, self.graph, self.rewrite = reader, reader.stage, graph, rewrite
        self.axis_of = {axis.var: axis for axis in self.stage.all_axes}
        self.written: list[Stage] = []
        self.partials = 0

    def stages(self, products: Sequence[Product]) -> list[Stage]:
        total = functools.reduce(tirx.Add, map(self._sum, products))
        return [*self.written, self.stage.with_total(total)]

    def _axes(self, *values: Expr) -> list[Axis]:
        """In the order in which they index the tensors."""
        used = dict.fromkeys(collect(list(values), tirx.Var))
        return [self.axis_of[var] for var in used if var in self.axis_of]

    def _points(self, *values: Expr) -> int:
        return typical(extent_of(self._axes(*values)))

    def _sum(self, product: Product) -> Expr:
        reduced, dtype = self.reader.reduced, self.reader.dtype
        inside = [x for x in product.factors if vars_in(x) & reduced]
        for divisor in (x for x in product.divisors if vars_in(x) & reduced):
            inside = self._divided(inside, divisor)
        total = self._contracted(inside) if inside else constant(1, dtype)
        idle = [self.axis_of[var] for var in reduced - vars_in(inside)]
        outside = [x for x in product.factors if not vars_in(x) & reduced]
        outside += [constant(extent_of(idle), dtype)] if idle else []
        divisors = [x for x in product.divisors if not vars_in(x) & reduced]
        return functools.reduce(tirx.Div, divisors, functools.reduce(tirx.Mul, outside, total))

    def _divided(self, factors: list[Expr], divisor: Expr) -> list[Expr]:
        """A reciprocal would round twice, so the factor that grows least is divided."""
        factors = factors or [constant(1, self.reader.dtype)]
        at = min(range(len(factors)), key=lambda i: self._points(factors[i], divisor))
        return [*factors[:at], tirx.Div(factors[at], divisor), *factors[at + 1 :]]

    def _contracted(self, factors: list[Expr]) -> Expr:
        free = set(self.stage.axes)

        def leaves(tree: Tree) -> list[int]:
            return [tree] if isinstance(tree, int) else leaves(tree[0]) + leaves(tree[1])

        def value(tree: Tree) -> Expr:
            others = [x for at, x in enumerate(factors) if at not in leaves(tree)]
            parts = [factors[tree]] if isinstance(tree, int) else list(map(value, tree))
            axes = self._axes(*sorted(parts, key=lambda x: -self._points(x)))
            needed = free.union(self._axes(*others))
            summed = [axis for axis in axes if axis not in needed]
            if len(parts) == 1 and not summed:
                return parts[0]
            kept = [x for x in (axes if others else self.stage.axes) if x in needed and x in axes]
            return self._step(parts, kept, summed, is_last=not others)

        return value(best_order([set(self._axes(x)) for x in factors], free))

    def _step(self, parts: list[Expr], kept: list[Axis], summed: list[Axis], is_last: bool) -> Expr:
        term, source, origin = functools.reduce(tirx.Mul, parts), self.stage.source, None
        if summed and len(parts) == 2 and not tvm_ffi.structural_equal(*parts):
            name = self.stage.origin.name if self.stage.origin else self.stage.output.name
            origin = Origin(name, rewrite=self.rewrite, within=source)
        if len(parts) == 2 and not is_last and source in self.graph.outputs:
            # An expression goes by the name of its result, so its partial results need names too.
            self.partials += 1
            source = f"{source}.{self.partials}"
        step = Stage.summing(term, kept, summed, "partial", source)
        step = step.with_reduction(origin=origin) if origin else step
        assert dtype_of(step.output) == self.reader.dtype
        if can_fold(step, self.graph):
            fold_stage(step, self.graph)
        else:
            self.written.append(step)
        return step.written
