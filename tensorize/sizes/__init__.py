"""Extents that are known only when a model runs. Nothing here needs a compiler, but `tir`."""

from tensorize.sizes.size import (
    LARGEST,
    Extent,
    NotFixedError,
    Size,
    Symbol,
    is_fixed,
    largest,
    proven,
    symbols_in,
    typical,
    value_of,
)

__all__ = [
    "LARGEST",
    "Extent",
    "NotFixedError",
    "Size",
    "Symbol",
    "is_fixed",
    "largest",
    "proven",
    "symbols_in",
    "typical",
    "value_of",
]
