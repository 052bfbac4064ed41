"""Where an instruction's operands live. Each kind is a type of its own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import ml_dtypes  # noqa: F401  (names the types that NumPy lacks)
import numpy as np

from tensorize.support.errors import TensorizeError

# The axes of the three operands that every instruction has, unless one names its own.
AXES = {"a": ("m", "k"), "b": ("n", "k"), "c": ("m", "n")}
# A move through the tile: an axis and a distance.
Step = tuple[str, int]


def steps_in(words: str) -> list[Step]:
    found = (re.fullmatch(r"(\D*)(\d+)", word) for word in words.split())
    return [(match[1], int(match[2])) for match in found if match]


def steps_to(axis: str, end: int, first: int = 1) -> list[str]:
    """`k4` and `k8` are the steps from 4 that reach 16."""
    return [f"{axis}{first << bit}" for bit in range((end // first).bit_length() - 1)]


@dataclass(frozen=True)
class Operand:
    dtype: str
    # The step that each of its indices makes. "m1 k32" has an element for each 32 k of each row.
    axes: str = field(default="", kw_only=True, repr=False)

    @property
    def staged_dtype(self) -> str:
        """The type in which a kernel hands the operand over."""
        return self.dtype

    @cached_property
    def staged_bytes(self) -> int:
        return np.dtype(self.staged_dtype).itemsize

    @property
    def word_bytes(self) -> int:
        """On a CPU, the consecutive k of one column that lie side by side fill this many bytes."""
        return max(4, self.staged_bytes)

    def check(self, instruction: str, extents: Mapping[str, int]) -> None:
        """Raise if the operand cannot have these extents, given by axis name."""


@dataclass(frozen=True)
class InVector(Operand):
    """A CPU vector register: one 32-bit lane for each n, with its k side by side in the lane."""

    widened_to: str | None = None

    @property
    def staged_dtype(self) -> str:
        return self.widened_to or self.dtype

    def check(self, instruction: str, extents: Mapping[str, int]) -> None:
        if extents.get("m", 1) != 1 or extents.get("k", 1) * self.staged_bytes != 4:
            raise TensorizeError(
                f"{instruction}: an operand in a vector has one row, and fills a 32-bit lane "
                f"with its k; {self.staged_dtype} with {dict(extents)} does not."
            )


@dataclass(frozen=True)
class InMemory(Operand):
    """A matrix that the instruction's own loads fetch, by address and row stride."""


def doubling(axis: str, first: int, end: int) -> list[Step]:
    """The steps that take a part of `first` elements across `end` of them."""
    return [(axis, first << bit) for bit in range((end // first).bit_length() - 1)]
