"""What CPU kernels need to know of a processor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    vector_registers: int
    cores: int
    # The private cache of one core.
    l2_bytes: int

    @property
    def lanes(self) -> int:
        """Of 32-bit values."""
        return self.vector_bytes // 4
