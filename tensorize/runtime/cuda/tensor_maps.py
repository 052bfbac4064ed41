"""Encode the tensor maps that a kernel's facts describe. Bundles carry this file."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from tensorize.runtime.gpu.context import Facts
from tensorize.runtime.gpu.streams import Library
from tensorize.support.errors import MissingToolError

BYTES, ALIGNMENT = 128, 128
_head = (c_void_p, c_int, c_uint, c_void_p, POINTER(c_uint64), POINTER(c_uint64))
_tail = (POINTER(c_uint), c_int, c_int, c_int, c_int)
# Drivers before CUDA 12 lack these, and can still run all other kernels.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuTensorMapEncodeTiled": (*_head, POINTER(c_uint), *_tail),
    "cuTensorMapEncodeIm2col": (*_head, POINTER(c_int), POINTER(c_int), c_uint, c_uint, *_tail),
}
CONSTANTS = {
    "CU_TENSOR_MAP_DATA_TYPE_UINT8": 0,
    "CU_TENSOR_MAP_DATA_TYPE_UINT16": 1,
    "CU_TENSOR_MAP_DATA_TYPE_FLOAT32": 7,
    "CU_TENSOR_MAP_DATA_TYPE_TFLOAT32": 11,
    "CU_TENSOR_MAP_INTERLEAVE_NONE": 0,
    "CU_TENSOR_MAP_SWIZZLE_NONE": 0,
    "CU_TENSOR_MAP_SWIZZLE_32B": 1,
    "CU_TENSOR_MAP_SWIZZLE_64B": 2,
    "CU_TENSOR_MAP_SWIZZLE_128B": 3,
    "CU_TENSOR_MAP_L2_PROMOTION_L2_128B": 2,
    "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE": 0,
}


def type_of(fields: Facts) -> int:
    name = fields["dtype"].replace("tf32", "tfloat32").upper()
    return CONSTANTS[f"CU_TENSOR_MAP_DATA_TYPE_{name}"]


def swizzle_of(fields: Facts) -> int:
    name = f"{fields['swizzle']}B" if fields["swizzle"] else "NONE"
    return CONSTANTS[f"CU_TENSOR_MAP_SWIZZLE_{name}"]


def encode(driver: Library, fields: Facts, addresses: Sequence[int]) -> ctypes.Array[Any]:
    """The map of the tensor at its argument's address, as the bytes of a kernel's parameter."""

    def array(kind: Any, key: str) -> Any:
        return (kind * len(fields[key]))(*fields[key])

    box: list[Any]
    if "box" in fields:
        function, box = "cuTensorMapEncodeTiled", [array(c_uint, "box")]
    else:
        function, box = "cuTensorMapEncodeIm2col", [array(c_int, x) for x in ("lower", "upper")]
        box += [fields["channels"], fields["pixels"]]
    if not hasattr(driver.library, function):
        raise MissingToolError(
            f"The NVIDIA driver lacks {function}, which kernels that use TMA need. Upgrade it, or "
            "compile with --instruction mma."
        )
    getattr(driver.library, function).argtypes = PROTOTYPES[function]
    room = ctypes.create_string_buffer(BYTES + ALIGNMENT)
    result = (ctypes.c_char * BYTES).from_buffer(room, -ctypes.addressof(room) % ALIGNMENT)
    driver.call(
        function,
        ctypes.addressof(result),
        type_of(fields),
        len(fields["extents"]),
        addresses[fields["argument"]] + fields["offset"],
        array(c_uint64, "extents"),
        array(c_uint64, "strides"),
        *box,
        array(c_uint, "steps"),
        CONSTANTS["CU_TENSOR_MAP_INTERLEAVE_NONE"],
        swizzle_of(fields),
        CONSTANTS["CU_TENSOR_MAP_L2_PROMOTION_L2_128B"],
        CONSTANTS["CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE"],
    )
    # Bit 85, which some drivers set wrongly for small tensors, is left alone. NVIDIA's notes for
    # driver 595.71.05 confine the fault and its cure to Blackwell, and these kernels need Hopper.
    return result
