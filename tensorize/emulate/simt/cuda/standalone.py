"""Run one kernel of any PTX, on a user's arrays."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorize.emulate.simt.arguments import HostArgument, Value, as_value, in_memory_order
from tensorize.emulate.simt.cuda import CUDA, kernels_of, refusal, translate
from tensorize.emulate.simt.cuda.syntax import Module, PtxError, parse, shortened
from tensorize.emulate.simt.cuda.tensor_map import TensorMap
from tensorize.emulate.simt.device import MAX_SHARED_BYTES, Program
from tensorize.support.errors import TensorizeError
from tensorize.support.integers import round_up
from tensorize.support.scratch import scratch_folder
from tensorize.support.text import decoded

NAME = "the PTX"


@dataclass(frozen=True)
class PtxRun:
    # Matrix instructions by name, once for each warp, warp group or thread that starts one.
    executed: dict[str, int]
    # Of global memory: "requests" by warps, the distinct "bytes" of each, and their "sectors".
    memory: dict[str, int]
    # Extra passes through shared memory, by the kind of access.
    conflicts: dict[str, int]
    evidence: str = "emulated"


class Source:
    def __init__(self, text: Any) -> None:
        if isinstance(text, os.PathLike):
            try:
                text = Path(text).read_bytes()
            except OSError as error:
                raise TensorizeError(f"Cannot read {text}: {error.strerror}.") from None
        if isinstance(text, bytes):
            text = decoded(text, "replace")
        if not isinstance(text, str):
            raise TensorizeError(f"A {type(text).__name__} is not PTX. Give its text, or a Path.")
        try:
            # NVRTC ends its PTX as a C string.
            self.module: Module = parse(text.removeprefix("\ufeff").rstrip("\0"))
        except PtxError as error:
            raise refusal(error, NAME) from None

    def check_runs_on(self, capability: int) -> None:
        target = self.module.target
        own = int(target.strip("sm_af"))
        last = {"a": own, "f": own // 10 * 10 + 9}.get(target[-1], math.inf)
        if not own <= capability <= last:
            raise TensorizeError(
                f"This PTX is for {target}, and sm_{capability} cannot run it. "
                f'Give target="cuda:sm_{own}", or compile it for that chip.'
            )

    def run(
        self,
        kernel: str,
        arguments: Any,
        capability: int,
        most_shared_bytes: int,
        sizes: tuple[Any, Any, Any],
        shared_bytes: Any,
        timeout: Any,
        strict: bool,
    ) -> PtxRun:
        """`sizes` are those of the grid, the block and the cluster."""
        self.check_runs_on(capability)
        if kernel not in (known := kernels_of(self.module)):
            listed = ", ".join(map(shortened, known)) or "none"
            raise TensorizeError(f"This PTX has no kernel {kernel!r}. Its kernels are: {listed}.")
        grid, block, cluster = map(_extents, ("grid", "block", "cluster"), sizes)
        if not isinstance(shared_bytes, numbers.Integral):
            raise TensorizeError(f"shared_bytes is {shared_bytes!r}. Give a whole number.")
        if timeout is not None and not (
            isinstance(timeout, numbers.Real) and 0 < float(timeout) < 1e9
        ):
            raise TensorizeError(f"timeout is {timeout!r}. Give seconds above 0, or None.")
        if not isinstance(arguments, list | tuple):
            raise TensorizeError("Give the kernel's arguments as a list, in their order.")
        given = [_argument(x, f"Argument {at}")[0] for at, x in enumerate(arguments)]
        with scratch_folder() as folder:
            try:
                (signature,) = translate(self.module, [kernel], capability, folder).values()
            except PtxError as error:
                raise refusal(error, NAME) from None
            most = signature.max_shared_bytes - MAX_SHARED_BYTES + most_shared_bytes
            program = Program(
                NAME, CUDA, folder, {kernel: signature._replace(max_shared_bytes=most)}
            )
            program.is_ours = False
            options = {"cluster": cluster, "is_strict": bool(strict), "seconds": timeout or 0}
            counts = program.launch(kernel, grid, block, int(shared_bytes), given, **options)
        return PtxRun(dict(counts.executed), dict(counts.memory), dict(counts.conflicts))


def _extents(name: str, given: Any) -> tuple[int, ...]:
    if given is None and name == "cluster":
        return ()
    listed = given if isinstance(given, Sequence | np.ndarray) else [given]
    if not 1 <= len(listed) <= 3 or not all(isinstance(x, numbers.Integral) for x in listed):
        raise TensorizeError(f"{name} is {given!r}. Give up to three whole numbers, as (4, 1, 1).")
    return tuple(map(int, listed))


def _checked(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.hasobject or not in_memory_order(array).flags.c_contiguous:
        raise TensorizeError(
            f"{name} holds objects, has gaps or runs backwards, so no address stands for it. "
            "Pass np.ascontiguousarray of it, or the whole array that it is part of."
        )
    return array


def _argument(given: Any, name: str) -> tuple[HostArgument, int]:
    """With its alignment in a struct."""
    if isinstance(given, np.ndarray):
        return _checked(given, name), 8
    if isinstance(given, np.generic) and not given.dtype.hasobject:
        return Value(given.tobytes()), given.dtype.alignment
    if given is None or isinstance(given, Value):
        return given or Value(bytes(8)), 8
    if isinstance(given, TensorMap):
        return Value(given.encoded(), [(0, _checked(given.array, name))]), 64
    if not isinstance(given, tuple):
        raise TensorizeError(
            f"{name} is a {type(given).__name__}, whose bytes are not known. Pass a NumPy array "
            "for a pointer, and a NumPy scalar such as np.int32(512) for a value."
        )
    content, addresses, alignment = b"", list[tuple[int, np.ndarray]](), 1
    for member, own in (_argument(x, f"A member of {name.lower()}") for x in given):
        content, alignment = content.ljust(round_up(len(content), own), b"\0"), max(alignment, own)
        addresses += [(len(content) + at, array) for at, array in as_value(member).addresses]
        content += as_value(member).content
    return Value(content.ljust(round_up(len(content), alignment), b"\0"), addresses), alignment
