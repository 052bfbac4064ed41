"""The emulated device: its memory, and launches, which run in a process of their own."""

from __future__ import annotations

import math
import mmap
import os
import signal
import subprocess
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorize.emulate.simt.build import WORKER, FrontEnd, build_runtime, source_line
from tensorize.support import host
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.integers import round_up

ENTRY_PREFIX = "simt_entry_"
# As a GPU's allocator gives.
ALIGNMENT = 256
# A NaN in every floating-point type, so that what was never written shows in the results.
POISON = 0xFF
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_SHARED_BYTES = 227 << 10


class KernelFault(TensorizeError):
    """A kernel did what a GPU leaves undefined. docs/without-the-chip.md lists each `kind`."""

    def __init__(self, kind: str, where: str, what: str) -> None:
        fix = (
            "Run it on a GPU."
            if kind == "unsupported"
            else "The kernel is faulty. If tensorize generated it, please report this; "
            "`--instruction none` may avoid it."
        )
        super().__init__(f"The emulator stopped {where}: {what}. {fix}")
        self.kind = kind


class Signature(NamedTuple):
    parameters: int
    max_threads: int
    # The most dynamic shared memory that a launch of it may ask for.
    max_shared_bytes: int = MAX_SHARED_BYTES
    # Its own, where that is not the front end's.
    warp_size: int = 0
    # The positions of the parameters that are records, and not pointers.
    by_value: tuple[int, ...] = ()


class Span(NamedTuple):
    offset: int
    nbytes: int
    writable: bool = True
    # If there is one, the kernel gets this by value. The span's address is added to its first word.
    record: bytes = b""


@dataclass
class Counts:
    # Matrix instructions by registry name, once for each warp or warp group.
    executed: Counter[str] = field(default_factory=Counter)
    # Extra passes through shared memory, by "load", "store", "copy", "matrix load" and so on.
    conflicts: Counter[str] = field(default_factory=Counter)


class Memory:
    """Blocks of the given sizes, shared with the worker. They start poisoned."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.spans, total = [], 0
        for size in sizes:
            self.spans.append(Span(total, size))
            total += round_up(size, ALIGNMENT)
        self.descriptor = os.memfd_create("tensorize-emulator")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, total + ALIGNMENT)
        self._bytes = np.frombuffer(mmap.mmap(self.descriptor, total + ALIGNMENT), np.uint8)
        self._bytes.fill(POISON)

    def __getitem__(self, span: Span) -> np.ndarray:
        return self._bytes[span.offset : span.offset + span.nbytes]


@dataclass(frozen=True)
class Launch:
    program: Program
    kernel: str
    grid: Sequence[int]
    block: Sequence[int]
    shared_bytes: int
    arguments: Sequence[Span]
    # The name of the node that the user knows.
    source: str = ""
    # Run only this many blocks; 0 runs all.
    block_limit: int = 0

    def fault(self, kind: str, what: str, addresses: Sequence[str] = ()) -> KernelFault:
        where = f"the kernel {self.kernel}" + (f" of {self.source}" if self.source else "")
        if addresses and (line := source_line(self.program.library, addresses)):
            where += f" at line {line} of {self.program.name}"
        return KernelFault(kind, where, what)


class Program:
    """Kernels that are compiled for the host. Their parameters are pointers and records."""

    def __init__(
        self, name: str, front_end: FrontEnd, library: Path, kernels: Mapping[str, Signature]
    ) -> None:
        self.name, self.front_end, self.library, self.kernels = name, front_end, library, kernels

    def arguments(self, kernel: Mapping[str, Any], spans: list[Span]) -> list[Span]:
        """All that a launch passes, given an artifact's facts on the kernel and its buffers."""
        return spans

    def launch(
        self,
        kernel: str,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arrays: Sequence[np.ndarray],
        block_limit: int = 0,
        records: Sequence[tuple[int, bytes]] = (),
    ) -> Counts:
        """Run one kernel on copies of the arrays, and copy back those that are writeable.

        The `records` are further arguments, each with the position of the array that it describes.
        """
        memory = Memory([array.nbytes for array in arrays])
        spans = []
        for span, array in zip(memory.spans, arrays, strict=True):
            memory[span][:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            spans.append(span._replace(writable=array.flags.writeable))
        arguments = [*spans, *(spans[i]._replace(record=record) for i, record in records)]
        counts = run(
            memory, [Launch(self, kernel, grid, block, shared_bytes, arguments, "", block_limit)]
        )
        for span, array in zip(spans, arrays, strict=True):
            if span.writable:
                array[...] = memory[span].view(array.dtype).reshape(array.shape)
        return counts


def run(memory: Memory, launches: Sequence[Launch], threads: int | None = None) -> Counts:
    counts = Counts()
    if not launches:
        return counts
    libraries = list(dict.fromkeys(launch.program.library for launch in launches))
    script = "".join(_describe(x, libraries.index(x.program.library)) for x in launches)
    worker = build_runtime(launches[0].program.front_end) / WORKER
    cores = threads or host.cores()
    try:
        done = subprocess.run(
            [worker, str(memory.descriptor), str(cores), *libraries],
            input=script,
            capture_output=True,
            text=True,
            pass_fds=[memory.descriptor],
        )
    except OSError as error:
        raise _unusable(worker, error.strerror) from None
    finished = 0
    for line in done.stdout.splitlines():
        if line == "done":
            finished += 1
        elif line.startswith("count "):
            _, count, name = line.split(" ", 2)
            counter = counts.conflicts if name.startswith("conflicts:") else counts.executed
            counter[name.removeprefix("conflicts:")] += int(count)
        elif line.startswith("fault "):
            _, kind, at, caller, what = line.split(" ", 4)
            raise launches[finished].fault(kind, what, (caller, at))
    if finished == len(launches):
        return counts
    if done.returncode < 0 and done.returncode != -signal.SIGKILL:
        cause = signal.strsignal(-done.returncode)
        raise launches[finished].fault("crash", f"it crashed ({cause})")
    raise _unusable(worker, done.stderr.strip() or "it was killed")


def _unusable(worker: Path, cause: str | None) -> MissingToolError:
    return MissingToolError(
        f"The emulator's process failed: {cause}. Check that memory is not short or limited, and "
        f"that programs may run from {worker.parent.parent}; that folder is safe to delete."
    )


def _describe(launch: Launch, library: int) -> str:
    signature = launch.program.kernels.get(launch.kernel)
    if signature is None:
        raise launch.fault("launch", f"{launch.program.name} does not define it")
    grid, block = ((*extents, 1, 1)[:3] for extents in (launch.grid, launch.block))
    limits = zip((*grid, *block), (*MAX_GRID, *MAX_BLOCK), strict=True)
    if not all(1 <= x <= limit for x, limit in limits) or math.prod(block) > min(
        signature.max_threads, 1024
    ):
        raise launch.fault("launch", f"a GPU would refuse the grid {grid} of blocks {block}")
    if not 0 <= launch.shared_bytes <= signature.max_shared_bytes:
        asked = f"{launch.shared_bytes} bytes of shared memory"
        raise launch.fault("launch", f"a GPU would refuse it {asked}")
    if len(launch.arguments) != signature.parameters:
        given = len(launch.arguments)
        raise launch.fault("launch", f"it takes {signature.parameters} arguments, not {given}")
    if tuple(i for i, span in enumerate(launch.arguments) if span.record) != signature.by_value:
        raise launch.fault("launch", "it is given a pointer for a tensor map, or the reverse")
    warp_size = signature.warp_size or launch.program.front_end.warp_size
    sizes = (warp_size, launch.shared_bytes, launch.block_limit)
    spans = []
    for offset, nbytes, writable, record in launch.arguments:
        spans += [offset, nbytes, writable, len(record) // 8, *np.frombuffer(record, np.uint64)]
    numbers = " ".join(str(int(x)) for x in (*grid, *block, *sizes, signature.parameters, *spans))
    return f"{library} {ENTRY_PREFIX}{launch.kernel} {numbers}\n"
