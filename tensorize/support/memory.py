"""Host memory for kernels."""

import ctypes
import functools
import math
import os

import numpy as np

from tensorize.support.errors import TensorizeError
from tensorize.support.integers import ALIGNMENT

LARGE = 1 << 16


def check_room(count: int) -> None:
    """Linux may grant more than it has, and end the process only once that is used."""
    if count > (total := installed_bytes()):
        raise TensorizeError(
            f"This takes at least {count / 2**30:,.0f} GiB of memory, and the machine has "
            f"{total / 2**30:,.0f} GiB. Give smaller sizes."
        )


@functools.cache
def installed_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def aligned_bytes(count: int) -> np.ndarray:
    """Zero bytes that start on a cache line."""
    check_room(count)
    block = np.zeros(count + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + count]


def new_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A large one starts on a cache line, so that no vector store is split."""
    if (count := math.prod(shape) * dtype.itemsize) < LARGE:
        return np.empty(shape, dtype)
    check_room(count)
    block = np.empty(count + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % ALIGNMENT
    return np.ndarray(shape, dtype, block, start)
