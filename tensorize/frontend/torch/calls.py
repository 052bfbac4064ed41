"""Translate one call: give its operands the types that PyTorch computes in, and convert it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset23 as op
from torch.fx import Node
from torch.fx.node import map_aggregate

from tensorize.frontend.torch import layers, movement, pointwise, reductions
from tensorize.frontend.torch.operators import COMPARISONS, LOGICAL, POINTWISE, arguments_of
from tensorize.frontend.torch.values import Call, Value, cast, described, filled, onnx_type, wide

aten = torch.ops.aten
CONVERTERS = pointwise.CONVERTERS | movement.CONVERTERS | reductions.CONVERTERS | layers.CONVERTERS
_OPERANDS = ("self", "other", "exponent", "min", "max", "min_val", "max_val")


def translated(
    node: Node,
    value_of: Callable[[Any], Any],
    stock: Any,
    shape_of: Callable[[Sequence[Any]], Value],
) -> Any:
    fake = node.meta["val"]
    fakes = list(fake) if isinstance(fake, list | tuple) else [fake]

    def converted(argument: Any) -> Any:
        if isinstance(argument, torch.device | torch.memory_format | torch.layout):
            return str(argument)
        return onnx_type(argument) if isinstance(argument, torch.dtype) else value_of(argument)

    given = arguments_of(node)
    first = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], Node) else None
    call = Call(fake, first, dict(map_aggregate(given, converted)), stock, shape_of)
    if all(isinstance(x, torch.Tensor) and _is_empty(x) for x in fakes):
        made = [filled(0, x, call) for x in fakes]
    else:
        if node.target in POINTWISE:
            _promote(node, given, call.arguments)
        own = CONVERTERS.get(node.target)
        result = own(call, *call.arguments.values()) if own else call.as_stock()
        made = list(result) if isinstance(result, list | tuple) else [result]
    made = [_as_pytorch_has(*pair) for pair in zip(made, fakes, strict=False)]
    return made + [None] * (len(fakes) - len(made)) if isinstance(fake, list | tuple) else made[0]


def _is_empty(fake: torch.Tensor) -> bool:
    return any(isinstance(n, int) and n == 0 for n in fake.shape)


def _as_pytorch_has(value: Value, fake: torch.Tensor) -> Value:
    """Always a new value, since a converter may have given back its input."""
    dtype = onnx_type(fake.dtype)
    return described(op.Cast(value, to=dtype), dtype, fake.shape)


def _promote(node: Node, given: dict[str, Any], arguments: dict[str, Any]) -> None:
    operands = [name for name in _OPERANDS if arguments.get(name) is not None]
    if node.target in COMPARISONS:
        fakes = (x.meta["val"] if isinstance(x, Node) else x for x in map(given.get, operands))
        a, b = (1 if isinstance(x, torch.SymInt) else x for x in fakes)
        common = onnx_type(torch.result_type(a, b))
        dtype = ir.DataType.UINT8 if common == ir.DataType.BOOL else common
    elif node.target in LOGICAL:
        common = dtype = ir.DataType.BOOL
    elif node.target in (aten.isnan.default, aten.isinf.default):
        common = dtype = (
            ir.DataType.DOUBLE if arguments["self"].dtype.bitwidth == 64 else ir.DataType.FLOAT
        )
    else:
        common = onnx_type(node.meta["val"].dtype)
        is_bitwise = "bitwise" in str(node.target) or node.target is aten.where.self
        dtype = ir.DataType.UINT8 if common == ir.DataType.BOOL and not is_bitwise else wide(common)
    for name in operands:
        # A number, or a tensor of one, meets 16-bit floats unrounded.
        is_scalar = not isinstance(arguments[name], ir.Value) or not arguments[name].shape.rank()
        is_direct = is_scalar and node.target not in COMPARISONS and dtype == wide(common)
        arguments[name] = cast(
            arguments[name] if is_direct else cast(arguments[name], common), dtype
        )
