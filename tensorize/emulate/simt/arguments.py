"""What a launch is given: pieces of the emulated device's memory, and values."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorize.support.integers import round_up

# As a GPU's allocator gives.
ALIGNMENT = 256
# A NaN in every floating-point type, so that what was never written shows in the results.
POISON = 0xFF

Held = TypeVar("Held")


class Span(NamedTuple):
    offset: int
    nbytes: int
    writable: bool = True


class Value(NamedTuple, Generic[Held]):
    """Passed by value. Where each buffer starts is added to the 8 bytes at its offset."""

    content: bytes
    addresses: Sequence[tuple[int, Held]] = ()


Argument: TypeAlias = Span | Value[Span]
HostArgument: TypeAlias = np.ndarray | Value[np.ndarray]


def as_value(argument: Held | Value[Held]) -> Value[Held]:
    return argument if isinstance(argument, Value) else Value(bytes(8), [(0, argument)])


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


def in_memory_order(array: np.ndarray) -> np.ndarray:
    """A view, which is contiguous unless the array has gaps or runs backwards."""
    return array.transpose(np.argsort([-x for x in array.strides], kind="stable"))


class Copies:
    """Arrays in the device's memory. Those that overlap here overlap there."""

    def __init__(self, arguments: Sequence[HostArgument]) -> None:
        values = [as_value(x) for x in arguments]
        self._arrays = {id(x): x for value in values for _, x in value.addresses}
        dense = {key: self._dense(x) for key, x in self._arrays.items()}
        runs: list[list[int]] = []
        places = {}
        for (begin, end), key in sorted((byte_bounds(x), key) for key, x in dense.items()):
            if not runs or begin >= runs[-1][1]:
                runs.append([begin, end])
            runs[-1][1] = max(runs[-1][1], end)
            places[key] = len(runs) - 1, begin - runs[-1][0]
        self.memory = Memory([end - begin for begin, end in runs])
        self._spans = {
            key: Span(self.memory.spans[run].offset + start, x.nbytes, x.flags.writeable)
            for key, (run, start) in places.items()
            for x in [self._arrays[key]]
        }
        for key, span in self._spans.items():
            self.memory[span][:] = dense[key].reshape(-1).view(np.uint8)
        self.arguments: list[Argument] = [
            Value(x.content, [(at, self._spans[id(y)]) for at, y in x.addresses]) for x in values
        ]

    @staticmethod
    def _dense(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(in_memory_order(array))

    def copy_back(self) -> None:
        for key, span in self._spans.items():
            if span.writable:
                view = in_memory_order(self._arrays[key])
                view[...] = self.memory[span].view(view.dtype).reshape(view.shape)
