"""One launch: what it computes, apart from how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from collections.abc import Mapping as ReadOnlyDict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorize.frontend.quantised import Quantised
from tensorize.graph.ir import Constants, Stage
from tensorize.graph.mapping import Mapping
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.attention import Attention
from tensorize.sizes import Extent, Size
from tensorize.tir.expressions import Axis, Buffer

# The decisions that make one kernel out of a mapping. It is stored as JSON.
Config = ReadOnlyDict[str, int | str]
Knobs = dict[str, tuple[int | str, ...]]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stages over one-dimensional buffers, in their storage types (see `graph.storage`).

    With a mapping there is one stage, and its `value` is the fused epilogue. Otherwise the
    stages run in order for each point of `rows`, axes that they all share and do not list.
    """

    stages: tuple[Stage, ...]
    # The buffers that outlive the launch, in order of first use.
    parameters: tuple[Buffer, ...]
    constants: frozenset[Buffer]
    mapping: Mapping | None = None
    rows: tuple[Axis, ...] = ()
    # Buffers that live for one point of `rows`.
    temporaries: tuple[Buffer, ...] = ()
    # For the one stage of a fused attention, which has no `mapping` and no configuration.
    attention: Attention | None = None
    # The constants that it reads as codes (see `kernels.quantised`).
    quantised: ReadOnlyDict[Buffer, Quantised] = field(default_factory=dict)
    # For a launch that does the work of several kernels: those. It has all their stages, and the
    # configuration of the first that has a mapping.
    parts: tuple[Kernel, ...] = ()
    # Whether a denormal that it rounds to bfloat16 may become 0.
    may_flush: bool = False

    @property
    def leader(self) -> Kernel:
        """The kernel that its configuration is chosen, and tuned, for."""
        return next((x for x in self.parts if x.mapping), self)

    @property
    def source(self) -> str:
        return self.stages[-1].source

    @property
    def kind(self) -> str:
        """What its symbol starts with."""
        return "attention" if self.attention else "contraction" if self.mappings else "loops"

    @property
    def mappings(self) -> tuple[Mapping, ...]:
        """Of every product that it tiles."""
        if self.attention:
            return self.attention.mappings
        return tuple(x.mapping for x in self.parts or [self] if x.mapping)


@dataclass(frozen=True, eq=False)
class Packer:
    """Computes one of a kernel's arguments from its constants, at compile time."""

    nbytes: int
    # It fills an array of so many zero bytes.
    pack: Callable[[Constants, np.ndarray], None]


@dataclass(frozen=True)
class Scratch:
    """Memory that a kernel needs for the length of one launch."""

    nbytes: int


@dataclass(frozen=True)
class Sizes:
    """The value of each symbol in this run."""


# A position in `Kernel.parameters`, a packed constant, scratch memory, or the sizes.
Argument = int | Packer | Scratch | Sizes


@dataclass(frozen=True, eq=False)
class Code:
    """A scheduled, tensorized PrimFunc, and what to pass for each of its parameters."""

    function: Any
    arguments: tuple[Argument, ...]
    # For a GPU, where the grid varies. The function declares the largest, and skips the rest.
    blocks: Size | None = None
    # For each of the kernel's mappings, where it uses others than theirs.
    instructions: tuple[Instruction, ...] = ()
    # The multiply-accumulates that it really does, where its stages' extents give another count.
    macs: Extent | None = None


class Space(ABC):
    """The configurations of one mapped kernel."""

    # The host's threads that its knobs and features are for; 0 where those do not matter.
    threads: int = 0

    @property
    @abstractmethod
    def knobs(self) -> Knobs:
        """The values of each knob, the default's among them."""

    @property
    @abstractmethod
    def default(self) -> Config:
        """The analytic choice, which untuned models get."""

    @property
    def starts(self) -> list[Config]:
        """Configurations to try early, since no change of one knob in the default reaches them."""
        return []

    @abstractmethod
    def normalise(self, config: Config) -> Config | None:
        """One spelling for all configurations that give the same code; None if it is invalid."""

    @abstractmethod
    def features(self, config: Config) -> list[float]:
        """Numbers that predict speed, of the same length and meaning for every kernel."""

    def on_threads(self, threads: int | None) -> Space:
        """The same configurations and default, for so many threads or else for all cores."""
        return self
