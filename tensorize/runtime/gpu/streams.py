"""A context over streams, graphs and events, as CUDA and HIP have. Bundles carry this file."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_float, c_size_t, c_uint, c_void_p
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tensorize.runtime.gpu.context import Context, DriverError, Enqueue, Facts, Launcher, Owned

# The collector may run while a thread captures a graph, and freeing then would spoil the capture.
_capture = threading.local()


class Library:
    """A driver whose functions return a status, which is 0 for success."""

    library: ctypes.CDLL

    def error(self, function: str, status: int) -> DriverError:
        raise NotImplementedError

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.library, function)(*arguments):
            raise self.error(function, status)

    def get(self, kind: Any, function: str, *arguments: Any) -> Any:
        """Call a function whose first parameter receives its result."""
        result = kind()
        self.call(function, byref(result), *arguments)
        return result.value


class Functions(NamedTuple):
    """A vendor's names for the functions whose parameters are the same in both drivers."""

    allocate: str
    free: str
    upload: str
    download: str
    copy: str
    fill: str
    synchronize: str
    find_kernel: str
    launch: str
    begin_capture: str
    end_capture: str
    instantiate: str
    replay: str
    destroy_graph: str
    destroy_instance: str
    create_event: str
    record_event: str
    await_event: str
    elapsed: str
    destroy_event: str

    def prototypes(self, address: Any) -> dict[str, tuple[Any, ...]]:
        """Their parameters, given the C type of a device address."""
        handle, out = c_void_p, POINTER(c_void_p)
        alone = self.synchronize, self.destroy_graph, self.destroy_instance, self.destroy_event
        return {
            **dict.fromkeys((*alone, self.await_event), (handle,)),
            **dict.fromkeys((self.replay, self.record_event), (handle, handle)),
            self.allocate: (POINTER(address), c_size_t),
            self.free: (address,),
            self.upload: (address, c_void_p, c_size_t, handle),
            self.download: (c_void_p, address, c_size_t, handle),
            self.copy: (address, address, c_size_t, handle),
            self.fill: (address, ctypes.c_ubyte, c_size_t, handle),
            self.find_kernel: (out, handle, ctypes.c_char_p),
            self.launch: (handle, *[c_uint] * 7, handle, out, out),
            self.begin_capture: (handle, ctypes.c_int),
            self.end_capture: (handle, out),
            self.instantiate: (out, handle, ctypes.c_ulonglong),
            self.create_event: (out, c_uint),
            self.elapsed: (POINTER(c_float), handle, handle),
        }


class Memories(NamedTuple):
    """Where a GPU takes DLPack tensors from."""

    ordinal: int
    # The environment variable that chooses among the vendor's GPUs.
    variable: str
    # DLPack's types for its own memory and for pinned host memory.
    own: int
    pinned: int
    # The type for memory that all of them can read, if there is one.
    managed: int | None = None


class StreamContext(Context):
    functions: Functions
    # The C type of a device address, and the mode that lets other threads go on during a capture.
    address_type: Any
    thread_local_capture: int
    driver: Library
    stream: int
    memories: Memories
    # A caller's stream, while it is lent.
    _lent: int | None = None

    @property
    def _queue(self) -> int:
        return self.stream if self._lent is None else self._lent

    @contextmanager
    def queueing_on(self, stream: int | None, left: dict[int, Owned]) -> Iterator[None]:
        for other in left.keys() - {stream}:
            self.driver.call(self.functions.await_event, left[other].handle)
            del left[other]
        self._lent = stream
        try:
            yield
        finally:
            self._lent = None
            if stream is not None:
                left[stream] = left.get(stream) or self._event()
                self.driver.call(self.functions.record_event, left[stream].handle, stream)

    def release(self, function: str, handle: int) -> None:
        if (postponed := getattr(_capture, "postponed", None)) is not None:
            postponed.append((self, function, handle))
            return
        with suppress(DriverError), self.current():
            self.driver.call(function, handle)

    def allocate(self, nbytes: int) -> Owned:
        address = self.driver.get(self.address_type, self.functions.allocate, max(nbytes, 1))
        return Owned(self, address, self.functions.free)

    def upload(self, address: int, array: np.ndarray) -> None:
        self._transfer(self.functions.upload, address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        self._transfer(self.functions.download, array.ctypes.data, address, array.nbytes)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        self._transfer(self.functions.copy, to, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._transfer(self.functions.fill, address, byte, nbytes)

    def _transfer(self, function: str, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            self.driver.call(function, to, source, nbytes, self._queue)

    def synchronize(self) -> None:
        self.driver.call(self.functions.synchronize, self._queue)

    def _parameters(self, kernel: Facts, addresses: Sequence[int]) -> list[Any]:
        return [ctypes.c_uint64(address) for address in addresses]

    def _prepare(self, function: int, kernel: Facts) -> Facts:
        """Make a kernel ready, and give the facts to launch it by."""
        return kernel

    def launcher(self, module: Owned, symbol: str, kernel: Facts) -> Launcher:
        find = self.functions.find_kernel
        function = self.driver.get(c_void_p, find, module.handle, symbol.encode())
        kernel = self._prepare(function, kernel)
        sizes = [n for key in ("grid", "block") for n in (*kernel[key], 1, 1)[:3]]
        sizes.append(kernel["shared_bytes"])

        def launch(addresses: Sequence[int]) -> None:
            values = self._parameters(kernel, addresses)
            pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
            self.driver.call(self.functions.launch, function, *sizes, self.stream, pointers, None)

        return launch

    def capture(self, enqueue: Enqueue) -> Owned:
        functions, graph = self.functions, c_void_p()
        self.driver.call(functions.begin_capture, self.stream, self.thread_local_capture)
        _capture.postponed = []
        try:
            try:
                enqueue()
            except BaseException:
                with suppress(DriverError):
                    self.driver.call(functions.end_capture, self.stream, byref(graph))
                raise
            self.driver.call(functions.end_capture, self.stream, byref(graph))
            handle = self.driver.get(c_void_p, functions.instantiate, graph, 0)
            return Owned(self, handle, functions.destroy_instance)
        finally:
            postponed, _capture.postponed = _capture.postponed, None
            for context, function, released in postponed:
                context.release(function, released)
            if graph.value:
                self.release(functions.destroy_graph, graph.value)

    def replay(self, graph: Owned) -> None:
        self.driver.call(self.functions.replay, graph.handle, self._queue)

    def seconds(self, graph: Owned) -> float:
        return self._one_by_one([lambda: self.replay(graph)])[0]

    def _one_by_one(self, jobs: Sequence[Enqueue]) -> list[float]:
        events = [self._event() for _ in range(len(jobs) + 1)]
        self._record(events[0])
        for job, event in zip(jobs, events[1:], strict=True):
            job()
            self._record(event)
        return self._between(events)

    def _event(self) -> Owned:
        handle = self.driver.get(c_void_p, self.functions.create_event, 0)
        return Owned(self, handle, self.functions.destroy_event)

    def _record(self, event: Owned) -> None:
        self.driver.call(self.functions.record_event, event.handle, self.stream)

    def _between(self, events: Sequence[Owned]) -> list[float]:
        self.synchronize()
        pairs = pairwise(event.handle for event in events)
        return [self.driver.get(c_float, self.functions.elapsed, *pair) / 1e3 for pair in pairs]
