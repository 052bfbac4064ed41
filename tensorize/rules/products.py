"""Read a reduction's term as a sum of products, through the stages that compute it."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph, Stage
from tensorize.graph.reads import inline_in
from tensorize.sizes import typical
from tensorize.tir.dtypes import converted, exact_type, holds
from tensorize.tir.expressions import (
    Bounds,
    Buffer,
    Expr,
    Var,
    constant,
    dtype_of,
    is_float,
    loads_in,
    node_count,
    size_of,
    uncast,
    vars_in,
)

# These bound what a long chain of broadcasts, or a product of sums, can grow to.
MOST_NODES, DEEPEST, MOST_PRODUCTS = 600, 16, 16


@dataclass(frozen=True, eq=False)
class Product:
    factors: tuple[Expr, ...]
    divisors: tuple[Expr, ...] = ()

    def __mul__(self, other: Product) -> Product:
        return Product(self.factors + other.factors, self.divisors + other.divisors)

    @property
    def parts(self) -> list[Expr]:
        return [*self.factors, *self.divisors]


class Producers:
    """The elementwise stages of a graph, which a term can be seen through."""

    def __init__(self, graph: Graph) -> None:
        self.stages: dict[Buffer, Stage] = {}
        # Those that only combine smaller tensors, or gather: they need never be stored.
        self.virtual: dict[Buffer, Stage] = {}
        # For a function of one tensor, element by element, that tensor.
        self.roots: dict[Buffer, Buffer] = {}
        self.reader_count = Counter(buffer for node in graph.nodes for buffer in node.reads)
        for stage in (x for x in graph.stages if x.reads and not x.reduction):
            self.stages[stage.output] = stage
            root, *others = {self.roots.get(x, x) for x in stage.reads}
            if not others and size_of(root) == size_of(stage.output):
                self.roots[stage.output] = root
            size = typical(size_of(stage.output))
            grows = all(x in self.virtual or typical(size_of(x)) < size for x in stage.reads)
            if grows or (isinstance(stage.value, TensorLoad) and len(stage.reads) > 1):
                self.virtual[stage.output] = stage


class TermReader:
    def __init__(self, stage: Stage, producers: Producers) -> None:
        self.stage, self.producers, self.term = stage, producers, stage.term
        self.dtype = dtype_of(self.term)
        self.reduced = {axis.var for axis in stage.reduced}
        self.free = {axis.var for axis in stage.axes}

    def axes_in(self, value: Expr) -> set[Var]:
        return vars_in(value) & (self.reduced | self.free)

    def moving(self, product: Product) -> list[Expr]:
        """The tensors that change from one term of the sum to the next."""
        return [x for x in product.factors if vars_in(x) & self.reduced and loads_in(x)]

    def is_product(self, product: Product) -> bool:
        """A function of one tensor is none, be it a variance's square or `x * sigmoid(x)`."""
        roots = self.producers.roots
        kinds = {
            frozenset([*self.axes_in(x), *(roots.get(y.source, y.source) for y in loads_in(x))])
            for x in self.moving(product)
        }
        return len(kinds) > 1

    def seen(self, value: Expr) -> Expr:
        """The value in terms of the tensors that are really stored."""
        virtual = self.producers.virtual
        for _ in range(DEEPEST):
            is_open = any(read.source in virtual for read in loads_in(value))
            if not is_open or node_count(value) > MOST_NODES:
                break
            value = self._opened(value, virtual)
        return value

    def as_written(self) -> Product:
        """A contraction's operands are what its author made them. A plain sum may hide some."""
        return self._split(self.term, 0 if self.stage.origin else 1, every=False)

    def to_the_roots(self) -> Product:
        return self._split(self.term, DEEPEST, every=True)

    def _opened(self, value: Expr, stages: dict[Buffer, Stage]) -> Expr:
        return Bounds(self.stage.all_axes).simplify(inline_in(value, stages))

    def _split(self, value: Expr, depth: int, every: bool) -> Product:
        """`depth` is how many more stages to look into, apart from broadcasts."""
        if isinstance(value, tirx.Mul):
            return self._split(value.a, depth, every) * self._split(value.b, depth, every)
        if isinstance(value, tirx.Div) and is_float(dtype_of(value)):
            divisor = converted(value.b, self.dtype)
            return self._split(value.a, depth, every) * Product((), (divisor,))
        if isinstance(value, tirx.Cast):
            inner = self._split(value.value, depth, every)
            if len(inner.parts) > 1 and self._passes_through(value, inner):
                return inner
        elif (made := self._behind(value, depth, every)) is not None:
            inner = self._split(made, depth - 1, every)
            if len(inner.parts) > 1:
                return inner
        return Product((converted(value, self.dtype),))

    def _behind(self, read: Expr, depth: int, every: bool) -> Expr | None:
        """The value of the stage that made what is read, if it is one to look into."""
        producers = self.producers
        stage = producers.stages.get(read.source) if isinstance(read, TensorLoad) else None
        is_product = stage and isinstance(uncast(stage.value), tirx.Mul | tirx.Div)
        if stage is None or not is_product or depth < -DEEPEST:
            return None
        is_broadcast = read.source in producers.virtual and (every or not self.stage.origin)
        # Any other product is left to its own stage unless this sum alone reads it, and once.
        is_once = typical(self.stage.points) <= typical(stage.points)
        is_own = producers.reader_count[read.source] == 1 and is_once
        is_open = is_broadcast or (depth > 0 and (every or is_own))
        return self._opened(read, {read.source: stage}) if is_open else None

    def _passes_through(self, conversion: Expr, product: Product) -> bool:
        """Whether to convert the factors, in place of their product."""
        old, new = dtype_of(conversion.value), dtype_of(conversion)
        if is_float(old) and is_float(new):
            # A product in 16 bits is rounded to them. Like any sum's terms, it is kept wider.
            is_own_type = new in ("float16", "bfloat16") and all(
                holds(new, exact_type(x)) for x in product.parts if vars_in(x)
            )
            return holds(new, old) or is_own_type
        if is_float(old) or is_float(new) or "bool" in (old, new):
            return False
        # Integers wrap alike before the sum and after it, if the sum is kept as narrow.
        value = self.stage.value
        is_cut = isinstance(value, tirx.Cast) and isinstance(value.value, tirx.Var)
        kept = dtype_of(value) if is_cut and "int" in dtype_of(value) else self.dtype
        return all(_bits(kept) <= _bits(x) for x in (old, new))

    def expanded(self, product: Product) -> list[Product]:
        """With the factors that are sums over all the axes multiplied out, where that is sound."""
        every = self.axes_in(self.term)
        sums = [
            self._summands(x) if self.axes_in(x) == every else [Product((x,))]
            for x in product.factors
        ]
        if not 1 < math.prod(map(len, sums)) <= MOST_PRODUCTS:
            return [product]
        start, choices = Product((), product.divisors), itertools.product(*sums)
        return self._collected([functools.reduce(Product.__mul__, x, start) for x in choices])

    def _summands(self, factor: Expr) -> list[Product]:
        def signed(value: Expr, depth: int) -> list[Product]:
            if self.axes_in(value) == self.axes_in(factor) and depth < DEEPEST:
                if isinstance(value, TensorLoad) and value.source in self.producers.virtual:
                    opened = self._opened(value, self.producers.virtual)
                    value = opened if isinstance(opened, tirx.Add | tirx.Sub) else value
                if isinstance(value, tirx.Add):
                    return signed(value.a, depth + 1) + signed(value.b, depth + 1)
                if isinstance(value, tirx.Sub) and not self.dtype.startswith("u"):
                    minus = Product((constant(-1, self.dtype),))
                    added, taken = signed(value.a, depth + 1), signed(value.b, depth + 1)
                    return added + [x * minus for x in taken]
            return [self._split(value, 0, every=False)]

        summands = signed(factor, 0)
        # A tensor that has all the axes must be read anyway.
        is_apart = all(self.axes_in(x) != self.axes_in(factor) for y in summands for x in y.parts)
        # A difference of nearby floats is exact, and a difference of their products is not.
        is_sound = not is_float(self.dtype) or all(len(self.moving(x)) > 1 for x in summands)
        return summands if is_apart and is_sound else [Product((factor,))]

    def _collected(self, products: list[Product]) -> list[Product]:
        """`a * b + b * a` is `2 * a * b`."""
        tensors: list[Expr] = []

        def number(tensor: Expr) -> int:
            same = (at for at, x in enumerate(tensors) if tvm_ffi.structural_equal(x, tensor))
            tensors.append(tensor)
            return next(same)

        scales: dict[tuple[int, ...], Expr] = {}
        for product in products:
            if product.divisors:
                return products
            key = tuple(sorted(number(x) for x in product.factors if vars_in(x)))
            scale = constant(1, self.dtype)
            for literal in (x for x in product.factors if not vars_in(x)):
                scale = scale * literal
            scales[key] = scales[key] + scale if key in scales else scale
        return [Product((*(tensors[at] for at in key), scale)) for key, scale in scales.items()]


def _bits(dtype: str) -> int:
    return int(dtype.rpartition("int")[2])
