"""The facts about a mapped contraction that its CPU kernel and its search space share."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from tvm.ir import TensorLoad

from tensorize.graph.expressions import (
    Axis,
    Bounds,
    Expr,
    bytes_of,
    dtype_of,
    linear_form,
    load,
    loads_in,
    substitute,
    unravel,
)
from tensorize.graph.storage import storage_type, stored
from tensorize.intrin.instruction import Shape
from tensorize.intrin.operands import InMemory
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.kernel import Kernel
from tensorize.rules.contraction import operands
from tensorize.runtime.memory import round_up

# Below this many instructions, waking a thread costs more than it saves.
LEAST_PARALLEL_STEPS = 3 << 14


class Problem:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        assert kernel.mapping is not None
        (self.stage,) = kernel.stages
        self.kernel, self.machine = kernel, machine
        self.roles, self.instruction = kernel.mapping.roles, kernel.mapping.instruction
        self.batches, (self.m, self.n, self.k) = self.roles.batches, self.roles.shape
        a, b = operands(self.stage)
        self.total_type = dtype_of(a)
        if record := self.instruction:
            self.step, types = record.shape, (record.a.staged_dtype, record.b.staged_dtype)
        else:
            lanes = machine.vector_bytes // np.dtype(self.total_type).itemsize
            self.step, types = Shape(1, lanes, 1), (self.total_type, self.total_type)
        # The operands as the tile reads them.
        self.a, self.b = stored(a, types[0]), stored(b, types[1])
        self.element_bytes = np.dtype(storage_type(types[1])).itemsize
        # How many consecutive k of one column lie side by side in the packed B.
        self.depth = max(1, 4 // self.element_bytes)
        self.padded_k = round_up(self.k, self.step.k)
        # Such an instruction loads and stores its own tiles, and runs through all of k at once.
        self.in_memory = bool(record and isinstance(record.c, InMemory))
        self.a_is_constant, self.b_is_constant = (
            all(read.source in kernel.constants for read in loads_in(x)) for x in (a, b)
        )

    @property
    def is_worth_threads(self) -> bool:
        vectors = -(-self.n // self.machine.lanes)
        return self.batches * self.m * vectors * self.k >= LEAST_PARALLEL_STEPS * self.depth

    def _stride_along(self, operand: Expr, axes: tuple[Axis, ...], extent: int) -> int | None:
        """The constant step in memory along a class of axes, for an operand that is a bare load."""
        if not isinstance(operand, TensorLoad):
            return None
        fused = Axis.new("fused", extent)
        address = substitute(operand.indices[0], unravel(fused.var, axes))
        address = Bounds([*self.stage.all_axes, fused]).simplify_index(address)
        form = linear_form(address, [fused])
        return None if form is None else 1 if extent == 1 else form[0][0]

    @cached_property
    def a_stride(self) -> int | None:
        """A's stride along k, if the tile can read A where it lies."""
        stride = self._stride_along(self.a, self.roles.k, self.k)
        whole_lanes = self.depth == 1 or (stride == 1 and self.k == self.padded_k)
        return stride if whole_lanes and not self.in_memory and not self.a_is_constant else None

    @cached_property
    def b_fits_in_place(self) -> bool:
        if self.b_is_constant or self.depth > 1 or self.n < self.step.n:
            return False
        # Schedule.tensorize cannot bind two operands to one buffer, as `x @ x` would need.
        if {x.source for x in loads_in(self.a)} & {x.source for x in loads_in(self.b)}:
            return False
        return self._stride_along(self.b, self.roles.n, self.n) == 1

    @cached_property
    def b_runs_along_k(self) -> bool:
        return self.depth == 1 and self._stride_along(self.b, self.roles.k, self.k) == 1

    @cached_property
    def streamed(self) -> list[Expr]:
        """The epilogue's accesses that run along n through a tensor too large for the cache."""
        accesses = [load(self.stage.output, self.stage.indices), *loads_in(self.stage.value)]
        return [
            access
            for access in {x.source: x for x in accesses}.values()
            if bytes_of(access.source) > self.machine.l2_bytes // 2
            and self._stride_along(access, self.roles.n, self.n) == 1
            and not loads_in(access.indices)
        ]

    @cached_property
    def stores_vectors(self) -> bool:
        written = load(self.stage.output, self.stage.indices)
        return self._stride_along(written, self.roles.n, self.n) == 1
