"""The HIP runtime, by ctypes. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from typing import Any, NamedTuple

from tensorize.runtime.gpu.context import (
    DriverError,
    NoGpuError,
    absent,
    check_access,
    does_not_start,
)
from tensorize.runtime.gpu.streams import Functions, Library

LIBRARIES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so")
DEVICE_FILE = "/dev/kfd"

FUNCTIONS = Functions(
    allocate="hipMalloc",
    free="hipFree",
    upload="hipMemcpyHtoDAsync",
    download="hipMemcpyDtoHAsync",
    copy="hipMemcpyDtoDAsync",
    fill="hipMemsetD8Async",
    synchronize="hipStreamSynchronize",
    find_kernel="hipModuleGetFunction",
    launch="hipModuleLaunchKernel",
    begin_capture="hipStreamBeginCapture",
    end_capture="hipStreamEndCapture",
    instantiate="hipGraphInstantiateWithFlags",
    replay="hipGraphLaunch",
    destroy_graph="hipGraphDestroy",
    destroy_instance="hipGraphExecDestroy",
    create_event="hipEventCreateWithFlags",
    record_event="hipEventRecord",
    await_event="hipEventSynchronize",
    elapsed="hipEventElapsedTime",
    destroy_event="hipEventDestroy",
)
_out = POINTER(c_void_p)
# By exported name. All return a hipError_t.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "hipGetLastError": (),
    "hipRuntimeGetVersion": (POINTER(c_int),),
    "hipGetDeviceCount": (POINTER(c_int),),
    "hipGetDeviceProperties": (c_void_p, c_int),
    "hipGetDevice": (POINTER(c_int),),
    "hipSetDevice": (c_int,),
    "hipModuleLoadData": (_out, c_void_p),
    "hipModuleUnload": (c_void_p,),
    "hipStreamCreateWithFlags": (_out, c_uint),
    "hipStreamDestroy": (c_void_p,),
    **FUNCTIONS.prototypes(c_void_p),
}
CONSTANTS = {
    "hipStreamNonBlocking": 1,
    "hipStreamCaptureModeThreadLocal": 1,
    "hipErrorOutOfMemory": 2,
}
# Of hipDeviceProp_t as ROCm 5 has it. Later releases keep that layout behind the exported name
# hipGetDeviceProperties, and give their own another name.
PROPERTIES_BYTES, PROPERTY_OFFSETS = 792, {"name": 0, "gcnArchName": 396}


class Gpu(NamedTuple):
    ordinal: int
    name: str
    # As in gfx942.
    chip: str


class Driver(Library):
    """Raises NoGpuError if there is no runtime or no GPU, and MissingToolError if it fails."""

    def __init__(self) -> None:
        self.library = _open()
        try:
            for name, parameters in PROTOTYPES.items():
                getattr(self.library, name).argtypes = parameters
        except AttributeError:
            cause = f"it is too old: it lacks {name}"
            raise does_not_start("The HIP runtime", cause, "Upgrade ROCm.") from None
        self.library.hipGetErrorName.restype = c_char_p
        try:  # the first call starts the runtime
            self.gpus = list(map(self._describe, range(self.get(c_int, "hipGetDeviceCount"))))
            version = self.get(c_int, "hipRuntimeGetVersion")
        except DriverError as error:
            if error.name != "hipErrorNoDevice":
                fix = "Check the GPU with `rocminfo`."
                raise does_not_start("The HIP runtime", error.cause, fix) from None
            self.gpus = []
        if not self.gpus:
            check_access("The HIP runtime", DEVICE_FILE)
            raise _no_gpu("the HIP runtime sees none (hipErrorNoDevice)")
        self.version = f"{version // 10_000_000}.{version // 100_000 % 100}"

    def error(self, function: str, status: int) -> DriverError:
        name = self.library.hipGetErrorName(status).decode()
        # Otherwise the next library to ask, such as PyTorch, would take the error for its own.
        self.library.hipGetLastError()
        is_out_of_memory = status == CONSTANTS["hipErrorOutOfMemory"]
        return DriverError("HIP", "rocminfo", function, name, is_out_of_memory)

    def _describe(self, ordinal: int) -> Gpu:
        properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
        self.call("hipGetDeviceProperties", properties, ordinal)
        name, architecture = (
            properties.raw[offset:].partition(b"\0")[0].decode(errors="replace")
            for offset in PROPERTY_OFFSETS.values()
        )
        # Modes follow the chip, as in gfx942:sramecc+:xnack-, and our code runs in all of them.
        chip = architecture.partition(":")[0]
        return Gpu(ordinal, name or f"AMD {chip}", chip)


def _open() -> ctypes.CDLL:
    """One that is loaded already comes first, since two runtimes cannot share memory or streams."""
    folder = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")
    attempts = [(name, os.RTLD_NOLOAD) for name in LIBRARIES]
    attempts += [(os.path.join(x, name), 0) for name in LIBRARIES for x in ("", folder)]
    for path, mode in attempts:
        with suppress(OSError):
            return ctypes.CDLL(path, mode)
    raise _no_gpu(
        "the HIP runtime (libamdhip64) was not found, on the library path or in ROCM_PATH"
    )


def _no_gpu(cause: str) -> NoGpuError:
    return absent(cause, "an AMD GPU and ROCm")
