"""The operators that read a shape, give a tensor another, or make one from nothing else.

TVM's converters take only numbers for a shape, or compute it at run time in the Relax VM.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from tvm import tirx

from tensorize.frontend.limits import check_tensor
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.folding import is_small
from tensorize.frontend.onnx.functions import by_definition
from tensorize.frontend.onnx.needs import Coinciding, matches, reaches
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Sizes,
    Value,
    broadcast_index,
    broadcast_shapes,
    checked_axis,
    shape_of,
    sizes,
)
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.movement import Span
from tensorize.frontend.onnx.ops.tables import tabulated, where
from tensorize.frontend.onnx.scope import LONGEST
from tensorize.frontend.onnx.size_values import elements_of, moved
from tensorize.sizes import LARGEST, Extent, is_fixed, proven, symbols_in, typical


def shape(node: Node) -> Value:
    node.value(0)
    return sizes(node.shape(0)[node.attribute("start") : node.attribute("end")])


def size(node: Node) -> Value:
    node.value(0)
    return sizes(math.prod(node.shape(0)))


def _listed(node: Node, index: int, least: int) -> list[Extent]:
    asked = node.extents_in("shape", index)
    if asked is None or any(is_fixed(n) and n < least for n in asked):
        raise Invalid(f"it needs a list of sizes, and has {asked}")
    return asked


def _asked(node: Node, index: int) -> list[Extent]:
    """The extents that an input asks for."""
    return list(map(node.needs.size, _listed(node, index, 0)))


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
    old, new = node.shape(0), _listed(node, 1, -1)
    needs, total, is_literal = node.needs, math.prod(old), node.attribute("allowzero")
    misfit = Invalid(f"{list(old)} cannot be reshaped to {new}")
    check_tensor(f"{needs.source} has a result that", [1] * len(new), node.dtype(0))
    from_data = [at for at, n in enumerate(new) if any(x.low < 0 for x in symbols_in([n]))]
    for axis, extent in enumerate(new):
        is_copied = not is_literal and axis < len(old)
        if is_copied and (axis in from_data or extent == 0):
            new[axis] += matches(extent, 0) * old[axis]
        elif axis not in from_data:
            # A 0 would stand for the old extent.
            needs.at_most(int(is_copied and not _vanishes_with(old[axis], extent)), extent)
    if from_data:
        new = _settled(node, new, from_data)
    if new.count(-1) == 1 and 0 not in new:
        new[new.index(-1)], rest = divmod(total, others := -math.prod(new))
        if rest != 0:
            needs.at_most(1, others)
            needs.at_most(rest, 0, f"{total} elements to be a multiple of {others}")
        if is_fixed(rest) and rest:
            raise misfit
    elif -1 in new or (is_fixed(total, *new) and total != math.prod(new)):
        raise misfit
    elif total != math.prod(new):
        before, after = Counter(old), Counter(new)
        with suppress(Coinciding):  # the counts need not be spelled alike
            needs.equal(*(math.prod(x.elements()) for x in (before - after, after - before)))
        needs.zero(total - math.prod(new), f"the shapes {list(old)} and {new} to be of one size")
    return _reshaped(node, new)


def _vanishes_with(extent: Extent, other: Extent) -> bool:
    """Whether it is 0 wherever the other is."""
    return is_fixed(other) or extent * math.gcd(*other.terms.values()) % other == 0


def _settled(node: Node, new: list[Extent], from_data: Sequence[int]) -> list[Extent]:
    """With sizes in the place of the data, any one of which may be -1."""
    needs, total = node.needs, math.prod(node.shape(0))
    is_open = [1 - reaches(n, 0) if at in from_data else int(n == -1) for at, n in enumerate(new)]
    needs.at_most(sum(is_open), 1, "a shape with no more than one -1")
    rest = total // math.prod(n + 2 * flag for n, flag in zip(new, is_open, strict=True))
    settled = list(new)
    for at in from_data:
        value, name = new[at] + is_open[at] * (rest + 1), f"{node.name}.shape[{at}]"
        needs.at_most(-1, new[at], "a shape with nothing below -1")
        settled[at] = needs.scope.named(name, value, 0, LONGEST)
    others = math.prod(n for at, n in enumerate(settled) if at not in from_data)
    if len(from_data) == 1 and proven(others - 1):  # the count decides it, by a plainer formula
        wording = f"a shape of {total} elements"
        needs.zero(math.prod(settled) - total, wording)
        settled[from_data[0]] = -1
    return settled


def flatten(node: Node) -> Value:
    old, axis = node.shape(0), node.attribute("axis")
    return _reshaped(node, (math.prod(old[:axis]), math.prod(old[axis:])))


def squeeze(node: Node) -> Value:
    old, axes = node.shape(0), node.integers("axes", 1)
    if axes is None:  # the rank must not vary, so it is the one at the typical sizes
        axes = [axis for axis, extent in enumerate(old) if typical(extent) == 1]
        for extent in (n for axis, n in enumerate(old) if axis not in axes):
            node.needs.at_most(matches(extent, 1), 0, f"{extent} not to be 1, to keep its rank")
    axes = [checked_axis(axis, len(old)) for axis in axes]
    node.needs.single([old[axis] for axis in axes])
    new = [extent for axis, extent in enumerate(old) if axis not in axes]
    return _reshaped(node, new) if _is_known(node) or not node.has(1) else stock.convert(node)


def unsqueeze(node: Node) -> Value:
    """ONNX's reference is wrong on unsorted axes before opset 13."""
    if not _is_known(node):
        return stock.convert(node)
    axes = tuple(node.integers("axes", 1) or ())
    return _reshaped(node, np.expand_dims(np.broadcast_to(0, node.shape(0)), axes).shape)


def expand(node: Node) -> Expr:
    asked = _asked(node, 1)
    new = node.broadcast_shape(node.shape(0), asked)
    old = shape_of(value := node.fitted(node.value(0), new))
    broadcast_shapes(old, [n if is_fixed(n) else 1 for n in asked])  # numbers must agree
    return node.compute(new, lambda i, x: x(*broadcast_index(i, old)), value)


def tile(node: Node) -> Expr:
    node.expect_count(1, len(old := node.shape(0)))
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


def eye_like(node: Node) -> Value:
    node.value(0)
    code, offset = node.attribute("dtype"), node.attribute("k")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code).name if code else node.dtype(0)

    def element(i: Any, j: Any) -> Any:
        return where(j - i < offset, 0, where(j - i > offset, 0, 1))

    return tabulated(node, node.shape(0), element, dtype)


def range_(node: Node) -> Value:
    node.attribute("stash_type")
    if len(node.shapes()) != 3 or len({node.dtype(at) for at in range(3)}) > 1:
        raise Invalid("it needs three numbers of one type")
    if any(is_fixed(n) and n != 1 for shape in node.shapes() for n in shape):
        raise Invalid("each of its inputs should be one number")
    work, given = node.work_type, [node.value(index) for index in range(3)]
    node.needs.single(*node.shapes())
    is_known = [isinstance(x, np.ndarray | Sizes) for x in given]
    has_step = isinstance(given[2], np.ndarray)
    # From 0, a limit that is read as a smaller one still gives a count that is refused.
    is_from_zero = has_step and is_known[0] and not elements_of(given[0]).any() and given[2] == 1
    if "int" in work and has_step and (all(is_known) or is_from_zero):
        (start,), (limit,), (step,) = (node.extents_in("", index) or [] for index in range(3))
        count = Span.between(node, start, limit, step).length
        return tabulated(node, [count], lambda i: i * step + start, work, start)
    if all(is_known):
        start, limit, step = (x.astype(work).reshape(()) for x in given)
        count = max(math.ceil(float(limit - start) / float(step)), 0)
        return (np.arange(count, dtype=work) * step + start).astype(node.dtype(0))
    ends = [node.reshape(node.cast(x, "int64" if "int" in work else work), ()) for x in given]
    count = node.counted(node.elementwise(_range_length, *ends))
    values = node.compute(
        [count], lambda i, start, _, step: i[0].astype(step.dtype) * step() + start(), *ends
    )
    return node.cast(values, node.dtype(0))


def _range_length(start: Any, limit: Any, step: Any) -> Any:
    """-1, which no extent may be, for a step of 0 or a NaN."""
    zero, one = (tirx.const(n, str(step.ty.dtype)) for n in (0, 1))
    divisor = tirx.Select(step == zero, one, step)
    if "int" in str(step.ty.dtype):
        return tirx.Select(step == zero, -one, tirx.max(-((start - limit) // divisor), zero))
    steps = tirx.ceil((limit - start) / divisor)
    count = tirx.max(tirx.min(steps, tirx.const(LARGEST + 1, str(step.ty.dtype))), zero)
    is_undefined = tirx.any(step == zero, tirx.isnan(steps))
    return tirx.Select(is_undefined, tirx.const(-1, "int64"), count.astype("int64"))


OPERATORS = {
    "Constant": Operator(constant, inferred="nothing"),
    "ConstantOfShape": Operator(constant_of_shape, folds=is_small),
    "Expand": Operator(expand, folds=is_small, on_sizes=moved(0)),
    "EyeLike": Operator(eye_like),
    "Flatten": Operator(flatten, only_moves=True),
    "Identity": Operator(lambda node: node.value(0)),
    "Range": Operator(range_, inferred="nothing"),
    "Reshape": Operator(reshape, only_moves=True, inferred="nothing"),
    "Shape": Operator(shape),
    "Size": Operator(size),
    "Squeeze": Operator(squeeze, deciding=(1,), only_moves=True),
    "Tile": Operator(tile, folds=is_small, on_sizes=moved(0)),
    "Unsqueeze": Operator(unsqueeze, deciding=(1,), only_moves=True),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), Operator(by_definition)),
}
