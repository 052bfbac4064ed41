"""An exported program in PyTorch itself, as a reference and as a peer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensorize.frontend.torch.arrays import as_array, as_tensor


class Eager:
    def __init__(
        self,
        program: torch.export.ExportedProgram,
        arguments: Mapping[str, Any],
        results: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        """`arguments` are as they were traced. The `outputs` are among the `results`."""
        self._program, self._arguments = program, arguments
        self._results, self._outputs = results, outputs

    def bound(
        self, inputs: Mapping[str, np.ndarray], wrap: Callable[[Any], Any] = lambda module: module
    ) -> Callable[[], Any]:
        """One run on copies of the inputs."""

        def argument(name: str, traced: Any) -> Any:
            if isinstance(traced, torch.Tensor):
                return as_tensor(inputs[name]).to(traced.device)
            return int(inputs[name]) if name in inputs else traced

        flat = [argument(*x) for x in self._arguments.items()]
        positional, named = pytree.tree_unflatten(flat, self._program.call_spec.in_spec)
        module = wrap(self._program.module())
        return torch.no_grad()(lambda: module(*positional, **named))

    def arrays(self, result: Any) -> dict[str, np.ndarray]:
        named = dict(zip(self._results, pytree.tree_leaves(result), strict=True))
        return {name: as_array(torch.as_tensor(named[name])) for name in self._outputs}
