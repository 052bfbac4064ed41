"""A model as a list of tensors, each defined once by an expression over earlier ones."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from collections.abc import Mapping as ReadOnlyDict
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.frontend.actions import Action, Scan
from tensorize.frontend.quantised import Constant
from tensorize.graph.choices import Choices
from tensorize.graph.mapping import Decision, Mapping
from tensorize.graph.policy import Policy
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    constant,
    dtype_of,
    extent_of,
    index,
    is_float,
    load,
    loads_in,
    new_buffer,
    rewrite,
    shape_of,
    substitute,
    vars_in,
)

Constants = ReadOnlyDict[Buffer, Constant]


class Combiner(StrEnum):
    SUM = "sum"
    PRODUCT = "product"
    MAX = "max"
    MIN = "min"

    def apply(self, a: Expr, b: Expr) -> Expr:
        return {"sum": tirx.Add, "product": tirx.Mul, "max": tirx.Max, "min": tirx.Min}[self](a, b)

    def identity(self, dtype: str) -> Expr:
        if self in (Combiner.SUM, Combiner.PRODUCT):
            return constant(int(self is Combiner.PRODUCT), dtype)
        if is_float(dtype):
            return constant(-np.inf if self is Combiner.MAX else np.inf, dtype)
        limits = np.iinfo(dtype)
        return constant(limits.min if self is Combiner.MAX else limits.max, dtype)


@dataclass(frozen=True, eq=False)
class Origin:
    """One reduction over a product, as the user wrote it. It may become several stages."""

    name: str
    # Useful multiply-accumulates, where that is not the product of the extents.
    macs: int | None = None
    # The disguise that it was found in, such as "broadcast" or "banded".
    rewrite: str = ""
    # The source of the longer product that this is one step of.
    within: str | None = None
    # False for what only looks like one.
    is_product: bool = True


@dataclass(frozen=True, eq=False)
class Reduction:
    combiner: Combiner
    axes: tuple[Axis, ...]
    term: Expr
    # Stands for the reduced value in the stage's `value`.
    total: Var
    # Set for a sum of products: `term` is then `Mul(a, b)`.
    origin: Origin | None = None
    # How it will run. The matcher gives one to each reduction that has an origin.
    decision: Decision | None = None
    # A rare condition on the stage's axes. Elsewhere `value` does not use `total`, and a kernel
    # should skip the reduction.
    only_if: Expr | None = None
    # Whether nothing reads the result where that condition fails, so it need not be written.
    is_unread_elsewhere: bool = False
    # Set for fused attention: `term` is then `Mul(softmax.share, v)`, summed over the keys.
    softmax: Softmax | None = None
    # The further products that were merged into this one, along its first axis, with their sources.
    siblings: tuple[tuple[Origin, str], ...] = ()
    # Whether it may as well read its tensors rounded to the type that their other readers want.
    takes_rounded_values: bool = False
    # Whether its kernel should read quantised constants as their codes, and scale them itself.
    reads_codes: bool = False

    @property
    def mapping(self) -> Mapping | None:
        """Set if a tile will stage the two operands as they stand."""
        return self.decision.mapping if self.decision else None


@dataclass(frozen=True, eq=False)
class Causal:
    """A query sees the keys up to `query + offset`. The score says so too; this is for speed."""

    # Over sizes alone. It may be negative.
    offset: Expr
    # The score where every key is in sight, for tiles that the diagonal does not cross.
    score: Expr
    # For each head. Later keys may be skipped once a row's largest score is above this.
    floor: Expr
    # What hides a later key, and whether it is added to the score or takes its place.
    fill: float
    is_added: bool


@dataclass(frozen=True, eq=False)
class Softmax:
    """Shares that are never stored: the softmax over the keys of a function of a product."""

    # The exponential of a score less the row's largest.
    share: Var
    # One over the sum of a row's shares, for the stage's `value`. It is infinite if all the scores
    # are -inf, and NaN if any is NaN or +inf.
    reciprocal: Var
    # Two of the stage's axes. With a single query, its axis is one that nothing uses.
    query: Axis
    value: Axis
    # The sum of `Mul(q, k)` over one axis, and that product's name in the model.
    product: Reduction
    source: str
    # Over `product.total`.
    score: Expr
    # For a row that is then set to 0: a share that is NaN must count as 0 in the sum with V.
    drops_nan: bool
    # The type that the model rounds the shares to.
    rounded_to: str = "float32"
    causal: Causal | None = None
    # One more of the stage's axes, whose points share the keys (see `kernels.attention`).
    part: Axis | None = None

    @property
    def expressions(self) -> list[Expr]:
        causal = [self.causal.offset, self.causal.score, self.causal.floor] if self.causal else []
        return [self.product.term, self.score, *causal]

    def map(self, change: Callable[[Expr], Expr]) -> Softmax:
        if causal := self.causal:
            causal = replace(causal, score=change(causal.score), floor=change(causal.floor))
        product = replace(self.product, term=change(self.product.term))
        return replace(self, product=product, score=change(self.score), causal=causal)


@dataclass(frozen=True, eq=False)
class Stage:
    """`output[indices] = value` at each point of `axes`, which reaches every element once.

    Axes of extent 1 are left out. Arithmetic is never in a 16-bit float: such values are widened
    when they are loaded and rounded when they are stored.
    """

    output: Buffer
    indices: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    value: Expr
    source: str
    reduction: Reduction | None = None

    @staticmethod
    def over(output: Buffer, value: Callable[[list[Expr]], Expr], source: str) -> Stage:
        """A stage with one axis for each dimension of its output."""
        every = [Axis.new(f"i{d}", n) for d, n in enumerate(shape_of(output))]
        indices = [axis.var if axis.extent not in (0, 1) else index(0) for axis in every]
        axes = tuple(axis for axis in every if axis.extent not in (0, 1))
        return Stage(output, tuple(indices), axes, value(indices), source)

    @staticmethod
    def copy(of: Buffer, name: str, source: str) -> Stage:
        output = new_buffer(shape_of(of), dtype_of(of), name)
        return Stage.over(output, lambda at: load(of, at), source)

    @staticmethod
    def of(value: Expr, axes: Sequence[Axis], name: str, source: str) -> Stage:
        """A new tensor with a dimension for each axis."""
        output = new_buffer([axis.extent for axis in axes], dtype_of(value), name)
        return Stage(output, tuple(axis.var for axis in axes), tuple(axes), value, source)

    @staticmethod
    def reducing(
        how: Combiner,
        term: Expr,
        kept: Sequence[Axis],
        over: Sequence[Axis],
        name: str,
        source: str,
    ) -> Stage:
        total = tirx.Var("total", dtype_of(term))
        reduction = Reduction(how, tuple(over), term, total)
        return replace(Stage.of(total, kept, name, source), reduction=reduction)

    @staticmethod
    def summing(
        term: Expr, kept: Sequence[Axis], summed: Sequence[Axis], name: str, source: str
    ) -> Stage:
        if not summed:
            return Stage.of(term, kept, name, source)
        return Stage.reducing(Combiner.SUM, term, kept, summed, name, source)

    def with_reduction(self, **changes: Any) -> Stage:
        assert self.reduction
        return replace(self, reduction=replace(self.reduction, **changes))

    def with_total(self, total: Expr) -> Stage:
        """With that in the place of the reduced value. If it needs none, the reduction goes."""
        reduction = self.reduction if self.total in vars_in(total) else None
        return replace(self, value=substitute(self.value, {self.total: total}), reduction=reduction)

    def remapped(self, mapping: Mapping) -> Stage:
        assert self.reduction and self.reduction.decision
        return self.with_reduction(decision=replace(self.reduction.decision, mapping=mapping))

    @property
    def term(self) -> Expr:
        assert self.reduction
        return self.reduction.term

    @property
    def total(self) -> Var:
        assert self.reduction
        return self.reduction.total

    @property
    def reduced(self) -> tuple[Axis, ...]:
        return self.reduction.axes if self.reduction else ()

    @property
    def all_axes(self) -> tuple[Axis, ...]:
        return self.axes + self.reduced + (self.softmax.product.axes if self.softmax else ())

    @property
    def written(self) -> Expr:
        """The element that it stores, as a load."""
        return load(self.output, self.indices)

    @property
    def softmax(self) -> Softmax | None:
        return self.reduction.softmax if self.reduction else None

    @cached_property
    def points(self) -> int:
        return extent_of(self.all_axes)

    @property
    def origin(self) -> Origin | None:
        return self.reduction.origin if self.reduction else None

    @property
    def is_product(self) -> bool:
        return bool(self.origin and self.origin.is_product)

    @property
    def mapping(self) -> Mapping | None:
        return self.reduction.mapping if self.reduction else None

    @property
    def products(self) -> list[Reduction]:
        """Those that have an origin. Fused attention has two."""
        every = self.softmax and self.softmax.product, self.reduction
        return [x for x in every if x and x.origin]

    @property
    def expressions(self) -> list[Expr]:
        if self.reduction is None:
            return [self.value]
        condition = [] if self.reduction.only_if is None else [self.reduction.only_if]
        scores = self.softmax.expressions if self.softmax else []
        return [self.reduction.term, self.value, *condition, *scores]

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(read.source for read in loads_in(self.expressions)))

    @property
    def writes(self) -> list[Buffer]:
        return [self.output]

    def map(self, change: Callable[[Expr], Expr]) -> Stage:
        """Apply `change` to each of its expressions."""
        reduction = self.reduction and replace(self.reduction, term=change(self.reduction.term))
        if reduction and reduction.only_if is not None:
            reduction = replace(reduction, only_if=change(reduction.only_if))
        if reduction and reduction.softmax:
            reduction = replace(reduction, softmax=reduction.softmax.map(change))
        return replace(self, value=change(self.value), reduction=reduction)

    @property
    def names(self) -> list[str]:
        """Those that `--keep-precision` knows a contraction by."""
        return [self.source, self.origin.within or self.source] if self.origin else []

    def substituted(self, values: ReadOnlyDict[Var, int | Expr]) -> Stage:
        changed = self.map(lambda expr: substitute(expr, values))
        return replace(changed, indices=tuple(substitute(i, values) for i in self.indices))

    def map_reads(self, change: Callable[[Expr], Expr]) -> Stage:
        return self.map(lambda expr: rewrite(expr, TensorLoad, change))

    def map_accesses(self, change: Callable[[Expr], Expr]) -> Stage:
        """Its reads, and its store as if that were one."""
        to = change(self.written)
        return replace(self.map_reads(change), output=to.source, indices=tuple(to.indices))

    def on_new_axes(self, values: dict[Var, Expr]) -> Stage:
        """For a stage that is no attention. It substitutes `values` on the way."""
        new = {axis: Axis.new(axis.name, axis.extent) for axis in self.all_axes}
        stage = self.substituted(values | {old.var: axis.var for old, axis in new.items()})
        stage = replace(stage, axes=tuple(new[x] for x in self.axes))
        reduced = tuple(new[x] for x in self.reduced)
        return stage.with_reduction(axes=reduced) if reduced else stage

    def rehoused(self, homes: ReadOnlyDict[Buffer, Buffer]) -> Stage:
        """With other buffers, of the same shapes, in the place of some that it reads or writes."""
        moved = self.map(lambda expr: rewrite(expr, tirx.Var, lambda x: homes.get(x, x)))
        return replace(moved, output=homes.get(self.output, self.output))

    def simplified(self) -> Stage:
        bounds = Bounds(self.all_axes)
        indices = tuple(bounds.simplify_index(i) for i in self.indices)
        return replace(self.map(bounds.simplify), indices=indices)

    def position(self, indices: list[Expr]) -> dict[Var, Expr]:
        """The axes' values that give one element, for a stage indexed by plain axes."""
        pairs = zip(self.indices, indices, strict=True)
        return {var: at for var, at in pairs if isinstance(var, tirx.Var)}


@dataclass(frozen=True, eq=False)
class Opaque:
    """A TensorIR function that is no list of loop nests. It is compiled as it stands."""

    function: Any
    arguments: tuple[Buffer, ...]
    writes: list[Buffer]
    source: str
    # What a written argument holds on entry, for a function that updates it.
    initial: ReadOnlyDict[Buffer, Buffer] = field(default_factory=dict)
    # Why it is opaque, and the sums of products inside it.
    why: str = ""
    products: tuple[Origin, ...] = ()
    # For those that a `tensor_core` directive marks.
    decisions: ReadOnlyDict[Origin, Decision] = field(default_factory=dict)
    # One of our own, which each target spreads over its threads (see `frontend.actions`).
    is_routine: bool = False
    scan: Scan | None = None

    @property
    def reads(self) -> list[Buffer]:
        written = set(self.writes)
        return [*(x for x in self.arguments if x not in written), *self.initial.values()]


@dataclass(frozen=True, eq=False)
class Control:
    """A step that is no kernel: a branch, a loop, or something about a size. It is never dropped.

    A stage may move past one to a later place, but not to an earlier one, where a size that it
    uses may have no value yet.
    """

    action: Action
    source: str
    # By the names that the bodies' inputs and outputs have.
    arguments: ReadOnlyDict[str, Buffer]
    results: ReadOnlyDict[str, Buffer]
    bodies: tuple[Graph, ...] = ()

    @property
    def reads(self) -> list[Buffer]:
        return list(self.arguments.values())

    @property
    def writes(self) -> list[Buffer]:
        return list(self.results.values())

    def with_buffers(self, change: Callable[[Buffer], Buffer]) -> Control:
        sides = self.arguments, self.results
        arguments, results = ({name: change(x) for name, x in side.items()} for side in sides)
        return replace(self, arguments=arguments, results=results)

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Control:
        return replace(self, bodies=tuple(map(change, self.bodies)))


Node = Stage | Opaque | Control


@dataclass(frozen=True, eq=False)
class Check:
    """An int64 scalar that the model computes: `NO_FAULT`, or else the value at fault."""

    result: Buffer
    source: str
    # The length of the table that is indexed; None where the value is a divisor.
    limit: int | None
    inputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Recipe:
    """How a folded constant is made, element by element, from other constants."""

    stage: Stage
    constants: dict[Buffer, Constant]


@dataclass
class Graph:
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    constants: dict[Buffer, Constant]
    nodes: list[Node]
    checks: list[Check] = field(default_factory=list)
    recipes: dict[Buffer, Recipe] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    choices: Choices = field(default_factory=Choices)
    # For a body: the model's inputs from which its own are computed.
    origins: frozenset[str] | None = None

    def copy(self) -> Graph:
        """One that a pass may change. Nodes and arrays never change, so they are shared."""
        return Graph(**{x.name: copy.copy(getattr(self, x.name)) for x in fields(self)})

    @property
    def stages(self) -> list[Stage]:
        return [node for node in self.nodes if isinstance(node, Stage)]

    @property
    def with_bodies(self) -> list[Graph]:
        """Itself, and the bodies of its branches and loops at every depth."""
        bodies = (body for x in self.nodes if isinstance(x, Control) for body in x.bodies)
        return [self, *(inner for body in bodies for inner in body.with_bodies)]

    def rewrite(self, change: Callable[[Stage], Stage | Sequence[Stage]]) -> None:
        """Put what `change` gives in the place of each stage."""
        changed = (change(x) if isinstance(x, Stage) else x for x in self.nodes)
        self.nodes = [y for x in changed for y in (x if isinstance(x, Sequence) else [x])]

    @property
    def results(self) -> set[Buffer]:
        """The buffers that are read from outside, and so keep their place and their layout."""
        return {*self.outputs.values(), *(check.result for check in self.checks)}

    def readers(self) -> dict[Buffer, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for buffer in node.reads:
                readers[buffer].append(node)
        return readers

    def reader_positions(self) -> dict[Buffer, set[int]]:
        position = {node: at for at, node in enumerate(self.nodes)}
        return defaultdict(set, {b: {position[x] for x in y} for b, y in self.readers().items()})

    def is_constant(self, value: Expr) -> bool:
        return all(read.source in self.constants for read in loads_in(value))

    def remove_unused(self) -> None:
        needed, kept = self.results, []
        for node in reversed(self.nodes):
            if isinstance(node, Control) or needed.intersection(node.writes):
                kept.append(node)
                needed.update(node.reads)
        self.nodes = kept[::-1]
        self.constants = {b: array for b, array in self.constants.items() if b in needed}
