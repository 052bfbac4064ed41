"""The facts about a mapped contraction that its CPU kernel and its search space share."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from tvm.ir import TensorLoad

from tensorize.intrin.instruction import GridEmitter, Shape
from tensorize.intrin.operands import InMemory
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.windows import Windows
from tensorize.kernels.kernel import Argument, Kernel
from tensorize.kernels.quantised import IN_STRIPS, reading_codes
from tensorize.kernels.strides import stride_in
from tensorize.rules.contraction import operands
from tensorize.sizes import Extent, is_fixed, typical
from tensorize.support.integers import ceil_div, round_up
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    as_choice,
    bytes_of,
    dtype_of,
    linear_form,
    loads_in,
    sizes_in,
    substitute,
    unravel,
    vars_in,
)
from tensorize.tir.storage import storage_type, stored

# Below this many instructions, waking a thread costs more than it saves.
LEAST_PARALLEL_STEPS = 3 << 14
# Fetching B takes as long as multiplying so many rows by it.
FETCH_ROWS = 3
LEAST_SYMMETRIC_SIDE = 128


class View(NamedTuple):
    """The choices that change what the tile sees of a contraction."""

    # Whether A and B change places, and m and n with them.
    swap: int = 0
    # How many consecutive k share a vector (see `k_lanes`).
    k_lanes: int = 1
    # Whether a convolution's windows are read where they lie (see `windows`).
    direct: int = 0


AS_MAPPED, DIRECT = View(), View(direct=1)


class Problem:
    def __init__(self, kernel: Kernel, machine: Machine, view: View = AS_MAPPED) -> None:
        assert kernel.mapping is not None
        opened, self._arguments = reading_codes(kernel, IN_STRIPS)
        (self.stage,) = opened.stages
        self.kernel, self.machine = kernel, machine
        self.roles, self.instruction = kernel.mapping.roles, kernel.mapping.instruction
        self.view, (a, b) = view, operands(self.stage)
        if view.swap:
            self.roles, a, b = self.roles.swapped(), b, a
        self.batches, (self.m, self.n, self.k) = self.roles.batches, self.roles.shape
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
        self.depth = max(1, (record.b.word_bytes if record else 4) // self.element_bytes)
        # The accumulators in one row of an instruction.
        self.lanes = self.step.n
        if view.k_lanes > 1:
            self.step, self.depth = Shape(1, self.lanes // view.k_lanes, view.k_lanes), view.k_lanes
        self.padded_k = round_up(self.k, self.step.k)
        # Such an instruction loads and stores its own tiles, and runs through all of k at once.
        self.in_memory = bool(record and isinstance(record.c, InMemory))
        self.grid = record.emit if record and isinstance(record.emit, GridEmitter) else None
        self.a_is_constant, self.b_is_constant = (
            all(read.source in kernel.constants for read in loads_in(x))
            and is_fixed(self.batches, rows, self.k)
            and not sizes_in(x)
            for x, rows in ((a, self.m), (b, self.n))
        )
        self.b_is_quantised = any(x.source not in set(kernel.parameters) for x in loads_in(b))

    @property
    def work(self) -> Extent:
        """In the time of one instruction."""
        vectors = ceil_div(self.n * self.view.k_lanes, self.machine.lanes)
        return self.batches * (self.m + FETCH_ROWS) * vectors * ceil_div(self.k, self.depth)

    @property
    def steps_over_least_parallel(self) -> float:
        return typical(self.work) / LEAST_PARALLEL_STEPS

    @property
    def is_worth_threads(self) -> bool:
        return self.steps_over_least_parallel >= 1

    def used_parameters(self) -> dict[Buffer, Argument]:
        """The kernel's arguments, but for those that only a packed constant is made from."""
        sides = ((self.a, self.a_is_constant), (self.b, self.b_is_constant))
        unpacked = [value for value, is_constant in sides if not is_constant]
        used = vars_in([self.stage.output, self.stage.value, *unpacked])
        return {buffer: argument for buffer, argument in self._arguments.items() if buffer in used}

    @cached_property
    def windows(self) -> Windows | None:
        """A's windows, if they are to be read where they lie, and can be."""
        if not self.view.direct or self.in_memory or self.a_is_constant or self.step.m > 1:
            return None
        assert self.kernel.mapping is not None
        if as_choice(self.a) and (self.view.swap or not self.kernel.mapping.may_skip_padding):
            return None
        found = Windows.find(self.a, self.roles)
        if found is None or found.run % self.step.k or (self.depth > 1 and found.stride > 1):
            return None
        return None if found.is_known and not found.share_inside else found  # all is padding

    def _stride_along(self, operand: Expr, axes: tuple[Axis, ...], extent: Extent) -> int | None:
        """The constant step in memory along a class of axes, for an operand that is a bare load."""
        if not isinstance(operand, TensorLoad):
            return None
        fused = Axis.new("fused", extent)
        address = substitute(operand.indices[0], unravel(fused.var, axes))
        address = Bounds([*self.stage.all_axes, fused]).simplify_index(address)
        form = linear_form(address, [fused])
        return None if form is None else 1 if extent == 1 else form[0][0]

    def runs_along_n(self, access: Expr) -> bool:
        return self._stride_along(access, self.roles.n, self.n) == 1

    @cached_property
    def a_stride(self) -> int | None:
        """A's stride along k, if the tile can read A where it lies."""
        if self.windows:
            return self.windows.stride
        stride = self._stride_along(self.a, self.roles.k, self.k)
        whole_lanes = self.depth == 1 or (stride == 1 and self.k == self.padded_k)
        return stride if whole_lanes and not self.in_memory and not self.a_is_constant else None

    @cached_property
    def a_can_be_prefetched(self) -> bool:
        """The address of a row that does not exist must be safe to compute."""
        return self.a_stride == 1 and not self.windows and not loads_in(self.a.indices)

    @cached_property
    def a_runs_along_k(self) -> bool:
        """Whether a copy of A reads it in vectors."""
        return any(
            stride_in(x.indices[0], k) == 1 for x in loads_in(self.a) for k in self.roles.k[-1:]
        )

    @cached_property
    def b_fits_in_place(self) -> bool:
        if self.b_is_constant or not is_fixed(self.n) or self.n < self.step.n:
            return False
        # Schedule.tensorize cannot bind two operands to one buffer, as `x @ x` would need.
        if {x.source for x in loads_in(self.a)} & {x.source for x in loads_in(self.b)}:
            return False
        if self.view.k_lanes == self.lanes:
            return self.b_runs_along_k and self.k == self.padded_k
        return self.depth == 1 and self.b_runs_along_n

    @cached_property
    def b_runs_along_n(self) -> bool:
        return self.runs_along_n(self.b)

    @cached_property
    def b_runs_along_k(self) -> bool:
        return self._stride_along(self.b, self.roles.k, self.k) == 1

    @cached_property
    def b_follows_k(self) -> bool:
        """Whether whatever it is computed from runs along k."""
        strides = {self._stride_along(x, self.roles.k, self.k) for x in loads_in(self.b)}
        return strides == {1} and not as_choice(self.b)

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether half of its result is worth copying from the other half."""
        assert self.kernel.mapping
        axes = {x.var for x in self.roles.m + self.roles.n}
        is_long = is_fixed(self.m, self.k) and min(self.m, self.k) >= LEAST_SYMMETRIC_SIDE
        is_even = (
            not vars_in(self.stage.value) & axes and len(self.roles.m) == len(self.roles.n) == 1
        )
        return self.kernel.mapping.is_symmetric and is_long and is_even

    @cached_property
    def streamed(self) -> list[Expr]:
        """The epilogue's accesses that run along n through a tensor too large for the cache."""
        accesses = [self.stage.written, *loads_in(self.stage.value)]
        return [
            access
            for access in {x.source: x for x in accesses}.values()
            if typical(bytes_of(access.source)) > self.machine.l2_bytes // 2
            and self.runs_along_n(access)
            and not loads_in(access.indices)
        ]

    @cached_property
    def stores_vectors(self) -> bool:
        return self.runs_along_n(self.stage.written)
