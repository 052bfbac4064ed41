"""Shorten the way from a sum of integers to the next layer's codes.

`round((sum * scale + bias) / step)` becomes `round(sum * factor + offset)`, as QLinearConv has it,
and the result is moved and clipped as an integer. Beside a short sum, the division and the steps
in floats take as long as the products do.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Graph, Stage
from tensorize.tir.expressions import (
    Expr,
    call_name,
    cast,
    constant,
    dtype_of,
    load,
    new_buffer,
    rebuild,
    rewrite,
    shape_of,
)

_BYTES = ("int8", "uint8")
_MOST_STEPS = 2.0**30
# A factor that takes one of the first so many integers to a half makes ties common.
_TIE_MULTIPLES, _TIE_WIDTH = 32, 1e-6


class _UnfitError(Exception):
    """The value stays as it was written."""


def fold_requantisation(graph: Graph) -> None:
    before = len(graph.constants)
    graph.rewrite(lambda stage: _folded(stage, graph))
    if len(graph.constants) > before:
        graph.remove_unused()


def _folded(stage: Stage, graph: Graph) -> Stage:
    if not (stage.origin and dtype_of(stage.total) == "int32"):
        return stage
    return replace(stage, value=rewrite(stage.value, tirx.Cast, partial(_code, graph)))


def _code(graph: Graph, code: Expr) -> Expr:
    """For `cast(min(max(nearbyint(real / step) + zero, low), high))`."""
    value = code.value
    if dtype_of(code) not in _BYTES or dtype_of(value) != "float32":
        return code
    if not (isinstance(value, tirx.Min) and isinstance(value.a, tirx.Max)):
        return code
    rounded, zero = _split(value.a.a, tirx.Add, 0)
    if call_name(rounded) != "nearbyint":
        return code
    real, step = _split(rounded.args[0], tirx.Div, 1)
    if not isinstance(step, tirx.FloatImm) or not 0 < step.value < np.inf:
        return code
    division = _Division(graph, step.value)
    try:
        low, high, zero = map(_integer, (value.a.b, value.b, zero))
        steps, largest = division.of(real, 0 if division.is_exact else int(zero))
    except _UnfitError:
        return code
    if not largest < _MOST_STEPS:
        return code
    whole = cast("int32", rebuild(rounded, [steps]))
    whole = tirx.Add(whole, zero) if division.is_exact and int(zero) else whole
    return cast(dtype_of(code), tirx.Min(tirx.Max(whole, low), high))


def _split(value: Expr, operation: type, neutral: int) -> tuple[Expr, Expr]:
    is_one = type(value) is operation
    return (value.a, value.b) if is_one else (value, constant(neutral, "float32"))


def _integer(number: Expr) -> Expr:
    if isinstance(number, tirx.FloatImm) and number.value.is_integer() and abs(number.value) < 256:
        return constant(int(number.value), "int32")
    raise _UnfitError


@dataclass(frozen=True)
class _Division:
    """Of sums of integers times constants, with bounds such as a ReLU's."""

    graph: Graph
    step: float

    @property
    def is_exact(self) -> bool:
        """Dividing by a power of two rounds nothing, so the result is then kept to the bit."""
        return bool(np.frexp(self.step)[0] == 0.5)

    def of(self, value: Expr, zero: float) -> tuple[Expr, float]:
        """The quotient plus `zero`, and the most that its size can be."""
        if isinstance(value, tirx.Min | tirx.Max):
            (a, most_a), (b, most_b) = self.of(value.a, zero), self.of(value.b, zero)
            return rebuild(value, [a, b]), max(most_a, most_b)
        parts = [value.a, value.b] if isinstance(value, tirx.Add) else [value]
        offsets, terms = [x for x in parts if self._is_constant(x)], []
        for part in (x for x in parts if not self._is_constant(x)):
            integers, factor = self._factors(part)
            if not self.is_exact:
                self._refuse_ties(factor)
            if not self.is_exact and isinstance(factor, tirx.FloatImm):
                integers, own_zero = _less_zero_point(integers)
                zero -= own_zero * factor.value / self.step
            factor, most = self._divided(factor)
            terms.append((tirx.Mul(cast("float32", integers), factor), most * _largest(integers)))
        if len(offsets) > 1:
            raise _UnfitError
        if offsets or zero:
            terms.insert(0, self._divided(offsets[0] if offsets else constant(0, "float32"), zero))
        (total, largest), *others = terms
        for term, most in others:
            total, largest = tirx.Add(term, total), largest + most
        return total, largest

    def _factors(self, term: Expr) -> tuple[Expr, Expr]:
        if isinstance(term, tirx.Mul):
            for integers, factor in ((term.a, term.b), (term.b, term.a)):
                if isinstance(integers, tirx.Cast) and self._is_constant(factor):
                    return integers.value, factor
        raise _UnfitError

    def _is_constant(self, value: Expr) -> bool:
        if isinstance(value, TensorLoad):
            return value.source in self.graph.constants
        return isinstance(value, tirx.FloatImm)

    def _quotients(self, value: Expr) -> np.ndarray:
        is_table = isinstance(value, TensorLoad)
        numbers = self.graph.constants[value.source] if is_table else value.value
        quotients = np.asarray(numbers, "float64") / self.step
        if not (np.abs(quotients) < _MOST_STEPS).all():
            raise _UnfitError
        return quotients

    def _divided(self, value: Expr, plus: float = 0) -> tuple[Expr, float]:
        quotients = np.asarray(self._quotients(value) + plus).astype("float32")
        largest = float(np.abs(quotients).max(initial=0))
        if isinstance(value, tirx.FloatImm):
            return constant(float(quotients), "float32"), largest
        table = new_buffer(shape_of(value.source), "float32", value.source.name)
        self.graph.constants[table] = quotients
        return load(table, value.indices), largest

    def _refuse_ties(self, factor: Expr) -> None:
        """Scales such as 0.05 and 0.1 put many values on a tie, where the last bit decides."""
        steps = np.outer(np.abs(self._quotients(factor)), np.arange(1, _TIE_MULTIPLES + 1))
        if (np.abs(steps % 1 - 0.5) < _TIE_WIDTH * steps).any():
            raise _UnfitError


def _less_zero_point(integers: Expr) -> tuple[Expr, int]:
    """A code less a number, as the two."""
    if isinstance(integers, tirx.Add | tirx.Sub) and isinstance(integers.b, tirx.IntImm):
        zero = int(integers.b) * (1 if isinstance(integers, tirx.Sub) else -1)
        if dtype_of(integers) == "int32" and _largest(integers) < 512:
            return integers.a, zero
    return integers, 0


def _largest(integers: Expr) -> float:
    if dtype_of(integers) in _BYTES:
        return 255
    if dtype_of(integers) != "int32":
        raise _UnfitError
    if isinstance(integers, tirx.IntImm):
        return abs(int(integers))
    if isinstance(integers, tirx.Cast) and dtype_of(integers.value) in _BYTES:
        return 255
    if isinstance(integers, tirx.Add | tirx.Sub):
        return min(_largest(integers.a) + _largest(integers.b), 2.0**31)
    return 2.0**31
