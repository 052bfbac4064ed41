"""Host memory for kernels."""

import numpy as np

ALIGNMENT = 64


def aligned_bytes(count: int) -> np.ndarray:
    """Zero bytes that start on a cache line."""
    block = np.zeros(count + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + count]


def round_up(count: int, step: int = ALIGNMENT) -> int:
    return -(-count // step) * step
