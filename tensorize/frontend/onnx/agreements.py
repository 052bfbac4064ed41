"""What each operator needs of its inputs' sizes. So a weight can decide a symbolic size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorize.frontend.dimensions import Dimensions
from tensorize.frontend.onnx.node import Node, Shape, replaced, shape_of
from tensorize.frontend.onnx.recurrent import shapes_due
from tensorize.sizes import Extent, NotFixedError, is_fixed


@dataclass(frozen=True)
class Needs:
    """Numbers that disagree, and wrong ranks, are left for the node's converter to refuse."""

    dimensions: Dimensions
    source: str

    def equal(self, first: Extent, *others: Extent) -> None:
        for other in others:
            if not is_fixed(first, other):
                self.dimensions.require_equal(first, other, self.source)

    def at_most(self, less: Extent, more: Extent) -> None:
        if not is_fixed(less, more):
            self.dimensions.require(less, more, self.source)

    def alike(self, first: Sequence[Extent], *others: Sequence[Extent]) -> None:
        """On the leading axes that they share."""
        for other in others:
            for pair in zip(first, other, strict=False):
                self.equal(*pair)

    def broadcast(self, *shapes: Sequence[Extent]) -> None:
        for back in range(1, max(map(len, shapes)) + 1):
            self.equal(*[x[-back] for x in shapes if len(x) >= back and x[-back] != 1] or [1])

    def spread(self, whole: Sequence[Extent], *parts: Sequence[Extent]) -> None:
        """Each part is broadcast over the whole, which does not grow."""
        for part in parts:
            for extent, given in zip(reversed(whole), reversed(part), strict=False):
                self.equal(extent, *[given] * (given != 1))

    def single(self, *shapes: Sequence[Extent]) -> None:
        self.equal(1, *(extent for shape in shapes for extent in shape))


# An input that is left out has the shape ().
Rule = Callable[[Needs, Node, Sequence[Shape]], None]
_MOST_INPUTS = 9


def match_shapes(node: Node, needs: Needs) -> None:
    shapes = [() if x is None or isinstance(x, list) else shape_of(x) for x in node.inputs]
    if rule := _RULES.get(node.operator):
        rule(needs, node, shapes + [()] * (_MOST_INPUTS - len(shapes)))


def _product(needs: Needs, a: Shape, b: Shape) -> None:
    needs.alike(a[-1:], b[-2:])
    needs.broadcast(a[:-2], b[:-2])


def _integer_product(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    if node.operator == "MatMulInteger":
        a, b, of_rows, of_columns = shapes[0], shapes[1], shapes[2:3], shapes[3:4]
    else:
        a, b, of_rows, of_columns = shapes[0], shapes[3], shapes[1:3], shapes[4:6]
    _product(needs, a, b)
    needs.spread((*a[:-1], 1), *((*x, 1) if len(x) == 1 else x for x in of_rows))
    needs.spread((*b[:-2], 1, *b[1:][-1:]), *of_columns)
    needs.single(*shapes[6:])


def _gemm(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    a = shapes[0][::-1] if node.attribute("transA") else shapes[0]
    b = shapes[1][::-1] if node.attribute("transB") else shapes[1]
    _product(needs, a, b)
    needs.spread(a[:1] + b[1:], shapes[2])


def _convolution(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    weight, of_filters, scalars = {
        "ConvInteger": (1, (3,), (2,)),
        "QLinearConv": (3, (4, 5, 8), (1, 2, 6, 7)),
    }.get(node.operator, (1, (2,), ()))
    w, groups = shapes[weight], node.attribute("group")
    counts = [*w[:1], *(n * groups for n in w[1:2])]
    filters, channels = (counts[at:][:1] for at in (0, 1))
    if node.operator == "ConvTranspose":
        filters, channels = channels, filters
    needs.alike(shapes[0][1:], channels)
    needs.alike(w[2:], node.attribute("kernel_shape", ()))
    needs.spread(filters, *(shapes[at] for at in of_filters))
    needs.single(*(shapes[at] for at in scalars))


def _einsum(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    terms = node.attribute("equation", "").replace(" ", "").partition("->")[0].split(",")
    named: dict[str, list[Shape]] = {}
    for term, shape in zip(terms, shapes, strict=False):
        before, ellipsis, after = term.partition("...")
        end = len(shape) - len(after)
        named.setdefault(ellipsis, []).append(shape[len(before) : end])
        for label, extent in zip(before + after, shape[: len(before)] + shape[end:], strict=False):
            named.setdefault(label, []).append((extent,))
    for extents in named.values():
        needs.broadcast(*extents)


def _recurrent(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    for due, given in zip(shapes_due(node), shapes[1:], strict=False):
        needs.alike(due, given)


def _quantisation(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    x, block = shapes[0], node.attribute("block_size")
    needs.alike(*shapes[1:3])
    if shapes[1] in ((), (1,)):
        return
    if not block:
        needs.alike(x[node.attribute("axis", 1) :][:1] or (1,), shapes[1])
        return
    axis = node.axis(1)
    needs.alike(replaced(x, axis), replaced(shapes[1], axis))


def _per_channel(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    is_by_group = node.operator == "GroupNormalization" and node.version < 21
    needs.alike([node.attribute("num_groups")] if is_by_group else shapes[0][1:], *shapes[1:])


def _prelu(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    is_per_channel = node.version < 7 and len(shapes[1]) == 1
    needs.spread(shapes[0][:2] if is_per_channel else shapes[0], shapes[1])


def _squeeze(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    if (axes := node.integers("axes", 1)) is None:  # its rank would vary
        raise NotFixedError(sum(shapes[0]), needs.source)
    needs.single(*(shapes[0][axis:][:1] for axis in axes))


def _gather(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    if isinstance(indices := node.inputs[1], np.ndarray):
        reach = max(int(indices.max(initial=0)) + 1, -int(indices.min(initial=0)))
        needs.at_most(reach, shapes[0][node.axis()])


def _elements(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    needs.alike(*shapes[1:3])
    for extent, count in zip(*(replaced(x, node.axis()) for x in shapes[:2]), strict=False):
        needs.at_most(count, extent)


def _scatter_nd(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    data, indices, updates = shapes[:3]
    depth = len(data) + len(indices) - 1 - len(updates)
    needs.alike(indices[-1:], [depth])
    needs.alike(updates, indices[:-1] + data[depth:])


def _grid_sample(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    needs.alike(shapes[0][:1], shapes[1])
    needs.alike([len(shapes[0]) - 2], shapes[1][-1:])


def _affine_grid(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    size = node.integers("size", 1) or []
    needs.alike(shapes[0], [*size[:1], len(size) - 2, len(size) - 1])


def _whole_blocks(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    block, x = max(node.attribute("blocksize", 1), 1), shapes[0]
    extents, block = (x[1:2], block**2) if node.operator == "DepthToSpace" else (x[2:], block)
    for extent in extents:
        needs.at_most(extent % block, 0)


def _loss(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    scores, labels, weights = shapes[:3]
    needs.alike(scores[:1] + scores[2:], labels)
    needs.alike(scores[1:2], weights)


def _concat(needs: Needs, node: Node, shapes: Sequence[Shape]) -> None:
    needs.alike(*(replaced(x, node.axis()) for x in shapes))


_BROADCASTING = (
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater"),
    *("GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow"),
    *("Sub", "Sum", "Where", "Xor"),
)
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_BROADCASTING, lambda needs, _, shapes: needs.broadcast(*shapes)),
    **dict.fromkeys(("BatchNormalization", "GroupNormalization"), _per_channel),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "QLinearConv"), _convolution),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _whole_blocks),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantisation),
    **dict.fromkeys(("GatherElements", "Scatter", "ScatterElements"), _elements),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("MatMulInteger", "QLinearMatMul"), _integer_product),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), _loss),
    **dict.fromkeys(("Clip", "Trilu"), lambda needs, _, shapes: needs.single(*shapes[1:])),
    "AffineGrid": _affine_grid,
    "Concat": _concat,
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherND": lambda needs, node, x: needs.alike(x[0][: node.attribute("batch_dims", 0)], x[1]),
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "InstanceNormalization": _per_channel,
    "LayerNormalization": lambda needs, _, shapes: needs.spread(*shapes),
    "MatMul": lambda needs, _, shapes: _product(needs, *shapes[:2]),
    "OneHot": lambda needs, _, shapes: needs.alike(shapes[2], [2]),
    "Pad": lambda needs, _, shapes: needs.single(shapes[2]),
    "PRelu": _prelu,
    "ScatterND": _scatter_nd,
    "Squeeze": _squeeze,
}
