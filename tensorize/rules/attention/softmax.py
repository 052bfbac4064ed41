"""Recognise a softmax by its arithmetic, through whatever stages it was cut into."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Combiner, Constants, Stage
from tensorize.sizes import typical
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    as_choice,
    call_name,
    dtype_of,
    is_zero,
    linear_form,
    substitute,
    uncast,
    vars_in,
)

FLOATS = ("float16", "bfloat16", "float32")


def unrounded(value: Expr) -> Expr:
    while isinstance(value, tirx.Cast) and {dtype_of(value), dtype_of(value.value)} <= {*FLOATS}:
        value = value.value
    return value


def _is_number(value: Expr, number: float) -> bool:
    return isinstance(uncast(value), tirx.FloatImm) and uncast(value).value == number


def plain_condition(condition: Expr) -> Expr:
    """TVM's `where` tests `0 < int64(c)`."""
    is_test = isinstance(condition, tirx.LT) and is_zero(condition.a)
    if is_test and isinstance(condition.b, tirx.Cast) and dtype_of(condition.b.value) == "bool":
        return condition.b.value
    return condition


@dataclass(frozen=True, eq=False)
class Shares:
    """`exp(score - its largest)`, divided by its sum if `is_divided`."""

    score: Expr
    is_divided: bool = False
    zeroes_nan_rows: bool = False
    # Conditions that hold for a whole row, and make it 0.
    blanks: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Tracer:
    """Follows values back through the stages that made them, along one axis of keys."""

    stages: dict[Buffer, Stage]
    constants: Constants
    bounds: Bounds
    key: Axis

    def point(self, read: Expr) -> dict[Var, Expr] | None:
        """The values of its stage's axes that make the element. An index may join several."""
        stage, point = self.stages[read.source], {}
        for position, at in zip(stage.indices, read.indices, strict=True):
            axes = [axis for axis in stage.axes if axis.var in vars_in(position)]
            form = linear_form(position, axes)
            if form is None or not is_zero(self.bounds.simplify_index(form[1])):
                return None
            digits, place = sorted(zip(form[0], axes, strict=True), key=lambda x: typical(x[0])), 1
            for stride, axis in digits:
                if stride != place or axis.var in point:
                    return None
                digit = at if place == 1 else at // stride
                digit = digit if axis is digits[-1][1] else digit % axis.extent
                point[axis.var], place = self.bounds.simplify_index(digit), place * axis.extent
        return point

    def opened(self, read: Expr) -> Expr | None:
        """What an elementwise stage computes for the element that is read."""
        stage = self.stages.get(read.source) if isinstance(read, TensorLoad) else None
        if stage is None or stage.reduction or (point := self.point(read)) is None:
            return None
        return self.bounds.simplify(substitute(stage.value, point))

    def head(self, value: Expr) -> Expr:
        """The last operation that made a value, apart from copies and roundings."""
        value = unrounded(plain_condition(value))
        return value if (inner := self.opened(value)) is None else self.head(inner)

    def are_same(self, a: Expr, b: Expr) -> bool:
        a, b = self.head(a), self.head(b)
        tables = [x.source for x in (a, b) if isinstance(x, TensorLoad)]
        arrays = [self.constants[x] for x in tables if x in self.constants]
        if len(arrays) == 2 and np.array_equal(arrays[0], arrays[1]):
            a, b = a.indices, b.indices  # each use of a constant may have its own copy
        return bool(tvm_ffi.structural_equal(a, b))

    def term_of(self, value: Expr, combiner: Combiner) -> Expr | None:
        """What is reduced, if the value is that reduction over all the keys."""
        read = self.head(value)
        stage = self.stages.get(read.source) if isinstance(read, TensorLoad) else None
        if stage is None or self.key.var in vars_in(read) or not (reduction := stage.reduction):
            return None
        result = unrounded(stage.value)
        if isinstance(result, tirx.Max) and _is_number(result.a, -math.inf):
            result = result.b
        is_whole = [axis.extent for axis in reduction.axes] == [self.key.extent]
        is_plain = reduction.combiner is combiner and result.same_as(reduction.total)
        if not is_whole or not is_plain or (point := self.point(read)) is None:
            return None
        point[reduction.axes[0].var] = self.key.var
        return self.bounds.simplify(substitute(reduction.term, point))

    def reduces(self, value: Expr, combiner: Combiner, term: Expr) -> bool:
        found = self.term_of(value, combiner)
        return found is not None and self.are_same(found, term)

    def is_largest(self, value: Expr, score: Expr) -> bool:
        """ONNX's ReduceMax also subtracts the sum of the scores that are NaN."""
        head = self.head(value)
        if not isinstance(head, tirx.Sub):
            return self.reduces(head, Combiner.MAX, score)
        term = self.term_of(head.b, Combiner.SUM)
        choice = None if term is None else as_choice(self.head(term))
        if not choice or call_name(test := self.head(choice[0])) != "isnan":
            return False
        is_of_score = all(self.are_same(x, score) for x in (test.args[0], choice[1]))
        return is_of_score and is_zero(choice[2]) and self.reduces(head.a, Combiner.MAX, score)

    def shares(self, value: Expr) -> Shares | None:
        head = self.head(value)
        if isinstance(head, tirx.Select):  # a lazy one pads, and its other side is out of bounds
            return self._guarded(head.condition, head.true_value, head.false_value)
        if call_name(head) == "exp":
            below = self.head(head.args[0])
            is_stable = isinstance(below, tirx.Sub) and self.is_largest(below.b, below.a)
            return Shares(below.a) if is_stable else None
        for terms, divisor in self.quotients(head):
            found = self.shares(terms)
            is_bare = found and not found.is_divided and not found.blanks
            if found and is_bare and self.reduces(divisor, Combiner.SUM, terms):
                return replace(found, is_divided=True)
        return None

    def quotients(self, value: Expr) -> list[tuple[Expr, Expr]]:
        """The ways to read it as a dividend and a divisor."""
        if isinstance(value, tirx.Div):
            return [(value.a, value.b)]
        sides = [(value.a, value.b), (value.b, value.a)] if isinstance(value, tirx.Mul) else []
        heads = [(a, self.head(b)) for a, b in sides]
        return [(a, b.b) for a, b in heads if isinstance(b, tirx.Div) and _is_number(b.a, 1)]

    def _guarded(self, condition: Expr, if_so: Expr, otherwise: Expr) -> Shares | None:
        condition = plain_condition(condition)
        if not is_zero(if_so) or not (found := self.shares(otherwise)):
            return None
        if self.key.var not in vars_in(condition):
            return replace(found, blanks=(*found.blanks, condition))
        test = self.head(condition)
        is_guard = call_name(test) == "isnan" and self.are_same(test.args[0], otherwise)
        return replace(found, zeroes_nan_rows=True) if is_guard and found.is_divided else None

    def is_sum_of(self, divisor: Expr, terms: Expr) -> bool:
        """Whether it is the sum of the terms, and 1 for just the rows that they blank."""
        above, below = (as_choice(self.head(x)) for x in (terms, divisor))
        if above and below and is_zero(above[1]) and _is_number(below[1], 1):
            return self.are_same(above[0], below[0]) and self.is_sum_of(below[2], above[2])
        return not above and self.reduces(divisor, Combiner.SUM, terms)
