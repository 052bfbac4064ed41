"""A ring's tiles for tensor memory, and what they cost."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tensorize.intrin.nvidia.tcgen05_emitters import COLUMNS, LANES, columns_to_ask
from tensorize.intrin.nvidia.wgmma_emitters import GROUP
from tensorize.kernels.ring.problem import STEP_BYTES
from tensorize.kernels.ring.tiling import SHARED_BYTES_PER_CYCLE, TILE_ALIGNMENT, RingTiling
from tensorize.support.integers import round_up

# The columns of tensor memory that one instruction's A takes, and the most that a warp loads.
STEP_COLUMNS, PIECE_COLUMNS = STEP_BYTES // 4, 64
# A word of scales for each of 128 rows, in shared memory and in tensor memory.
ATOM_BYTES, ATOM_COLUMNS = 4 * LANES, 4
# The 16-bit multiply-accumulates of one processor in a cycle.
MATRIX_RATE = 4096


@dataclass(frozen=True, eq=False)
class TensorTiling(RingTiling):
    """A cluster is a pair of blocks that multiply as one. Consumers share a tile's columns."""

    KIND = ("cluster", "columns")

    def tidied(self) -> Self | None:
        if self.columns // self.piece % self.consumers:
            return replace(self, consumers=1).tidied()
        if self.problem.a_in_registers and self.slots > 2 and self.buffers < 2:
            fewer = replace(self, slots=self.slots - 1)
            if fewer.slots >= 4 or self.columns + self._other_columns > COLUMNS:
                return fewer.tidied()
        return super().tidied()

    @property
    def height(self) -> int:
        return LANES

    @property
    def b_rows(self) -> int:
        return self.columns // self.cluster

    @property
    def threads(self) -> int:
        """A further warp group converts A."""
        return super().threads + GROUP * self.problem.a_in_registers

    @property
    def piece(self) -> int:
        return math.gcd(self.columns, PIECE_COLUMNS)

    @property
    def can_share(self) -> bool:
        is_halved = self.columns % 32 == 0 and self.problem.b.can_cut(self.columns // 2)
        return super().can_share and is_halved

    @property
    def _other_columns(self) -> int:
        """Of tensor memory, after the sums."""
        held = self.slots * self.depth * STEP_COLUMNS * self.problem.a_in_registers
        return held + sum(self.scale_bytes) // ATOM_BYTES * ATOM_COLUMNS

    @property
    def words(self) -> int:
        """Of each row's scales, in a slot."""
        return (
            self.depth * self.record.extents_of("a_scale")["k"] // 4 if self.record.further else 0
        )

    @property
    def scale_bytes(self) -> tuple[int, int]:
        """Each block of a pair has those of all of B."""
        return 4 * self.words * LANES, 4 * self.words * self.columns

    @property
    def slot_bytes(self) -> int:
        return super().slot_bytes + round_up(sum(self.scale_bytes), TILE_ALIGNMENT)

    @property
    def buffers(self) -> int:
        """With two sets of sums, one is finished while the other is summed."""
        return 2 if 2 * self.columns + self._other_columns <= COLUMNS else 1

    @property
    def tensor_columns(self) -> int:
        return columns_to_ask(self.buffers * self.columns + self._other_columns)

    @property
    def barriers(self) -> int:
        """A third for each slot, two for each set of sums, and room for an address."""
        return 3 * self.slots + 2 * self.buffers + 1

    @property
    def fits(self) -> bool:
        has_words = self.words or not self.record.further
        return bool(has_words) and self.tensor_columns <= COLUMNS and super().fits

    @property
    def sizes(self) -> tuple[int, int, int]:
        return LANES, self.piece, self.buffers

    @cached_property
    def tile_cycles(self) -> tuple[float, float, float]:
        products = math.prod(self.block) * self.problem.item_bytes / 2 / MATRIX_RATE
        # Each byte is written once, and read once.
        return products, 2 * sum(self.loaded_bytes) / SHARED_BYTES_PER_CYCLE, self._copy_cycles(1)

    @property
    def _finishers(self) -> int:
        return self.consumers

    def _steady(self, loop: float, finish: float) -> float:
        return max(loop, finish) if self.buffers > 1 else loop + finish
