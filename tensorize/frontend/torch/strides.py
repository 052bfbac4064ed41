"""How a traced tensor lies in memory."""

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorize.frontend.torch.symbols import hint_of


def memory_order(fake: torch.Tensor) -> list[int]:
    """Its axes, from the outermost in memory. Those of one element stay where they are."""
    strides = [hint_of(n) or 0 for n in fake.stride()]
    long = [axis for axis, n in enumerate(fake.shape) if hint_of(n) != 1]
    ordered = iter(sorted(long, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in long else axis for axis in range(fake.ndim)]


def is_dense(fake: torch.Tensor) -> bool:
    """Whether, at all sizes, its elements fill a stretch of memory, each once."""
    count = 1
    for axis in reversed(memory_order(fake)):
        extent = fake.shape[axis]
        if not statically_known_true((fake.stride(axis) == count) | (extent == 1)):
            return statically_known_true(fake.numel() == 0)
        count *= extent
    return True
