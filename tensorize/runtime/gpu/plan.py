"""A launch plan, loaded on a GPU. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorize.runtime.gpu.context import Context, Facts

EVERY = slice(None)


class LoadedPlan:
    """`steps` are an artifact's, or the same as lists."""

    def __init__(
        self,
        context: Context,
        facts: Facts,
        files: Mapping[str, bytes],
        steps: Sequence[Any],
        weights: np.ndarray,
        arena_bytes: int,
    ) -> None:
        self._steps = steps
        kernels = {symbol: facts["kernels"][symbol] for symbol, _, _ in steps}
        units = dict.fromkeys(kernel["file"] for kernel in kernels.values())
        self._modules = {unit: context.load(facts, files, unit) for unit in units}
        self._launchers = {
            symbol: context.launcher(self._modules[kernel["file"]], symbol, kernel)
            for symbol, kernel in kernels.items()
        }
        self.arena, self._weights = context.allocate(arena_bytes), context.allocate(weights.nbytes)
        context.upload(self._weights.handle, weights)
        context.synchronize()

    def enqueue(self, inputs: Sequence[int], outputs: Sequence[int], steps: slice = EVERY) -> None:
        """Launch the steps, with the inputs and outputs at these device addresses."""
        tensors = {"input": inputs, "output": outputs}
        blocks = {"arena": self.arena.handle, "weights": self._weights.handle}
        for symbol, places, _ in self._steps[steps]:
            addresses = [
                tensors[region][at] if region in tensors else blocks[region] + at
                for region, at, _ in places
            ]
            self._launchers[symbol](addresses)
