"""A condition that a model puts on its sizes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorize.sizes.size import Extent, Symbol, symbols_in, value_of

NEAR = 256


class Requirement(NamedTuple):
    """`less <= more`."""

    less: Extent
    more: Extent
    # The node or the flag that asks for it.
    source: str
    # What it needs, in words, where the formulas would not tell.
    wording: str = ""

    @property
    def symbols(self) -> set[Symbol]:
        return symbols_in([self.less, self.more])

    def holds(self, values: Mapping[Symbol, int]) -> bool:
        return value_of(self.less, values) <= value_of(self.more, values)

    def __str__(self) -> str:
        if self.wording:
            return f"{self.source} needs {self.wording}"
        if isinstance(self.less, int):
            return f"{self.source} needs {self.more} to be {self.less} or more"
        return f"{self.source} needs {self.less} to be {self.more} or less"


def nearest_fit(
    sizes: Mapping[Symbol, int], requirements: Sequence[Requirement]
) -> dict[Symbol, int] | None:
    """The next sizes that fit, such as a U-Net's multiples of 16, if some are near."""
    fitting = dict(sizes)

    def misses(symbol: Symbol, size: int) -> bool:
        return not all(
            x.holds(fitting | {symbol: size}) for x in requirements if symbol in x.symbols
        )

    for symbol, size in reversed([*sizes.items()]):
        larger = range(size, min(size + NEAR, symbol.high) + 1)
        fitting[symbol] = next((n for n in larger if not misses(symbol, n)), size)
    return fitting if all(x.holds(fitting) for x in requirements) else None
