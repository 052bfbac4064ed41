"""DLPack's capsules, and its tensors in host memory as NumPy arrays."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from tensorize.sizes.tensors import name_narrow_types

# Plain memory, and what CUDA and HIP have pinned.
HOST_DEVICES = (1, 3, 11)
SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
NAMED_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
NAMED_TYPES |= {11: "float8_e4m3fnuz", 13: "float8_e5m2fnuz"}
_UNSIGNED = 1
# Where the tensor lies in each kind of capsule.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}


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

    @property
    def dtype(self) -> str:
        name = NAMED_TYPES.get(self.code) or f"{SIZED_TYPES.get(self.code, 'type')}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


# Prototypes of our own, since those of ctypes.pythonapi are shared by the whole process.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule: Any) -> DLTensor:
    name = _name_of(capsule)
    return DLTensor.from_address(_pointer_in(capsule, name) + _OFFSETS[name])


def is_on_a_device(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in HOST_DEVICES


def host_array(value: Any) -> np.ndarray:
    """The same memory."""
    array = np.from_dlpack(disguised := _AsBits(value))
    return array.view(disguised.dtype) if disguised.dtype else array


class _AsBits:
    """NumPy takes bfloat16 and 8-bit floats only as unsigned integers."""

    def __init__(self, value: Any) -> None:
        self._value, self.dtype = value, ""

    def __dlpack__(self, **options: Any) -> Any:
        tensor = tensor_in(capsule := self._value.__dlpack__(**options))
        if tensor.lanes == 1 and tensor.dtype.startswith(("bfloat", "float8")):
            name_narrow_types()
            self.dtype, tensor.code = tensor.dtype, _UNSIGNED
        return capsule
