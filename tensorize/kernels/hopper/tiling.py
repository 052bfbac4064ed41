"""A ring's tiles for warp groups, and what they cost."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import ATOM_LINES, GROUP
from tensorize.kernels.kernel import Knobs
from tensorize.kernels.ring.im2col import ImageFeed
from tensorize.kernels.ring.problem import STEP_BYTES, FedContraction
from tensorize.kernels.ring.tiling import HANDOVER, SHARED_BYTES_PER_CYCLE, RingTiling, up_to

# With two consumers, the three groups start with a third of the registers each, and the producer
# gives most of its own away.
ENTRY_REGISTERS, PRODUCER_REGISTERS, CONSUMER_REGISTERS = 168, 40, 232
# What a consumer needs besides its sums and its fragments.
SPARE_REGISTERS = 56
# The 16-bit multiply-accumulates of one processor in a cycle.
MATRIX_RATE = 2048


def promotes(problem: FedContraction) -> bool:
    """The chip adds fp8 products with too few bits, so each slot's sum is added to another."""
    return problem.contraction.promotes or problem.contraction.record.a.dtype.startswith("float8")


@dataclass(frozen=True, eq=False)
class GroupTiling(RingTiling):
    # Of a consumer's sums.
    rows: int
    # Whether each consumer has tiles of its own, and finishes one while the other multiplies.
    # If not, they share each tile, one above the other.
    alternate: int

    KIND = ("alternate", "rows", "columns", "consumers")

    @classmethod
    def knobs(cls, problem: FedContraction) -> Knobs:
        knobs = super().knobs(problem)
        # Tuning must not trade accuracy: no more than 128 products of fp8 are summed in few bits.
        knobs["depth"] = knobs["depth"][: 3 if promotes(problem) else None]
        first = {x: knobs[x] for x in ("columns", "consumers")}
        rows = up_to((ROWS, 2 * ROWS), problem.roles.shape.m)
        return {"rows": rows, **first, "alternate": (0, 1), **knobs}

    def tidied(self) -> Self | None:
        if self.alternate and (self.consumers == 1 or self.tiles <= self.blocks):
            return replace(self, consumers=1, alternate=0).tidied()
        if self.sharers > 1 and self.rows >= self.problem.roles.shape.m:
            return None
        return super().tidied()

    @property
    def sharers(self) -> int:
        """The consumers that read each slot."""
        return 1 if self.alternate else self.consumers

    @property
    def height(self) -> int:
        return self.sharers * self.rows

    @property
    def relays(self) -> int:
        pieces = self.rows // ROWS * self.columns * self.problem.result_bytes
        return 1 if pieces // self.relay_layout.line_bytes % 2 else 2

    @property
    def can_share(self) -> bool:
        """Half of B's lines must be whole patterns of the swizzle."""
        is_even = super().can_share and self.layouts[1].lines % (2 * ATOM_LINES) == 0
        return is_even and not isinstance(self.problem.b, ImageFeed)

    @property
    def barriers(self) -> int:
        """With one for each consumer's turn."""
        return 2 * self.slots + self.consumers

    @cached_property
    def registers(self) -> int:
        """An estimate, for each of a consumer's threads."""
        sums = self.rows * self.columns // GROUP * (2 if promotes(self.problem) else 1)
        fragments = self.rows * self.depth * STEP_BYTES // (4 * GROUP)
        return sums + 2 * fragments * self.problem.a_in_registers + SPARE_REGISTERS

    @property
    def fits(self) -> bool:
        most = CONSUMER_REGISTERS if self.consumers > 1 else self.problem.device.thread_registers
        return self.registers <= most and super().fits

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.rows, self.registers, 1 + self.alternate

    @cached_property
    def tile_cycles(self) -> tuple[float, float, float]:
        problem, (a, b) = self.problem, self.loaded_bytes
        products = math.prod(self.block) * problem.item_bytes / 2 / MATRIX_RATE
        # Every instruction reads all of its B, and lanes that load their own A meet in the banks.
        shared = a * (3 if problem.a_in_registers else 2) + b * (1 + self.block.m // ROWS)
        return products, shared / SHARED_BYTES_PER_CYCLE, self._copy_cycles(1 / self.cluster)

    @property
    def _gap(self) -> float:
        """A consumer that waits for each slot's products leaves one, which another could fill."""
        drains = (self.problem.a_in_registers or promotes(self.problem)) and self.sharers == 1
        return (self.tile_cycles[1] / 2 + 2 * HANDOVER) * drains

    def _steady(self, loop: float, finish: float) -> float:
        return max(loop, (loop + finish) / 2) if self.alternate else loop + finish
