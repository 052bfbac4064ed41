"""Tensor maps, which a kernel takes by value in place of a pointer."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

# In the order of CUtensorMapDataType.
DTYPES = (
    *("uint8", "uint16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "bfloat16", "float32_ftz", "tf32", "tf32_ftz"),
)
SWIZZLES = (0, 32, 64, 128)
# `ptx::TensorMap`, in tensor_map.h.
LAYOUT = struct.Struct("<Q5Q4Q3i3i5H5B5BI")
SEAL = 0x70616D74


def tensor_map(described: Mapping[str, Any]) -> bytes:
    """The record for the arguments of `cuTensorMapEncodeTiled` or `cuTensorMapEncodeIm2col`.

    It checks nothing: what the driver would refuse is a fault when the kernel starts.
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
