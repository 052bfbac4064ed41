"""One AMD GPU, through HIP. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int, c_void_p

from tensorize.runtime.gpu.context import DriverError, Enqueue, Facts, Owned
from tensorize.runtime.gpu.streams import StreamContext
from tensorize.runtime.hip.driver import CONSTANTS, FUNCTIONS, Driver, Gpu
from tensorize.support.errors import MissingToolError, TensorizeError


def choose_gpu(driver: Driver, facts: Facts) -> Gpu | None:
    """A code object runs on its own chip and on no other."""
    return next((gpu for gpu in driver.gpus if gpu.chip == facts["chip"]), None)


def open_context(builds: Sequence[Facts]) -> HipContext:
    driver = Driver()
    if gpu := choose_gpu(driver, builds[0]):
        return HipContext(driver, gpu)
    gpu = driver.gpus[0]
    raise TensorizeError(
        f"These kernels were built for {builds[0]['chip']}, and the {gpu.name} is a {gpu.chip}. "
        f"Build them with --target rocm:{gpu.chip}, or run with --emulate."
    )


class HipContext(StreamContext):
    functions, address_type = FUNCTIONS, c_void_p
    thread_local_capture = CONSTANTS["hipStreamCaptureModeThreadLocal"]

    def __init__(self, driver: Driver, gpu: Gpu) -> None:
        self.driver, self.gpu = driver, gpu
        self.name, self.target, self.driver_version = gpu.name, f"rocm:{gpu.chip}", driver.version
        with self.current():
            flags = CONSTANTS["hipStreamNonBlocking"]
            self.stream = driver.get(c_void_p, "hipStreamCreateWithFlags", flags)
        weakref.finalize(self, _close, driver, self.stream).atexit = False

    @contextmanager
    def current(self) -> Iterator[None]:
        before = self.driver.get(c_int, "hipGetDevice")
        self.driver.call("hipSetDevice", self.gpu.ordinal)
        try:
            yield
        finally:
            self.driver.library.hipSetDevice(before)

    def load(self, facts: Facts, files: Mapping[str, bytes], unit: str) -> Owned:
        image = files[f"{unit}.hsaco"]
        try:
            module = self.driver.get(c_void_p, "hipModuleLoadData", image)
        except DriverError as error:
            if error.is_out_of_memory:
                raise
            raise MissingToolError(
                f"HIP {self.driver_version} cannot load these kernels for {self.gpu.chip} "
                f"({error.name}). Upgrade ROCm, or run with --emulate."
            ) from None
        return _Module(self, module, image)

    def seconds_of_each(self, jobs: Sequence[Enqueue]) -> list[float]:
        """Launched one by one, since only recent runtimes time an event inside a graph."""
        events = [self._event() for _ in range(len(jobs) + 1)]
        self._record(events[0])
        for job, event in zip(jobs, events[1:], strict=True):
            job()
            self._record(event)
        self.synchronize()
        return [self._between(*pair) for pair in itertools.pairwise(events)]


class _Module(Owned):
    def __init__(self, context: HipContext, handle: int, image: bytes) -> None:
        super().__init__(context, handle, "hipModuleUnload")
        # HIP does not promise to have copied it.
        self._image = image


def _close(driver: Driver, stream: int) -> None:
    with suppress(DriverError):
        driver.call("hipStreamDestroy", stream)
