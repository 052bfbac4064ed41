"""A configuration of the SME kernel, and what follows from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from tensorize.intrin.arm.emitters import OuterProduct
from tensorize.intrin.arm.routine import MOST_OPERATIONS, Routine, Transpose
from tensorize.kernels.cpu.tiling import Tiling
from tensorize.kernels.cpu.varying import blocks_for
from tensorize.kernels.sme.problem import SmeProblem
from tensorize.kernels.sme.way_out import Epilogue, split_epilogue
from tensorize.sizes import Extent, is_fixed


@dataclass(frozen=True)
class Plan:
    problem: SmeProblem
    # What can be done on the way out of ZA, for each value of `fuse`.
    epilogues: tuple[Epilogue, Epilogue]
    # The arrangement of the accumulators' tiles.
    rows: int
    columns: int
    # The columns of one panel of B.
    panel: int
    # Into how many blocks each class is cut. A task is one row block of one column block.
    # All but the last are of one size.
    row_blocks: int
    column_blocks: int
    transpose: str
    # Steps of k in one pass of the main loop.
    unroll: int
    pack_b: int
    fuse: int

    @property
    def epilogue(self) -> Epilogue:
        return self.epilogues[self.fuse]

    @cached_property
    def output_stride(self) -> int | None:
        """None if the sums go to a tile in the cache, for the rest of the epilogue."""
        _, rest, result = self.epilogue
        return self.problem.output_stride(result) if rest.same_as(result) else None

    @cached_property
    def tiling(self) -> Tiling:
        """How tasks are cut and operands staged. The order asks for all of B to be packed first."""
        problem = self.problem
        return Tiling(
            problem,
            rows=self.rows * problem.tile_side // problem.step.m,
            columns=self.panel // problem.step.n,
            row_blocks=self.row_blocks,
            column_blocks=self.column_blocks,
            k_blocks=1,
            order="mnk",
            stage_a=int(not (problem.a_lies_in_rows or problem.a_lies_in_columns)),
            pack_b=self.pack_b,
            prefetch=0,
        )

    @property
    def task_rows(self) -> int:
        return _at_most(self.problem.m, self.tiling.task_row_tiles * self.tiling.tile_m)

    @property
    def task_columns(self) -> int:
        return _at_most(self.problem.n, self.tiling.task_panels * self.panel)

    @property
    def a_strides(self) -> tuple[int, int]:
        """Along m and along k, in elements."""
        if self.tiling.stage_a:
            return self.tiling.a_row_length, 1
        return self.problem.row_stride(self.problem.a) or 0, self.problem.a_stride or 0

    @property
    def b_stride(self) -> int:
        """In words."""
        return self.panel if self.pack_b else self.problem.b_stride or 0

    @property
    def c_stride(self) -> int:
        return self.task_columns if self.output_stride is None else self.output_stride

    @property
    def routine(self) -> Routine:
        problem = self.problem
        assert isinstance(problem.record.emit, OuterProduct)
        return Routine(
            problem.record.emit.mnemonic,
            problem.element_bytes,
            problem.word_bytes,
            problem.extensions,
            self.rows,
            self.columns,
            problem.words if is_fixed(problem.words) else None,
            Transpose(self.transpose),
            self.unroll,
            tuple(step.operation for step in self.epilogue.steps),
        )


def _at_most(extent: Extent, share: Extent) -> Extent:
    return min(extent, share) if is_fixed(extent) else share


def stretched(usual: Plan, problem: SmeProblem) -> Plan:
    """The plan for extents that vary, from the one that was chosen for their typical sizes."""
    # At a typical size of 1, rows may seem to lie as columns do.
    transpose = Transpose.AHEAD if usual.transpose == Transpose.NONE else usual.transpose
    plan = replace(
        usual,
        problem=problem,
        epilogues=(split_epilogue(problem, 0), split_epilogue(problem, MOST_OPERATIONS)),
        transpose=str(Transpose.NONE if problem.a_lies_in_columns else transpose),
        unroll=usual.unroll if is_fixed(problem.words) else 1,
        pack_b=int(usual.pack_b or problem.b_stride is None),
    )
    return replace(
        plan,
        row_blocks=blocks_for(plan.tiling.row_tiles, usual.row_blocks, usual.tiling.row_tiles),
        column_blocks=blocks_for(plan.tiling.panels, usual.column_blocks, usual.tiling.panels),
    )
