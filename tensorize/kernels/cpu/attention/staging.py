"""A task's way in and out: its copies of Q, K, V and the masks, and its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.kernels.code import SERIAL, VECTORIZED
from tensorize.kernels.cpu.attention.ahead import Place
from tensorize.kernels.cpu.attention.plan import BLOCK_KEYS, Plan
from tensorize.kernels.cpu.attention.scores import Scores, upper_half
from tensorize.kernels.cpu.staging import transpose
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.sizes import Extent, is_fixed
from tensorize.support.integers import round_up
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Buffer, Expr, constant, dtype_of, index, load, substitute


def in_steps(count: Expr, step: int) -> Expr:
    return (count + (step - 1)) // step


class Staging:
    """The last query and the last row of K stand in for those beyond. Other padding is zero."""

    def __init__(
        self, plan: Plan, writer: CpuWriter, scores: Scores, at: Place, count: Expr
    ) -> None:
        self.plan, self.writer, self.attention, self.scores = plan, writer, plan.attention, scores
        self.head, self.first_query = at.head, at.first_query
        self.query_vectors = in_steps(count, plan.lanes)
        self.depth = round_up(plan.depth, math.lcm(plan.lanes, plan.scores.word))
        self.queries, self.query_words = plan.scores.panel(
            writer, plan.task_panels * self.depth, plan.panel, "queries"
        )
        self.keys = writer.allocate([BLOCK_KEYS, plan.depth], plan.scores.dtype, "keys", False)
        self.values = writer.allocate([plan.width, BLOCK_KEYS], plan.values.dtype, "values", False)
        self.value_words = plan.values.in_words(writer, self.values)
        self.terms = {
            name: writer.allocate([BLOCK_KEYS, plan.panel], "float32", "term", on_stack=False)
            for name in scores.terms
        }

    def clamped_key(self, key: Expr) -> Expr:
        return _clamped(key, self.attention.key.extent, self.plan.staged_step)

    def _clamped_query(self, query: Expr) -> Expr:
        return _clamped(query, self.attention.query.extent, self.plan.lanes)

    def _vectors(self) -> Iterator[tuple[Expr, Expr, Expr]]:
        """The panel, the column and the first query of each vector of queries."""
        plan = self.plan
        with self.writer.span(0, self.query_vectors, plan.task_panels * plan.vectors) as at:
            first = self.first_query + at * plan.lanes
            yield at // plan.vectors, at % plan.vectors * plan.lanes, first

    def _turned(
        self,
        value: Callable[[Expr, Expr], Expr],
        first: Expr,
        end: Extent,
        span: Extent,
        repeats: bool = False,
    ) -> Buffer:
        """The transpose of the square whose rows are `value(row, first + lane)`.

        Squares cover `span` columns. Those from `end` on are zero, or repeat the last.
        """
        writer, lanes = self.writer, self.plan.lanes
        dtype = dtype_of(value(index(0), first))
        square = writer.allocate([lanes * lanes], dtype, "square", on_stack=True)
        turned = writer.allocate([lanes, lanes], dtype, "turned", on_stack=True)
        is_even = is_fixed(end) and end == span
        for is_whole in [True] if is_even else writer.either(first + lanes <= index(end)):
            with writer.loop(lanes, name="row") as row:
                if is_whole:
                    with writer.loop(lanes, VECTORIZED, "lane") as lane:
                        writer.store(square, [row * lanes + lane], value(row, first + lane))
                    continue
                with writer.loop(lanes, name="lane") as lane:
                    element = value(row, tirx.min(first + lane, index(end - 1)))
                    inside = tirx.Select(first + lane < index(end), element, constant(0, dtype))
                    writer.store(square, [row * lanes + lane], element if repeats else inside)
        rows = [load(square, [row * lanes]) for row in range(lanes)]
        transpose(writer, rows, turned, (index(0), index(0)), lanes)
        return turned

    def stage_queries(self) -> None:
        writer, plan, attention, product = self.writer, self.plan, self.attention, self.plan.scores
        scale, word = self.scores.q_scale, product.word
        q = attention.q if scale == 1 else attention.q * f32(scale)
        # What was loaded in 16 bits needs no rounding.
        is_exact = word > 1 and isinstance(product.staged(q), TensorLoad)
        staged = upper_half if is_exact else product.staged
        for panel, column, first in self._vectors():

            def value(row: Expr, depth: Expr, first: Expr = first) -> Expr:
                at = {attention.query.var: self._clamped_query(first + row)}
                return substitute(q, self.head | at | {attention.depth.var: depth})

            with writer.loop(self.depth // plan.lanes, name="square") as square:
                end = attention.depth.extent
                turned = self._turned(value, square * plan.lanes, end, span=self.depth)
                start = (panel * self.depth + square * plan.lanes) // word
                for row, lane in writer.vectors(plan.lanes // word, plan.lanes, SERIAL):
                    parts = [load(turned, [row * word + at, lane]) for at in range(word)]
                    joined = product.joined([staged(x) for x in parts])
                    writer.store(self.query_words, [start + row, column + lane], joined)

    def stage_keys(self, first: Expr, count: Expr) -> None:
        """K as it is, and V transposed."""
        writer, plan, attention = self.writer, self.plan, self.attention
        count = in_steps(count, plan.staged_step) * plan.staged_step
        depth = attention.depth.extent
        with writer.span(0, count, BLOCK_KEYS, name="key") as row:
            point = self.head | {attention.key.var: self.clamped_key(first + row)}
            for at in writer.lanes(depth, plan.lanes):
                element = substitute(attention.k, point | {attention.depth.var: at})
                writer.store(self.keys, [row, at], plan.scores.staged(element))
            for at in writer.lanes(plan.depth - depth, plan.lanes):
                writer.store(self.keys, [row, depth + at], plan.scores.staged(f32(0)))
        product, lanes = plan.values, plan.lanes
        side = lanes * product.word
        with (
            writer.span(0, count // side, BLOCK_KEYS // side, name="keys") as down,
            writer.loop(plan.width // lanes, name="square") as across,
        ):

            def element_at(key: Expr, column: Expr) -> Expr:
                point = {attention.key.var: self.clamped_key(key), attention.value.var: column}
                element = product.staged(substitute(attention.v, self.head | point))
                if point[attention.key.var] is key:
                    return element
                # A share of 0 would make NaN of a repeated infinity.
                exists = key < index(attention.key.extent)
                return tirx.Select(exists, element, constant(0, dtype_of(element)))

            def word(row: Expr, column: Expr) -> Expr:
                key = first + down * side + row * product.word
                return product.joined([element_at(key + x, column) for x in range(product.word)])

            turned = self._turned(word, across * lanes, attention.value.extent, plan.width)
            for row, lane in writer.vectors(lanes, lanes, SERIAL):
                place = [across * lanes + row, down * lanes + lane]
                writer.store(self.value_words, place, load(turned, [row, lane]))

    def stage_terms(self, first_query: Expr, vectors: int, first_key: Expr, count: Expr) -> None:
        writer, plan, attention, lanes = self.writer, self.plan, self.attention, self.plan.lanes
        step = math.lcm(lanes, plan.scores.rows(vectors))
        squares = in_steps(count, step) * (step // lanes)
        for name, term in self.scores.terms.items():
            with (
                writer.loop(vectors, name="vector") as across,
                writer.span(0, squares, BLOCK_KEYS // lanes, name="keys") as down,
            ):

                def value(row: Expr, key: Expr, term: Expr = term) -> Expr:
                    query = self._clamped_query(first_query + across * lanes + row)
                    point = {attention.query.var: query, attention.key.var: key}
                    return substitute(term, self.head | point)

                keys = attention.key.extent
                span = round_up(keys, step)
                turned = self._turned(value, first_key + down * lanes, keys, span, repeats=True)
                for row, lane in writer.vectors(lanes, lanes, SERIAL):
                    place = [down * lanes + row, across * lanes + lane]
                    writer.store(self.terms[name], place, load(turned, [row, lane]))

    def store_results(self, totals: Buffer, sums: Buffer) -> None:
        writer, plan, attention, lanes = self.writer, self.plan, self.attention, self.plan.lanes
        for panel, column, first in self._vectors():
            factor = writer.allocate([lanes], "float32", "factor", on_stack=True)
            with writer.loop(lanes, VECTORIZED, "lane") as lane:
                writer.store(factor, [lane], tirx.Div(f32(1), load(sums, [panel, column + lane])))
            for start, count in writer.chunks(attention.value.extent, lanes):
                corner = panel * plan.width + start, column

                def value(row: Expr, lane: Expr, at: tuple[Expr, Expr] = corner) -> Expr:
                    return load(totals, [at[0] + row, at[1] + lane])

                turned = self._turned(value, index(0), lanes, span=lanes)
                queries = attention.query.extent
                is_even = is_fixed(queries) and queries % lanes == 0
                rows = lanes if is_even else tirx.min(queries - first, lanes)
                with (
                    writer.span(0, rows, lanes, name="row") as row,
                    writer.loop(count, VECTORIZED, "lane") as lane,
                ):
                    point = {attention.query.var: first + row, attention.value.var: start + lane}
                    point |= self.head | {attention.total: load(turned, [row, lane])}
                    point[attention.reciprocal] = load(factor, [row])
                    at = substitute(attention.address, point)
                    writer.store(attention.output, [at], substitute(attention.result, point))


def _clamped(position: Expr, extent: Extent, step: int) -> Expr:
    """For a position that is less than the extent rounded up to whole steps."""
    is_even = is_fixed(extent) and extent % step == 0
    return position if is_even else tirx.min(position, index(extent - 1))
