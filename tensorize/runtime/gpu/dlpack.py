"""Read a DLPack tensor that lies on a GPU."""

from __future__ import annotations

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from tensorize.runtime.gpu.streams import StreamContext
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError

SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
NAMED_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
NAMED_TYPES |= {11: "float8_e4m3fnuz", 13: "float8_e5m2fnuz"}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


# A prototype of our own, since those of ctypes.pythonapi are shared by the whole process.
_open_capsule = ctypes.PYFUNCTYPE(POINTER(DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceTensor(NamedTuple):
    address: int
    # Left unconsumed: it keeps the tensor alive, and releases it when it goes.
    capsule: Any


def borrow(value: Any, spec: TensorSpec, context: StreamContext) -> DeviceTensor | np.ndarray:
    """Its producer makes our stream wait until it is written. Pinned memory gives its bytes."""
    (kind, number), gpu = map(int, value.__dlpack_device__()), context.memories
    if kind not in (gpu.pinned, gpu.managed) and (kind, number) != (gpu.own, gpu.ordinal):
        where = f"GPU {number}" if kind == gpu.own else f"a device of DLPack type {kind}"
        raise TensorizeError(
            f"The input '{spec.name}' is on {where}, and the model runs on GPU {gpu.ordinal}. "
            f"Move it there, or choose the GPU with {gpu.variable}."
        )
    try:
        capsule = value.__dlpack__(stream=None if kind == gpu.pinned else context.stream)
        tensor = _open_capsule(capsule, b"dltensor").contents
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TensorizeError(
            f"The input '{spec.name}' cannot be read by DLPack ({error}). Pass a plain tensor, "
            "such as one from .detach(), or a NumPy array."
        ) from None
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    dtype = NAMED_TYPES.get(tensor.code) or f"{SIZED_TYPES.get(tensor.code, 'type')}{tensor.bits}"
    if (dtype, shape, tensor.lanes) != (spec.dtype, spec.shape, 1):
        raise TensorizeError(
            f"The input '{spec.name}' is {dtype}{list(shape)}, and the model takes "
            f"{spec.dtype}{list(spec.shape)}. Convert it, or compile again with --shape."
        )
    if tensor.strides and 0 not in shape:
        for axis, extent in enumerate(shape):
            if extent > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise TensorizeError(
                    f"The input '{spec.name}' is on the GPU and is not contiguous. "
                    "Pass a contiguous copy, as .contiguous() makes."
                )
    address = (tensor.data or 0) + tensor.byte_offset
    if kind == gpu.pinned:
        return np.frombuffer(ctypes.string_at(address, spec.nbytes), np.uint8)
    return DeviceTensor(address, capsule)
