"""A convolution's windows, read where they lie: one run of channels for each tap."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.evaluate import evaluate
from tensorize.graph.mapping import Roles
from tensorize.sizes import is_fixed
from tensorize.tir.expressions import (
    Axis,
    Expr,
    as_choice,
    extent_of,
    is_index_condition,
    is_zero,
    linear_form,
    loads_in,
    sizes_in,
    vars_in,
)

# Shorter runs cost more to find than to copy.
SHORTEST_RUN = 8
# The most pairs of a row and a tap to look through.
LARGEST_TABLE = 1 << 24


@dataclass(frozen=True, eq=False)
class Windows:
    read: Expr
    # Whether an element is the tensor's, and not a zero of its padding.
    guard: Expr
    rows: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    # The elements of k that follow each tap, and the distance between them.
    run: int
    stride: int
    _patterns: dict[int, tuple[list[int], list[int], float]] = field(default_factory=dict)

    @staticmethod
    def find(a: Expr, roles: Roles) -> Windows | None:
        guard, read = tirx.const(True, "bool"), a
        if (choice := as_choice(a)) and is_zero(choice[2]) and is_index_condition(choice[0]):
            guard, read = choice[:2]
        if not isinstance(read, TensorLoad) or loads_in(read.indices):
            return None
        guarded = vars_in(guard)
        run, stride, taps = 1, 0, list(roles.k)
        while taps and taps[-1].var not in guarded:
            form = linear_form(read.indices[0], taps[-1:])
            if form is None or (run != 1 and form[0][0] != run * stride):
                break
            stride = stride if run != 1 else form[0][0]
            run *= taps.pop().extent
        if not is_fixed(run, stride, extent_of(taps)) or run < SHORTEST_RUN or stride < 1:
            return None
        if guarded & {axis.var for axis in roles.batch}:
            return None
        found = Windows(read, guard, roles.m, tuple(taps), run, stride)
        return None if found.is_known and extent_of([*roles.m, *taps]) > LARGEST_TABLE else found

    @property
    def is_known(self) -> bool:
        """Whether every run has its padding in the same places."""
        return is_fixed(extent_of(self.rows)) and not sizes_in(self.guard)

    def patterns(self, height: int, at_edge: bool) -> list[int]:
        """Each set of rows, as bits, that some tap finds inside the tensor in some tile."""
        full, edge, _ = self._survey(height)
        return edge if at_edge else full

    @property
    def share_inside(self) -> float:
        return self._survey(1)[2]

    def _survey(self, height: int) -> tuple[list[int], list[int], float]:
        if height not in self._patterns:
            count = extent_of(self.rows)
            inside = evaluate(self.guard, self.rows + self.taps, {}).reshape(count, -1)
            padded = np.pad(inside, [(0, -count % height), (0, 0)])
            bits = sum(padded[row::height].astype(np.int32) << row for row in range(height))
            full, edge = (
                [int(x) for x in np.unique(tiles) if x]
                for tiles in np.split(bits, [count // height])
            )
            self._patterns[height] = full, edge, float(inside.mean())
        return self._patterns[height]
