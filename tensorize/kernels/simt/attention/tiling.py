"""One way to cut an attention into blocks and warps, what it costs, and the choice among them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from tensorize.intrin.instruction import Instruction, Unit
from tensorize.intrin.lanes import operand_of
from tensorize.kernels.simt.attention.handover import Handover
from tensorize.kernels.simt.attention.problem import Problem
from tensorize.kernels.simt.tiles import BANK_BYTES, Layout
from tensorize.kernels.simt.tiling import (
    BARRIER,
    LEAST_MACS,
    PLAIN_RATE,
    SCHEDULERS,
    layout_for,
    loads_for,
    staging_registers,
)
from tensorize.sizes import Extent, is_fixed, largest, typical
from tensorize.support.integers import ceil_div, round_up

# The most registers that ordinary arithmetic can name, where a matrix unit has more.
MOST_REGISTERS = 256
# The registers that take fragments of K or V from shared memory at once.
STREAMED_REGISTERS = 16
EDGE_REGISTERS = 16
# The softmax's instructions for each score, and for each lane's row in each tile.
SCORE_WORK, ROW_WORK = 7, 24
# Time grows with the square of a length, so tiles for one that varies must suit a long one.
LONG = 1024


def at_length(length: Extent) -> int:
    return max(typical(length), min(largest(length), LONG))


@dataclass(frozen=True, eq=False)
class AttentionTiling:
    problem: Problem
    # A block's warps. Each has queries of its own, and reads all of a tile of K and of V.
    warps: int
    warp_rows: int
    # In one tile.
    keys: int
    # The blocks that share a row of the result, and each compute its scores.
    slices: int
    # Whether Q stays in registers, or is read from shared memory for each tile.
    holds_queries: bool

    @cached_property
    def handover(self) -> Handover:
        return replace(self.problem.handover, queries=self.warp_rows, keys=self.keys)

    @property
    def threads(self) -> int:
        return self.warps * self.problem.device.lanes

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    @property
    def depth(self) -> int:
        return round_up(self.problem.depth.extent, self.problem.handover.first.shape.k)

    @property
    def fragment(self) -> tuple[int, int]:
        """The queries of one instruction, and its keys or columns."""
        sides, shape = self.problem.handover.sides, self.problem.handover.first.shape
        return getattr(shape, sides.query), getattr(shape, sides.other)

    @property
    def columns(self) -> int:
        return round_up(ceil_div(self.problem.value.extent, self.slices), self.fragment[1])

    @property
    def row_blocks(self) -> Extent:
        return ceil_div(self.problem.row.extent, self.rows)

    @property
    def blocks(self) -> Extent:
        return self.problem.batch.extent * self.slices * self.row_blocks

    @property
    def leaves_idle(self) -> bool:
        """Whether it has too few blocks, for an attention that takes longer than its launch."""
        problem, blocks = self.problem, self.blocks
        is_large = is_fixed(blocks) and typical(problem.attention.macs) >= LEAST_MACS
        return is_large and not problem.device.is_filled_by(typical(blocks))

    @property
    def tiles(self) -> Extent:
        return ceil_div(self.problem.key.extent, self.keys)

    def streamed_at_once(self, instruction: Instruction, count: int) -> int:
        """How many of `count` fragments of K or V are loaded before they are multiplied."""
        words = operand_of(instruction, self.problem.handover.sides.streamed).words
        return math.gcd(count, max(STREAMED_REGISTERS // words, 1))

    @cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout]:
        """Of Q, K and V."""
        problem, threads = self.problem, self.threads
        q = layout_for(problem.q, (self.rows, self.depth), problem.device, threads)
        k = layout_for(problem.k, (self.keys, self.depth), problem.device, threads)
        return q, k, layout_for(problem.v, (self.columns, self.keys), problem.device, threads)

    @property
    def starts(self) -> tuple[int, int, int]:
        """In shared memory. Once Q is in registers, V takes its place."""
        _, k, v = (layout.nbytes for layout in self.layouts)
        return k if self.holds_queries else k + v, 0, k

    @cached_property
    def shared_bytes(self) -> int:
        return max(at + x.nbytes for at, x in zip(self.starts, self.layouts, strict=True))

    @cached_property
    def _fragment_words(self) -> tuple[int, int, int]:
        """What a lane reads of all of Q, and of a tile of K and of V."""
        way, (queries, others) = self.problem.handover, self.fragment
        steps = self.depth // way.first.shape.k, self.keys // way.second.shape.k
        return (
            self.warp_rows // queries * steps[0] * self.problem.q.operand.words,
            self.keys // others * steps[0] * self.problem.k.operand.words,
            self.columns // others * steps[1] * self.problem.v.operand.words,
        )

    @cached_property
    def registers(self) -> int:
        """An estimate, for each thread."""
        problem, device, way = self.problem, self.problem.device, self.handover
        sums = self.warp_rows * (self.keys + self.columns) // device.lanes
        queries = self._fragment_words[0]
        if not self.holds_queries:
            queries //= self.depth // way.first.shape.k
        shares = way.shares.registers * operand_of(way.second, way.sides.own).bits // 32
        streams = list(zip((problem.k, problem.v), self.layouts[1:], strict=True))
        staging = max(staging_registers(*x, device, self.threads) for x in streams)
        for matrix, layout in streams:
            if layout.lines.bit_count() + layout.line_bytes.bit_count() > 2:
                # A thread's pieces are no equal distances apart, so each keeps its addresses.
                staging += 2 * ceil_div(loads_for(matrix, layout, self.threads), self.threads)
        rows = 2 * way.along("q").registers
        fixed = STREAMED_REGISTERS + device.spare_registers
        return sums + queries + shares + staging + rows + fixed + self._scoring_words

    @property
    def _scoring_words(self) -> int:
        """Compilers load all of a tile's masks at once, and keep the positions that they test."""
        problem, words = self.problem, 0
        rows, keys = (self.handover.along(axis).registers for axis in "qk")
        for uses_row, uses_key, nbytes in problem.score_reads:
            words += rows**uses_row * keys**uses_key * ceil_div(nbytes, 4)
        has_edges = problem.attention.causal or problem.key.extent % self.keys
        return words + EDGE_REGISTERS * bool(has_edges)

    @cached_property
    def resident(self) -> int:
        if self.registers > MOST_REGISTERS:
            return 0
        return self.problem.device.resident(self.threads, self.registers, self.shared_bytes)

    @cached_property
    def cycles(self) -> float:
        """An estimate that serves to rank tilings. It is no prediction of time."""
        problem, device, first = self.problem, self.problem.device, self.problem.handover.first
        bits, members = operand_of(first, "a").bits, typical(problem.members)
        rate = device.matrix_rate * 16 / bits if first.unit is Unit.MATRIX else PLAIN_RATE
        products = self.rows * self.keys * (self.depth + self.columns) / rate
        row_work = ROW_WORK << len(problem.handover.row_lanes)
        softmax = self.rows * (self.keys * SCORE_WORK + self.columns + row_work) / PLAIN_RATE
        q, k, v = (x.lines * x.line_bytes for x in self.layouts)
        words = sum(self._fragment_words[self.holds_queries :])
        shared = (4 * self.threads * words + k + v) / BANK_BYTES
        streams = zip((problem.k, problem.v), self.layouts[1:], strict=True)
        issue = sum(loads_for(*x, self.threads) for x in streams) * SCHEDULERS / device.lanes

        row_blocks = ceil_div(at_length(problem.attention.query.extent) * members, self.rows)
        blocks = max(typical(problem.batch.extent) * self.slices * row_blocks, 1)
        each = ceil_div(blocks, device.processors)
        together = min(each, self.resident)
        slowdown = max(1, SCHEDULERS / (together * self.warps))
        # Barriers keep a block's warps in step, so only another block's products hide its softmax.
        unhidden = min(products, softmax) / min(together, 2)
        arithmetic = (max(products, softmax) + unhidden) * slowdown
        memory = max((k + v) / device.pace.bytes_per_cycle, issue) * slowdown
        busy = max(arithmetic, shared, memory) + 0.25 * (arithmetic + shared + memory)
        tile = max(together * busy, 2 * device.pace.latency) + device.pace.latency / 4 + 2 * BARRIER
        tiles: float = ceil_div(at_length(problem.key.extent), self.keys * problem.parts)
        if problem.attention.causal:  # half, and all that the diagonal touches
            tiles = min(tiles, (tiles + max(self.rows / members / self.keys, 1)) / 2)
        ends = (
            device.pace.latency
            + together * (q + 4 * self.rows * self.columns) / device.pace.bytes_per_cycle
        )
        return each / together * (tiles * tile + ends)


def tilings_of(problem: Problem) -> Iterator[AttentionTiling]:
    """Those that fit shared memory."""

    def doubling(least: int, most: int) -> list[int]:
        return [least << i for i in range(max(most // least, 1).bit_length())]

    way, device = problem.handover, problem.device
    for warps, rows, keys, slices, holds_queries in product(
        doubling(1, min(device.most_warps, 256 // device.lanes)),
        doubling(way.queries, 32),
        doubling(way.keys, 128),
        (1, 2, 4),
        (True, False),
    ):
        tiling = AttentionTiling(problem, warps, rows, keys, slices, holds_queries)
        has_no_idle_slice = (slices - 1) * tiling.columns < problem.value.extent
        if has_no_idle_slice and tiling.shared_bytes <= device.shared_bytes:
            yield tiling


def best_tiling(problem: Problem) -> AttentionTiling:
    """If none fits the registers, the one that spills least."""
    tilings = list(tilings_of(problem))
    if fitting := [x for x in tilings if x.resident]:
        return min(fitting, key=lambda x: (x.slices, x.leaves_idle, x.cycles, x.registers))
    return min(tilings, key=lambda x: x.registers)
