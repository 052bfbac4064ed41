"""Write sizes as TVM's int64 expressions. A `Size` does so itself when it is passed to TVM."""

import functools
from collections.abc import Iterable
from typing import Any

from tvm import tirx

# One variable for each symbol, in every function, so that equal sizes are equal expressions.
_VARIABLES: dict[Any, Any] = {}
SYMBOLS: dict[Any, Any] = {}
_DIVISIONS = {"//": tirx.FloorDiv, "%": tirx.FloorMod}


def variable_of(symbol: Any) -> Any:
    if symbol not in _VARIABLES:
        # Its own name comes from the model, and must not reach generated source.
        variable = _VARIABLES.setdefault(symbol, tirx.Var(f"size{len(_VARIABLES)}", "int64"))
        SYMBOLS[variable] = symbol
    return _VARIABLES[symbol]


def to_expression(extent: Any) -> Any:
    is_size = hasattr(extent, "terms")
    return extent.__tvm_ffi_object__() if is_size else tirx.IntImm("int64", int(extent))


def sum_of_products(terms: Iterable[tuple[tuple[Any, ...], int]]) -> Any:
    def factor(atom: Any) -> Any:
        if atom.parts:
            return _DIVISIONS[atom.sign](*map(to_expression, atom.parts))
        return variable_of(atom) if atom.expr is None else atom.expr

    def term(atoms: tuple[Any, ...], number: int) -> Any:
        numbers = [to_expression(number)] if number != 1 or not atoms else []
        return functools.reduce(tirx.Mul, [*map(factor, atoms), *numbers])

    return functools.reduce(tirx.Add, [term(*x) for x in terms])
