"""The sizes that a model computes as it runs, each of which is one more symbol.

The top of the model has a scope, and so has each branch and loop. What one defines or requires
holds only while it runs.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tensorize.frontend.actions import Action, Assign
from tensorize.frontend.dimensions import Dimensions, Learned
from tensorize.sizes import (
    LARGEST,
    Extent,
    Symbol,
    is_fixed,
    largest,
    symbols_in,
    typical,
    value_of,
)
from tensorize.sizes.requirement import Requirement

# A size is held in 32 bits, and the last value stands for all beyond it.
LONGEST = LARGEST - 1
# What kernels are chosen for, where a size comes from the data.
USUAL_SIZE = 128
_MOST_CHOICES = 4


class Scope:
    def __init__(
        self,
        dimensions: Dimensions,
        record: Callable[[Action, Sequence[Any]], object],
        name: str = "",
        outer: Scope | None = None,
    ) -> None:
        """`record` puts an action on some tensors into the model."""
        self.dimensions, self._record, self._name, self.outer = dimensions, record, name, outer
        self.known: ChainMap[Hashable, Any] = outer.known.new_child() if outer else ChainMap()
        self.defined: set[Symbol] = set()
        # The iterations of the loops around it.
        self.iterations: tuple[Symbol, ...] = outer.iterations if outer else ()
        # For a symbol that is always one of two formulas: what it is known by, and those.
        self._either: dict[Symbol, tuple[Hashable, Sequence[Extent]]] = {}

    def is_checked_ahead(self, *extents: Extent) -> bool:
        """Whether a condition on these can be tested before a run starts."""
        return self.outer is None and self.dimensions.are_own(symbols_in(extents))

    def require(self, requirement: Requirement) -> None:
        if self.is_checked_ahead(requirement.less, requirement.more):
            self.dimensions.require(requirement)
        elif (key := ("required", requirement.more - requirement.less)) not in self.known:
            self.known[key] = self._record(requirement, ())

    def symbol(self, name: str, low: int, high: int, usual: int, *parts: Extent) -> Symbol:
        """A new one, which follows from those parts alone if there are any."""
        low = min(max(low, -LARGEST), high)
        made = Symbol(self.dimensions.new_name(name), low, high, min(max(usual, low), high))
        self.dimensions.roots[made] = self.dimensions.roots_of(*parts) if parts else {made}
        self.defined.add(made)
        return made

    def assign(self, symbol: Symbol, value: Extent) -> None:
        self._record(Assign(symbol, value), ())

    def read(self, number: Any, name: str, low: int, high: int, usual: int) -> Extent:
        """The value of an int64 tensor of rank 0."""
        symbol = self.symbol(name, low, high, usual)
        self._record(Assign(symbol), [number])
        return symbol.size

    def named(
        self, name: str, value: Extent, low: int, high: int, either: Sequence[Extent] = ()
    ) -> Extent:
        """A symbol for a formula, which nothing need then see through."""
        if is_fixed(value):
            return value
        if (key := ("named", value)) not in self.known:
            usual = typical(value)
            if usual < 1 < high and self.dimensions.has_data(value):  # two guesses have cancelled
                usual = USUAL_SIZE
            symbol = self.symbol(name, low, min(high, LONGEST), usual, value)
            self.assign(symbol, value)
            self.known[key] = symbol.size
            if either:
                self._either[symbol] = self._choice_key(name), either
        return self.known[key]

    def _choice_key(self, name: str) -> Hashable:
        return self._name, name

    def chosen(self, name: str) -> int | None:
        """Which of its two formulas an earlier attempt has found that size to be."""
        choice = self.dimensions.choices.get(self._choice_key(name))
        return self.outer.chosen(name) if choice is None and self.outer else choice

    def learn_from(self, difference: Extent) -> None:
        """It must be 0. Raises `Learned` if that settles which formula some symbols are."""

        def choices(rest: Extent, depth: int) -> dict[Hashable, int] | None:
            if rest == 0:
                return {}
            open_ones = sorted(symbols_in([rest]) & self._either.keys(), key=str)
            for symbol in open_ones if len(open_ones) <= depth else ():
                key, formulas = self._either[symbol]
                for number, formula in enumerate(formulas):
                    is_size = all(x.low >= 0 for x in symbols_in([formula]))
                    further = choices(value_of(rest, {symbol: formula}), depth - 1)
                    if is_size and further is not None and largest(formula) > 0:
                        return {key: number} | further
            return None

        found = choices(difference, _MOST_CHOICES) or {}
        if found.keys() - self.dimensions.choices.keys():
            self.dimensions.choices |= found
            raise Learned
