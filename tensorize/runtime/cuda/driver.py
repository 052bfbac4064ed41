"""The CUDA driver API, by ctypes. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from tensorize.runtime.gpu.context import DriverError, NoGpuError, absent, does_not_start
from tensorize.runtime.gpu.streams import Functions, Library

LIBRARY = "libcuda.so.1"
# The first driver for each major release of CUDA. Cubins run on any driver of their own or later.
FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}
# The second is the toolkit's library for linking against, which containers may have on their path.
ABSENCES = ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY")
START_FIXES = {
    "CUDA_ERROR_SYSTEM_NOT_READY": "Start nvidia-fabricmanager, in the driver's own version.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (
        "Its library and its kernel module differ: restart the machine after an upgrade, and "
        "take any other libcuda off LD_LIBRARY_PATH."
    ),
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": "Take CUDA's compat folder off the library path.",
    "CUDA_ERROR_NOT_INITIALIZED": "If this process was forked after CUDA began, spawn it instead.",
}

FUNCTIONS = Functions(
    allocate="cuMemAlloc_v2",
    free="cuMemFree_v2",
    upload="cuMemcpyHtoDAsync_v2",
    download="cuMemcpyDtoHAsync_v2",
    copy="cuMemcpyDtoDAsync_v2",
    fill="cuMemsetD8Async",
    synchronize="cuStreamSynchronize",
    find_kernel="cuModuleGetFunction",
    launch="cuLaunchKernel",
    begin_capture="cuStreamBeginCapture_v2",
    end_capture="cuStreamEndCapture",
    instantiate="cuGraphInstantiateWithFlags",
    replay="cuGraphLaunch",
    destroy_graph="cuGraphDestroy",
    destroy_instance="cuGraphExecDestroy",
    create_event="cuEventCreate",
    record_event="cuEventRecord",
    await_event="cuEventSynchronize",
    elapsed="cuEventElapsedTime",
    destroy_event="cuEventDestroy_v2",
)
_out = POINTER(c_void_p)
# By exported name. All return a CUresult; a device address is 64 bits wide.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_out, c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (_out,),
    "cuModuleLoadData": (_out, c_void_p),
    "cuModuleUnload": (c_void_p,),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuStreamCreate": (_out, c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuEventRecordWithFlags": (c_void_p, c_void_p, c_uint),
    **FUNCTIONS.prototypes(c_uint64),
}
CONSTANTS = {
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": 16,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76,
    "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 97,
    "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 8,
    "CUDA_ERROR_STUB_LIBRARY": 34,
    "CU_EVENT_RECORD_EXTERNAL": 1,
    "CU_STREAM_NON_BLOCKING": 1,
    "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL": 1,
}


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    name: str
    # 80 for sm_80.
    capability: int
    # The most that one block may have.
    shared_bytes: int


class Driver(Library):
    """Raises NoGpuError if there is no driver or no GPU, and MissingToolError if it fails."""

    def __init__(self) -> None:
        try:
            self.library = ctypes.CDLL(LIBRARY)
            for name, parameters in PROTOTYPES.items():
                getattr(self.library, name).argtypes = parameters
        except OSError:
            raise _no_gpu(f"no NVIDIA driver was found ({LIBRARY})") from None
        except AttributeError:
            cause = f"it is too old: it lacks {name}"
            raise does_not_start("The NVIDIA driver", cause, "Upgrade it.") from None
        try:
            self.call("cuInit", 0)
            self.gpus = list(map(self._describe, range(self.get(c_int, "cuDeviceGetCount"))))
            self.version = _release(self.get(c_int, "cuDriverGetVersion"))
        except DriverError as error:
            if error.name in ABSENCES:
                raise _no_gpu(f"the NVIDIA driver sees none ({error.name})") from None
            fix = START_FIXES.get(error.name, "Check the GPU with `nvidia-smi`.")
            raise does_not_start("The NVIDIA driver", error.cause, fix) from None
        if not self.gpus:
            raise _no_gpu("the NVIDIA driver sees none")

    def error(self, function: str, status: int) -> DriverError:
        text = c_char_p()
        self.library.cuGetErrorName(status, byref(text))
        name = text.value.decode() if text.value else f"error {status}"
        if status == CONSTANTS["CUDA_ERROR_STUB_LIBRARY"]:  # it cannot even name its error
            name = "CUDA_ERROR_STUB_LIBRARY"
        return DriverError("CUDA", "nvidia-smi", function, name, name == "CUDA_ERROR_OUT_OF_MEMORY")

    def _describe(self, ordinal: int) -> Gpu:
        device, name = self.get(c_int, "cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), device)
        major, minor, shared_bytes = (
            self.get(c_int, "cuDeviceGetAttribute", CONSTANTS[attribute], device)
            for attribute in (
                "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
                "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
                "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
            )
        )
        return Gpu(ordinal, name.value.decode(errors="replace"), 10 * major + minor, shared_bytes)


def installed_release() -> tuple[int, int] | None:
    """The newest CUDA that this machine's driver is for. It starts nothing, so one may fork."""
    version = c_int()
    try:
        failed = ctypes.CDLL(LIBRARY).cuDriverGetVersion(byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed or not version.value else _release(version.value)


def driver_for(major: int) -> str:
    first = FIRST_DRIVERS.get(major)
    return f"driver {first} or newer" if first else f"a driver for CUDA {major}"


def _release(version: int) -> tuple[int, int]:
    return version // 1000, version % 1000 // 10


def _no_gpu(cause: str) -> NoGpuError:
    return absent(cause, "an NVIDIA GPU and a current driver")
