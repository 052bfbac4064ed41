"""The tiles of SME's ZA array, which overlap: `za3.s` is `za3.d` and `za7.d`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tensorize.support.errors import TensorizeError

SUFFIXES = {1: "b", 2: "h", 4: "s", 8: "d"}


@dataclass(frozen=True)
class Tile:
    """There are as many tiles of a type as its element has bytes."""

    element_bytes: int
    number: int

    @property
    def mask(self) -> int:
        """A bit for each 64-bit tile that it covers, as the `zero` instruction counts them."""
        return sum(1 << wide for wide in range(self.number, 8, self.element_bytes))

    def slice(self, direction: str) -> str:
        """The row (`h`) or the column (`v`) whose number is in w12."""
        return f"za{self.number}{direction}.{SUFFIXES[self.element_bytes]}[w12, 0]"

    def __str__(self) -> str:
        return f"za{self.number}.{SUFFIXES[self.element_bytes]}"


class TooManyTilesError(TensorizeError):
    """ZA is never spilled."""


class Allocator:
    def __init__(self) -> None:
        self._purposes: dict[Tile, str] = {}

    @property
    def mask(self) -> int:
        return sum(tile.mask for tile in self._purposes)

    def take(self, element_bytes: int, count: int, purpose: str) -> list[Tile]:
        every = (Tile(element_bytes, number) for number in range(element_bytes))
        free = [tile for tile in every if not tile.mask & self.mask]
        if len(free) < count:
            facts = [
                f"{_named(tile for tile, x in self._purposes.items() if x == use)} for {use}"
                for use in dict.fromkeys(self._purposes.values())
            ]
            raise TooManyTilesError(
                f"ZA has no room for {purpose}, in {count} of its {8 * element_bytes}-bit tiles: "
                f"the kernel has {'; '.join([*facts, f'{_named(free)} free'])}. "
                "Choose a smaller arrangement of tiles, or transpose ahead of the main loop."
            )
        self._purposes |= dict.fromkeys(free[:count], purpose)
        return free[:count]

    def release(self, tiles: Iterable[Tile]) -> None:
        for tile in tiles:
            del self._purposes[tile]


def _named(tiles: Iterable[Tile]) -> str:
    return ", ".join(map(str, tiles)) or "none"
