"""A quantised tensor, as it goes from a model's file to the kernel that reads it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorize.sizes.tensors import FLOAT4, name_narrow_types

# One scale serves at least this many codes, or else they are no smaller than the floats.
SMALLEST_GROUP = 8


def _permuted(array: np.ndarray, order: Sequence[int]) -> np.ndarray:
    return array.transpose(order) if array.ndim else array


@dataclass(frozen=True, eq=False)
class Quantised:
    """`(codes - zeros) * scales + offsets`, worked out in float32 and then rounded to `dtype`.

    Its parts are arrays, or for the importer also run-time tensors. Of arrays it is a constant,
    which stands wherever its floats could and makes them only for `np.asarray`.
    """

    # A constant's take a byte each: int8, uint8 or a narrow float. Kernels pack them closer.
    codes: Any
    # Each of these tables is a scalar, or has the codes' rank. An extent of 1 is broadcast.
    scales: Any
    zeros: Any | None
    # For each dimension, how many neighbouring codes share an element of the tables.
    group: tuple[int, ...]
    dtype: np.dtype
    offsets: Any | None = None
    # The narrowest type that the file allows for what this is multiplied by, if it allows any.
    allows: str | None = None

    @property
    def tables(self) -> dict[str, Any]:
        """Those that it has, in the order in which they act."""
        every = {"zeros": self.zeros, "scales": self.scales, "offsets": self.offsets}
        return {name: table for name, table in every.items() if table is not None}

    @property
    def is_constant(self) -> bool:
        return all(isinstance(x, np.ndarray) for x in (self.codes, *self.tables.values()))

    def transpose(self, order: Sequence[int], permute: Callable = _permuted) -> Quantised:
        parts = {"codes": self.codes, **self.tables}
        turned = {name: permute(part, order) for name, part in parts.items()}
        return replace(self, group=tuple(self.group[d] for d in order), **turned)

    # The rest is for constants.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """As kernels store it. A zero point that all groups share is part of their code."""
        tables = self.tables if self.shared_zero is None else replace(self, zeros=None).tables
        return self.size * self.bits // 8 + sum(x.nbytes for x in tables.values())

    @property
    def is_compact(self) -> bool:
        return all(x.size * SMALLEST_GROUP <= self.size for x in self.tables.values())

    @cached_property
    def bits(self) -> int:
        """4 for float4, or if all codes are values of int4 or uint4, whatever their type."""
        if self.codes.dtype not in (np.int8, np.uint8):
            return 4 if self.codes.dtype.name == FLOAT4 else 8
        low, high = (-8, 7) if self.codes.dtype == np.int8 else (0, 15)
        return 4 if low <= self.codes.min() and self.codes.max() <= high else 8

    @cached_property
    def shared_zero(self) -> float | None:
        """The zero point, if all groups have the same."""
        if self.zeros is None or (self.zeros != self.zeros.flat[0]).any():
            return None
        return self.zeros.flat[0].item()

    @property
    def form(self) -> str:
        """All that a kernel's code may depend on."""
        parts = [(name, x.shape, x.dtype) for name, x in self.tables.items()]
        kinds = self.dtype, self.codes.dtype, self.bits
        return repr((self.shape, self.group, kinds, parts, self.shared_zero))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.codes.astype("float32", order="C")
        operations = {"zeros": np.subtract, "scales": np.multiply, "offsets": np.add}
        with np.errstate(all="ignore"):
            for name, table in self.tables.items():
                operations[name](values, self._spread(table.astype("float32")), out=values)
            return values.astype(self.dtype, copy=False)

    def _spread(self, table: np.ndarray) -> np.ndarray:
        for d, extent in enumerate(table.shape):
            if 1 < extent < self.shape[d]:
                table = table.take(np.arange(self.shape[d]) // self.group[d], d)
        return table


Constant = np.ndarray | Quantised


def narrowest(scales: np.ndarray) -> np.ndarray:
    """In 16 bits where that changes none, as with those of a model that was trained in bfloat16."""
    name_narrow_types()
    with np.errstate(all="ignore"):
        narrow = (scales.astype(x) for x in ("bfloat16", "float16") if scales.dtype == "float32")
        return next((x for x in narrow if np.array_equal(x.astype("float32"), scales)), scales)


def common_group(arrays: Iterable[np.ndarray], dimension: int) -> int:
    """The longest group along a dimension within which no array changes; 0 if none ever does."""
    group = 0
    for array in (np.moveaxis(x, dimension, 0) for x in arrays):
        changes = (array[1:] != array[:-1]).any(axis=tuple(range(1, array.ndim)))
        group = math.gcd(group, *(np.flatnonzero(changes) + 1))
    return group
