"""The operators that read a shape, give a tensor another, or make one from nothing else.

TVM's converters take only numbers for a shape, or compute it at run time in the Relax VM.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx

from tensorize.frontend.limits import check_tensor
from tensorize.frontend.onnx.converters import Operator, Refusal
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.functions import by_definition
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Sizes,
    Value,
    broadcast_index,
    broadcast_shapes,
    checked_axis,
    sizes,
)
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.movement import Span
from tensorize.frontend.onnx.ops.tables import tabulated
from tensorize.frontend.onnx.size_values import moved
from tensorize.sizes import Extent, is_fixed


def shape(node: Node) -> Value:
    node.value(0)
    return sizes(node.shape(0)[node.attribute("start") : node.attribute("end")])


def size(node: Node) -> Value:
    node.value(0)
    return sizes(math.prod(node.shape(0)))


def _asked(node: Node, index: int, least: int = 0) -> list[Extent]:
    """The extents that an input asks for. Only a number may be below 0."""
    asked = node.extents_in("shape", index)
    if asked is None or any(is_fixed(n) and n < least for n in asked):
        raise Invalid(f"it needs a list of sizes, and has {asked}")
    for extent in asked:
        node.needs.at_most(0, extent)
    return asked


def _is_known(node: Node) -> bool:
    return isinstance(node.value(0), np.ndarray | Sizes)


def _reshaped(node: Node, new: Sequence[Extent]) -> Value:
    x = node.value(0)
    if not (_is_known(node) and is_fixed(*new)):
        return node.reshape(node.tensor(0), new)
    return Sizes(x.elements.reshape(new), x.dtype) if isinstance(x, Sizes) else x.reshape(new)


def reshape(node: Node) -> Value:
    """ONNX's inference lets a wrong count pass, the most usual sign of a wrong --shape."""
    if node.has(1) and (node.dtype(1), len(node.shape(1))) != ("int64", 1):
        raise Invalid("its shape should be a list of int64")
    old, new = node.shape(0), _asked(node, 1, -1)
    misfit = Invalid(f"{list(old)} cannot be reshaped to {new}")
    check_tensor(f"{node.needs.source} has a result that", [1] * len(new), node.dtype(0))
    for axis, extent in enumerate(() if node.attribute("allowzero") else new):
        if axis < len(old) and extent in (0, old[axis]):
            new[axis] = old[axis]
        else:  # a 0 would stand for the old extent
            node.needs.at_most(1, extent)
    if new.count(-1) == 1 and 0 not in new:
        new[new.index(-1)], rest = divmod(math.prod(old), -math.prod(new))
        node.needs.at_most(rest, 0)
        if is_fixed(rest) and rest:
            raise misfit
    elif -1 in new or math.prod(old) != math.prod(new):
        before, after = Counter(old), Counter(new)
        node.needs.equal(*(math.prod(x.elements()) for x in (before - after, after - before)))
        raise misfit
    return _reshaped(node, new)


def flatten(node: Node) -> Value:
    old, axis = node.shape(0), node.attribute("axis")
    return _reshaped(node, (math.prod(old[:axis]), math.prod(old[axis:])))


def squeeze(node: Node) -> Value:
    old, axes = node.shape(0), node.integers("axes", 1)
    if axes is None:  # the rank must not vary
        axes = [axis for axis, extent in enumerate(old) if int(extent) == 1]
    axes = [checked_axis(axis, len(old)) for axis in axes]
    node.needs.single([old[axis] for axis in axes])
    new = [extent for axis, extent in enumerate(old) if axis not in axes]
    return _reshaped(node, new) if _is_known(node) else stock.convert(node)


def unsqueeze(node: Node) -> Value:
    """ONNX's reference is wrong on unsorted axes before opset 13."""
    if not _is_known(node):
        return stock.convert(node)
    axes = tuple(node.integers("axes", 1) or ())
    return _reshaped(node, np.expand_dims(np.broadcast_to(0, node.shape(0)), axes).shape)


def expand(node: Node) -> Expr:
    old, asked = node.shape(0), _asked(node, 1)
    node.needs.broadcast(old, asked)
    new = broadcast_shapes(old, asked)
    return node.compute(new, lambda i, x: x(*broadcast_index(i, old)), node.value(0))


def tile(node: Node) -> Expr:
    old = node.shape(0)
    new = [n * times for n, times in zip(old, _asked(node, 1), strict=True)]
    return node.compute(
        new, lambda index, x: x(*(i % n for i, n in zip(index, old, strict=True))), node.value(0)
    )


def constant(node: Node) -> np.ndarray:
    if len(node.attributes) != 1:
        raise Invalid("it should have exactly one value")
    (name,) = node.attributes
    if isinstance(value := node.attribute(name), np.ndarray):
        return value
    return np.array(value, "float32" if "float" in name else "int64" if "int" in name else object)


def constant_of_shape(node: Node) -> Expr:
    value = node.attribute("value", np.zeros(1, "float32"))
    return node.compute(_asked(node, 0), lambda _, x: x(), value.reshape(()))


def eye_like(node: Node) -> np.ndarray:
    node.value(0)
    code, (rows, columns) = node.attribute("dtype"), node.shape(0)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code) if code else np.dtype(node.dtype(0))
    return np.eye(rows, columns, node.attribute("k")).astype(dtype)


def range_(node: Node) -> Value:
    node.attribute("stash_type")
    work = node.work_type
    if "int" in work:
        (start,), (limit,), (step,) = (node.extents_in("", index) or [] for index in range(3))
        count = Span.between(node, start, limit, int(step)).length
        return tabulated(node, [count], lambda i: i * step + start, work, start)
    start, limit, step = (node.constant(index).astype(work).reshape(()) for index in range(3))
    count = max(math.ceil(float(limit - start) / float(step)), 0)
    return (np.arange(count, dtype=work) * step + start).astype(node.dtype(0))


_RANDOM = Refusal("it draws random numbers", "Make them an input of the model")
OPERATORS = {
    "Constant": Operator(constant, inferred="nothing"),
    "ConstantOfShape": Operator(constant_of_shape, deciding=(0,), folds=is_small),
    "Expand": Operator(expand, deciding=(1,), folds=is_small, on_sizes=moved(0)),
    "EyeLike": Operator(eye_like),
    "Flatten": Operator(flatten),
    "Identity": Operator(lambda node: node.value(0)),
    "Range": Operator(range_, deciding=(0, 1, 2)),
    "Reshape": Operator(reshape, deciding=(1,), inferred="nothing"),
    "Shape": Operator(shape),
    "Size": Operator(size),
    "Squeeze": Operator(squeeze, deciding=(1,)),
    "Tile": Operator(tile, deciding=(1,), folds=is_small, on_sizes=moved(0)),
    "Unsqueeze": Operator(unsqueeze, deciding=(1,)),
    **dict.fromkeys(
        ("BlackmanWindow", "HammingWindow", "HannWindow"), Operator(by_definition, deciding=(0,))
    ),
    **dict.fromkeys(("Bernoulli", "Multinomial", "RandomNormal"), Operator(_RANDOM)),
    **dict.fromkeys(("RandomNormalLike", "RandomUniform", "RandomUniformLike"), Operator(_RANDOM)),
}
