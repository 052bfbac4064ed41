"""A configuration of the tiled kernel, and what follows from it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from tensorize.kernels.cpu.problem import LEAST_PARALLEL_STEPS, Problem
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.rules.long_sums import BLOCK_CHAIN, SHORT_CHAIN, may_drift
from tensorize.sizes import is_fixed, largest, typical
from tensorize.support.integers import ALIGNMENT, ceil_div, round_up

ORDERS = ("nkm", "mnk", "knm")
# A staged ahead is shared by the tasks of one row block, as long as it stays in the cache.
LARGEST_SHARED_A = 8 << 20


class Staging(Enum):
    CONSTANT = auto()  # packed at compile time
    IN_PLACE = auto()  # read where it lies
    AHEAD = auto()  # all of it, before the first tile
    ON_THE_WAY = auto()  # by each task, just before it is used


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    # The tile of accumulators, in instructions.
    rows: int
    columns: int
    # Into how many blocks each class is cut. A task is one row block of one column block.
    row_blocks: int
    column_blocks: int
    k_blocks: int
    # A task's loops over row tiles, column panels and k blocks, outermost first.
    order: str
    stage_a: int
    pack_b: int
    prefetch: int
    # Into how many parts k is cut for threads, each with `k_blocks` blocks and sums of its own.
    k_parts: int = 1
    # "yes" and "no" overrule `Problem.is_worth_threads`.
    threaded: str = "auto"
    # Whether each tile fetches the next one's rows of an A that is read in place.
    prefetch_a: int = 0
    # Whether a tile's last block of k fetches the epilogue's tensors, as a sole block always does.
    prefetch_c: int = 0

    @property
    def is_threaded(self) -> bool:
        return self.problem.is_worth_threads if self.threaded == "auto" else self.threaded == "yes"

    def uses_threads(self, writer: CpuWriter) -> bool:
        """In any run."""
        if is_fixed(self.problem.work) or self.threaded != "auto":
            return self.is_threaded
        return writer.shares(self.problem.work, LEAST_PARALLEL_STEPS)

    @property
    def tile_m(self) -> int:
        return self.rows * self.problem.step.m

    @property
    def tile_n(self) -> int:
        return self.columns * self.problem.step.n

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.problem.m, self.tile_m)

    @property
    def panels(self) -> int:
        return ceil_div(self.problem.n, self.tile_n)

    @property
    def task_row_tiles(self) -> int:
        return ceil_div(self.row_tiles, self.row_blocks)

    @property
    def task_panels(self) -> int:
        return ceil_div(self.panels, self.column_blocks)

    @property
    def tasks(self) -> int:
        return self.problem.batches * self.k_parts * self.row_blocks * self.column_blocks

    @property
    def steps(self) -> int:
        """Instructions along k."""
        return self.problem.padded_k // self.problem.step.k

    @property
    def block_steps(self) -> int:
        return ceil_div(self.steps, self.k_parts * self.k_blocks)

    @property
    def may_drift(self) -> bool:
        """Whether k is so long that each chain of it must start from zero."""
        reduction = self.problem.stage.reduction
        assert reduction is not None
        return not self.problem.in_memory and may_drift(reduction, largest(self.steps), BLOCK_CHAIN)

    @property
    def chain_steps(self) -> int:
        """Short chains cost up to a tenth of the speed, so a model's usual layers have longer."""
        most = SHORT_CHAIN if typical(self.steps) > 16 * BLOCK_CHAIN else BLOCK_CHAIN
        if not is_fixed(self.block_steps):
            return most
        return ceil_div(self.block_steps, ceil_div(self.block_steps, most))

    @property
    def partial_type(self) -> str:
        """Of the sums that wait for the next chain or block of k."""
        are_many = self.may_drift and largest(self.steps) > SHORT_CHAIN * self.chain_steps
        return "float64" if are_many else self.problem.total_type

    @property
    def tile_width(self) -> int:
        """The accumulators in one row of a tile."""
        return self.columns * self.problem.lanes

    @property
    def part_rows(self) -> int:
        """The rows of one part's sums, which are kept tile after tile."""
        return self.problem.batches * self.panels * self.row_tiles * self.tile_m

    @property
    def a_row_length(self) -> int:
        """Of staged A. An odd number of cache lines keeps a tile's rows in different sets."""
        line = ALIGNMENT // self.problem.element_bytes
        return (ceil_div(self.problem.padded_k, line) // 2 * 2 + 1) * line

    @property
    def a_rows(self) -> int:
        """Of staged A, for one batch."""
        return round_up(self.problem.m, self.problem.step.m)

    @property
    def a_staging(self) -> Staging:
        problem = self.problem
        if problem.a_is_constant:
            return Staging.CONSTANT
        if not self.stage_a:
            return Staging.IN_PLACE
        size = problem.batches * self.a_rows * self.a_row_length * problem.element_bytes
        shared = self.column_blocks * self.k_parts != 1 and typical(size) <= LARGEST_SHARED_A
        return Staging.AHEAD if shared else Staging.ON_THE_WAY

    @property
    def b_staging(self) -> Staging:
        if self.problem.b_is_constant:
            return Staging.CONSTANT
        if not self.pack_b:
            return Staging.IN_PLACE
        reused = self.row_blocks != 1 or self.order == "mnk"
        return Staging.AHEAD if reused else Staging.ON_THE_WAY

    @property
    def b_moves_along_n(self) -> bool:
        """Whether the next block of B that a task reads lies beside this one, and not below."""
        return self.order == "knm" or self.k_blocks == 1
