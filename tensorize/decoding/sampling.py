"""Choose the next token from its logits."""

import math
import numbers
from typing import Any

import numpy as np

from tensorize.support.errors import TensorizeError

# So many of the likeliest are sorted first, in the hope that they fill `top_p`.
_FIRST_LOOK = 256


def check_count(flag: str, value: Any, least: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and value >= least):
        raise TensorizeError(f"{flag} is {value!r}. Give a whole number from {least} up.")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


class Sampler:
    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        """It is greedy at temperature 0: the default, unless `top_k` or `top_p` is given."""
        check_count("--top-k", top_k, 0)
        check_count("--seed", seed, 0)
        if top_p is not None and not (_is_number(top_p) and 0 < top_p <= 1):
            raise TensorizeError(f"--top-p is {top_p!r}. Give a number above 0, and at most 1.")
        if temperature is None:
            temperature = 1 if top_k or top_p else 0
        if not (_is_number(temperature) and 0 <= temperature < math.inf):
            raise TensorizeError(f"--temperature is {temperature!r}. Give a number from 0 up.")
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, top_p or 1
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not math.isfinite(logits[best]):
            raise TensorizeError(
                f"The model gives {logits[best]} for a logit, so no token can be chosen. If "
                "--precision is set, remove it; otherwise export the model again."
            )
        if self._random is None:
            return best
        tokens = _likeliest(logits, self._top_k) if self._top_k else np.arange(logits.size)
        with np.errstate(over="ignore"):
            shares = np.exp((logits[tokens].astype("float64") - logits[best]) / self._temperature)
        if self._top_p < 1:
            kept = self._nucleus(shares)
            tokens, shares = tokens[kept], shares[kept]
        return int(self._random.choice(tokens, p=shares / shares.sum()))

    def _nucleus(self, shares: np.ndarray) -> np.ndarray:
        """The fewest that have `top_p` of the whole between them."""
        wanted, order = self._top_p * shares.sum(), _likeliest(shares, _FIRST_LOOK)
        if shares[order].sum() < wanted:
            order = _likeliest(shares, shares.size)
        return order[: np.searchsorted(np.cumsum(shares[order]), wanted) + 1]


def _likeliest(values: np.ndarray, count: int) -> np.ndarray:
    """Their positions, the largest first. Of equals, the earlier comes first."""
    count = min(count, values.size)
    some = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return some[np.argsort(-values[some], kind="stable")[:count]]
