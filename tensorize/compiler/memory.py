"""Give every constant its offset in the weights, and every other buffer a number."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorize.runtime.artifact import Place
from tensorize.support.integers import round_up
from tensorize.support.memory import aligned_bytes


@dataclass(frozen=True)
class Need:
    """One argument of one step. Equal names mean the same memory."""

    name: Hashable
    nbytes: int
    # For a constant: writes its bytes.
    fill: Callable[[np.ndarray], None] | None = None


@dataclass(frozen=True)
class MemoryPlan:
    places: Mapping[Hashable, Place]
    weights: np.ndarray


def plan_memory(steps: Sequence[Sequence[Need]], fixed: Mapping[Hashable, Place]) -> MemoryPlan:
    """`fixed` are the inputs and outputs. `runtime.arena` turns the numbers into offsets."""
    places = dict(fixed)
    constants: list[Need] = []
    weight_bytes = 0
    for need in (need for needs in steps for need in needs):
        if need.name in places:
            continue
        if need.fill:
            places[need.name] = Place("weights", weight_bytes, need.nbytes)
            weight_bytes += round_up(need.nbytes)
            constants.append(need)
        else:
            places[need.name] = Place("arena", len(places), need.nbytes)
    weights = aligned_bytes(weight_bytes)
    for need in constants:
        assert need.fill is not None
        start = places[need.name].at
        need.fill(weights[start : start + need.nbytes])
    return MemoryPlan(places, weights)
