"""A, rounded to bytes: each block's codes, their scale, and their sum."""

from __future__ import annotations

import functools

import numpy as np
from tvm import tirx

from tensorize.kernels.cpu.blocks.space import Plan
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.cpu.whole_vectors import converted, filled, get, named, put, viewed
from tensorize.kernels.joining import point_of
from tensorize.kernels.kernel import Kernel
from tensorize.rules.blocks import LARGEST_CODE
from tensorize.support.integers import round_up
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Expr, constant, index, new_buffer, substitute


class Rows:
    def __init__(self, writer: CpuWriter, plan: Plan, product: Kernel, factor: int) -> None:
        """Each sum is stored times that factor. The rows that fill the last tile hold anything."""
        self.writer, self.plan, self.product, self.factor = writer, plan, product, factor
        blocks = round_up(plan.mapping.roles.shape.m, plan.rows) * plan.blocks
        self.words = new_buffer([blocks * plan.padded_steps], "int32", "codes_of_a")
        self.scales = new_buffer([blocks], "float32", "scales_of_a")
        self.sums = new_buffer([blocks], "int32", "sums_of_a")
        self.buffers = self.words, self.scales, self.sums

    def number(self, row: int | Expr, block: Expr) -> Expr:
        return row * self.plan.blocks + block

    def word(self, row: int | Expr, block: Expr, step: int) -> Expr:
        """In every lane."""
        at = self.number(row, block) * self.plan.padded_steps + step
        return tirx.Broadcast(get(self.writer, self.words, at), self.plan.lanes)

    def scale(self, row: int | Expr, block: Expr) -> Expr:
        return tirx.Broadcast(
            get(self.writer, self.scales, self.number(row, block)), self.plan.lanes
        )

    def sum(self, row: int | Expr, block: Expr) -> Expr:
        return tirx.Broadcast(get(self.writer, self.sums, self.number(row, block)), self.plan.lanes)

    def write(self, row: Expr) -> None:
        """Two passes, so that one block's division does not hold up the next block."""
        writer, plan, length = self.writer, self.plan, self.plan.mapping.block
        lanes = min(plan.machine.lanes, length)
        values = writer.allocate([plan.blocks * length], "float32", "row", on_stack=False)
        factors = writer.allocate([plan.blocks], "float32", "factors", on_stack=True)

        def vectors(block: Expr) -> list[Expr]:
            return [
                get(writer, values, block * length + at, lanes) for at in range(0, length, lanes)
            ]

        for k in writer.lanes(plan.blocks * length, lanes):
            point = point_of(self.product, row, index(0), k)
            writer.store(values, [k], substitute(self.product.stages[0].term.a, point))
        with writer.loop(plan.blocks, name="block") as block:
            # As integers, a NaN is the largest of all, and so reaches the scale.
            sizes = (
                viewed(x, "int32", lanes) & filled(0x7FFFFFFF, "int32", lanes)
                for x in vectors(block)
            )
            peak = _reduced("smax", functools.reduce(tirx.Max, sizes))
            put(writer, factors, block, tirx.reinterpret("float32", peak))
        for block in writer.lanes(plan.blocks, lanes):
            peak, top = get(writer, factors, block), f32(LARGEST_CODE)
            writer.store(self.scales, [self.number(row, block)], tirx.Div(peak, top))
            writer.store(factors, [block], tirx.Min(tirx.Div(top, peak), f32(np.finfo("f").max)))
        with writer.loop(plan.blocks, name="block") as block:
            factor = tirx.Broadcast(get(writer, factors, block), lanes)
            codes = [
                named(
                    writer, tirx.call_llvm_pure_intrin(f"int32x{lanes}", "llvm.lrint", x * factor)
                )
                for x in vectors(block)
            ]
            self._store(self.number(row, block), codes, lanes)

    def _store(self, number: Expr, codes: list[Expr], lanes: int) -> None:
        writer, plan, dot = self.writer, self.plan, self.plan.mapping.dot
        total = _reduced("add", functools.reduce(tirx.Add, codes))
        put(writer, self.sums, number, total * constant(self.factor, "int32"))
        whole = tirx.Shuffle(codes, list(range(len(codes) * lanes))) if codes[1:] else codes[0]
        narrow = converted(whole, "int8" if dot.shape.k == 4 else "int16")
        if dot.shape.k == 2:  # a mask takes a word's even bytes together, and then its odd ones
            order = [at + x for at in range(0, plan.mapping.block, 4) for x in (0, 2, 1, 3)]
            narrow = tirx.Shuffle([narrow], order)
        start = number * plan.padded_steps
        put(writer, self.words, start, viewed(narrow, "int32", plan.steps))
        if padding := plan.padded_steps - plan.steps:
            put(writer, self.words, start + plan.steps, filled(0, "int32", padding))


def _reduced(how: str, vector: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{how}", vector)
