"""Tensor maps, which a kernel takes by value in place of a pointer."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorize.support.errors import TensorizeError

# In the order of CUtensorMapDataType.
DTYPES = (
    *("uint8", "uint16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "bfloat16", "float32_ftz", "tf32", "tf32_ftz"),
)
SWIZZLES = (0, 32, 64, 128)
# `ptx::TensorMap`, in tensor_map.h.
LAYOUT = struct.Struct("<Q5Q4Q3i3i5H5B5BI")
SEAL = 0x70616D74


@dataclass(frozen=True)
class TensorMap:
    """A tiled `CUtensorMap` of an array. `box` is in the array's order, and `swizzle` in bytes."""

    array: np.ndarray
    box: Sequence[int]
    swizzle: int = 0

    def encoded(self) -> bytes:
        array = self.array
        if not isinstance(array, np.ndarray) or np.shape(self.box) != (array.ndim,):
            raise TensorizeError(
                "A TensorMap takes a NumPy array, and a side for each of its axes."
            )
        if not array.flags.c_contiguous:
            raise TensorizeError(
                "A TensorMap's array must be contiguous, with its last axis fastest."
            )
        dtype = array.dtype.name if array.dtype.name in DTYPES else f"uint{8 * array.itemsize}"
        layout = {"extents": array.shape[::-1], "strides": array.strides[-2::-1]}
        box = [int(x) for x in self.box][::-1]
        return tensor_map(layout | {"dtype": dtype, "box": box, "swizzle": self.swizzle})


def tensor_map(described: Mapping[str, Any]) -> bytes:
    """The record for the arguments of `cuTensorMapEncodeTiled` or `cuTensorMapEncodeIm2col`.

    It checks nothing: what the driver would refuse is a fault when the kernel uses it.
    """
    is_im2col = "box" not in described
    box = (described["channels"], described["pixels"]) if is_im2col else described["box"]
    rank = len(described["extents"])
    return LAYOUT.pack(
        described.get("offset", 0),
        *_fields(described["extents"], 5, 64),
        *_fields(described["strides"], 4, 64),
        *(*described.get("lower", ()), 0, 0, 0)[:3],
        *(*described.get("upper", ()), 0, 0, 0)[:3],
        *_fields(box, 5, 16),
        *_fields(described.get("steps", [1] * rank), 5, 8),
        _number(described["dtype"], DTYPES),
        rank,
        _number(described.get("swizzle", 0), SWIZZLES),
        described.get("fill") == "nan",
        is_im2col,
        SEAL,
    )


def _fields(values: Sequence[int], count: int, bits: int) -> list[int]:
    """A value that does not fit becomes the largest that does, which is not valid either."""
    most = 2**bits - 1
    return [x if 0 <= x <= most else most for x in (*values, *[0] * count)[:count]]


def _number(value: object, known: Sequence[object]) -> int:
    return known.index(value) if value in known else len(known)
