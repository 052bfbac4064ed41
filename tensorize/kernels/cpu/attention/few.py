"""Attention for a few queries, as in a decoder's steps: K and V are read once, where they lie.

A task takes a piece of the keys, for all the heads that share them. The pieces do not depend on
the threads, and so neither does the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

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
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.cpu.whole_vectors import folded, get, put, sums_of_each
from tensorize.kernels.kernel import Argument, Scratch
from tensorize.sizes import Extent, is_fixed, largest
from tensorize.support.integers import ceil_div, round_up
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    Var,
    bytes_of,
    cast,
    constant,
    extent_of,
    index,
    load,
    new_buffer,
    substitute,
    unravel,
    vars_in,
)

PIECE_KEYS = 128
# The most queries, of one head or of several, that a task takes together.
MOST_MEMBERS = 8
# Less is not worth waking the other threads for.
LEAST_THREADED_MACS = 1 << 16
Point = dict[Var, Expr]


def few_queries(lanes: int) -> int:
    """Up to so many are faster one by one than in a vector."""
    return min(4, lanes // 2)


def are_few(queries: Extent, lanes: int) -> bool:
    return largest(queries) <= (MOST_MEMBERS if is_fixed(queries) else few_queries(lanes))


@dataclass(frozen=True, eq=False)
class FewQueries:
    attention: Attention
    machine: Machine
    lanes: int
    # None for plain code.
    fma: Fma | None

    @cached_property
    def members(self) -> list[Axis]:
        """The axes whose points share K and V, and one task."""
        attention = self.attention
        members: list[Axis] = []
        shared = vars_in([attention.k, attention.v])
        for axis in (*attention.batch, attention.query):
            is_free = axis.var not in shared and is_fixed(axis.extent)
            if is_free and extent_of([*members, axis]) <= MOST_MEMBERS:
                members.append(axis)
        return members

    @property
    def count(self) -> int:
        return extent_of(self.members)

    @cached_property
    def others(self) -> list[Axis]:
        return [x for x in (*self.attention.batch, self.attention.query) if x not in self.members]

    @property
    def pieces(self) -> Extent:
        return ceil_div(self.attention.key.extent, PIECE_KEYS)

    @property
    def width(self) -> int:
        """Of what a task leaves for each member: the sums, the largest score, and all shares."""
        return round_up(self.attention.value.extent + 2, 16)

    def write(self, writer: CpuWriter) -> dict[Buffer, Argument]:
        """Gives the further arguments that it needs."""
        attention, heads = self.attention, extent_of(self.others)
        queries = attention.query.extent
        most = attention.batches * (queries if is_fixed(queries) else few_queries(self.lanes))
        parts = new_buffer([most * self.pieces * self.width], "float32", "parts")
        threads = PARALLEL if writer.shares(attention.macs, LEAST_THREADED_MACS) else SERIAL
        with writer.loop(self.pieces * heads, threads, "task") as task:
            _Task(self, writer, task, parts).write()
        size = heads * self.count * self.pieces * self.width
        threads = PARALLEL if writer.shares(size, LEAST_THREADED_MACS) else SERIAL
        with writer.loop(heads, threads, "head") as head, writer.loop(self.count) as member:
            self._join(writer, parts, head, member)
        return {parts: Scratch(bytes_of(parts))}

    def _join(self, writer: CpuWriter, parts: Buffer, head: Expr, member: Expr) -> None:
        attention, columns = self.attention, self.attention.value.extent

        def part(piece: Expr, column: int | Expr) -> Expr:
            task = piece * extent_of(self.others) + head
            return load(parts, [(task * self.count + member) * self.width + column])

        highest, fading = (writer.allocate([1], "float32", x, True) for x in ("highest", "fading"))
        # Wide, so that it does not drift over a long row.
        shares = writer.allocate([1], "float64", "shares", on_stack=True)
        totals = writer.allocate([columns], "float32", "totals", on_stack=True)
        writer.store(highest, [0], f32(LOWEST))
        writer.store(shares, [0], constant(0, "float64"))
        for at in writer.lanes(columns, self.lanes):
            writer.store(totals, [at], f32(0))
        with writer.loop(self.pieces, name="piece") as piece:
            writer.store(highest, [0], larger(part(piece, columns), load(highest, [0])))
        with writer.loop(self.pieces, name="piece") as piece:
            writer.store(fading, [0], _exponential(part(piece, columns) - load(highest, [0])))
            more = cast("float64", part(piece, columns + 1) * load(fading, [0]))
            writer.store(shares, [0], load(shares, [0]) + more)
            for at in writer.lanes(columns, self.lanes):
                more = part(piece, at) * weight(attention, load(fading, [0]))
                writer.store(totals, [at], load(totals, [at]) + more)
        point = unravel(head, self.others) | unravel(member, self.members)
        point[attention.reciprocal] = tirx.Div(f32(1), cast("float32", load(shares, [0])))
        for at in writer.lanes(columns, self.lanes):
            place = point | {attention.value.var: at, attention.total: load(totals, [at])}
            address = substitute(attention.address, place)
            writer.store(attention.output, [address], substitute(attention.result, place))


def _exponential(below: Expr) -> Expr:
    return power_of_two(below * f32(LOG2_E), "float32")


class _Task:
    def __init__(self, plan: FewQueries, writer: CpuWriter, task: Expr, parts: Buffer) -> None:
        self.plan, self.writer, self.attention, self.lanes = (
            plan,
            writer,
            plan.attention,
            plan.lanes,
        )
        self.parts, self.start = parts, task * plan.count * plan.width
        (self.head, self.first), self.following = self._place(task), self._place(task + 1)
        left = tirx.min(index(plan.attention.key.extent) - self.first, index(PIECE_KEYS))
        self.keys = self._named(left)
        self.scores = writer.allocate([plan.count * PIECE_KEYS], "float32", "scores", on_stack=True)

    def _named(self, value: Expr) -> Expr:
        """So that its divisions are done once."""
        value = self.writer.bounds.simplify_index(value)
        if isinstance(value, tirx.Var | tirx.IntImm):
            return value
        self.writer.emit(tirx.Bind(name := tirx.Var("at", "int64"), value))
        return name

    def _place(self, task: Expr) -> tuple[Point, Expr]:
        """The head, and the first key."""
        heads = extent_of(self.plan.others)
        head = {x: self._named(at) for x, at in unravel(task % heads, self.plan.others).items()}
        return head, self._named(task // heads * PIECE_KEYS)

    def _point(self, member: int | Expr, key: Expr) -> Point:
        at = {self.attention.key.var: self.first + key}
        return self.head | unravel(member, self.plan.members) | at

    def _added(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return self.plan.fma.update(a, b, total) if self.plan.fma else total + a * b

    def write(self) -> None:
        self._products()
        with self.writer.loop(self.plan.count, name="member") as member:
            self._softmax(member)
        vectors = (self.plan.machine.vector_registers - 3) // (self.plan.count + 1)
        passes = ceil_div(self.attention.value.extent, max(1, min(vectors, 8)) * self.lanes)
        width = round_up(ceil_div(self.attention.value.extent, passes), self.lanes)
        for start, count in self.writer.chunks(self.attention.value.extent, width):
            self._values(start, count)

    def _products(self) -> None:
        """Each key gives a vector of partial sums. A square of them is then added up by rows."""
        writer, attention, lanes, count = self.writer, self.attention, self.lanes, self.plan.count
        depth = attention.depth
        q = writer.allocate([count, depth.extent], "float32", "q", on_stack=True)
        with writer.loop(count, name="member") as member:
            for at in writer.lanes(depth.extent, lanes):
                point = self._point(member, index(0)) | {depth.var: at}
                writer.store(q, [member, at], substitute(attention.q, point))
        for chunk in self._chunks():
            squares = writer.allocate([count * lanes * lanes], "float32", "squares", on_stack=True)
            with writer.loop(lanes, name="key") as down:
                point = self._point(0, tirx.min(chunk + down, self.keys - 1))
                ahead = self._point(0, chunk + down + lanes)
                writer.prefetch_row(attention.k, depth, ahead)
                writer.prefetch_row(attention.v, attention.value, point)
                sums = writer.allocate([count * lanes], "float32", "sums", on_stack=True)
                for member, lane in writer.vectors(count, lanes):
                    writer.store(sums, [member * lanes + lane], f32(0))
                for start, length in writer.chunks(depth.extent, lanes, UNROLLED):
                    for member, lane in writer.vectors(count, length):
                        k = substitute(attention.k, point | {depth.var: start + lane})
                        place, own = [member * lanes + lane], load(q, [member, start + lane])
                        writer.store(sums, place, self._added(load(sums, place), own, k))
                for row in range(0, count * lanes, lanes):
                    put(writer, squares, (row + down) * lanes, get(writer, sums, row, lanes))
            with writer.loop(count, name="member") as member:
                places = ((member * lanes + down) * lanes for down in range(lanes))
                products = sums_of_each(writer, [get(writer, squares, at, lanes) for at in places])
                put(writer, self.scores, member * PIECE_KEYS + chunk, products)

    def _chunks(self) -> Iterator[Expr]:
        """The first key of each vector of them."""
        count = (self.keys + self.lanes - 1) // self.lanes
        with self.writer.span(0, count, PIECE_KEYS // self.lanes, name="keys") as chunk:
            yield chunk * self.lanes

    def _lanes(self) -> Iterator[tuple[Expr, Expr]]:
        for chunk in self._chunks():
            with self.writer.loop(self.lanes, VECTORIZED, "lane") as lane:
                yield chunk + lane, lane

    def _softmax(self, member: Expr) -> None:
        """Turns the products into exponentials, and leaves the largest score and their sum."""
        writer, attention, lanes = self.writer, self.attention, self.lanes
        score, row, whole = (
            without_divisions(attention.score),
            member * PIECE_KEYS,
            self.keys // lanes,
        )

        def scored(key: Expr) -> None:
            point = self._point(member, key) | {attention.product: load(self.scores, [row + key])}
            writer.store(self.scores, [row + key], substitute(score, point))

        with (
            writer.span(0, whole, PIECE_KEYS // lanes, name="keys") as chunk,
            writer.loop(lanes, VECTORIZED, "lane") as lane,
        ):
            scored(chunk * lanes + lane)
        with writer.span(whole * lanes, self.keys, PIECE_KEYS, name="key") as key:
            scored(key)
        end = (self.keys + lanes - 1) // lanes * lanes
        with writer.span(self.keys, end, PIECE_KEYS + 1, name="padding") as key:
            writer.store(self.scores, [row + key], f32(-math.inf))
        highest, total = (writer.allocate([lanes], "float32", x, True) for x in ("highest", "sum"))
        for lane in writer.lanes(lanes, lanes):
            writer.store(highest, [lane], f32(LOWEST))
            writer.store(total, [lane], f32(0))
        for key, lane in self._lanes():
            writer.store(
                highest, [lane], larger(load(self.scores, [row + key]), load(highest, [lane]))
            )
        peak = folded(writer, get(writer, highest, 0, lanes), larger)
        for key, lane in self._lanes():
            writer.store(
                self.scores, [row + key], _exponential(load(self.scores, [row + key]) - peak)
            )
            writer.store(total, [lane], load(total, [lane]) + load(self.scores, [row + key]))
        behind = self.start + member * self.plan.width + attention.value.extent
        put(writer, self.parts, behind, peak)
        put(writer, self.parts, behind + 1, folded(writer, get(writer, total, 0, lanes), tirx.Add))

    def _values(self, start: Expr, count: int) -> None:
        writer, attention, members = self.writer, self.attention, self.plan.count
        sums = writer.allocate([members, count], "float32", "sums", on_stack=True)

        def elements() -> Iterator[tuple[Expr, Expr]]:
            with writer.loop(members, UNROLLED, "member") as member:
                yield from ((member, at) for at in writer.lanes(count, self.lanes, UNROLLED))

        for member, at in elements():
            writer.store(sums, [member, at], f32(0))
        with writer.span(0, self.keys, PIECE_KEYS, name="key") as key:
            head, first = self.following
            ahead = self._point(0, key) | head | {attention.key.var: first + key}
            writer.prefetch_row(attention.k, attention.depth, ahead)
            for member, at in elements():
                v = substitute(attention.v, self._point(0, key) | {attention.value.var: start + at})
                share = weight(attention, load(self.scores, [member * PIECE_KEYS + key]))
                writer.store(sums, [member, at], self._added(load(sums, [member, at]), share, v))
        for member, at in elements():
            place = self.start + member * self.plan.width + start + at
            writer.store(self.parts, [place], load(sums, [member, at]))
