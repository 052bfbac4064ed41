"""The block of weights: constants that are equal are held once."""

import zlib
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tensorize.support.integers import round_up
from tensorize.support.memory import aligned_bytes

# So much of a constant's middle tells it from nearly all others.
_SAMPLE_BYTES = 4096


class WeightPool:
    def __init__(self, most_bytes: int) -> None:
        # Pages that are never written take no memory.
        self._bytes, self._end = aligned_bytes(most_bytes), 0
        self._starts: dict[tuple[int, int], list[int]] = defaultdict(list)

    def add(self, nbytes: int, fill: Callable[[np.ndarray], None]) -> int:
        """The offset of the bytes that `fill` writes over zeros."""
        fill(new := self._bytes[self._end : self._end + nbytes])
        alike = self._starts[nbytes, zlib.crc32(new[nbytes // 2 :][:_SAMPLE_BYTES].data)]
        for start in alike[-8:]:
            if np.array_equal(self._bytes[start : start + nbytes], new):
                new[:] = 0
                return start
        alike.append(self._end)
        self._end += round_up(nbytes)
        return alike[-1]

    @property
    def weights(self) -> np.ndarray:
        return self._bytes[: self._end]
