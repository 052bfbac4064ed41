"""Depthwise convolutions and pools: a window that slides over vectors of channels.

A block of neighbouring results stays in registers, so each vector of a row is loaded once for
all the windows that hold it. The blocks at a row's ends have code of their own, and the others
test no column.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from tvm import tirx
from tvm.ir import Call

from tensorize.graph.evaluate import evaluate
from tensorize.kernels.code import SERIAL, UNROLLED
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.vectors import CpuWriter, is_long
from tensorize.kernels.sliding import Sliding
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    Var,
    as_choice,
    collect,
    conjuncts,
    dtype_of,
    is_index_condition,
    linear_form,
    load,
    rewrite,
    sizes_in,
    substitute,
    vars_in,
)

# With little to share, it pays more to read memory nearly in order.
NARROW_BLOCK = 2


class SlidingWriter:
    def __init__(self, writer: CpuWriter, sliding: Sliding, machine: Machine) -> None:
        assert sliding.stage.reduction
        self.writer, self.stage, self.reduction = writer, sliding.stage, sliding.stage.reduction
        self.column, self.tap, self.channel = sliding.column, sliding.tap, sliding.channel
        self.dtype = dtype_of(self.reduction.total)
        self.lanes = machine.vector_bytes // max(4, np.dtype(self.dtype).itemsize)
        # A register for each result, one for the data under it, and a few for the weights.
        most = machine.vector_registers // 2 - 2 if sliding.overlaps else NARROW_BLOCK
        self.width = ceil_div(self.column.extent, ceil_div(self.column.extent, most))
        choices = map(as_choice, collect(self.reduction.term, (Call, tirx.Select)))
        guards = [x[0] for x in choices if x and is_index_condition(x[0])]
        self.tests = tests = conjuncts(guards[0]) if len(guards) == 1 else []
        in_row = {self.column.var, self.tap.var}
        self.row_tests = [x for x in tests if not vars_in(x) & {*in_row, self.channel.var}]
        self.column_tests = [x for x in tests if vars_in(x) <= in_row and not sizes_in(x)]

    def write(self, parallel: bool) -> None:
        rows = [axis for axis in self.stage.axes if axis not in (self.column, self.channel)]
        for row in self.writer.points(rows, parallel):
            for first, count, is_inside in self._blocks():
                for channel, lanes in self.writer.chunks(self.channel.extent, self.lanes):
                    corner = row | {self.column.var: first, self.channel.var: channel}
                    totals = self._totals(corner, count, lanes, is_inside)
                    self._epilogue(corner, totals, count, lanes)

    def _blocks(self) -> Iterator[tuple[Expr, int, bool]]:
        """The first column of each, its columns, and whether its windows are all in the row."""
        inside = np.ones(self.column.extent, bool)
        for test in self.column_tests:
            inside &= evaluate(test, [self.column, self.tap], {}).all(axis=1)
        blocks = np.split(inside, range(self.width, len(inside), self.width))
        done = 0
        for (count, is_inside), alike in groupby((len(x), bool(x.all())) for x in blocks):
            repeats = len(list(alike))
            with self.writer.loop(repeats, name="block") as block:
                yield done + block * count, count, is_inside
            done += repeats * count

    def _term(self, passed: list[Expr] | None) -> Expr:
        """Given that those tests of the padding have passed, or with None that one has failed."""

        def decided(node: Expr) -> Expr:
            choice = as_choice(node)
            if choice is None or not is_index_condition(choice[0]):
                return node
            if passed is None:
                return choice[2]
            left = [x for x in self.tests if not any(x.same_as(y) for y in passed)]
            return tirx.if_then_else(tirx.all(*left), *choice[1:]) if left else choice[1]

        term = self.reduction.term
        return rewrite(term, (Call, tirx.Select), decided) if self.tests else term

    def _moved(self, corner: dict[Var, Expr], at: Expr, lane: Expr) -> dict[Var, Expr]:
        steps = ((self.column.var, at), (self.channel.var, lane))
        return corner | {var: corner[var] + step for var, step in steps}

    def _totals(self, corner: dict[Var, Expr], count: int, lanes: int, is_inside: bool) -> Buffer:
        writer, combiner = self.writer, self.reduction.combiner
        totals = writer.allocate([count, lanes], self.dtype, "totals", on_stack=True)
        for place in writer.vectors(count, lanes):
            writer.store(totals, place, combiner.identity(self.dtype))
        passed = self.row_tests + (self.column_tests if is_inside else [])
        with writer.loops([x for x in self.reduction.axes if x is not self.tap]) as step:
            row_exists = tirx.all(tirx.const(True, "bool"), *self.row_tests)
            for exists in writer.either(substitute(row_exists, corner | step)):
                term = self._term(passed if exists else None)
                with writer.loop(self.tap.extent, UNROLLED, "tap") as tap:
                    for place in writer.vectors(count, lanes):
                        point = self._moved(corner, *place) | step | {self.tap.var: tap}
                        # The first is tested for NaN, which must not hold up a running maximum.
                        total = combiner.apply(substitute(term, point), load(totals, place))
                        writer.store(totals, place, total)
        return totals

    def _epilogue(self, corner: dict[Var, Expr], totals: Buffer, count: int, lanes: int) -> None:
        writer, stage, kind = self.writer, self.stage, UNROLLED
        written = linear_form(stage.indices[0], [self.channel])
        if is_long(stage.value) or not written or written[0] != [1]:
            registers, kind = totals, SERIAL
            totals = writer.allocate([count, lanes], self.dtype, "block", on_stack=True)
            for place in writer.vectors(count, lanes):
                writer.store(totals, place, load(registers, place))
        for place in writer.vectors(count, lanes, kind):
            point = self._moved(corner, *place) | {self.reduction.total: load(totals, place)}
            writer.store_result(stage, point)
