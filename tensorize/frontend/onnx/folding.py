"""Work out constant nodes with NumPy, so that every shape is known at import."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tensorize.frontend.onnx.inference import TensorType, first_line
from tensorize.frontend.onnx.node import RUN_TIME_TYPES, Invalid, Node, Unsupported

# What shapes, masks and positions are computed with. The compiler folds the other constants.
_ARITHMETIC = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "ConstantOfShape", "CumSum", "Div"),
    *("Equal", "Exp", "Expand", "Floor", "Gather", "GatherElements", "GatherND", "Greater"),
    *("GreaterOrEqual", "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Not"),
    *("Or", "Pow", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Relu"),
    *("Round", "ScatterElements", "ScatterND", "Sign", "Sqrt", "Sub", "Sum", "Tile", "Transpose"),
    *("Trilu", "Where", "Xor", "IsInf", "IsNaN"),
}
_VIEWS = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
# Beyond these a result is a weight, and the compiler makes it without a copy at each step.
_MOST_FLOATS, _MOST_INTEGERS = 2**16, 2**20


def is_constant(node: Node) -> bool:
    return all(value is None or isinstance(value, np.ndarray) for value in node.inputs)


def is_worth_folding(node: Node, results: Sequence[TensorType | None]) -> bool:
    if node.operator in _VIEWS:
        return True
    if node.operator not in _ARITHMETIC:
        return node.operator.startswith("Reduce") and 0 in node.shape(0)
    ty = results[0]
    types = [value.dtype.name for value in node.inputs if value is not None]
    if ty is None or ty.static_shape is None or not {ty.dtype, *types} <= set(RUN_TIME_TYPES):
        return True
    return math.prod(ty.static_shape) <= (_MOST_FLOATS if "float" in ty.dtype else _MOST_INTEGERS)


def fold(node: Node, proto: onnx.NodeProto, opset: int) -> tuple[np.ndarray, ...]:
    feeds = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if name}
    if node.operator in ("Div", "Mod") and "int" in node.dtype(1) and not node.constant(1).all():
        raise Invalid("it divides integers by zero")
    if node.operator == "Unsqueeze":  # the reference is wrong on unsorted axes before opset 13
        return (np.expand_dims(node.constant(0), tuple(node.integers("axes", 1) or ())),)
    untyped = onnx.helper.make_empty_tensor_value_info
    wanted = [name for name in proto.output if name]
    inputs, outputs = [untyped(name) for name in feeds], [untyped(name) for name in wanted]
    graph = onnx.helper.make_graph([proto], "fold", inputs, outputs)
    try:
        arrays = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
    except IndexError as error:
        raise Invalid(first_line(error)) from None
    except Exception as error:
        reason = first_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise Unsupported(f"its constant result cannot be worked out ({reason})") from None
    if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        raise Unsupported("its result is not a tensor")
    results = dict(zip(wanted, arrays, strict=True))
    folded = (np.asarray(results.get(name, 0)) for name in proto.output)
    # The reference gives text in NumPy's own type, and the rest of ONNX holds it as objects.
    return tuple(x.astype(object) if x.dtype.kind == "U" else x for x in folded)
