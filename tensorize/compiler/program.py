"""What the passes leave: a model cut into kernels, with no configuration chosen yet."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorize.graph.ir import Graph, Opaque
from tensorize.kernels.kernel import Kernel
from tensorize.sizes import Symbol
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.tensors import TensorSpec, symbols_in_shapes
from tensorize.targets.target import Target


@dataclass(frozen=True, eq=False)
class Program:
    target: Target
    # Flattened.
    graph: Graph
    # In the order of their launches.
    kernels: Sequence[Kernel | Opaque]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    requirements: tuple[Requirement, ...] = ()

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that vary, in the order in which kernels are given them."""
        return tuple(symbols_in_shapes(self.inputs))
