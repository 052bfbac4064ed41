"""Launches on the emulated device, which run in a process of their own."""

from __future__ import annotations

import math
import signal
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorize.emulate.simt.arguments import Argument, Copies, HostArgument, Memory, Span, as_value
from tensorize.emulate.simt.build import WORKER, FrontEnd, build_runtime, source_line
from tensorize.support import host
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.support.integers import round_up

ENTRY_PREFIX = "simt_entry_"
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_SHARED_BYTES = 227 << 10
MAX_CLUSTER = 16
# What the emulator's stamps can tell apart.
MAX_CLUSTER_WARPS = 252
_REMEDIES = {
    "unsupported": "Run it on a GPU.",
    "syntax": "Give the whole text, as its compiler wrote it.",
}


class KernelFault(TensorizeError):
    """A kernel did what a GPU leaves undefined. docs/without-the-chip.md lists each `kind`."""

    def __init__(self, kind: str, where: str, what: str, is_ours: bool = True) -> None:
        fix = (
            "The kernel is faulty. If tensorize generated it, please report this; "
            "`--instruction none` may avoid it."
            if is_ours
            else "Correct the kernel, or its launch."
        )
        super().__init__(f"The emulator stopped {where}: {what}. {_REMEDIES.get(kind, fix)}")
        self.kind = kind


class Signature(NamedTuple):
    parameters: int
    max_threads: int
    # The most dynamic shared memory that a launch of it may ask for.
    max_shared_bytes: int = MAX_SHARED_BYTES
    # Its own, where that is not the front end's.
    warp_size: int = 0
    # Each parameter's offset and bytes, where they are not all words of 8.
    layout: Sequence[Sequence[int]] = ()
    # What its front end knows it by, where that is not its name.
    entry: str = ""
    # The sizes that it must be launched with, if it says.
    block: Sequence[int] = ()
    cluster: Sequence[int] = ()

    @property
    def places(self) -> Sequence[Sequence[int]]:
        return self.layout or [(8 * at, 8) for at in range(self.parameters)]


@dataclass
class Counts:
    # Matrix instructions by registry name, once for each warp or warp group.
    executed: Counter[str] = field(default_factory=Counter)
    # Extra passes through shared memory, by "load", "store", "copy", "matrix load" and so on.
    conflicts: Counter[str] = field(default_factory=Counter)
    # Of global memory: "requests" by warps, the distinct "bytes" of each, and their "sectors".
    memory: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Launch:
    program: Program
    kernel: str
    grid: Sequence[int]
    block: Sequence[int]
    shared_bytes: int
    arguments: Sequence[Argument]
    # The name of the node that the user knows.
    source: str = ""
    # Run only this many blocks; 0 runs all.
    block_limit: int = 0
    cluster: Sequence[int] = ()
    # Whether what a chip forgives, and its manual does not, is a fault.
    is_strict: bool = True
    # How long one block may take; 0 is for ever.
    seconds: float = 0

    def fault(self, kind: str, what: str, addresses: Sequence[str] = ()) -> KernelFault:
        where = f"the kernel {self.kernel}" + (f" of {self.source}" if self.source else "")
        if addresses and (line := source_line(self.program.library, addresses)):
            where += f" at line {line} of {self.program.name}"
        return KernelFault(kind, where, what, self.program.is_ours)


class Program:
    """Kernels, as their front end runs them."""

    is_ours = True

    def __init__(
        self, name: str, front_end: FrontEnd, library: Path, kernels: Mapping[str, Signature]
    ) -> None:
        self.name, self.front_end, self.library, self.kernels = name, front_end, library, kernels

    def arguments(self, kernel: Mapping[str, Any], spans: list[Span]) -> Sequence[Argument]:
        """All that a launch passes, given an artifact's facts on the kernel and its buffers."""
        return spans

    def launch(
        self,
        kernel: str,
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        arguments: Sequence[HostArgument],
        **options: Any,
    ) -> Counts:
        """Run one kernel on copies of the arrays, and copy back those that are writeable."""
        copies = Copies(arguments)
        launch = Launch(self, kernel, grid, block, shared_bytes, copies.arguments, **options)
        counts = run(copies.memory, [launch])
        copies.copy_back()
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
            kind, _, name = name.rpartition(":")
            getattr(counts, kind or "executed")[name] += int(count)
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


def _extents(launch: Launch, signature: Signature) -> tuple[int, ...]:
    """Those of the grid, the block and the cluster."""
    given = launch.grid, launch.block, launch.cluster or signature.cluster
    grid, block, cluster = ((*extents, 1, 1, 1)[:3] for extents in given)
    limits = zip((*grid, *block), (*MAX_GRID, *MAX_BLOCK), strict=True)
    if not all(1 <= x <= limit for x, limit in limits) or math.prod(block) > min(
        signature.max_threads, 1024
    ):
        most = f", since a block may have {min(signature.max_threads, 1024)} threads"
        raise launch.fault("launch", f"a GPU would refuse the grid {grid} of blocks {block}{most}")
    for name, found, fixed in (
        ("block", block, signature.block),
        ("cluster", cluster, signature.cluster),
    ):
        if fixed and found != (*fixed, 1, 1)[:3]:
            raise launch.fault("launch", f"its {name} must be {(*fixed, 1, 1)[:3]}, not {found}")
    size = math.prod(cluster)
    if (
        min(cluster) < 1
        or size > MAX_CLUSTER
        or any(x % y for x, y in zip(grid, cluster, strict=True))
    ):
        raise launch.fault("launch", f"a GPU would refuse the grid {grid} in clusters of {cluster}")
    if size * -(-math.prod(block) // 32) > MAX_CLUSTER_WARPS:
        raise launch.fault("unsupported", f"a cluster may have {MAX_CLUSTER_WARPS} warps here")
    return *grid, *block, *cluster


def _parameters(launch: Launch, signature: Signature) -> list[int]:
    """The buffers, the words and the addresses, as worker.cc reads them."""
    if len(launch.arguments) != signature.parameters:
        given = len(launch.arguments)
        raise launch.fault("launch", f"it takes {signature.parameters} arguments, not {given}")
    content, addresses = bytearray(), []
    buffers: dict[Span, tuple[int, int]] = {}
    for number, (offset, size) in enumerate(signature.places):
        value = as_value(launch.arguments[number])
        if len(value.content) != size:
            sizes = f"{size} bytes, and is given {len(value.content)}"
            raise launch.fault("launch", f"its argument {number} has {sizes}")
        content += bytes(offset - len(content)) + value.content
        for at, span in value.addresses:
            if (offset + at) % 8:
                raise launch.fault("launch", f"its argument {number} cannot hold an address")
            addresses += [(offset + at) // 8, buffers.setdefault(span, (len(buffers), number))[0]]
    words = np.frombuffer(content.ljust(round_up(len(content), 8), b"\0"), np.uint64).tolist()
    spans = [x for span, (_, number) in buffers.items() for x in (*span, number)]
    return [len(buffers), *spans, len(words), *words, len(addresses) // 2, *addresses]


def _describe(launch: Launch, library: int) -> str:
    signature = launch.program.kernels.get(launch.kernel)
    if signature is None:
        raise launch.fault("launch", f"{launch.program.name} does not define it")
    if not 0 <= launch.shared_bytes <= signature.max_shared_bytes:
        asked = f"{launch.shared_bytes} bytes of shared memory"
        raise launch.fault("launch", f"a GPU would refuse it {asked}")
    warp_size = signature.warp_size or launch.program.front_end.warp_size
    numbers = [*_extents(launch, signature), warp_size, launch.shared_bytes, launch.is_strict]
    numbers += [
        launch.block_limit,
        math.ceil(1000 * launch.seconds),
        *_parameters(launch, signature),
    ]
    return (
        f"{library} {signature.entry or launch.kernel} {' '.join(str(int(x)) for x in numbers)}\n"
    )
