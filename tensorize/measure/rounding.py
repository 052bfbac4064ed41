"""References for a model that rounds on purpose, so that only a fault shows as a difference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tensorize.compiler.passes import FIND, run
from tensorize.frontend.workload import Workload
from tensorize.graph.lift import lift
from tensorize.graph.policy import Policy
from tensorize.graph.quantised.weights import quantise_weights
from tensorize.measure.reference import whole_model
from tensorize.targets.parse import parse_target

ROUNDED = "The reference was given the same quantised weights, so their own error is not counted."
NOT_ROUNDED = "The reference has the weights as they were, so the tolerance allows for their error."


def without_accuracy_levels(model: onnx.ModelProto) -> onnx.ModelProto:
    for node in model.graph.node:
        for attribute in (x for x in node.attribute if x.name == "accuracy_level"):
            attribute.i = 0
    return model


def as_rounded(workload: Workload, policy: Policy) -> tuple[Workload, Policy, list[str]]:
    """The workload for the reference, the rounding that this lacks, and a note on that."""
    if not policy.weights:
        return workload, policy, []
    if workload.numpy_function or (model := _with_rounded_weights(workload, policy)) is None:
        return workload, policy, [NOT_ROUNDED]
    return replace(workload, onnx_model=model), replace(policy, weights=None), [ROUNDED]


def _with_rounded_weights(workload: Workload, policy: Policy) -> onnx.ModelProto | None:
    """Its ONNX model with what `--weights` makes of its matrices, if each is an initializer."""
    if (source := whole_model(workload)) is None:
        return None
    (model := onnx.ModelProto()).CopyFrom(source)
    pairs, found = list(_rounded(workload, policy)), set()
    for tensor in (x for x in model.graph.initializer if len(x.dims) == 2):
        array = onnx.numpy_helper.to_array(tensor)
        for at, (old, new) in enumerate(pairs):
            turn = next((x for x in (np.asarray, np.transpose) if _is_same(x(old), array)), None)
            if turn:
                found.add(at)
                tensor.CopyFrom(onnx.numpy_helper.from_array(turn(np.asarray(new)), tensor.name))
                break
    missed = (old for at, (old, _) in enumerate(pairs) if at not in found)
    return model if all(any(_is_same(x, pairs[at][0]) for at in found) for x in missed) else None


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    is_alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and np.array_equal(a[0], b[0]) and np.array_equal(a, b)


def _rounded(workload: Workload, policy: Policy) -> Iterator[tuple[Any, Any]]:
    for graph in run(FIND, lift(workload), parse_target("host")).with_bodies:
        changed = replace(graph.copy(), policy=policy)
        quantise_weights(changed)
        pairs = ((old, changed.constants[x]) for x, old in graph.constants.items())
        yield from ((old, new) for old, new in pairs if new is not old)
