"""What a node needs of its inputs' sizes. So a weight can decide a symbolic size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tensorize.frontend.dimensions import Dimensions
from tensorize.sizes import Extent, NotFixedError, is_fixed, symbols_in
from tensorize.sizes.size import Quotient


class Coinciding(NotFixedError):
    """Two formulas are equal for some sizes only, as are `2 * (height // 2)` and `height`."""

    def __init__(self, extents: Sequence[Extent], source: str) -> None:
        self.shorter, self.longer = sorted(extents, key=lambda x: (len(str(x)), str(x)))
        super().__init__(self.longer, source)


def _lone_quotient(extent: Extent) -> tuple[Quotient, int] | None:
    """The parts of `x // number + offset`."""
    for atom in () if is_fixed(extent) else extent.atoms:
        if isinstance(atom, Quotient) and is_fixed(atom.divisor, extent - atom.size):
            return atom, extent - atom.size
    return None


@dataclass(frozen=True)
class Needs:
    """What the dimensions' bounds cannot settle is checked on every run. Numbers that disagree,
    and wrong ranks, are left for the node's converter to refuse.
    """

    dimensions: Dimensions
    source: str

    def equal(self, first: Extent, *others: Extent) -> None:
        for other in (x for x in others if not is_fixed(first, x)):
            try:
                self.dimensions.require_equal(first, other, self.source)
            except NotFixedError:
                if symbols_in([first]) != symbols_in([other]):
                    raise
                self.at_most(first, other)
                self.at_most(other, first)
                raise Coinciding((first, other), self.source) from None

    def at_most(self, less: Extent, more: Extent) -> None:
        # As a bound on a dimension it holds in every later proof, and not only when a model runs.
        while is_fixed(less) and (parts := _lone_quotient(more)):
            quotient, offset = parts
            less, more = (less - offset) * quotient.divisor, quotient.dividend
        if not is_fixed(less, more):
            self.dimensions.require(less, more, self.source)

    def alike(self, first: Sequence[Extent], *others: Sequence[Extent]) -> None:
        """On the leading axes that they share."""
        for other in others:
            for pair in zip(first, other, strict=False):
                self.equal(*pair)

    def broadcast(self, *shapes: Sequence[Extent]) -> None:
        """A dimension that varies is broadcast against no other, even when it is 1."""
        for back in range(1, max(map(len, shapes)) + 1):
            self.equal(*[x[-back] for x in shapes if len(x) >= back and x[-back] != 1] or [1])

    def spread(self, whole: Sequence[Extent], *parts: Sequence[Extent]) -> None:
        """Each part is broadcast over the whole, which does not grow."""
        for part in parts:
            for extent, given in zip(reversed(whole), reversed(part), strict=False):
                self.equal(extent, *[given] * (given != 1))

    def single(self, *shapes: Sequence[Extent]) -> None:
        self.equal(1, *(extent for shape in shapes for extent in shape))
