"""One AMD GPU, through HIP. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int, c_void_p

from tensorize.runtime.gpu.context import DriverError, Enqueue, Facts, OtherChipError, Owned
from tensorize.runtime.gpu.streams import Memories, StreamContext
from tensorize.runtime.hip.driver import CONSTANTS, FUNCTIONS, Driver, Gpu
from tensorize.support.errors import MissingToolError


def open_context(builds: Sequence[Facts]) -> HipContext:
    driver, chip = Driver(), builds[0]["chip"]
    if gpu := next((gpu for gpu in driver.gpus if gpu.chip == chip), None):
        return HipContext(driver, gpu)
    raise OtherChipError(chip, driver.gpus[0].name, "rocm", driver.gpus[0].chip)


class HipContext(StreamContext):
    functions, address_type = FUNCTIONS, c_void_p
    thread_local_capture = CONSTANTS["hipStreamCaptureModeThreadLocal"]

    def __init__(self, driver: Driver, gpu: Gpu) -> None:
        self.driver, self.gpu = driver, gpu
        self.name, self.target, self.driver_version = gpu.name, f"rocm:{gpu.chip}", driver.version
        self.memories = Memories(gpu.ordinal, "HIP_VISIBLE_DEVICES", own=10, pinned=11)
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
        return Owned(self, module, "hipModuleUnload", image)  # HIP does not promise to copy it

    def seconds_of_each(self, jobs: Sequence[Enqueue]) -> list[float]:
        """Launched one by one, since only recent runtimes time an event inside a graph."""
        return self._one_by_one(jobs)


def _close(driver: Driver, stream: int) -> None:
    with suppress(DriverError):
        driver.call("hipStreamDestroy", stream)
