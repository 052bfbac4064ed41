"""One OpenCL device's memory and queue. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes import byref, c_char_p, c_size_t, c_ubyte, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from tensorize.runtime.gpu.context import Context, DriverError, Enqueue, Facts, Launcher, Owned
from tensorize.runtime.opencl.devices import CHOICE, Device, find_device
from tensorize.runtime.opencl.driver import CONSTANTS, STATUSES, Driver, error
from tensorize.support.errors import MissingToolError

INTEL_OPTIONS = ("-cl-intel-", "-ze-")
NO_EVENTS = (0, None, None)
# Intel's kernels address an allocation in 32 bits. A larger one takes a flag, and kernels that
# were built with an option, which may slow them.
ADDRESSABLE_BYTES = 1 << 32
UNRESTRICTED_SIZE, WIDE_ADDRESSES = 1 << 23, "-cl-intel-greater-than-4GB-buffer-required"


def open_context(builds: Sequence[Facts]) -> OpenClContext:
    return OpenClContext(*find_device(builds[0]["chip"]), builds[0]["chip"])


class Launch(NamedTuple):
    """A kernel with its arguments set, and its sizes in work-items."""

    kernel: Owned
    total: Any
    group: Any


class OpenClContext(Context):
    """Memory is shared virtual memory, since sub-buffers need more alignment than places have.

    OpenCL has no graphs, so a graph is a list of launches.
    """

    def __init__(self, driver: Driver, device: Device, chip: str) -> None:
        if not device.has_pointers:
            raise _unfit(device, "it has no shared virtual memory (OpenCL 2.0)")
        self.driver, self.device, self._is_the_chip = driver, device, device.chip == chip
        self.name, self.driver_version = device.name, device.driver_version
        self.target = f"intel:{chip}"
        self.evidence = "hardware" if self._is_the_chip else "emulated"
        self.allocation_bytes = min(device.allocation_bytes, ADDRESSABLE_BYTES)
        self._devices = (1, (c_void_p * 1)(device.handle))
        self._handle = driver.create("clCreateContext", None, *self._devices, None, None)
        timed = (CONSTANTS["CL_QUEUE_PROPERTIES"], CONSTANTS["CL_QUEUE_PROFILING_ENABLE"], 0)
        queue = self._handle, device.handle, (c_uint64 * 3)(*timed)
        self._queue = driver.create("clCreateCommandQueueWithProperties", *queue)
        weakref.finalize(self, _close, driver, self._handle, self._queue).atexit = False
        self._captured: list[Launch] = []

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def release(self, function: str, handle: int) -> None:
        library = self.driver.library
        if function == "clSVMFree":
            library.clFinish(self._queue)  # it does not wait for work that uses the memory
            library.clSVMFree(self._handle, handle)
        else:
            getattr(library, function)(handle)

    def allocate(self, nbytes: int) -> Owned:
        flags = CONSTANTS["CL_MEM_READ_WRITE"]
        if self._is_the_chip and nbytes > self.allocation_bytes:
            flags |= UNRESTRICTED_SIZE
        if address := self.driver.library.clSVMAlloc(self._handle, flags, max(nbytes, 1), 0):
            return Owned(self, address, "clSVMFree")
        raise error("clSVMAlloc", STATUSES["CL_MEM_OBJECT_ALLOCATION_FAILURE"])

    def upload(self, address: int, array: np.ndarray) -> None:
        self.copy(address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        self.copy(array.ctypes.data, address, array.nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.driver.call("clEnqueueSVMMemcpy", self._queue, 0, to, source, nbytes, *NO_EVENTS)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        if nbytes:
            pattern = (byref(c_ubyte(byte)), 1, nbytes)
            self.driver.call("clEnqueueSVMMemFill", self._queue, address, *pattern, *NO_EVENTS)

    def synchronize(self) -> None:
        self.driver.call("clFinish", self._queue)

    def load(self, facts: Facts, files: Mapping[str, bytes], unit: str) -> Owned:
        source, options = files[f"{unit}.cl"], facts.get("options", "")
        words = options.split() if isinstance(options, str) else options
        if not self._is_the_chip:
            # Another chip's compiler may accept them without a word, and give wrong answers.
            if b"_matrix_mad_" in source:
                raise _unfit(self.device, f"they use the matrix instructions of {facts['chip']}")
            words = [word for word in words if not word.startswith(INTEL_OPTIONS)]
        elif facts["largest_allocation"] > self.allocation_bytes:
            words = [*words, WIDE_ADDRESSES]
        elif binary := files.get(f"{unit}.bin"):
            # A driver of another age than the offline compiler refuses its binaries.
            with suppress(DriverError):
                image = (*self._devices, (c_size_t * 1)(len(binary)), (c_char_p * 1)(binary), None)
                program = self._program("clCreateProgramWithBinary", *image)
                self._build(program, words)
                return program
        text = (1, (c_char_p * 1)(source), (c_size_t * 1)(len(source)))
        program = self._program("clCreateProgramWithSource", *text)
        try:
            self._build(program, words)
        except DriverError as refusal:
            subject = (program.handle, self.device.handle)
            log = self.driver.text(
                "clGetProgramBuildInfo", *subject, question="CL_PROGRAM_BUILD_LOG"
            )
            cause = next((x.strip() for x in log.splitlines() if "error" in x), refusal.name)
            why = f"its driver, {self.driver_version}, does not build {unit}.cl ({cause})"
            if not self._is_the_chip:
                raise _unfit(self.device, why) from None
            raise MissingToolError(
                f"The {self.name} cannot run these kernels: {why}. Upgrade the driver, or run "
                "with --emulate."
            ) from None
        return program

    def _program(self, function: str, *arguments: Any) -> Owned:
        return Owned(
            self, self.driver.create(function, self._handle, *arguments), "clReleaseProgram"
        )

    def _build(self, program: Owned, options: Sequence[str]) -> None:
        text = " ".join(options).encode()
        self.driver.call("clBuildProgram", program.handle, *self._devices, text, None, None)

    def launcher(self, module: Owned, symbol: str, kernel: Facts) -> Launcher:
        grid, block = ((*kernel[key], 1, 1)[:3] for key in ("grid", "block"))
        total = (c_size_t * 3)(*(groups * size for groups, size in zip(grid, block, strict=True)))
        bound: dict[tuple[int, ...], Launch] = {}

        def bind(addresses: Sequence[int]) -> Launch:
            handle = self.driver.create("clCreateKernel", module.handle, symbol.encode())
            launch = Launch(Owned(self, handle, "clReleaseKernel"), total, (c_size_t * 3)(*block))
            for at, address in enumerate(addresses):
                self.driver.call("clSetKernelArgSVMPointer", handle, at, address)
            return launch

        def capture(addresses: Sequence[int]) -> None:
            if (key := tuple(addresses)) not in bound:
                bound[key] = bind(addresses)
            self._captured.append(bound[key])

        return capture

    def capture(self, enqueue: Enqueue) -> list[Launch]:
        try:
            enqueue()
            return self._captured
        finally:
            self._captured = []

    def replay(self, graph: Sequence[Launch]) -> None:
        for launch in graph:
            self._enqueue(launch, None)

    def _enqueue(self, launch: Launch, event: Any) -> None:
        sizes = (3, None, launch.total, launch.group)
        self.driver.call(
            "clEnqueueNDRangeKernel", self._queue, launch.kernel.handle, *sizes, 0, None, event
        )

    def seconds(self, graph: Sequence[Launch]) -> float:
        return self._seconds([graph])[0]

    def seconds_of_each(self, jobs: Sequence[Enqueue]) -> list[float]:
        return self._seconds([self.capture(job) for job in jobs])

    def _seconds(self, graphs: Sequence[Sequence[Launch]]) -> list[float]:
        """Of the kernels alone, since the gaps between them are Python's."""

        def started(launch: Launch) -> Owned:
            event = c_void_p()
            self._enqueue(launch, byref(event))
            return Owned(self, event.value or 0, "clReleaseEvent")

        def nanoseconds(event: Owned) -> int:
            start, end = (
                self.driver.number("clGetEventProfilingInfo", event.handle, question=moment)
                for moment in ("CL_PROFILING_COMMAND_START", "CL_PROFILING_COMMAND_END")
            )
            return max(end - start, 1)

        try:
            events = [[started(launch) for launch in graph] for graph in graphs]
        finally:
            self.synchronize()
        return [sum(map(nanoseconds, group)) / 1e9 for group in events]


def _unfit(device: Device, why: str) -> MissingToolError:
    return MissingToolError(
        f"The {device.name} cannot run these kernels: {why}. Unset {CHOICE}, or run with --emulate."
    )


def _close(driver: Driver, context: int, queue: int) -> None:
    driver.library.clReleaseCommandQueue(queue)
    driver.library.clReleaseContext(context)
