"""Sums over very many keys would drift in float32, so now and then they are put aside."""

from __future__ import annotations

from collections.abc import Callable

from tensorize.intrin.lanes_tir import fragments
from tensorize.kernels.simt.attention.products import Products
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.rules.long_sums import BLOCK_CHAIN, LONGEST_CHAIN
from tensorize.sizes import largest
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Expr, load


def needs_bank(tiling: AttentionTiling) -> bool:
    """Narrower operands lose more by their rounding."""
    is_long = largest(tiling.problem.key.extent) > LONGEST_CHAIN
    return is_long and tiling.handover.second.a.dtype == "float32"


class Bank:
    def __init__(self, products: Products) -> None:
        self.products, self.program, self.softmax = products, products.program, products.softmax
        self.totals = self.program.declare(
            fragments(products.way.second, "c", products.totals.grid)
        )
        # `decay` is the product of the rows' since the last deposit.
        self.sums, self.decay = (
            self.program.array(x, self.softmax.rows.registers, "float32") for x in ("sums", "decay")
        )
        self._for_each(lambda _, kept, __: self.program.assign(kept, f32(0)))
        self._restart()

    def after_tile(self, tile: Expr) -> None:
        program, period = self.program, max(1, BLOCK_CHAIN // self.products.tiling.keys)
        with self.softmax.each_row() as row:
            decay = load(self.decay, [row])
            program.assign(decay, decay * load(self.softmax.decay, [row]))

        def deposit(running: Expr, kept: Expr, decay: Expr) -> None:
            program.assign(kept, kept * decay + running)
            program.assign(running, f32(0))

        with program.when((tile + 1) % period < 1):
            self._for_each(deposit)
            self._restart()

    def withdraw(self) -> None:
        self._for_each(lambda total, kept, decay: self.program.assign(total, kept * decay + total))

    def _restart(self) -> None:
        with self.softmax.each_row() as row:
            self.program.assign(load(self.decay, [row]), f32(1))

    def _for_each(self, write: Callable[[Expr, Expr, Expr], None]) -> None:
        """It is given a running sum, what was put aside of it, and that one's factor."""
        totals = self.products.totals
        with self.softmax.each_row() as row:
            write(*(load(x, [row]) for x in (self.softmax.sums, self.sums, self.decay)))
        with totals.each(0, totals.fragments) as (total, row):
            write(total, load(self.totals, total.indices), load(self.decay, [row]))
