"""Intel's instructions."""

from tensorize.intrin.instruction import Instruction

INSTRUCTIONS: tuple[Instruction, ...] = ()
