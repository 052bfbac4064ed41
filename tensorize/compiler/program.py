"""What the passes leave: a model cut into kernels, with no configuration chosen yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tensorize.compiler.flow import Schedule
from tensorize.graph.ir import Graph, Opaque
from tensorize.kernels.kernel import Kernel
from tensorize.runtime.steps import Let, items_in
from tensorize.sizes import Symbol
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.tensors import TensorSpec, symbols_in_shapes
from tensorize.targets.target import Target


@dataclass(frozen=True, eq=False)
class Program:
    target: Target
    # Flattened, and with the constants of its bodies too.
    graph: Graph
    schedule: Schedule
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    requirements: tuple[Requirement, ...] = ()
    attachments: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def kernels(self) -> Sequence[Kernel | Opaque]:
        return self.schedule.kernels

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that vary, in the order in which kernels are given them."""
        computed = (x.symbol for x in items_in(self.schedule.block) if isinstance(x, Let))
        return tuple(dict.fromkeys([*symbols_in_shapes(self.inputs), *computed]))
