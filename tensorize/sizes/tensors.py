"""The name, shape and type of a tensor at a model's boundary."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tensorize.sizes import Extent, Symbol, symbols_in
from tensorize.support.errors import MissingToolError

# The codes and the scales of block-scaled formats.
FLOAT4, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[Extent, ...]
    dtype: str
    # For an input whose values index a table: the number of rows of the smallest such table.
    index_limit: int | None = None

    def __post_init__(self) -> None:
        if self.dtype not in np.sctypeDict:
            name_narrow_types()

    @property
    def item_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def symbols_in_shapes(specs: Iterable[TensorSpec]) -> list[Symbol]:
    """The sizes that vary in their shapes, ordered by name."""
    return sorted(symbols_in(n for spec in specs for n in spec.shape), key=str)


def name_narrow_types() -> None:
    """Give NumPy "bfloat16" and its kin. That takes as long as all the rest of a cached compile."""
    try:
        import ml_dtypes  # noqa: F401
    except ImportError:
        raise MissingToolError(
            "This model has a type that NumPy lacks, such as bfloat16. Run `pip install ml_dtypes`."
        ) from None
