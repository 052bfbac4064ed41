"""Work out constant nodes with NumPy, so that every shape is known at import."""

from __future__ import annotations

import math

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tensorize.frontend.onnx.inference import TensorType
from tensorize.frontend.onnx.node import RUN_TIME_TYPES, Invalid, Node, Unsupported
from tensorize.support.errors import cause_of

# Beyond these a result is a weight, and the compiler makes it without a copy at each step.
_MOST_FLOATS, _MOST_INTEGERS = 2**16, 2**20


def is_constant(node: Node) -> bool:
    return all(value is None or isinstance(value, np.ndarray) for value in node.inputs)


def is_small(node: Node, ty: TensorType | None) -> bool:
    """For what shapes, masks and positions are computed with. The compiler folds the rest."""
    types = [value.dtype.name for value in node.inputs if value is not None]
    if ty is None or ty.static_shape is None or not {ty.dtype, *types} <= set(RUN_TIME_TYPES):
        return True
    return math.prod(ty.static_shape) <= (_MOST_FLOATS if "float" in ty.dtype else _MOST_INTEGERS)


def fold(node: Node) -> tuple[np.ndarray, ...]:
    # By position, since one name may stand for two values here.
    names = [f"input {at}" if node.has(at) else "" for at in range(len(node.inputs))]
    proto = onnx.helper.make_node(node.operator, names, node.proto.output)
    proto.attribute.extend(node.proto.attribute)
    feeds = {name: value for name, value in zip(names, node.inputs, strict=True) if name}
    untyped = onnx.helper.make_empty_tensor_value_info
    wanted = [name for name in proto.output if name]
    inputs, outputs = [untyped(name) for name in feeds], [untyped(name) for name in wanted]
    graph = onnx.helper.make_graph([proto], "fold", inputs, outputs)
    try:
        arrays = ReferenceEvaluator(graph, opsets={"": node.version}).run(None, feeds)
    except IndexError as error:
        raise Invalid(cause_of(error)) from None
    except Exception as error:
        reason = cause_of(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise Unsupported(f"its constant result cannot be worked out ({reason})") from None
    if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        raise Unsupported("its result is not a tensor")
    results = dict(zip(wanted, arrays, strict=True))
    folded = (np.asarray(results.get(name, 0)) for name in proto.output)
    # The reference gives text in NumPy's own type, and the rest of ONNX holds it as objects.
    return tuple(x.astype(object) if x.dtype.kind == "U" else x for x in folded)
