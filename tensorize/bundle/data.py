"""Seeded tensors that repeat, so that they take little room in a bundle, in any layout."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tensorize.frontend.quantised import Quantised

# Primes, so that no tile or row is a whole number of periods; short, to fit ZIP's window.
PERIODS = (2039, 2029, 2027, 2017, 2011, 2003)
# Every product of these counts, and their sums are exact.
SMALL_INTEGERS = np.array([-3, -2, -1, 1, 2, 3])


def repeating(pool: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`count` elements, drawn from the pool."""
    drawn = np.random.default_rng(seed).integers(0, pool.size, PERIODS[seed % len(PERIODS)])
    return np.resize(pool.reshape(-1)[drawn], count)


def stand_in(constant: Any, seed: int) -> Any:
    """A small constant itself, and for a large one, values drawn from its own."""
    if isinstance(constant, Quantised):
        parts = {"codes": constant.codes, **constant.tables}
        return replace(constant, **{name: stand_in(x, seed) for name, x in parts.items()})
    if constant.size <= 2 * PERIODS[0]:
        return constant
    return repeating(constant, constant.size, seed).reshape(constant.shape)
