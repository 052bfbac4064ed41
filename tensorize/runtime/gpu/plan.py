"""A launch plan, loaded on a GPU. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorize.runtime.gpu.blocks import Block, pieces_of
from tensorize.runtime.gpu.context import Context, Facts, Owned

EVERY = slice(None)


class LoadedPlan:
    """`steps` are an artifact's, or the same as lists.

    `earlier` had the same steps at other places, and lends what does not depend on those.
    """

    def __init__(
        self,
        context: Context,
        facts: Facts,
        files: Mapping[str, bytes],
        steps: Sequence[Any],
        weights: np.ndarray,
        arena_bytes: int,
        state_bytes: int = 0,
        earlier: LoadedPlan | None = None,
    ) -> None:
        self._steps = steps
        places = [place for _, arguments, _ in steps for place in arguments]

        def pieces(region: str, nbytes: int) -> list[range]:
            own = ((at, size) for name, at, size in places if name == region)
            return pieces_of(nbytes, own, context.allocation_bytes)

        blocks = {"arena": arena_bytes, "weights": weights.nbytes, "state": state_bytes}
        cut = {name: pieces(name, nbytes) for name, nbytes in blocks.items()}
        sizes = [*(len(x) for each in cut.values() for x in each), *(size for _, _, size in places)]
        facts = {**facts, "largest_allocation": max(sizes, default=0)}
        kernels = {symbol: facts["kernels"][symbol] for symbol, _, _ in steps}
        self._modules: dict[str, Owned]
        if earlier and facts["largest_allocation"] <= context.allocation_bytes:
            self._modules = earlier._modules
        else:
            units = dict.fromkeys(kernel["file"] for kernel in kernels.values())
            self._modules = {unit: context.load(facts, files, unit) for unit in units}
        self._launchers = {
            symbol: context.launcher(self._modules[kernel["file"]], symbol, kernel)
            for symbol, kernel in kernels.items()
        }
        self.arena = Block(context, cut["arena"])
        self._blocks: dict[str, Block] = {"arena": self.arena}
        self._blocks["weights"] = (
            earlier._blocks["weights"] if earlier else Block(context, cut["weights"])
        )
        if not earlier:
            self._blocks["weights"].upload(weights)
        if state_bytes:
            self.state = self._blocks["state"] = Block(context, cut["state"])
            self.state.fill(0)
        context.synchronize()

    def address(self, place: Sequence[Any], inputs: Sequence[int], outputs: Sequence[int]) -> int:
        """Given the device addresses of the inputs and the outputs."""
        region, at, _ = place
        if region in self._blocks:
            return self._blocks[region].address(at)
        return (inputs if region == "input" else outputs)[at]

    def enqueue(self, inputs: Sequence[int], outputs: Sequence[int], steps: slice = EVERY) -> None:
        for symbol, places, _ in self._steps[steps]:
            self._launchers[symbol]([self.address(x, inputs, outputs) for x in places])
