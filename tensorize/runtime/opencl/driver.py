"""OpenCL, by ctypes. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from tensorize.runtime.gpu.context import DriverError, NoGpuError, absent

LIBRARY = "libOpenCL.so.1"

_out, _sizes, _status = POINTER(c_void_p), POINTER(c_size_t), POINTER(c_int)
_properties = POINTER(c_uint64)
_answer, _events = (c_uint, c_size_t, c_void_p, _sizes), (c_uint, _out, _out)
# By name: the result, then the parameters.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "clGetPlatformIDs": (c_int, c_uint, _out, POINTER(c_uint)),
    "clGetPlatformInfo": (c_int, c_void_p, *_answer),
    "clGetDeviceIDs": (c_int, c_void_p, c_uint64, c_uint, _out, POINTER(c_uint)),
    "clGetDeviceInfo": (c_int, c_void_p, *_answer),
    "clCreateContext": (c_void_p, _properties, c_uint, _out, c_void_p, c_void_p, _status),
    "clReleaseContext": (c_int, c_void_p),
    "clCreateCommandQueueWithProperties": (c_void_p, c_void_p, c_void_p, _properties, _status),
    "clReleaseCommandQueue": (c_int, c_void_p),
    "clFinish": (c_int, c_void_p),
    "clSVMAlloc": (c_void_p, c_void_p, c_uint64, c_size_t, c_uint),
    "clSVMFree": (None, c_void_p, c_void_p),
    "clEnqueueSVMMemcpy": (c_int, c_void_p, c_uint, c_void_p, c_void_p, c_size_t, *_events),
    "clEnqueueSVMMemFill": (c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_size_t, *_events),
    "clCreateProgramWithSource": (c_void_p, c_void_p, c_uint, POINTER(c_char_p), _sizes, _status),
    "clCreateProgramWithBinary": (
        *(c_void_p, c_void_p, c_uint, _out, _sizes, POINTER(c_char_p), _status, _status),
    ),
    "clBuildProgram": (c_int, c_void_p, c_uint, _out, c_char_p, c_void_p, c_void_p),
    "clGetProgramBuildInfo": (c_int, c_void_p, c_void_p, *_answer),
    "clReleaseProgram": (c_int, c_void_p),
    "clCreateKernel": (c_void_p, c_void_p, c_char_p, _status),
    "clSetKernelArgSVMPointer": (c_int, c_void_p, c_uint, c_void_p),
    "clReleaseKernel": (c_int, c_void_p),
    "clEnqueueNDRangeKernel": (c_int, c_void_p, c_void_p, c_uint, *[_sizes] * 3, *_events),
    "clGetEventProfilingInfo": (c_int, c_void_p, *_answer),
    "clReleaseEvent": (c_int, c_void_p),
}
CONSTANTS = {
    "CL_PLATFORM_VENDOR": 0x0903,
    "CL_DEVICE_TYPE": 0x1000,
    "CL_DEVICE_VENDOR_ID": 0x1001,
    "CL_DEVICE_MAX_MEM_ALLOC_SIZE": 0x1010,
    "CL_DEVICE_NAME": 0x102B,
    "CL_DRIVER_VERSION": 0x102D,
    "CL_DEVICE_EXTENSIONS": 0x1030,
    "CL_DEVICE_SVM_CAPABILITIES": 0x1053,
    "CL_DEVICE_ID_INTEL": 0x4251,
    "CL_DEVICE_TYPE_GPU": 4,
    "CL_DEVICE_TYPE_ALL": 0xFFFFFFFF,
    "CL_DEVICE_SVM_COARSE_GRAIN_BUFFER": 1,
    "CL_QUEUE_PROPERTIES": 0x1093,
    "CL_QUEUE_PROFILING_ENABLE": 2,
    "CL_MEM_READ_WRITE": 1,
    "CL_PROGRAM_BUILD_LOG": 0x1183,
    "CL_PROFILING_COMMAND_START": 0x1282,
    "CL_PROFILING_COMMAND_END": 0x1283,
}
# OpenCL has no function that names a status.
STATUSES = {
    "CL_DEVICE_NOT_FOUND": -1,
    "CL_DEVICE_NOT_AVAILABLE": -2,
    "CL_COMPILER_NOT_AVAILABLE": -3,
    "CL_MEM_OBJECT_ALLOCATION_FAILURE": -4,
    "CL_OUT_OF_RESOURCES": -5,
    "CL_OUT_OF_HOST_MEMORY": -6,
    "CL_BUILD_PROGRAM_FAILURE": -11,
    "CL_INVALID_VALUE": -30,
    "CL_INVALID_BINARY": -42,
    "CL_INVALID_BUILD_OPTIONS": -43,
    "CL_INVALID_KERNEL_NAME": -46,
    "CL_INVALID_ARG_INDEX": -49,
    "CL_INVALID_KERNEL_ARGS": -52,
    "CL_INVALID_WORK_GROUP_SIZE": -54,
    "CL_INVALID_OPERATION": -59,
    "CL_PLATFORM_NOT_FOUND_KHR": -1001,
}


def error(function: str, status: int) -> DriverError:
    name = next((x for x, value in STATUSES.items() if value == status), f"error {status}")
    is_out_of_memory = name in ("CL_MEM_OBJECT_ALLOCATION_FAILURE", "CL_OUT_OF_HOST_MEMORY")
    return DriverError("OpenCL", "clinfo", function, name, is_out_of_memory)


class Driver:
    """The loader, which finds every vendor's driver. Raises NoGpuError if there is none."""

    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL(LIBRARY)
            for name, (result, *parameters) in PROTOTYPES.items():
                function = getattr(self.library, name)
                function.restype, function.argtypes = result, parameters
        except OSError:
            raise no_gpu(f"no OpenCL loader was found ({LIBRARY})") from None
        except AttributeError:
            raise no_gpu(f"the OpenCL loader is too old: it lacks {name}") from None

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise error(function, status)

    def create(self, function: str, *arguments: Any) -> int:
        """Call a function whose last parameter receives its status."""
        status = c_int()
        handle = getattr(self.library, function)(*arguments, byref(status))
        if status.value:
            raise error(function, status.value)
        return handle

    def text(self, function: str, *subject: Any, question: str) -> str:
        answer = self._ask(function, *subject, CONSTANTS[question])
        return answer.rstrip(b"\0").decode(errors="replace").strip()

    def number(self, function: str, *subject: Any, question: str) -> int:
        return int.from_bytes(self._ask(function, *subject, CONSTANTS[question]), sys.byteorder)

    def _ask(self, function: str, *question: Any) -> bytes:
        size = c_size_t()
        self.call(function, *question, 0, None, byref(size))
        answer = ctypes.create_string_buffer(size.value)
        self.call(function, *question, size, answer, None)
        return answer.raw

    def platforms(self) -> list[int]:
        return self._listed("clGetPlatformIDs", none="CL_PLATFORM_NOT_FOUND_KHR")

    def devices(self, platform: int) -> list[int]:
        every = CONSTANTS["CL_DEVICE_TYPE_ALL"]
        return self._listed("clGetDeviceIDs", platform, every, none="CL_DEVICE_NOT_FOUND")

    def _listed(self, function: str, *among: Any, none: str) -> list[int]:
        count = c_uint()
        try:
            self.call(function, *among, 0, None, byref(count))
        except DriverError as failure:
            if failure.name != none:
                raise
            return []
        handles = (c_void_p * count.value)()
        if handles:
            self.call(function, *among, count, handles, None)
        return list(handles)


def no_gpu(cause: str) -> NoGpuError:
    return absent(cause, "an Intel GPU and its OpenCL driver (intel-opencl-icd)")
