"""A lower bound on the sum of |weight * data| over a window, from two norms of the data alone.

For any level t, each |w| is at least t less its shortfall below t. So by Cauchy and Schwarz

    sum |w| |x|  >=  t * |x|_1  -  |shortfalls|_2 * |x|_2

Winograd's error is about the rounding of |w|_2 times the 2-norm of a whole tile's data. A tile
whose windows all have a bound near enough to that is as good as summed directly.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# The levels t, as shares of a filter's root mean square.
LEVELS = 2.0 ** -np.arange(6)
# A tile's norm may be so many times each window's bound: the number of terms, within these. That
# is the multiple of the rounding error that a plain sum of them may reach.
LEAST_MULTIPLE, MOST_MULTIPLE = 256, 2048
# And so many times each window's own norm, which keeps the usual error far lower.
MOST_CONTRAST = 8
# Rectified activations have a contrast of 2 or 3, and a 1-norm as if this share were not zero.
USUAL_CONTRAST, USUAL_DENSITY = 3, 1 / 8


@dataclass(frozen=True, eq=False)
class Floor:
    """Holds for every filter, each taken with a 2-norm of 1."""

    # The data is multiplied by these, and the weights divided, so that all channels count alike.
    scales: np.ndarray
    # For each level: the factors of the data's two norms, times the multiple.
    gains: np.ndarray
    losses: np.ndarray
    terms: int

    @staticmethod
    def of(weights: np.ndarray) -> Floor:
        """From [tap, channel, filter]."""
        sizes = _unit_filters(np.abs(weights, dtype="float32"))
        scales = np.sqrt(np.einsum("tcf,tcf->c", sizes, sizes))
        sizes = _unit_filters(sizes[:, scales > 0] / scales[scales > 0, None])
        sizes = sizes.reshape(-1, sizes.shape[-1])
        levels = (LEVELS / np.sqrt(len(sizes))).astype("float32")
        shortfalls = (np.maximum(level - sizes, 0) for level in levels)
        losses = np.sqrt([np.einsum("kf,kf->f", x, x).max() for x in shortfalls])
        multiple = np.clip(len(sizes), LEAST_MULTIPLE, MOST_MULTIPLE)
        return Floor(scales / scales.max(), multiple * levels, multiple * losses, len(sizes))

    @property
    def is_usually_met(self) -> bool:
        """It is not where many weights are nearly 0, as in a pruned layer."""
        first_norm = np.sqrt(max(USUAL_DENSITY * self.terms, min(self.terms / 2, 32)))
        return bool((self.gains * first_norm - self.losses).max() >= USUAL_CONTRAST)


def _unit_filters(sizes: np.ndarray) -> np.ndarray:
    """Without the filters of zeros, whose results are exact."""
    largest = sizes.max((0, 1))
    sizes = sizes[..., largest > 0] / largest[largest > 0]
    return np.asarray(sizes / np.sqrt(np.einsum("tcf,tcf->f", sizes, sizes)))
