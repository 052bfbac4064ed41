"""Import a traced graph as a workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx
from tvm import te

from tensorize.frontend.binding import given_sizes, with_fallbacks
from tensorize.frontend.dimensions import Dimensions
from tensorize.frontend.onnx import load_onnx
from tensorize.frontend.onnx.boundary import Boundary
from tensorize.frontend.onnx.builder import Builder
from tensorize.frontend.onnx.inputs import BoundInputs
from tensorize.frontend.onnx.node import Value, dtype_of, shape_of, sizes
from tensorize.frontend.shapes import ShapeBindings
from tensorize.frontend.torch.traced import Input, Traced
from tensorize.frontend.workload import Workload
from tensorize.sizes import LARGEST, Extent, Symbol, is_fixed, proven, value_of
from tensorize.sizes.dimensions import solutions
from tensorize.support.errors import TensorizeError


def load_traced(
    traced: Traced, shapes: ShapeBindings, arrays: Mapping[str, tuple[int, ...]]
) -> Workload:
    if arrays:
        shapes = with_fallbacks(shapes, _declared(traced), arrays, {})
    fixed, ranges = _fixed_sizes(traced, shapes), dict(shapes.ranges)
    for symbol in set(traced.symbols) - fixed.keys():
        low, high = ranges.pop(symbol.name, (None, None))
        _check_within(symbol, *(x for x in (low, high) if x is not None))
        ranges[symbol.name] = (
            symbol.low if low is None and symbol.low > 1 else low,
            symbol.high if high is None and symbol.high < LARGEST else high,
        )
    for name in ranges.keys() - {x.name for x in traced.symbols if x not in fixed}:
        raise TensorizeError(
            f"--shape gives a range for '{name}', which is no dynamic dimension of the program. "
            f"Those are: {', '.join(x.name for x in traced.symbols) or 'none'}."
        )
    model = onnx.ModelProto.FromString(traced.model)
    loaded = load_onnx(model, replace(shapes, ranges=ranges), _AsTraced(traced, fixed))
    return replace(loaded, name=traced.name, onnx_model=None, torch_module=traced.module)


def _declared(traced: Traced) -> dict[str, tuple[int | str, ...]]:
    specs = (x.spec for x in traced.inputs)
    return {x.name: tuple(n if is_fixed(n) else str(n) for n in x.shape) for x in specs}


def _fixed_sizes(traced: Traced, shapes: ShapeBindings) -> dict[Symbol, int]:
    """Those that --shape gives, also through a formula such as `2*x[0]`."""
    symbols = {x.name: x for x in traced.symbols}
    _, given = given_sizes(shapes.given, _declared(traced), list(symbols))
    extents = {str(n): n for x in traced.inputs for n in x.spec.shape}
    extents = {name: extents.get(name) or symbols[name].size for name in given}
    fixed: dict[Symbol, int] = {}
    for symbol, (_, at), slope, offset in solutions([list(extents.values())]):
        fixed[symbol] = ([*given.values()][at] - value_of(offset, fixed)) // value_of(slope, fixed)
        _check_within(symbol, fixed[symbol])
    for name, extent in extents.items():
        if value_of(extent, fixed) != given[name]:
            raise TensorizeError(f"--shape makes {name} {given[name]}, which it cannot be.")
    return fixed


def _check_within(symbol: Symbol, *sizes: int) -> None:
    for size in (x for x in sizes if not symbol.low <= x <= symbol.high):
        most = "up" if symbol.high == LARGEST else f"to {symbol.high}"
        raise TensorizeError(
            f"--shape makes {symbol} {size}, and the program was exported for {symbol.low} {most}. "
            "Choose among those, or export it again with a wider `Dim`."
        )


class _AsTraced(Boundary):
    def __init__(self, traced: Traced, fixed: Mapping[Symbol, int]) -> None:
        self._traced, self._fixed = traced, fixed

    def _sizes(self, varying: Dimensions) -> dict[Symbol, Extent]:
        own = [x for x in self._traced.symbols if x not in self._fixed]
        if varying.shapes.assume:
            return {x: x.typical for x in own} | dict(self._fixed)
        return {x: varying.size(x.name, x.typical) for x in own} | dict(self._fixed)

    def bind(self, graph: onnx.GraphProto, varying: Dimensions) -> BoundInputs:
        traced, found = self._traced, self._sizes(varying)
        for requirement in traced.requirements:
            less, more = (value_of(x, found) for x in requirement[:2])
            if is_fixed(more - less) and more < less:
                raise TensorizeError(f"{requirement}. Give --shape sizes that it takes.")
            if not proven(more - less):
                varying.require(requirement._replace(less=less, more=more))
        specs = (x.spec for x in traced.inputs)
        return BoundInputs(
            tuple(replace(x, shape=tuple(value_of(n, found) for n in x.shape)) for x in specs),
            {name: value_of(extent, found) for name, extent in traced.extents.items()},
            {x.name: n for x, n in found.items() if varying.shapes.assume and x not in self._fixed},
            varying,
        )

    def values(
        self, graph: onnx.GraphProto, inputs: BoundInputs, builder: Builder
    ) -> dict[str, Value]:
        values = {name: sizes(extent) for name, extent in inputs.dimensions.items()}
        for given, spec in zip(self._traced.inputs, inputs.specs, strict=True):
            values[given.value] = _viewed(builder.add_input(spec), given, builder)
        return values | dict(self._traced.weights)

    def results(self, outputs: dict[str, Value], builder: Builder) -> dict[str, Value]:
        """A translation that disagrees with PyTorch about a shape is not to be trusted."""
        found = self._sizes(builder.scope.dimensions)
        for spec, value in zip(self._traced.outputs, outputs.values(), strict=True):
            shape, due = shape_of(value), [value_of(n, found) for n in spec.shape]
            pairs = zip(shape, due, strict=False)
            fits = len(shape) == len(due) and all(a == b for a, b in pairs if is_fixed(a, b))
            if not fits or dtype_of(value) != spec.dtype:
                raise TensorizeError(
                    f"PyTorch makes '{spec.name}' {spec.dtype}{due}, and its translation to ONNX "
                    f"{dtype_of(value)}{list(shape)}. Please report this."
                )
        return {
            x.name: value for x, value in zip(self._traced.outputs, outputs.values(), strict=True)
        }


def _viewed(tensor: Value, given: Input, builder: Builder) -> Value:
    if given.view is None:
        return tensor
    shape, strides = given.view

    def view(flat: Any) -> Any:
        return te.compute(shape, lambda *at: flat[sum(map(lambda i, n: i * n, at, strides))])

    builder.source = given.spec.name
    return builder.emit(builder.blocks.call_te(view, tensor))
