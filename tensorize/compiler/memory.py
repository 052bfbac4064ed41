"""Give every constant its offset in the weights, and every other buffer a number."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorize.runtime.steps import Place
from tensorize.runtime.weights import WeightPool
from tensorize.sizes import Extent
from tensorize.support.integers import round_up


@dataclass(frozen=True)
class Need:
    """One argument of one step. Equal names mean the same memory."""

    name: Hashable
    # It may differ between uses. None stands for all of a fixed place.
    nbytes: Extent = None
    # For a constant: writes its bytes.
    fill: Callable[[np.ndarray], None] | None = None


@dataclass(frozen=True)
class MemoryPlan:
    places: Mapping[Hashable, Place]
    weights: np.ndarray

    def place_of(self, need: Need) -> Place:
        place = self.places[need.name]
        return place if need.nbytes is None else place._replace(nbytes=need.nbytes)


def plan_memory(steps: Sequence[Sequence[Need]], fixed: Mapping[Hashable, Place]) -> MemoryPlan:
    """`fixed` are the inputs and outputs. `runtime.layout` turns the numbers into offsets."""
    places, needs = dict(fixed), {x.name: x for needs in steps for x in needs}
    pool = WeightPool(sum(round_up(x.nbytes) for x in needs.values() if x.fill))
    for name, need in needs.items():
        if name in places:
            continue
        if need.fill:
            places[name] = Place("weights", pool.add(need.nbytes, need.fill), need.nbytes)
        else:
            places[name] = Place("arena", len(places), need.nbytes)
    return MemoryPlan(places, pool.weights)
