"""The facts about a contraction that its SME kernel and its search space share."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from tensorize.intrin.arm.routine import LONGEST_VECTOR_BYTES
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.kernel import Kernel
from tensorize.sizes import typical
from tensorize.tir.expressions import Expr, dtype_of, vars_in

# Below this many products of words, waking a thread costs more than it saves.
LEAST_PARALLEL_PRODUCTS = 1 << 21


class SmeProblem(Problem):
    def __init__(
        self, kernel: Kernel, machine: Machine, features: frozenset[str], vector_bytes: int | None
    ) -> None:
        """`vector_bytes` is the chip's, if known. It guides choices; no result depends on it."""
        super().__init__(kernel, machine)
        assert self.instruction is not None
        self.record, self.vector_bytes = self.instruction, vector_bytes
        self.extensions = tuple(sorted(self.record.needs | features & {"sme2"}))
        self.word_bytes = np.dtype(self.total_type).itemsize
        self.words = self.padded_k // self.depth
        # Operands are cut so that they fill tiles of this side, and so any smaller ones.
        self.tile_side = (vector_bytes or LONGEST_VECTOR_BYTES) // self.word_bytes

    @property
    def steps_over_least_parallel(self) -> float:
        return typical(self.roles.macs) / self.depth / LEAST_PARALLEL_PRODUCTS

    def row_stride(self, access: Expr) -> int | None:
        return _forwards(self._stride_along(access, self.roles.m, self.m))

    @cached_property
    def a_lies_in_rows(self) -> bool:
        return self.a_stride == 1 and self.row_stride(self.a) is not None

    @cached_property
    def a_lies_in_columns(self) -> bool:
        """As an outer product takes it."""
        in_place = (
            _forwards(self.a_stride) is not None and self.depth == 1 and not self.a_lies_in_rows
        )
        return in_place and self.row_stride(self.a) == 1

    @cached_property
    def b_stride(self) -> int | None:
        """B's stride along k, if it can be read where it lies."""
        fits = self.depth == 1 and not self.b_is_constant and self.runs_along_n(self.b)
        return _forwards(self._stride_along(self.b, self.roles.k, self.k)) if fits else None

    def output_stride(self, value: Expr) -> int | None:
        """The output's stride along m, if rows of ZA that hold this value can be stored in it."""
        written = self.stage.written
        fits = dtype_of(value) == dtype_of(written) and self.runs_along_n(written)
        return self.row_stride(written) if fits else None

    def varies(self, value: Expr) -> tuple[bool, bool]:
        """Whether it does so from row to row, and from column to column."""
        used = vars_in(value)
        return any(x.var in used for x in self.roles.m), any(x.var in used for x in self.roles.n)


def _forwards(stride: int | None) -> int | None:
    """An intrinsic's regions start at their first row."""
    return None if stride is None or stride < 0 else stride
