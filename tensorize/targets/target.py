"""What the stages need from a chip. One module per vendor provides it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from tensorize.frontend.actions import Scan
from tensorize.graph.ir import Opaque
from tensorize.graph.mapping import Mapping as StageMapping
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.attention import Attention, Instructions
from tensorize.kernels.kernel import Code, Config, Kernel, Space
from tensorize.kernels.simt.device import Device
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.steps import Step
from tensorize.targets.roofline import Roofline


@dataclass(frozen=True)
class Built:
    # What the artifact stores, by file name.
    files: Mapping[str, bytes]
    # What the executor must know, as JSON: required features, launch sizes.
    facts: Mapping[str, Any]
    # What `--emit` writes, by file name. Empty unless it was asked for.
    listings: Mapping[str, bytes] = field(default_factory=dict)
    # More of them, made from the finished artifact.
    exports: Callable[[Artifact], Mapping[str, bytes]] = field(default=lambda artifact: {})


class Target(Protocol):
    """Every question that a target is asked. One that inherits from this gets the defaults."""

    # The name of the executor that runs its artifacts.
    executor: ClassVar[str]
    # The libraries that a bundle can time beside its kernels.
    peers: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:  # at run time it would stand in the way of a dataclass's field

        @property
        def chip(self) -> Chip:
            """What the matcher knows of it."""

    @property
    def roofline(self) -> Roofline: ...

    @property
    def device(self) -> Device | None:
        """A GPU's lanes, memories and limits. A CPU has none."""
        return None

    @property
    def is_native(self) -> bool:
        """Whether its code can be linked into a module that TVM builds for this machine."""
        return False

    def as_issued(self, record: Instruction) -> Instruction:
        """With the shape that it has on this chip, or on a typical one, where that varies."""
        return record

    def requested_for(self, kernel: Kernel) -> Instruction | str:
        """Which of its mapping's `requested` the kernel uses by default, or why it can use none."""
        return f"{self.chip.name} has no kernel for that instruction."

    def takes_as_it_lies(self, kernel: Kernel, operand: str) -> bool:
        """Whether its best kernel reads "a" or "b" as fast as it would a plain copy."""
        return True

    def may_split(self, mapping: StageMapping) -> bool:
        """Whether its best kernel could also take such a product in parts of k."""
        return True

    def parts_of_attention(self, attention: Attention) -> int:
        """How many blocks should share the keys of one query."""
        return 1

    def accept(self, code: Code, source: str) -> None:
        """Raise if the chip cannot run the code that was written for the node `source`."""
        return None

    def attention_instructions(self, attention: Attention) -> Instructions | None:
        """Those that its fused kernel would use, or None to leave this attention unfused.

        `attention.instructions` are the matcher's choice. Others must hold the same values. They
        are turned down if the user forced an instruction, and for more than a few queries if
        their unit is weaker. Layouts, the epilogue and the types in memory are not final yet, so
        the answer must not need them.
        """

    def space(self, kernel: Kernel) -> Space:
        """The configurations of a kernel that has a mapping."""

    def generate(self, kernel: Kernel, config: Config | None) -> Code:
        """`config` is a normalised one for a kernel with a mapping, and otherwise None."""

    def generate_attention(self, attention: Attention) -> Code:
        """For an attention that it accepted, whose `instructions` are those that it named."""

    def flushing(self, code: Code) -> Code:
        """For `build` alone: faster code, if a denormal that is rounded to bfloat16 may be 0."""
        return code

    def generate_opaque(self, node: Opaque) -> Code:
        """Its arguments are positions in `node.arguments`."""

    def generate_routine(self, function: Any, scan: Scan | None) -> Code:
        """For a loop over independent rows. Its arguments are positions among the parameters."""

    def check_binaries(self, artifact: Artifact) -> None:
        """Raises if a binary is not made of the text that stands for it under emulation."""
        return

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        """Compile the functions, by symbol, that the steps launch."""
