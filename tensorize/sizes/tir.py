"""Read TVM's expressions as sizes, and simplify the indices that TVM's own rules cannot."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import tvm_ffi
from tvm import tirx

from tensorize.sizes.size import (
    Atom,
    Division,
    Extent,
    Remainder,
    Size,
    divide,
    proven,
)
from tensorize.sizes.to_tir import SYMBOLS, to_expression

__all__ = ["SYMBOLS", "Indices", "to_expression", "to_extent"]

_OPERATORS = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_ORDERS = {tirx.LT: (1, 1), tirx.LE: (1, 0), tirx.GT: (-1, 1), tirx.GE: (-1, 0)}


class _Value(Atom):
    """An index, or a part of one that is no polynomial."""

    def __init__(self, expr: Any, number: int, extent: Extent | None) -> None:
        self.expr, self.key, self._extent = expr, f"#{number:04}", extent
        self.rank = 1 + max((x.rank for x in getattr(extent, "atoms", ())), default=0)

    @property
    def ends(self) -> tuple[Extent | None, Extent | None]:
        return (None, None) if self._extent is None else (0, self._extent - 1)


def to_extent(expr: Any, known: Mapping[Any, Extent] | None = None) -> Extent | None:
    """None if it depends on more than sizes. `known` gives the values of other variables."""
    if isinstance(expr, tirx.IntImm):
        return int(expr)

    def leaf(node: Any) -> Extent:
        if known and node in known:
            return known[node]
        return SYMBOLS[node].size

    try:
        return _read(expr, leaf)
    except KeyError:
        return None


def _read(expr: Any, leaf: Callable[[Any], Extent]) -> Extent:
    if isinstance(expr, tirx.IntImm):
        return int(expr)
    if isinstance(expr, tirx.Cast) and expr.value in SYMBOLS and str(expr.ty.dtype) == "int32":
        return leaf(expr.value)
    if type(expr) in _OPERATORS:
        return _OPERATORS[type(expr)](_read(expr.a, leaf), _read(expr.b, leaf))
    if isinstance(expr, tirx.FloorDiv | tirx.FloorMod):
        a, b = (_rejoined(_read(x, leaf)) for x in (expr.a, expr.b))
        if b != 0 and proven(b):
            return divide(a, b)[isinstance(expr, tirx.FloorMod)]
    if isinstance(expr, tirx.Min | tirx.Max):
        a, b = (_rejoined(_read(x, leaf)) for x in (expr.a, expr.b))
        if (rises := proven(b - a)) or proven(a - b):
            return a if rises == isinstance(expr, tirx.Min) else b
    return leaf(expr)


def _rejoined(value: Extent) -> Extent:
    """With `x // d * d + x % d` as `x`."""
    while isinstance(value, Size):
        remainders = sorted(
            (x for x in value.atoms if isinstance(x, Remainder)), key=lambda x: x.key
        )
        trials = (_without(value, atom) for atom in remainders)
        simpler = next((x for x in trials if _divisions(x) < _divisions(value)), None)
        if simpler is None:
            break
        value = simpler
    return value


def _without(value: Size, atom: Remainder) -> Extent:
    spelled = atom.dividend - divide(atom.dividend, atom.divisor)[0] * atom.divisor
    return sum(
        factor * math.prod(spelled if x == atom else x.size for x in atoms)
        for atoms, factor in value.terms.items()
    )


def _divisions(value: Extent) -> int:
    return sum(isinstance(x, Division) for x in value.atoms) if isinstance(value, Size) else 0


class Indices:
    """Reads index expressions, given the extent of each axis by its variable."""

    # Atoms of equal keys are taken for equal, in a cache too, so no number is used twice.
    _numbers = itertools.count()

    def __init__(self, extents: Mapping[Any, Extent]) -> None:
        self._extents = extents
        self._atoms: dict[Any, _Value] = {}

    def _leaf(self, expr: Any) -> Size:
        if expr in SYMBOLS:
            return SYMBOLS[expr].size
        if expr not in self._atoms:
            is_variable = isinstance(expr, tirx.Var)
            same = (x for x in self._atoms.values() if tvm_ffi.structural_equal(x.expr, expr))
            found = None if is_variable else next(same, None)
            self._atoms[expr] = found or _Value(expr, next(self._numbers), self._extents.get(expr))
        return self._atoms[expr].size

    def read(self, expr: Any) -> Extent:
        return _rejoined(_read(expr, self._leaf))

    def simplified(self, expr: Any) -> Any:
        """An int64 index, or a condition on such."""
        if isinstance(expr, tirx.And | tirx.Or):
            return type(expr)(self.simplified(expr.a), self.simplified(expr.b))
        if type(expr) in _ORDERS and str(expr.a.ty.dtype) == "int64":
            (sign, strict), a, b = _ORDERS[type(expr)], self.read(expr.a), self.read(expr.b)
            if (holds := proven(sign * (b - a) - strict)) or proven(sign * (a - b) + strict - 1):
                return tirx.const(holds, "bool")
            return type(expr)(to_expression(a), to_expression(b))
        return to_expression(self.read(expr)) if str(expr.ty.dtype) == "int64" else expr
