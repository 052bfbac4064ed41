"""One GPU's memory and graphs. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes import byref, c_float, c_int, c_uint64, c_void_p
from typing import Any

import numpy as np

from tensorize.errors import TensorizeError
from tensorize.runtime.cuda.driver import CONSTANTS, Driver, DriverError, Gpu

# The collector may run while a thread captures a graph, and freeing then would spoil the capture.
_capture = threading.local()


def capability_of(facts: Mapping[str, Any]) -> int:
    """80 for kernels that were built for sm_80."""
    return int(re.sub(r"\D", "", facts["chip"]))


def image_kind(gpu: Gpu, facts: Mapping[str, Any]) -> str:
    """Whether the GPU runs these kernels' `cubin` or their `ptx`. Raises if it runs neither."""
    built = capability_of(facts)
    shared = max((kernel["shared_bytes"] for kernel in facts["kernels"].values()), default=0)
    if gpu.capability < built:
        why = "is older"
    elif shared > gpu.shared_bytes:
        why = f"has {gpu.shared_bytes} bytes of shared memory, where {shared} are needed"
    else:
        return "cubin" if gpu.capability // 10 == built // 10 else "ptx"
    raise TensorizeError(
        f"These kernels were built for sm_{built}, and the {gpu.name} (sm_{gpu.capability}) {why}. "
        f"Build them with --target cuda:sm_{gpu.capability}, or run with --emulate."
    )


def choose_gpu(driver: Driver, facts: Mapping[str, Any]) -> Gpu:
    """The first GPU that can run these kernels; if none can, the error is about the first."""
    for gpu in driver.gpus:
        with suppress(TensorizeError):
            image_kind(gpu, facts)
            return gpu
    image_kind(driver.gpus[0], facts)
    return driver.gpus[0]


class Owned:
    """Something in a context that is given back when the last reference to it goes."""

    def __init__(self, context: Context, handle: int, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, context.release, release, handle).atexit = False


class Context:
    """The GPU's primary context, which other libraries share, and a stream of our own.

    Call the methods within `current()`. All work is queued until `synchronize`.
    """

    def __init__(self, driver: Driver, gpu: Gpu) -> None:
        self.driver, self.gpu = driver, gpu
        device = driver.get(c_int, "cuDeviceGet", gpu.ordinal)
        self._handle = driver.get(c_void_p, "cuDevicePrimaryCtxRetain", device)
        with self.current():
            flags = CONSTANTS["CU_STREAM_NON_BLOCKING"]
            self.stream = driver.get(c_void_p, "cuStreamCreate", flags)
        weakref.finalize(self, _close, driver, self._handle, self.stream, device).atexit = False

    @contextmanager
    def current(self) -> Iterator[None]:
        """Leaves the calling thread's own context as it was."""
        self.driver.call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            self.driver.library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def release(self, function: str, handle: int) -> None:
        if (postponed := getattr(_capture, "postponed", None)) is not None:
            postponed.append((self, function, handle))
            return
        with suppress(DriverError), self.current():
            self.driver.call(function, handle)

    def allocate(self, nbytes: int) -> Owned:
        address = self.driver.get(c_uint64, "cuMemAlloc_v2", max(nbytes, 1))
        return Owned(self, address, "cuMemFree_v2")

    def upload(self, address: int, array: np.ndarray) -> None:
        self._transfer("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        self._transfer("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self._transfer("cuMemcpyDtoDAsync_v2", to, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._transfer("cuMemsetD8Async", address, byte, nbytes)

    def _transfer(self, function: str, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.driver.call(function, to, source, nbytes, self.stream)

    def synchronize(self) -> None:
        self.driver.call("cuStreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[], None]) -> Owned:
        """A graph of the work that `enqueue` puts on the stream."""
        mode, graph = CONSTANTS["CU_STREAM_CAPTURE_MODE_THREAD_LOCAL"], c_void_p()
        self.driver.call("cuStreamBeginCapture_v2", self.stream, mode)
        _capture.postponed = []
        try:
            try:
                enqueue()
            except BaseException:
                self.driver.library.cuStreamEndCapture(self.stream, byref(graph))
                raise
            self.driver.call("cuStreamEndCapture", self.stream, byref(graph))
            handle = self.driver.get(c_void_p, "cuGraphInstantiateWithFlags", graph, 0)
            return Owned(self, handle, "cuGraphExecDestroy")
        finally:
            postponed, _capture.postponed = _capture.postponed, None
            for context, function, released in postponed:
                context.release(function, released)
            if graph.value:
                self.release("cuGraphDestroy", graph.value)

    def replay(self, graph: Owned) -> None:
        self.driver.call("cuGraphLaunch", graph.handle, self.stream)

    def event(self) -> Owned:
        return Owned(self, self.driver.get(c_void_p, "cuEventCreate", 0), "cuEventDestroy_v2")

    def mark_in_graph(self, event: Owned) -> None:
        """While capturing: each replay is to note the time here."""
        flags = CONSTANTS["CU_EVENT_RECORD_EXTERNAL"]
        self.driver.call("cuEventRecordWithFlags", event.handle, self.stream, flags)

    def between(self, start: Owned, stop: Owned) -> float:
        """Seconds by the GPU's own clock, once both events have happened."""
        return self.driver.get(c_float, "cuEventElapsedTime", start.handle, stop.handle) / 1e3

    def seconds(self, graph: Owned) -> float:
        """Of one replay."""
        start, stop = self.event(), self.event()
        self.driver.call("cuEventRecord", start.handle, self.stream)
        self.replay(graph)
        self.driver.call("cuEventRecord", stop.handle, self.stream)
        self.driver.call("cuEventSynchronize", stop.handle)
        return self.between(start, stop)


def _close(driver: Driver, context: int, stream: int, device: int) -> None:
    with suppress(DriverError):
        driver.call("cuCtxPushCurrent_v2", context)
        driver.library.cuStreamDestroy_v2(stream)
        driver.get(c_void_p, "cuCtxPopCurrent_v2")
        driver.call("cuDevicePrimaryCtxRelease_v2", device)
