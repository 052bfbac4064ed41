"""PyTorch's symbolic sizes, which are SymPy's expressions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions

from tensorize.sizes import LARGEST, Extent, Symbol
from tensorize.sizes.requirement import Requirement

_MODULOS = functions.Mod, functions.PythonMod, sympy.Mod
_POWERS = sympy.Pow, functions.PowByNatural


class NoFormula(Exception):
    """Its argument is the expression."""


def expression_of(size: Any) -> Any:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def hint_of(size: Any) -> int | None:
    """What it was in the example."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return hint if isinstance(hint, int) else None


def as_symbol(name: str, bounds: Any, typical: int) -> Symbol:
    low, high = (int(min(max(x, 0), LARGEST)) for x in (bounds.lower, bounds.upper))
    return Symbol(name, low, high, min(max(typical, low), high))


def evaluated(expression: Any, leaf: Callable[[Any], Any], operations: Mapping[str, Any]) -> Any:
    """In another arithmetic. `leaf` takes a symbol or an int."""

    def apply(name: str, *arguments: Any) -> Any:
        if name not in operations:
            raise NoFormula(expression)
        values = (evaluated(x, leaf, operations) for x in arguments or expression.args)
        return functools.reduce(operations[name], values)

    if expression.is_Integer or expression.is_Symbol:
        return leaf(int(expression) if expression.is_Integer else expression)
    if isinstance(expression, _POWERS) and expression.args[1].is_Integer and expression.args[1] > 0:
        return apply("Mul", *[expression.args[0]] * int(expression.args[1]))
    if isinstance(expression, (functions.FloorDiv, *_MODULOS)):
        return apply("FloorDiv" if isinstance(expression, functions.FloorDiv) else "Mod")
    return apply(type(expression).__name__)


_OF_EXTENTS = {
    **{"Add": operator.add, "Mul": operator.mul},
    **{"FloorDiv": operator.floordiv, "Mod": operator.mod},
}


def extent_of(size: Any, symbols: Mapping[Any, Symbol]) -> Extent:
    def leaf(x: Any) -> Extent:
        if not isinstance(x, int) and x not in symbols:
            raise NoFormula(x)
        return x if isinstance(x, int) else symbols[x].size

    return evaluated(expression_of(size), leaf, _OF_EXTENTS)


def requirements_of(condition: Any, symbols: Mapping[Any, Symbol]) -> Iterator[Requirement]:
    if isinstance(condition, sympy.And):
        yield from (x for part in condition.args for x in requirements_of(part, symbols))
    elif condition is not sympy.true:
        if not isinstance(condition, sympy.Rel):
            raise NoFormula(condition)
        left, right = (extent_of(x, symbols) for x in condition.args)
        gap, sign = right - left, condition.rel_op
        margin = {"<=": gap, "<": gap - 1, ">=": -gap, ">": -gap - 1, "==": -math.prod([gap] * 2)}
        wording = f"{left} {sign} {right}"
        yield Requirement(0, margin.get(sign, gap * gap - 1), "the exported program", wording)
