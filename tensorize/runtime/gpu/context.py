"""What a vendor's driver provides. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np

from tensorize.support.errors import MissingToolError, TensorizeError

# What a target's build says of its kernels, or of one of them.
Facts = Mapping[str, Any]
# Queues work on a context.
Enqueue = Callable[[], None]
Launcher = Callable[[Sequence[int]], None]


class DriverError(TensorizeError):
    def __init__(
        self, driver: str, monitor: str, function: str, name: str, is_out_of_memory: bool
    ) -> None:
        fix = (
            "Free memory on the GPU, or use a smaller batch."
            if is_out_of_memory
            else f"Check the GPU with `{monitor}`; `tensorize run --emulate` finds faulty kernels."
        )
        self.cause = f"{function} failed with {name}"
        super().__init__(f"The {driver} driver's {self.cause}. {fix}")
        self.name, self.is_out_of_memory = name, is_out_of_memory


class NoGpuError(MissingToolError):
    """The machine has none, so the emulator takes a GPU's place unasked."""


def absent(cause: str, needed: str) -> NoGpuError:
    return NoGpuError(
        f"There is no GPU to use: {cause}. Use a machine with {needed}. "
        "Without one, `tensorize run` and `tensorize verify` emulate."
    )


class OtherChipError(TensorizeError):
    """The kernels run on their own chip and on no other, so the emulator takes this one's place."""

    def __init__(self, built: str, name: str, family: str, chip: str) -> None:
        super().__init__(
            f"These kernels were built for {built}, and the {name} is a {chip}. "
            f"Build them with --target {family}:{chip}, or run with --emulate."
        )


class StartError(MissingToolError):
    """A driver is installed, and fails before it lists its GPUs."""


def does_not_start(driver: str, cause: str, fix: str) -> StartError:
    return StartError(
        f"{driver} does not start ({cause}). {fix} `tensorize run --emulate` needs no GPU."
    )


def check_access(driver: str, node: str | os.PathLike[str]) -> None:
    """A driver that may not open its device file reports only that it sees no GPU."""
    if os.path.exists(node) and not os.access(node, os.R_OK | os.W_OK):
        fix = "Join the group that owns it, usually `render`, and log in again."
        raise does_not_start(driver, f"you may not open {node}", fix)


class Owned:
    """Something in a context that is given back when the last reference to it goes."""

    def __init__(self, context: Context, handle: int, release: str, keeps: object = None) -> None:
        self.handle, self._kept = handle, keeps
        weakref.finalize(self, context.release, release, handle).atexit = False


class Context(ABC):
    """One device's memory, and a queue of our own. Memory is named by its address.

    Call the methods within `current()`. All work is queued until `synchronize`.
    """

    # The device's name, the target that it is, and its driver's version.
    name: str
    target: str
    driver_version: str
    # A device that only stands in for the kernels' chip says nothing about that chip.
    evidence: Literal["hardware", "emulated"] = "hardware"
    # More in one allocation is refused, or needs kernels that were built for it.
    allocation_bytes: float = math.inf

    @property
    def description(self) -> dict[str, Any]:
        """What a bundle's results say of the device."""
        said = {"device": self.name, "device_target": self.target, "driver": self.driver_version}
        return {"evidence": self.evidence, **said}

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Leaves the calling thread's own device as it was."""

    def queueing_on(
        self, stream: int | None, left: dict[int, Owned]
    ) -> AbstractContextManager[None]:
        """Transfers and replays go to a caller's stream, if the vendor has such.

        `left` marks where our work on each ends. That on other streams is waited for first.
        """
        return nullcontext()

    @abstractmethod
    def release(self, function: str, handle: int) -> None:
        """Called by the collector, so from any thread and at any time."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Owned: ...

    @abstractmethod
    def upload(self, address: int, array: np.ndarray) -> None:
        """The array must live until `synchronize`."""

    @abstractmethod
    def download(self, array: np.ndarray, address: int) -> None: ...

    @abstractmethod
    def copy(self, to: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def load(self, facts: Facts, files: Mapping[str, bytes], unit: str) -> Owned:
        """The module of one of a build's files."""

    @abstractmethod
    def launcher(self, module: Owned, symbol: str, kernel: Facts) -> Launcher:
        """What queues the kernel on the given addresses, while a graph is captured."""

    @abstractmethod
    def capture(self, enqueue: Enqueue) -> Any:
        """A graph of the launches that `enqueue` makes."""

    @abstractmethod
    def replay(self, graph: Any) -> None: ...

    @abstractmethod
    def seconds(self, graph: Any) -> float:
        """Of one replay, by the device's own clock."""

    @abstractmethod
    def seconds_of_each(self, jobs: Sequence[Enqueue]) -> list[float]:
        """Run them once, in order."""
