"""One NVIDIA GPU. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from tensorize.runtime.cuda.driver import CONSTANTS, FUNCTIONS, Driver, Gpu, driver_for
from tensorize.runtime.cuda.tensor_maps import encode
from tensorize.runtime.gpu.context import DriverError, Enqueue, Facts, Owned
from tensorize.runtime.gpu.streams import Memories, StreamContext
from tensorize.support.errors import MissingToolError, TensorizeError

# A Tegra chip runs only its own cubins, and no other chip runs those.
TEGRA = (87, 110)
REFUSALS = (
    "CUDA_ERROR_INVALID_PTX",
    "CUDA_ERROR_INVALID_SOURCE",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    "CUDA_ERROR_INVALID_IMAGE",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
    "CUDA_ERROR_JIT_COMPILATION_DISABLED",
)


def capability_of(facts: Facts) -> int:
    """80 for kernels that were built for sm_80."""
    return int(re.sub(r"\D", "", facts["chip"]))


def image_kinds(gpu: Gpu, facts: Facts) -> tuple[str, ...]:
    """Which of the kernels' `cubin` and `ptx` to try on the GPU. Raises if it runs neither."""
    built = capability_of(facts)
    shared = max((kernel["shared_bytes"] for kernel in facts["kernels"].values()), default=0)
    if gpu.capability < built:
        why = "is older"
    elif gpu.capability > built and facts["chip"].endswith("a"):
        why = "lacks instructions that only that chip has"
    elif shared > gpu.shared_bytes:
        why = f"has {gpu.shared_bytes} bytes of shared memory, where {shared} are needed"
    else:
        is_kin = gpu.capability // 10 == built // 10 and {gpu.capability, built}.isdisjoint(TEGRA)
        return ("cubin", "ptx") if is_kin or gpu.capability == built else ("ptx",)
    raise TensorizeError(
        f"These kernels were built for {facts['chip']}, and the {gpu.name} (sm_{gpu.capability}) "
        f"{why}. Build them with --target cuda:sm_{gpu.capability}, or run with --emulate."
    )


def choose_gpu(driver: Driver, facts: Facts) -> Gpu:
    """The first GPU that can run these kernels; if none can, the error is about the first."""
    for gpu in driver.gpus:
        with suppress(TensorizeError):
            image_kinds(gpu, facts)
            return gpu
    image_kinds(driver.gpus[0], facts)
    return driver.gpus[0]


def open_context(builds: Sequence[Facts]) -> CudaContext:
    driver = Driver()
    first, *_ = (choose_gpu(driver, facts) for facts in builds)
    return CudaContext(driver, first)


class CudaContext(StreamContext):
    """The GPU's primary context, which other libraries share."""

    driver: Driver
    functions, address_type = FUNCTIONS, c_uint64
    thread_local_capture = CONSTANTS["CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"]

    def __init__(self, driver: Driver, gpu: Gpu) -> None:
        self.driver, self.gpu = driver, gpu
        self.name, self.target = gpu.name, f"cuda:sm_{gpu.capability}"
        self.driver_version = "{}.{}".format(*driver.version)
        self.memories = Memories(gpu.ordinal, "CUDA_VISIBLE_DEVICES", own=2, pinned=3, managed=13)
        self._device = device = driver.get(c_int, "cuDeviceGet", gpu.ordinal)
        self._handle = driver.get(c_void_p, "cuDevicePrimaryCtxRetain", device)
        with self.current():
            flags = CONSTANTS["CU_STREAM_NON_BLOCKING"]
            self.stream = driver.get(c_void_p, "cuStreamCreate", flags)
        weakref.finalize(self, _close, driver, self._handle, self.stream, device).atexit = False

    @property
    def description(self) -> dict[str, Any]:
        return super().description | {"capability": self.gpu.capability}

    @contextmanager
    def current(self) -> Iterator[None]:
        self.driver.call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            self.driver.library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def load(self, facts: Facts, files: Mapping[str, bytes], unit: str) -> Owned:
        refusals = []
        for kind in image_kinds(self.gpu, facts):
            try:
                image = files[f"{unit}.{kind}"] + b"\0"
                module = self.driver.get(c_void_p, "cuModuleLoadData", image)
                return Owned(self, module, "cuModuleUnload")
            except DriverError as error:
                if error.name not in REFUSALS:
                    raise
                refusals.append(f"{kind}: {error.name}")
        needs = ""
        release = re.search(rb"release (\d+)\.(\d+)", files[f"{unit}.ptx"])
        if release and (major := int(release[1])) > self.driver.version[0]:
            needs = f" They are from nvcc {major}.{int(release[2])}, and need {driver_for(major)}."
        raise MissingToolError(
            f"The driver, for CUDA {self.driver_version}, cannot load these kernels "
            f"({', '.join(refusals)}).{needs} Upgrade it, or run `tensorize doctor --install cuda` "
            f"on this machine and build them here, for --target {self.target}."
        )

    def _prepare(self, function: int, kernel: Facts) -> Facts:
        if kernel["shared_bytes"]:
            limit = CONSTANTS["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"]
            self.driver.call("cuFuncSetAttribute", function, limit, kernel["shared_bytes"])
        if kernel.get("persistent"):  # its blocks share the tiles, however many there are
            attribute = CONSTANTS["CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT"]
            processors = self.driver.get(c_int, "cuDeviceGetAttribute", attribute, self._device)
            cluster = kernel.get("cluster", 1)
            kernel = {**kernel, "grid": [min(kernel["grid"][0], processors // cluster * cluster)]}
        return kernel

    def _parameters(self, kernel: Facts, addresses: Sequence[int]) -> list[Any]:
        maps = [encode(self.driver, x, addresses) for x in kernel.get("tensor_maps", ())]
        return [*super()._parameters(kernel, addresses), *maps]

    def seconds_of_each(self, jobs: Sequence[Enqueue]) -> list[float]:
        """In a graph, since Python takes longer to launch a small kernel than it takes to run."""
        events = [self._event() for _ in range(len(jobs) + 1)]

        def mark(event: Owned) -> None:
            flags = CONSTANTS["CU_EVENT_RECORD_EXTERNAL"]
            self.driver.call("cuEventRecordWithFlags", event.handle, self.stream, flags)

        def enqueue() -> None:
            mark(events[0])
            for job, event in zip(jobs, events[1:], strict=True):
                job()
                mark(event)

        graph = self.capture(enqueue)
        self.replay(graph)
        return self._between(events)


def _close(driver: Driver, context: int, stream: int, device: int) -> None:
    with suppress(DriverError):
        driver.call("cuCtxPushCurrent_v2", context)
        driver.library.cuStreamDestroy_v2(stream)
        driver.get(c_void_p, "cuCtxPopCurrent_v2")
        driver.call("cuDevicePrimaryCtxRelease_v2", device)
