"""Extents that are known only when a model runs. Only `tir` and `to_tir` need a compiler."""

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
