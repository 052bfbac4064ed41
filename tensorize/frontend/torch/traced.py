"""A graph of PyTorch's as ONNX nodes, with its sizes and its weights beside them. No torch here."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tensorize.sizes import Extent, Symbol
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.tensors import TensorSpec


class Input(NamedTuple):
    # As it lies in memory.
    spec: TensorSpec
    # The ONNX value that reads it.
    value: str
    # For a flat input, the shape and the strides of that value.
    view: tuple[Sequence[int], Sequence[int]] | None = None


@dataclass(frozen=True, eq=False)
class Traced:
    name: str
    # A serialised ModelProto. Its graph also reads the inputs, the weights and the extents by name.
    model: bytes
    inputs: tuple[Input, ...]
    outputs: tuple[TensorSpec, ...]
    weights: Mapping[str, np.ndarray]
    symbols: tuple[Symbol, ...]
    extents: Mapping[str, Extent]
    requirements: tuple[Requirement, ...] = ()
    # The same computation in PyTorch.
    module: Any = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process only compiles it."""
        return Traced, tuple(vars(replace(self, module=None)).values())

    def digest(self) -> bytes:
        """Of all that an artifact depends on."""
        symbols = [x.key for x in self.symbols], self.extents
        arrays = [(name, x.dtype.name, x.shape) for name, x in self.weights.items()]
        described = self.inputs, self.outputs, symbols, self.requirements, arrays
        digest = hashlib.sha256(repr(described).encode() + self.model)
        for array in self.weights.values():
            digest.update(array.reshape(-1).view(np.uint8).data)
        return digest.digest()
