"""One way to cut a contraction into tiles for warp groups, and what it costs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import ATOM_LINES, GROUP, Panels
from tensorize.kernels.hopper.feeds import Feed
from tensorize.kernels.hopper.im2col import ImageFeed
from tensorize.kernels.hopper.problem import STEP_BYTES, FedContraction
from tensorize.support.integers import ceil_div, round_up
from tensorize.tir.expressions import extent_of

WIDEST_LINE, LONGEST_BOX, BARRIER_BYTES = 128, 256, 8
# A tile starts where the swizzle's pattern does.
TILE_ALIGNMENT = ATOM_LINES * WIDEST_LINE
# With two consumers, the three groups start with a third of the registers each, and the producer
# gives most of its own away.
ENTRY_REGISTERS, PRODUCER_REGISTERS, CONSUMER_REGISTERS = 168, 40, 232
# What a consumer needs besides its sums and its fragments.
SPARE_REGISTERS = 56
# A warp's rows of one instruction's sums.
WARP_ROWS = 16
# Round figures for the estimate: what one processor does in a cycle, and then times in cycles.
MATRIX_RATE, SHARED_BYTES_PER_CYCLE, ALONE_BYTES_PER_CYCLE = 2048, 128, 64
HANDOVER, COPY = 60, 12


@dataclass(frozen=True, eq=False)
class GroupTiling:
    problem: FedContraction
    # A consumer's sums. The columns are its instruction's n.
    rows: int
    columns: int
    consumers: int
    # Whether each consumer has tiles of its own, and finishes one while the other multiplies.
    # If not, they share each tile, one above the other.
    alternate: int
    # The instructions along k for each slot, and the slots of the ring.
    depth: int
    slots: int
    # Whether results pass through shared memory, for TMA to store.
    relay: int
    # The blocks that share each tile of B.
    cluster: int

    @property
    def record(self) -> Instruction:
        return self.problem.records[self.columns]

    @property
    def sharers(self) -> int:
        """The consumers that read each slot."""
        return 1 if self.alternate else self.consumers

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * GROUP

    @cached_property
    def block(self) -> Shape:
        return Shape(self.sharers * self.rows, self.columns, self.depth * self.record.shape.k)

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

        problem = self.problem
        return layout(problem.a, self.block.m, ROWS), layout(problem.b, self.columns, self.columns)

    @cached_property
    def loaded_bytes(self) -> tuple[int, int]:
        a, b = (feed.access.item_bytes * self.block.k for feed in (self.problem.a, self.problem.b))
        return a * self.block.m, b * self.block.n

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
    def relays(self) -> int:
        """The pieces that a warp has room for, so that it fills one while another leaves."""
        pieces = self.rows // ROWS * self.columns * self.problem.result_bytes
        return 1 if pieces // self.relay_layout.line_bytes % 2 else 2

    @property
    def relay_bytes(self) -> int:
        """For each warp."""
        return self.relay * self.relays * self.relay_layout.panel_bytes

    @property
    def can_share(self) -> bool:
        """Whether its tiles pair up, and half of B's lines are whole patterns of the swizzle."""
        is_even = self.counts.m % 2 == 0 and self.layouts[1].lines % (2 * ATOM_LINES) == 0
        return is_even and not isinstance(self.problem.b, ImageFeed)

    @property
    def relay_start(self) -> int:
        return self.slots * sum(self.tile_bytes)

    @property
    def barriers_start(self) -> int:
        return self.relay_start + 4 * self.consumers * self.relay_bytes

    @property
    def shared_bytes(self) -> int:
        """A full and an empty barrier for each slot, and one for each consumer's turn."""
        return self.barriers_start + (2 * self.slots + self.consumers) * BARRIER_BYTES

    @cached_property
    def registers(self) -> int:
        """An estimate, for each of a consumer's threads."""
        sums = self.rows * self.columns // GROUP * (2 if self.problem.promotes else 1)
        fragments = self.rows * self.depth * STEP_BYTES // (4 * GROUP)
        return sums + 2 * fragments * self.problem.a_in_registers + SPARE_REGISTERS

    @property
    def fits(self) -> bool:
        problem = self.problem
        most = CONSUMER_REGISTERS if self.consumers > 1 else problem.device.thread_registers
        return (
            self.registers <= most
            and self.shared_bytes <= problem.device.shared_bytes
            and max(self.block) <= LONGEST_BOX
            and all(layout.line_bytes >= 16 for layout in self.layouts)
            and problem.a.can_cut(self.block.m)
            and problem.b.can_cut(self.block.n)
        )

    @cached_property
    def tile_cycles(self) -> tuple[float, float, float]:
        """What one slot takes of the multipliers, shared memory and global memory."""
        problem, (a, b) = self.problem, self.loaded_bytes
        products = math.prod(self.block) * problem.item_bytes / 2 / MATRIX_RATE
        # Every instruction reads all of its B, and lanes that load their own A meet in the banks.
        shared = a * (3 if problem.a_in_registers else 2) + b * (1 + self.block.m // ROWS)
        rate = problem.device.pace.bytes_per_cycle * problem.device.processors / self.blocks
        sides = list(zip((a, b // self.cluster), self.layouts, strict=True))
        moved = sum(nbytes * max(1, 64 / layout.line_bytes) for nbytes, layout in sides)
        copies = a // self.layouts[0].panel_bytes + b // self.layouts[1].panel_bytes
        memory = moved / min(rate, ALONE_BYTES_PER_CYCLE) + copies * COPY
        return products, shared / SHARED_BYTES_PER_CYCLE, memory

    @cached_property
    def cycles(self) -> float:
        """An estimate that serves to rank tilings. It is no prediction of time."""
        problem, (products, shared, memory) = self.problem, self.tile_cycles
        # A consumer that waits for each slot's products leaves a gap, which only another can fill.
        drains = (problem.a_in_registers or problem.promotes) and self.sharers == 1
        busy = max(products + (shared / 2 + 2 * HANDOVER) * drains, shared, memory)
        # The slot that is being multiplied cannot be filled.
        is_whole = self.slots >= self.counts.k * ceil_div(self.tiles, self.blocks)
        wait = 0 if is_whole else (problem.device.pace.latency + memory) / (self.slots - 1)
        slot = max(busy, wait) + (products + shared + memory + wait) / 16 + HANDOVER
        # Lanes that store their own sums trade them first, and wait for their turn at the cache.
        each = 1 / 48 if self.relay else 1 / 24 + problem.result_bytes / 48
        each += problem.result_operations / GROUP
        finish = self.block.m * self.block.n * each + problem.device.pace.latency / 4
        tiles, loop = ceil_div(self.tiles, self.blocks), self.counts.k * slot
        steady = max(loop, (loop + finish) / 2) if self.alternate else loop + finish
        return self.cluster * problem.device.pace.latency + (tiles - 1) * steady + loop + finish
