"""Give a plan whose sizes vary room for all sizes up to given ones, which makes it a fixed one."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorize.runtime.arena import lifetimes, offsets
from tensorize.runtime.artifact import Plan
from tensorize.runtime.executor import UNKNOWN_LIMIT
from tensorize.runtime.state import state_offsets
from tensorize.runtime.steps import Guard, Let, Place
from tensorize.sizes import Extent, Symbol, is_fixed, largest, symbols_in, value_of
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.integers import SIZE_TYPE
from tensorize.support.memory import check_room, installed_bytes

Sizes = Mapping[Symbol, int]
# Room for the largest of each size so far is kept, unless it takes this many times more memory.
MOST_WASTE = 4


class Room(NamedTuple):
    # The most that each symbol may be, of those on which memory or grids depend.
    most: Sizes
    # The bytes of each buffer, by region and number, and the offsets of those in the arena.
    nbytes: Mapping[tuple[str, int], int]
    starts: Mapping[int, int]
    arena_bytes: int

    def sizes_in(self, region: str) -> dict[int, int]:
        return {at: n for (kind, at), n in self.nbytes.items() if kind == region}

    @property
    def total_bytes(self) -> int:
        return self.arena_bytes + sum(sum(self.sizes_in(x).values()) for x in ("output", "state"))


class Planner:
    def __init__(self, plan: Plan) -> None:
        assert plan.variation
        self._plan, self._grids, self._spans = plan, plan.variation.blocks, lifetimes(plan)
        self._inputs = *plan.inputs, TensorSpec("sizes", (len(plan.variation.symbols),), SIZE_TYPE)
        # Each branch may write one buffer in a shape of its own.
        self._uses: dict[tuple[str, int], set[Extent]] = defaultdict(set)
        for region, at, nbytes in (x for x in plan.places if x.region != "weights"):
            self._uses[region, at].add(nbytes)
        for region, specs in (("input", self._inputs), ("output", plan.outputs)):
            for at, spec in enumerate(specs):
                self._uses[region, at].add(spec.nbytes)
        shapes = (n for spec in plan.outputs for n in spec.shape)
        extents = set(shapes).union(self._grids.values(), *self._uses.values())
        self._symbols = {*plan.variation.symbols, *symbols_in(extents)}

    @property
    def least(self) -> Room:
        return self._room({x: _least(x) for x in self._symbols})

    def reserved(self, sizes: Sizes) -> Room:
        """For those sizes, or for a part of them that leaves most of the memory free."""
        room = self._room({x: max(sizes.get(x, 0), _least(x)) for x in self._symbols})
        fits = room.total_bytes <= installed_bytes() // 8 or not any(sizes.values())
        return room if fits else self.reserved({x: n // 2 for x, n in sizes.items()})

    def _room(self, most: Sizes, old: Room | None = None) -> Room:
        within = frozenset(most.items())
        bounds = {x: _largest(x, within) for x in set().union(*self._uses.values())}
        nbytes = {name: max(map(bounds.__getitem__, uses)) for name, uses in self._uses.items()}
        for at, n in old.sizes_in("state").items() if old else ():  # it must keep all that it holds
            nbytes["state", at] = max(nbytes["state", at], n)
        sizes = {at: n for (region, at), n in nbytes.items() if region == "arena"}
        return Room(most, nbytes, *offsets(self._spans, sizes))

    def grown(self, old: Room, sizes: Sizes) -> Room:
        """For sizes that the old one is too small for, in powers of two if memory allows."""
        likely = self._foreseen(sizes)
        exact = {x: max(sizes.get(x, 0), _least(x)) for x in self._symbols}
        ample = {x: min(x.high, _power_of_two(max(likely.get(x, 0), n))) for x, n in exact.items()}
        both = {x: max(size, old.most[x]) for x, size in ample.items()}
        # A size from the data that this run has yet to reach says nothing about waste.
        lean = self._room({x: n if x in likely else both[x] for x, n in ample.items()}, old)
        roomy = lean if both == lean.most else self._room(both, old)
        room = roomy if roomy.total_bytes <= MOST_WASTE * lean.total_bytes else lean
        if room.total_bytes > installed_bytes() // 2:
            check_room((room := self._room(exact, old)).total_bytes)
        return room

    def _foreseen(self, sizes: Sizes) -> dict[Symbol, int]:
        """With those that would follow by formulas, so that one new plan is enough for them all."""
        sizes = dict(sizes)
        for check in self._plan.flow.checks if self._plan.flow else ():
            if isinstance(check, Let) and not isinstance(check.value, Place):
                value = value_of(check.value, sizes)
                if is_fixed(value) and 0 < value <= check.symbol.high:
                    sizes.setdefault(check.symbol, value)
        return sizes

    def fixed(self, room: Room) -> Plan:
        """With flat inputs and outputs."""

        def flat(region: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
            return tuple(
                replace(x, shape=(room.nbytes[region, at] // replace(x, shape=()).nbytes,))
                for at, x in enumerate(specs)
            )

        def placed(place: Place) -> Place:
            region, at, _ = place
            if region == "weights":
                return place
            start = starts[region][at] if region in starts else at
            return Place(region, start, room.nbytes[region, at])

        def limited(check: Any) -> Any:
            varies = isinstance(check, Guard) and not is_fixed(check.limit)
            return check._replace(limit=UNKNOWN_LIMIT) if varies else check

        plan, within = self._plan, frozenset(room.most.items())
        in_state, state_bytes = state_offsets(room.sizes_in("state"))
        starts = {"arena": room.starts, "state": in_state}
        grids = {
            name: {"grid": [max(1, _largest(x, within)), 1, 1]} for name, x in self._grids.items()
        }
        kernels = {
            name: x | grids.get(name, {}) for name, x in plan.facts.get("kernels", {}).items()
        }
        return replace(
            plan.with_places(placed).with_checks(limited),
            inputs=flat("input", self._inputs),
            outputs=flat("output", plan.outputs),
            arena_bytes=room.arena_bytes,
            state_bytes=state_bytes,
            facts={**plan.facts, "kernels": kernels} if grids else plan.facts,
            variation=None,
        )


def _largest(extent: Extent, most: frozenset[tuple[Symbol, int]]) -> int:
    if is_fixed(extent):
        return extent
    own = _symbols_of(extent)
    return _largest_within(extent, frozenset(x for x in most if x[0] in own))


@functools.lru_cache(maxsize=1 << 12)
def _symbols_of(extent: Extent) -> set[Symbol]:
    return symbols_in([extent])


@functools.lru_cache(maxsize=1 << 12)
def _largest_within(extent: Extent, most: frozenset[tuple[Symbol, int]]) -> int:
    return max(largest(value_of(extent, {x: replace(x, high=n).size for x, n in most})), 0)


def _least(symbol: Symbol) -> int:
    return min(max(symbol.low, 1), symbol.high)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
