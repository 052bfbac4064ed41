"""An attention whose K and V come by TMA, and how it is cut."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.nvidia.wgmma_emitters import GROUP, Panels
from tensorize.kernels.ring.feeds import Access, Feed, UnfedError, box_feed
from tensorize.kernels.ring.program import WARPS
from tensorize.kernels.ring.tiling import BARRIER_BYTES, TILE_ALIGNMENT, WARP_ROWS, WIDEST_LINE
from tensorize.kernels.simt.attention.problem import Problem
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.kernels.simt.device import FILLED_SHARE
from tensorize.sizes import is_fixed, typical
from tensorize.support.integers import round_up
from tensorize.tir.expressions import Axis, Expr, sizes_in
from tensorize.tir.storage import stored

SLOTS, ITEM_BYTES = 2, 2
# Room for any writer's.
MOST_BARRIERS = 16


@dataclass(frozen=True, eq=False)
class GroupPlan:
    """A warp holds what it would for `mma`, so `tiling` says all about its registers."""

    tiling: AttentionTiling
    # Of K and of V.
    feeds: tuple[Feed, Feed]
    records: tuple[Instruction, Instruction]

    @property
    def consumers(self) -> int:
        return self.tiling.warps // WARPS

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * GROUP

    @property
    def parts_to_fill(self) -> int:
        tiling = self.tiling
        needed = FILLED_SHARE * tiling.problem.device.processors / typical(tiling.blocks)
        return min(math.ceil(needed), typical(tiling.tiles)) if tiling.leaves_idle else 1

    @cached_property
    def sides(self) -> tuple[tuple[int, int], ...]:
        """The rows and the k of a tile of K, of V, and of the Q of one instruction."""
        tiling, (first, second) = self.tiling, (x.shape for x in self.records)
        return (tiling.keys, tiling.depth), (second.n, tiling.keys), (first.m, tiling.depth)

    @cached_property
    def layouts(self) -> tuple[Panels, ...]:
        def layout(across: bool, rows: int, depth: int) -> Panels:
            along, lines = (rows, depth) if across else (depth, rows)
            return Panels(across, math.gcd(along * ITEM_BYTES, WIDEST_LINE), lines)

        ways = *(feed.across for feed in self.feeds), False
        return tuple(layout(across, *sides) for across, sides in zip(ways, self.sides, strict=True))

    def loaded_bytes(self, side: int) -> int:
        return math.prod(self.sides[side]) * ITEM_BYTES

    def start(self, side: int, slot: Any = 0) -> Any:
        """In bytes. Q has a slot for each instruction's rows. Barriers are a fourth side."""
        sizes = [round_up(self.loaded_bytes(x), TILE_ALIGNMENT) for x in range(3)] + [BARRIER_BYTES]
        counts = SLOTS, SLOTS, self.tiling.rows // self.sides[2][0]
        earlier = zip(sizes[:side], counts, strict=False)
        return sum(size * count for size, count in earlier) + slot * sizes[side]

    @property
    def shared_bytes(self) -> int:
        return int(self.start(3, MOST_BARRIERS))


def group_plan(problem: Problem, offered: Sequence[Instruction]) -> GroupPlan:
    """Raises `UnfedError`, with a whole sentence."""
    attention, first, second = problem.attention, problem.handover.first, problem.handover.second
    extents = [x.extent for x in (problem.batch, problem.row, problem.key)]
    if not is_fixed(*extents) or sizes_in([attention.k, attention.v]):
        raise UnfedError("Its sizes vary, and a tensor map is made for one size.")
    if any(x.family != "mma" or x.a.staged_bytes != ITEM_BYTES for x in (first, second)):
        raise UnfedError("Its fused kernel takes only 16-bit floats.")
    if problem.q.across:
        raise UnfedError("Q has no neighbours along its heads.")
    feeds = (
        _feed("K", stored(attention.k, first.b.dtype), problem.heads, problem.key, problem.depth),
        _feed("V", stored(attention.v, second.b.dtype), problem.heads, problem.value, problem.key),
    )
    # The scores, their shares and the totals must fit a consumer's registers, beside any mask.
    is_roomy = problem.value.extent <= (64 if problem.score_reads else 128) >= problem.depth.extent
    keys = 128 if is_roomy and problem.key.extent > 64 and not problem.score_reads else 64
    lone, pair = (AttentionTiling(problem, x, WARP_ROWS, keys, 1, False) for x in (4, 8))
    rows = offered[0].shape.m
    fills = problem.row.extent > rows and problem.device.is_filled_by(pair.blocks)
    tiling = pair if fills or rows == pair.rows else lone

    def narrowest(like: Instruction, columns: int) -> Instruction:
        wide = [x for x in offered if x.types == like.types and x.shape.n >= columns]
        if not wide:
            raise UnfedError("Its heads are wider than an instruction.")
        return min(wide, key=lambda x: x.shape.n)

    plan = GroupPlan(tiling, feeds, (narrowest(first, keys), narrowest(second, tiling.columns)))
    if plan.shared_bytes > problem.device.shared_bytes:
        raise UnfedError("Its heads do not fit in shared memory.")
    return plan


def _feed(name: str, value: Expr, batch: Sequence[Axis], rows: Axis, k: Axis) -> Feed:
    try:
        access = Access.of(value, [*batch, rows, k])
        if not access.value.same_as(access.read):
            raise UnfedError("must be converted")
        return box_feed(access, batch, [rows], ((), [k]))
    except UnfedError as error:
        raise UnfedError(f"{name} {error}.") from None
