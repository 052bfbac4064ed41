"""One way to cut a contraction into the tiles of a ring, and what it costs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.nvidia.wgmma_emitters import ATOM_LINES, GROUP, Panels
from tensorize.kernels.kernel import Knobs
from tensorize.kernels.ring.feeds import Feed
from tensorize.kernels.ring.problem import FedContraction
from tensorize.support.integers import ceil_div, round_up
from tensorize.tir.expressions import extent_of

WIDEST_LINE, LONGEST_BOX, BARRIER_BYTES = 128, 256, 8
# A tile starts where the swizzle's pattern does.
TILE_ALIGNMENT = ATOM_LINES * WIDEST_LINE
# The rows of the sums that a warp finishes at once.
WARP_ROWS = 16
# Of an instruction's many widths, those that are worth trying.
USUAL_COLUMNS = (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
MOST_SLOTS = 8
# Round figures for the estimate: what one processor moves in a cycle, and then times in cycles.
SHARED_BYTES_PER_CYCLE, ALONE_BYTES_PER_CYCLE = 128, 64
HANDOVER, COPY = 60, 12


def up_to(values: list[int] | tuple[int, ...], needed: int) -> tuple[int, ...]:
    return tuple(values[: 1 + sum(x < needed for x in values)])


@dataclass(frozen=True, eq=False)
class RingTiling(ABC):
    problem: FedContraction
    # Its instruction's n.
    columns: int
    # The warp groups that finish sums.
    consumers: int
    # The instructions along k for each slot, and the slots of the ring.
    depth: int
    slots: int
    # Whether results pass through shared memory, for TMA to store.
    relay: int
    # The blocks that share each tile of B.
    cluster: int

    # The knobs that set a configuration's kind apart.
    KIND: ClassVar[tuple[str, ...]]

    @classmethod
    def knobs(cls, problem: FedContraction) -> Knobs:
        """Its fields' values."""
        widths = [x for x in sorted(problem.records) if problem.b.can_cut(x)]
        usual = [x for x in widths if x in USUAL_COLUMNS] or widths
        return {
            "columns": up_to(usual, problem.roles.shape.n),
            "consumers": (1, 2),
            "depth": up_to((1, 2, 4, 8), math.ceil(problem.depth / problem.step)),
            "slots": tuple(range(2, MOST_SLOTS + 1)),
            "relay": (0, 1),
            "cluster": (1, 2),
        }

    def tidied(self) -> Self | None:
        """Without slots that do not fit or would never be filled, and choices that cannot hold."""
        tiling = self if self.can_share else replace(self, cluster=1)
        uses = tiling.counts.k * math.ceil(tiling.tiles / tiling.blocks)
        slots = min(tiling.slots, max(uses, 2))
        tiling = replace(tiling, slots=slots, relay=tiling.relay * tiling.can_relay)
        excess = max(tiling.shared_bytes - self.problem.device.shared_bytes, 0)
        tiling = replace(tiling, slots=slots - math.ceil(excess / tiling.slot_bytes))
        return tiling if tiling.slots >= 2 and tiling.fits else None

    @property
    def record(self) -> Instruction:
        return self.problem.records[self.columns]

    @property
    @abstractmethod
    def height(self) -> int:
        """The rows of a block's tile."""

    @property
    def b_rows(self) -> int:
        """Those that one block holds."""
        return self.columns

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * GROUP

    @cached_property
    def block(self) -> Shape:
        return Shape(self.height, self.columns, self.depth * self.problem.step)

    @cached_property
    def inner_count(self) -> int:
        return ceil_div(self.problem.depth, self.block.k)

    @cached_property
    def counts(self) -> Shape:
        m, n, _ = self.problem.roles.shape
        along_k = extent_of(self.problem.outer_k) * self.inner_count
        return Shape(ceil_div(m, self.block.m), ceil_div(n, self.block.n), along_k)

    @property
    def tiles(self) -> int:
        return self.problem.roles.batches * self.counts.m * self.counts.n

    @property
    def blocks(self) -> int:
        return min(self.tiles, self.problem.device.processors // self.cluster * self.cluster)

    @property
    def leaves_idle(self) -> bool:
        return not self.problem.device.is_filled_by(self.blocks)

    @cached_property
    def band(self) -> int:
        """The rows of tiles that are taken together, so that a wave covers about a square."""
        square = math.sqrt(self.blocks * self.block.n / self.block.m)
        return min(self.counts.m, 1 << round(math.log2(max(square, self.cluster))))

    @cached_property
    def layouts(self) -> tuple[Panels, Panels]:
        def layout(feed: Feed, rows: int, least: int) -> Panels:
            along, lines = (least, self.block.k) if feed.across else (self.block.k, rows)
            width = math.gcd(along * feed.access.item_bytes, WIDEST_LINE)
            return Panels(feed.across, width, lines)

        problem, least = self.problem, self.record.shape.m
        return layout(problem.a, self.block.m, least), layout(problem.b, self.b_rows, self.b_rows)

    @cached_property
    def loaded_bytes(self) -> tuple[int, int]:
        a, b = (feed.access.item_bytes * self.block.k for feed in (self.problem.a, self.problem.b))
        return a * self.block.m, b * self.b_rows

    @cached_property
    def tile_bytes(self) -> tuple[int, int]:
        a, b = (round_up(nbytes, TILE_ALIGNMENT) for nbytes in self.loaded_bytes)
        return a, b

    @property
    def relay_layout(self) -> Panels:
        """Of the piece that a warp stores at once."""
        return Panels(
            False, math.gcd(self.columns * self.problem.result_bytes, WIDEST_LINE), WARP_ROWS
        )

    @property
    def can_relay(self) -> bool:
        return self.problem.result is not None and self.relay_layout.line_bytes >= 64

    @property
    def slot_bytes(self) -> int:
        return sum(self.tile_bytes)

    @property
    def relays(self) -> int:
        """The pieces that a warp has room for, so that it fills one while another leaves."""
        return 2

    @property
    def relay_bytes(self) -> int:
        """For each warp."""
        return self.relay * self.relays * self.relay_layout.panel_bytes

    @property
    def can_share(self) -> bool:
        return self.counts.m % 2 == 0

    @property
    def relay_start(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def barriers_start(self) -> int:
        return self.relay_start + 4 * self.consumers * self.relay_bytes

    @property
    @abstractmethod
    def barriers(self) -> int:
        """The first are a full and an empty one for each slot."""

    @property
    def shared_bytes(self) -> int:
        return self.barriers_start + self.barriers * BARRIER_BYTES

    @property
    def fits(self) -> bool:
        problem = self.problem
        return (
            self.shared_bytes <= problem.device.shared_bytes
            and max(self.block) <= LONGEST_BOX
            and all(layout.line_bytes >= 16 for layout in self.layouts)
            and problem.a.can_cut(self.block.m)
            and problem.b.can_cut(self.b_rows)
        )

    def _copy_cycles(self, b_share: float) -> float:
        """For one slot, of whose B the block copies such a share."""
        problem, (a, b) = self.problem, self.loaded_bytes
        rate = problem.device.pace.bytes_per_cycle * problem.device.processors / self.blocks
        sides = list(zip((a, b * b_share), self.layouts, strict=True))
        moved = sum(nbytes * max(1, 64 / layout.line_bytes) for nbytes, layout in sides)
        copies = a // self.layouts[0].panel_bytes + b // self.layouts[1].panel_bytes
        return moved / min(rate, ALONE_BYTES_PER_CYCLE) + copies * COPY

    @property
    @abstractmethod
    def tile_cycles(self) -> tuple[float, float, float]:
        """What one slot takes of the multipliers, shared memory and global memory."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, int, int]:
        """For a cost model: a consumer's rows, its registers, and the tiles that are under way."""

    @property
    def _gap(self) -> float:
        """The cycles for which the multipliers rest after each slot."""
        return 0

    @property
    def _finishers(self) -> int:
        """How many times as fast as one warp group a tile is finished."""
        return 1

    @cached_property
    def cycles(self) -> float:
        """An estimate that serves to rank tilings. It is no prediction of time."""
        problem, (products, shared, memory) = self.problem, self.tile_cycles
        busy = max(products + self._gap, shared, memory)
        # The slot that is being multiplied cannot be filled.
        is_whole = self.slots >= self.counts.k * ceil_div(self.tiles, self.blocks)
        wait = 0 if is_whole else (problem.device.pace.latency + memory) / (self.slots - 1)
        slot = max(busy, wait) + (products + shared + memory + wait) / 16 + HANDOVER
        # Lanes that store their own sums trade them first, and wait for their turn at the cache.
        each = 1 / 48 if self.relay else 1 / 24 + problem.result_bytes / 48
        each += problem.result_operations / GROUP / self._finishers
        finish = self.block.m * self.block.n * each + problem.device.pace.latency / 4
        tiles, loop = ceil_div(self.tiles, self.blocks), self.counts.k * slot
        steady = self._steady(loop, finish)
        return self.cluster * problem.device.pace.latency + (tiles - 1) * steady + loop + finish

    @abstractmethod
    def _steady(self, loop: float, finish: float) -> float:
        """The cycles from one tile to the next."""
