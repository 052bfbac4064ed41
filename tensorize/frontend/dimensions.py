"""The dimensions that vary, and what importing a model shows about them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from tensorize.frontend.shapes import ShapeBindings
from tensorize.sizes import (
    LARGEST,
    Extent,
    Size,
    Symbol,
    proven,
    symbols_in,
    typical,
    value_of,
)
from tensorize.sizes.dimensions import lone_symbol
from tensorize.sizes.requirement import Requirement
from tensorize.support.errors import TensorizeError

_SEQUENCE, _IMAGE_SIDE, _IMAGE_CHANNELS = 128, 224, 3


class Learned(Exception):
    """A dimension has turned out to be narrower, or to follow from others. Import again."""


class Impossible(TensorizeError):
    """No sizes suit a node. In a branch, that only means that the other one must be taken."""


def usual_size(name: str, axis: int, rank: int) -> int:
    for pattern, size in (
        ("batch", 1),
        ("seq|len|token|time", _SEQUENCE),
        ("height|width", _IMAGE_SIDE),
        ("channel", _IMAGE_CHANNELS),
    ):
        if re.search(pattern, name.lower()):
            return size
    if axis == 0:
        return 1
    if rank == 4:
        return _IMAGE_CHANNELS if axis == 1 else _IMAGE_SIDE
    return _SEQUENCE


@dataclass
class Dimensions:
    shapes: ShapeBindings
    # For a size that is one of two formulas, which one a later node has shown it to be.
    choices: dict[Hashable, int] = field(default_factory=dict)
    # Of the current attempt, as are the next two.
    requirements: list[Requirement] = field(default_factory=list)
    # For each symbol that a run computes, the dimensions and the data that it follows from.
    roots: dict[Symbol, set[Symbol]] = field(default_factory=dict)
    _taken: Counter[str] = field(default_factory=Counter)
    _typical_is_learned: set[str] = field(default_factory=set)
    _symbols: dict[str, Symbol] = field(default_factory=dict)
    # Those that follow from others, in terms of the symbols as they were then.
    _derived: dict[str, Extent] = field(default_factory=dict)

    def start_again(self) -> None:
        self.requirements, self.roots, self._taken = [], {}, Counter()

    def new_name(self, name: str) -> str:
        """For a symbol that a run computes."""
        made = name
        while made in self._taken or made in self._symbols:
            self._taken[name] = self._taken.get(name, 1) + 1
            made = f"{name}#{self._taken[name]}"
        self._taken[made] = 1
        return made

    def roots_of(self, *extents: Extent) -> set[Symbol]:
        return {root for x in symbols_in(extents) for root in self.roots.get(x, {x})}

    def are_own(self, symbols: set[Symbol]) -> bool:
        return all(self._symbols.get(x.name) == x for x in symbols)

    def has_data(self, *extents: Extent) -> bool:
        """Whether they depend on more than the inputs' shapes."""
        return not self.roots_of(*extents).isdisjoint(self.roots)

    @property
    def stated_sizes(self) -> set[int]:
        """A dimension that meets one of the sizes that --shape gives is meant to have it too."""
        given = self.shapes.given.values()
        return {n for x in given for n in ((x,) if isinstance(x, int) else x)}

    def size(self, name: str, usual: int, may_be_empty: bool = False) -> Extent:
        if name not in self._symbols:
            low, high = self.shapes.ranges.get(name, (None, None))
            low = int(not may_be_empty) if low is None else low
            self._bound(Symbol(name, typical=usual), low, LARGEST if high is None else high)
        return self._current(self._symbols[name].size)

    def _bound(self, symbol: Symbol, low: int, high: int) -> None:
        self._symbols[symbol.name] = Symbol(
            symbol.name, low, high, min(max(symbol.typical, low), high)
        )
        if low == high:
            self._derived[symbol.name] = low

    def _current(self, extent: Extent) -> Extent:
        def now(name: str) -> Extent:
            is_derived = name in self._derived
            return self._current(self._derived[name]) if is_derived else self._symbols[name].size

        return value_of(extent, {x: now(x.name) for x in symbols_in([extent])})

    def all_requirements(self) -> tuple[Requirement, ...]:
        """With the bounds of the dimensions that follow from others."""
        found = list(self.requirements)
        for name in self._derived:
            symbol, extent = self._symbols[name], self._current(self._derived[name])
            found.append(Requirement(symbol.low, extent, f"the dimension {name}"))
            if symbol.high < LARGEST:
                found.append(Requirement(extent, symbol.high, f"the dimension {name}"))
        unique = {(x.less, x.more): x for x in reversed(found) if not proven(x.more - x.less)}
        return tuple(reversed(unique.values()))

    def require(self, requirement: Requirement) -> None:
        """For one that is neither always nor never met."""
        if (lone := lone_symbol(requirement.more - requirement.less)) is None:
            self.requirements.append(requirement)
            return
        symbol, factor, offset = lone
        stated = self.shapes.ranges.get(symbol.name, (None, None))
        low, high = (
            (-(offset // factor), symbol.high) if factor > 0 else (symbol.low, offset // -factor)
        )
        if stated[factor < 0] is not None:
            bounds = f"{low}..{'' if high == LARGEST else high}"
            raise TensorizeError(f"{requirement}. Write --shape {symbol}={bounds}.")
        self._bound(symbol, low, high)
        raise Learned

    def learn_equal(self, a: Extent, b: Extent) -> None:
        """Raises `Learned` if one of them is a dimension that can follow from the other."""
        for lone, other in sorted([(a, b), (b, a)], key=lambda pair: self._standing(pair[0])):
            found = lone_symbol(lone)
            if not found or found[1] != 1 or found[0] in symbols_in([other]):
                continue
            symbol, value = found[0], other - found[2]
            is_stated = symbol.name in self.shapes.ranges
            if not isinstance(value, Size) and (
                is_stated or not symbol.low <= value <= symbol.high
            ):
                break
            self._derived[symbol.name] = value
            raise Learned

    def learn_typical(self, follower: Extent, leader: Extent) -> None:
        """Two extents are usually equal, and so should be the sizes that kernels are chosen for."""
        for lone, other in ((follower, leader), (leader, follower)):
            found = lone_symbol(lone)
            if typical(lone) == typical(other) or not found or found[1] != 1:
                continue
            symbol, _, offset = found
            if symbol.name not in self._typical_is_learned:
                self._typical_is_learned.add(symbol.name)
                self._bound(replace(symbol, typical=typical(other) - offset), *symbol.ends)
                raise Learned

    def _standing(self, extent: Extent) -> tuple[bool, int]:
        """Of two that are equal, the one that the user named, or else the earlier, stays."""
        names = [symbol.name for symbol in symbols_in([extent])]
        latest = max(map(list(self._symbols).index, names), default=0)
        return any(name in self.shapes.ranges for name in names), -latest
