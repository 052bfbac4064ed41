"""Make a plan whose sizes vary into a fixed one, with room for all sizes up to given ones."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorize.runtime.arena import laid_out
from tensorize.runtime.artifact import Plan
from tensorize.runtime.executor import UNKNOWN_LIMIT
from tensorize.runtime.steps import Guard, Let, Place
from tensorize.sizes import Extent, Symbol, is_fixed, largest, symbols_in, value_of
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.integers import SIZE_TYPE, ceil_div

Sizes = Mapping[Symbol, int]


def needing_room(plan: Plan) -> set[Symbol]:
    """The symbols on which memory or grids depend."""
    assert plan.variation
    shapes = (n for spec in plan.outputs for n in spec.shape)
    extents = {*(x.nbytes for x in plan.places), *plan.variation.blocks.values(), *shapes}
    return {*plan.variation.symbols, *symbols_in(extents)}


def foreseen(plan: Plan, sizes: Sizes) -> dict[Symbol, int]:
    """With those that would follow by formulas, so that one new plan is enough for them all."""
    sizes = dict(sizes)
    for check in plan.flow.checks if plan.flow else ():
        if isinstance(check, Let) and not isinstance(check.value, Place):
            value = value_of(check.value, sizes)
            if is_fixed(value) and check.symbol.low <= value <= check.symbol.high:
                sizes.setdefault(check.symbol, value)
    return sizes


def fixed_plan(plan: Plan, room: Sizes) -> Plan:
    """With flat inputs and outputs, and memory and blocks enough for all sizes up to `room`."""
    assert plan.variation
    narrowed = {x: replace(x, high=size).size for x, size in room.items()}

    @functools.cache
    def most(extent: Extent) -> int:
        return max(largest(value_of(extent, narrowed)), 0)

    # Each branch may write one buffer in a shape of its own.
    sizes: dict[tuple[str, int], int] = defaultdict(int)
    for region, at, nbytes in plan.places:
        sizes[region, at] = max(sizes[region, at], most(nbytes))

    def flat(region: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        flattened = []
        for at, spec in enumerate(specs):
            item_bytes = replace(spec, shape=()).nbytes
            count = max(most(math.prod(spec.shape)), ceil_div(sizes[region, at], item_bytes))
            flattened.append(replace(spec, shape=(count,)))
            sizes[region, at] = count * item_bytes
        return tuple(flattened)

    def sized(place: Place) -> Place:
        return place if place.region == "weights" else place._replace(nbytes=sizes[place[:2]])

    def limited(check: Any) -> Any:
        varies = isinstance(check, Guard) and not is_fixed(check.limit)
        return check._replace(limit=UNKNOWN_LIMIT) if varies else check

    facts, grids = dict(plan.facts), plan.variation.blocks
    if grids:
        facts["kernels"] = {
            name: kernel | {"grid": [max(1, most(grids[name])), 1, 1]} if name in grids else kernel
            for name, kernel in facts["kernels"].items()
        }
    table = TensorSpec("sizes", (len(plan.variation.symbols),), SIZE_TYPE)
    inputs, outputs = flat("input", (*plan.inputs, table)), flat("output", plan.outputs)
    plan = replace(plan, inputs=inputs, outputs=outputs, facts=facts, variation=None)
    return laid_out(plan.with_places(sized).with_checks(limited))
