"""Attention for a few queries, as in a decoder's steps: each reads K and V where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tensorize.intrin.x86.emitters import Fma
from tensorize.kernels.attention import LOWEST, Attention
from tensorize.kernels.code import PARALLEL, SERIAL, UNROLLED, VECTORIZED
from tensorize.kernels.cpu.attention.scores import (
    LOG2_E,
    larger,
    power_of_two,
    weight,
    without_divisions,
)
from tensorize.kernels.cpu.staging import transpose
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.rules.long_sums import SHORT_CHAIN
from tensorize.support.integers import ceil_div
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    Var,
    cast,
    constant,
    extent_of,
    index,
    load,
    substitute,
    unravel,
)

# The vectors of sums that one pass over V keeps in registers.
PASS_VECTORS = 8
# Less is not worth waking the other threads for.
LEAST_THREADED_MACS = 1 << 16


@dataclass(frozen=True, eq=False)
class FewQueries:
    attention: Attention
    lanes: int
    # None for plain code.
    fma: Fma | None

    def write(self, writer: CpuWriter) -> None:
        attention = self.attention
        axes = (*attention.batch, attention.query)
        threads = PARALLEL if writer.shares(attention.macs, LEAST_THREADED_MACS) else SERIAL
        with writer.loop(extent_of(axes), threads, "task") as task:
            point, chunks = unravel(task, axes), ceil_div(attention.key.extent, self.lanes)
            row = writer.allocate([chunks * self.lanes], "float32", "scores", on_stack=False)
            self._products(writer, point, row)
            total = self._softmax(writer, point, row)
            self._values(writer, point, row, total)

    def _added(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return self.fma.update(a, b, total) if self.fma else total + a * b

    def _products(self, writer: CpuWriter, point: dict[Var, Expr], row: Buffer) -> None:
        """Each key gives a vector of partial sums. A square of them is transposed and added up."""
        attention, lanes = self.attention, self.lanes
        depth, keys = attention.depth, attention.key.extent
        q = writer.allocate([depth.extent], "float32", "q", on_stack=True)
        for at in writer.lanes(depth.extent, lanes):
            writer.store(q, [at], substitute(attention.q, point | {depth.var: at}))
        with writer.loop(ceil_div(keys, lanes), name="keys") as chunk:
            square = writer.allocate([lanes * lanes], "float32", "square", on_stack=True)
            turned = writer.allocate([lanes, lanes], "float32", "turned", on_stack=True)
            with writer.loop(lanes, name="key") as down:
                key = {attention.key.var: tirx.min(chunk * lanes + down, index(keys - 1))}
                with writer.loop(self.lanes, VECTORIZED, "lane") as lane:
                    writer.store(square, [down * lanes + lane], f32(0))
                for start, count in writer.chunks(depth.extent, lanes, UNROLLED):
                    with writer.loop(count, VECTORIZED, "lane") as lane:
                        k = substitute(attention.k, point | key | {depth.var: start + lane})
                        place = [down * lanes + lane]
                        value = self._added(load(square, place), load(q, [start + lane]), k)
                        writer.store(square, place, value)
            reads = [load(square, [down * lanes]) for down in range(lanes)]
            transpose(writer, reads, turned, (index(0), index(0)), lanes)
            with writer.loop(self.lanes, VECTORIZED, "lane") as lane:
                parts = [load(turned, [down, lane]) for down in range(lanes)]
                while parts[1:]:
                    parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
                writer.store(row, [chunk * lanes + lane], parts[0])

    def _softmax(self, writer: CpuWriter, point: dict[Var, Expr], row: Buffer) -> Buffer:
        """Turns the products into exponentials, and gives their sum."""
        attention, keys = self.attention, self.attention.key.extent
        chunks, score = ceil_div(keys, self.lanes), without_divisions(attention.score)
        for key in writer.lanes(keys, self.lanes):
            at = {attention.key.var: key, attention.product: load(row, [key])}
            writer.store(row, [key], substitute(score, point | at))
        with writer.span(keys, chunks * self.lanes, keys + self.lanes, name="padding") as key:
            writer.store(row, [key], f32(-math.inf))
        largest = writer.allocate([self.lanes], "float32", "most", on_stack=True)
        # Wide, so that it does not drift over a long row.
        total = writer.allocate([self.lanes], "float64", "sum", on_stack=True)
        with writer.loop(self.lanes, VECTORIZED, "lane") as lane:
            writer.store(largest, [lane], f32(LOWEST))
            writer.store(total, [lane], constant(0, "float64"))
        for key, lane in self._keys(writer):
            writer.store(largest, [lane], larger(load(row, [key]), load(largest, [lane])))
        with writer.span(1, self.lanes, self.lanes, name="lane") as lane:
            writer.store(largest, [0], larger(load(largest, [lane]), load(largest, [0])))
        for key, lane in self._keys(writer):
            below = load(row, [key]) - load(largest, [0])
            writer.store(row, [key], power_of_two(below * f32(LOG2_E), "float32"))
            writer.store(total, [lane], load(total, [lane]) + cast("float64", load(row, [key])))
        with writer.span(1, self.lanes, self.lanes, name="lane") as lane:
            writer.store(total, [0], load(total, [0]) + load(total, [lane]))
        return total

    def _keys(self, writer: CpuWriter) -> Iterator[tuple[Expr, Expr]]:
        chunks = ceil_div(self.attention.key.extent, self.lanes)
        for chunk, lane in writer.vectors(chunks, self.lanes, SERIAL):
            yield chunk * self.lanes + lane, lane

    def _values(
        self, writer: CpuWriter, point: dict[Var, Expr], row: Buffer, total: Buffer
    ) -> None:
        attention, lanes = self.attention, self.lanes
        column, keys = attention.value.var, attention.key.extent
        for start, count in writer.chunks(attention.value.extent, PASS_VECTORS * lanes):
            sums, chain = (writer.allocate([count], "float32", x, True) for x in ("sums", "chain"))
            for at in writer.lanes(count, lanes, UNROLLED):
                writer.store(sums, [at], f32(0))
            with writer.loop(ceil_div(keys, SHORT_CHAIN), name="chain") as block:
                for at in writer.lanes(count, lanes, UNROLLED):
                    writer.store(chain, [at], f32(0))
                end = tirx.min((block + 1) * SHORT_CHAIN, index(keys))
                with writer.span(block * SHORT_CHAIN, end, keys, name="key") as key:
                    for at in writer.lanes(count, lanes, UNROLLED):
                        here = point | {attention.key.var: key, column: start + at}
                        v = substitute(attention.v, here)
                        share = weight(attention, load(row, [key]))
                        writer.store(chain, [at], self._added(load(chain, [at]), share, v))
                for at in writer.lanes(count, lanes, UNROLLED):
                    writer.store(sums, [at], load(sums, [at]) + load(chain, [at]))
            for at in writer.lanes(count, lanes, UNROLLED):
                place = point | {column: start + at, attention.total: load(sums, [at])}
                place[attention.reciprocal] = tirx.Div(f32(1), cast("float32", load(total, [0])))
                address = substitute(attention.address, place)
                writer.store(attention.output, [address], substitute(attention.result, place))
