"""Bind the symbolic sizes in a function's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from tensorize.frontend import binding
from tensorize.frontend.shapes import ShapeBindings
from tensorize.sizes import Extent
from tensorize.sizes.tir import to_expression, to_extent
from tensorize.support.errors import TensorizeError
from tensorize.tir.expressions import substitute
from tensorize.workarounds.walk import collect


@dataclass(frozen=True)
class Signature:
    shapes: dict[str, tuple[int, ...]]
    values: dict[Any, Any]  # symbolic variable -> constant
    assumed: dict[str, int]


def variables_in(node: Any) -> list[Any]:
    return list(dict.fromkeys(collect(node, tvm.ir.Var)))


def evaluate(extents: Sequence[Any], values: Mapping[Any, Any]) -> tuple[Extent, ...]:
    analyzer = tvm.sym.Analyzer()
    return tuple(to_extent(analyzer.simplify(substitute(extent, values))) for extent in extents)


def specialized(function: tirx.PrimFunc, values: Mapping[Any, Any]) -> tirx.PrimFunc:
    """Only parameters can be specialised, so every symbolic size is first made one."""
    if not values:
        return function
    parameters = list(dict.fromkeys([*function.params, *values]))
    return tirx.PrimFunc(parameters, function.body, None, function.attrs).specialize(values)


def unique_names(names: Sequence[str]) -> list[str]:
    """TVM lets variables share a name, and a dict of arrays does not."""
    found: list[str] = []
    for name in map(str, names):
        candidates = (f"{name}_{count}" for count in range(1, 2 * len(names) + 1))
        unused = (c for c in candidates if c not in found and c not in names)
        found.append(next(unused) if name in found else name)
    return found


def bind(
    inputs: Mapping[str, Sequence[Any] | int],
    other_extents: Sequence[Any],
    shapes: ShapeBindings,
    arrays: Mapping[str, tuple[int, ...]],
) -> Signature:
    """`inputs` gives each input's extents; where it declares none, its rank, or -1."""
    declared = {name: _declaration(extents) for name, extents in inputs.items()}
    listed = [x for extents in inputs.values() if not isinstance(extents, int) for x in extents]
    variables = variables_in([*listed, *other_extents])
    symbols = list(dict.fromkeys(str(var.name) for var in variables))
    shapes = binding.with_fallbacks(shapes, declared, arrays, {})
    whole, sizes, assumed = binding.resolve(shapes, declared, symbols)
    values = {var: _as_value(sizes[var.name], str(var.ty.dtype)) for var in variables}
    bound = {}
    for name, extents in inputs.items():
        if not isinstance(extents, int):
            bound[name] = evaluate(extents, values)
        elif name in whole:
            bound[name] = whole[name]
        else:
            bound[name] = binding.unknown_shape(name, extents, shapes)
            assumed |= {f"{name}[{axis}]": size for axis, size in enumerate(bound[name])}
        if whole.get(name, bound[name]) != bound[name]:
            raise TensorizeError(
                f"The shape {binding.spelled(whole[name])} does not fit the input {name}, which is "
                f"declared as {binding.spelled(bound[name])}. Correct --shape or the input."
            )
    return Signature(bound, values, assumed)


def _as_value(size: Extent, dtype: str) -> Any:
    return tirx.const(size, dtype) if isinstance(size, int) else to_expression(size).astype(dtype)


def _declaration(extents: Sequence[Any] | int) -> tuple[int | str | None, ...] | None:
    if isinstance(extents, int):
        return None if extents < 0 else (None,) * extents
    return tuple(
        int(x) if isinstance(x, tirx.IntImm) else str(x.name) if isinstance(x, tirx.Var) else None
        for x in extents
    )
