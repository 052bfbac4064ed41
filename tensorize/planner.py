"""Give every buffer a place, reusing memory that is no longer needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorize.runtime.artifact import Place
from tensorize.runtime.memory import aligned_bytes, round_up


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
    arena_bytes: int
    weights: np.ndarray


def plan_memory(
    steps: Sequence[Sequence[Need]], fixed: Mapping[Hashable, Place], kept: set[Hashable]
) -> MemoryPlan:
    """`fixed` are the inputs and outputs; `kept` are read after the last step."""
    places = dict(fixed)
    last_use = {need.name: at for at, needs in enumerate(steps) for need in needs}
    constants: list[Need] = []
    live: dict[Hashable, Place] = {}
    arena_bytes = weight_bytes = 0
    for at, needs in enumerate(steps):
        for need in needs:
            if need.name in places:
                continue
            if need.fill:
                places[need.name] = Place("weights", weight_bytes, need.nbytes)
                weight_bytes += round_up(need.nbytes)
                constants.append(need)
            else:
                start = _first_gap(list(live.values()), need.nbytes)
                places[need.name] = live[need.name] = Place("arena", start, need.nbytes)
                arena_bytes = max(arena_bytes, round_up(start + need.nbytes))
        live = {name: x for name, x in live.items() if last_use[name] > at or name in kept}
    weights = aligned_bytes(weight_bytes)
    for need in constants:
        assert need.fill is not None
        start = places[need.name].at
        need.fill(weights[start : start + need.nbytes])
    return MemoryPlan(places, arena_bytes, weights)


def _first_gap(taken: list[Place], nbytes: int) -> int:
    start = 0
    for place in sorted(taken):
        if start + nbytes <= place.at:
            break
        start = max(start, round_up(place.at + place.nbytes))
    return start
