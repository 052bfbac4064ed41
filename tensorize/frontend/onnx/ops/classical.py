"""Operators of classical learning on numbers: features, and ensembles of trees."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import te, tirx

from tensorize.frontend.onnx.bodies import Step, repeated
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    Expr,
    Invalid,
    Node,
    Unsupported,
    Value,
    dtype_of,
    reduce_axes,
    shape_of,
)
from tensorize.frontend.onnx.ops.body import Body, defined
from tensorize.frontend.onnx.ops.reductions import largest, smallest
from tensorize.frontend.onnx.ops.tables import clipped

# For each mode of a branch, a bit for whether it holds below, at and above its split, and for NaN.
_HOLDS, _IS_MEMBER = np.array([0b011, 0b001, 0b110, 0b100, 0b010, 0b1101, 0b010]), 6
_AVERAGE, _SUM, _MIN, _MAX = range(4)


def _extracted(body: Body) -> str:
    found = body.add("Gather", 0, body.add("Reshape", 1, np.array([-1])), axis=-1)
    is_row = len(shape_of(body.value(0))) == 1
    return body.add("Unsqueeze", found, np.array([0])) if is_row else found


def _binarized(body: Body) -> str:
    threshold = np.array(body.attribute("threshold", 0.0), "float32")
    dtype = dtype_of(body.value(0))
    threshold = threshold if "float" in dtype else np.floor(threshold)
    return body.add("CastLike", body.add("Greater", 0, np.asarray(threshold, dtype)), 0)


def _scaled(body: Body) -> str:
    offset, scale = (np.array(body.attribute(x), "float32") for x in ("offset", "scale"))
    x = body.add("Cast", 0, to=onnx.TensorProto.FLOAT)
    return body.add("Mul", body.add("Sub", x, offset), scale)


class _Forest:
    """Branches and then leaves, in one series. A leaf leads to itself."""

    def __init__(self, node: Node) -> None:
        def listed(name: str) -> np.ndarray:
            return np.asarray(node.attribute(name, ()))

        self.weights, self.targets = listed("leaf_weights"), listed("leaf_targetids")
        modes, leaves = listed("nodes_modes"), len(self.weights)
        self.branches, self.roots = len(modes), listed("tree_roots")
        sides = [
            listed(f"nodes_{x}nodeids") + self.branches * listed(f"nodes_{x}leafs")
            for x in ("false", "true")
        ]
        own = self.branches + np.arange(leaves)
        self.following = np.stack([np.concatenate([x, own]) for x in sides], 1)
        members = np.split(listed("nodes_splits"), self.branches)
        values = listed("membership_values")
        sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
        for at, held in zip(np.flatnonzero(modes == _IS_MEMBER), sets, strict=False):
            members[at] = held[:-1]
        self.splits = np.full((len(self.following), max(map(len, members))), np.nan, node.dtype(0))
        for branch, held in enumerate(members):
            self.splits[branch, : len(held)] = held
        takes_missing = node.attribute("nodes_missing_value_tracks_true", 0)
        self.holds = np.pad(_HOLDS[modes] | 8 * np.asarray(takes_missing), (0, leaves))
        self.features = np.pad(listed("nodes_featureids"), (0, leaves))

    @property
    def depth(self) -> int:
        reached = self.roots
        for depth in range(self.branches + 1):
            if not len(reached := reached[reached < self.branches]):
                return depth
            reached = np.unique(self.following[reached])
        raise Invalid("one of its trees has a cycle")


def tree_ensemble(node: Node) -> Expr:
    """Every row goes down every tree, a level at a time."""
    forest, x, dtype = _Forest(node), node.tensor(0), node.dtype(0)
    shape, how = (node.shape(0)[0], len(forest.roots)), node.attribute("aggregate_function", _SUM)
    if node.attribute("post_transform", 0):
        raise Unsupported("it has a post_transform", "Apply that as a node of its own")

    def following(index: Sequence[Any], places: Any, rows: Any, *tables: Any) -> Any:
        features, splits, holds, ways = tables
        at = clipped(places(*index), 0, len(forest.following) - 1)  # which spares it a guard
        value = rows(index[0], features(at))
        is_equal = tirx.any(*(value == splits(at, n) for n in range(forest.splits.shape[1])))
        order = tirx.Select(is_equal, 1, tirx.Select(value < splits(at, 0), 0, 2))
        bit = tirx.Select(tirx.isnan(value), 3, order).astype("int64")
        return ways(at, holds(at) >> bit & 1)

    def step(inner: Node, _: object, places: list[Value]) -> Step:
        tables = forest.features, forest.splits, forest.holds, forest.following
        return Step([inner.compute(shape, following, *places, x, *tables)])

    roots = node.compute(shape, lambda i, given: given(i[1]), forest.roots)
    (leaves,) = repeated(node, step, [roots], forest.depth)
    reduce, unused = {_MIN: (smallest, math.inf), _MAX: (largest, -math.inf)}.get(how, (te.sum, 0))
    work, count = node.work_type, node.attribute("n_targets", 1)
    shares = np.full((len(forest.following), count), unused, work)
    shares[forest.branches + np.arange(len(forest.weights)), forest.targets] = forest.weights

    def joined(index: Sequence[Any], places: Any, table: Any) -> Any:
        (tree,) = reduce_axes(shape[1:])
        return reduce(table(places(index[0], tree), index[1]), axis=[tree])

    def finished(total: Any) -> Any:
        total = tirx.Select(total == tirx.const(unused, work), tirx.const(0, work), total)
        return (total / tirx.const(shape[1], work) if how == _AVERAGE else total).astype(dtype)

    return node.elementwise(finished, node.compute((shape[0], count), joined, leaves, shares))


OPERATORS = {
    "ArrayFeatureExtractor": defined(_extracted),
    "Binarizer": defined(_binarized),
    "Scaler": defined(_scaled),
    "TreeEnsemble": Operator(tree_ensemble),
}
