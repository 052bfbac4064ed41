"""The name, shape and type of a tensor at a model's boundary."""

import math
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (gives NumPy the names "bfloat16", "float8_e4m3fn" and their kin)
import numpy as np

from tensorize.sizes import Extent


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[Extent, ...]
    dtype: str
    # For an input whose values index a table: the number of rows of the smallest such table.
    index_limit: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize
