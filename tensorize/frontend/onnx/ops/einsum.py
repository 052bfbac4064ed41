"""ONNX's Einsum as one sum over a product, in a wide type. The stage graph orders it."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tvm import te

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node, reduce_axes, shape_of
from tensorize.sizes import is_fixed


class _Term(NamedTuple):
    tensor: Expr
    labels: Sequence[str]


def _labels(text: str, spread: int) -> list[str]:
    """An ellipsis stands for `spread` axes, numbered from its end so that they broadcast."""
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text):
        raise Invalid(f"'{text}' is not a term of an einsum")
    before, ellipsis, after = text.partition("...")
    return [*before, *(f".{n}" for n in reversed(range(spread)) if ellipsis), *after]


def _parse(node: Node) -> tuple[list[_Term], list[str], dict[str, int]]:
    left, arrow, right = node.attribute("equation").replace(" ", "").partition("->")
    extents: dict[str, int] = {}
    terms, widest = [], 0
    if len(left.split(",")) != len(node.inputs):
        raise Invalid("its equation does not have one term for each input")
    for index, text in enumerate(left.split(",")):
        shape = node.shape(index)
        spread = len(shape) - len(text.replace("...", ""))
        labels, widest = _labels(text, spread), max(widest, spread)
        if len(labels) != len(shape):
            raise Invalid(f"the term '{text}' does not have its input's rank")
        for label, extent in zip(labels, shape, strict=True):
            # A weight decides the length of a sum.
            pair = extents.get(label, 1), extent
            if label not in right and 1 not in pair and any(map(is_fixed, pair)):
                node.needs.equal(*pair)
            extents[label] = node.needs.broadcast(extents.get(label, 1), extent)
            if is_fixed(extent, extents[label]) and extent not in (1, extents[label]):
                raise Invalid(f"the index '{label}' is both {extents[label]} and {extent} long")
        terms.append(_Term(node.tensor(index), labels))
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = _labels(right, widest)
    if len(set(output)) != len(output) or not set(output) <= set(extents):
        raise Invalid(f"its output '{right}' repeats an index, or has one that no input has")
    for at, (tensor, own) in enumerate(terms):
        for axis, label in enumerate(own):
            tensor = node.stretched(tensor, axis, extents[label])
        terms[at] = _Term(tensor, own)
    return terms, output, extents


def _product(
    node: Node, terms: Sequence[_Term], kept: Sequence[str], extents: Mapping[str, int]
) -> Expr:
    work = node.work_type
    summed = list(dict.fromkeys(x for term in terms for x in term.labels if x not in kept))

    def element(index: Sequence[Any], *tensors: Any) -> Any:
        axes = reduce_axes([extents[label] for label in summed])
        at = dict(zip([*kept, *summed], [*index, *axes], strict=True))
        factors = []
        for tensor, term in zip(tensors, terms, strict=True):
            pairs = zip(term.labels, shape_of(term.tensor), strict=True)
            factors.append(tensor(*(0 if n == 1 else at[x] for x, n in pairs)).astype(work))
        value = functools.reduce(operator.mul, factors)
        return te.sum(value, axis=axes) if axes else value

    shape = [extents[label] for label in kept]
    return node.compute(shape, element, *(term.tensor for term in terms))


def _einsum(node: Node) -> Expr:
    terms, output, extents = _parse(node)
    return node.cast(_product(node, terms, output, extents), node.dtype(0))


OPERATORS = {"Einsum": Operator(_einsum)}
