"""What the matcher knows of a target."""

from dataclasses import dataclass

from tensorize.intrin import registry
from tensorize.intrin.instruction import Instruction, Unit


@dataclass(frozen=True)
class Chip:
    # As `--target` spells it.
    name: str
    # Tells chips apart in the database: for `host`, it names the processor.
    identity: str
    features: frozenset[str]
    # Every chip's kernels scale large matrices of quantised weights as they load them. Whether its
    # own do so for any operand.
    scales_every_operand: bool = False
    # Whether its bfloat16 instructions take a denormal for zero.
    flushes_bfloat16: bool = False

    @property
    def instructions(self) -> list[Instruction]:
        """Those that the matcher chooses among by itself."""
        return [record for record in registry.available(self.features) if not record.on_request]

    @property
    def on_request(self) -> list[Instruction]:
        return [record for record in registry.available(self.features) if record.on_request]

    @property
    def strongest_unit(self) -> Unit | None:
        units = (record.unit for record in self.instructions)
        return max(units, key=lambda unit: unit.strength, default=None)
