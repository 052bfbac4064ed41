"""One task of attention: an online softmax over blocks of keys.

Both products are computed transposed, with the queries along the lanes. A row's largest score
and its sum then need no reduction across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tensorize.graph.ir import Causal
from tensorize.kernels.attention import LOWEST
from tensorize.kernels.code import UNROLLED
from tensorize.kernels.cpu.attention.ahead import Ahead, Place, Share
from tensorize.kernels.cpu.attention.plan import BLOCK_KEYS, Plan
from tensorize.kernels.cpu.attention.scores import Scores, as_bfloat16, larger, weight
from tensorize.kernels.cpu.attention.staging import Staging, in_steps
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import Buffer, Expr, index, load, substitute


@dataclass(frozen=True)
class _Piece:
    """Some vectors of one panel's queries, against one block of keys."""

    panel: Expr
    column: Expr
    vectors: int
    first_query: Expr
    first_key: Expr
    keys: Expr
    is_last_block: Expr


class Task:
    """One head, for a run of its queries."""

    def __init__(self, plan: Plan, writer: CpuWriter, task: Expr) -> None:
        self.plan, self.writer, self.attention = plan, writer, plan.attention
        self.scores = Scores.of(plan.attention, may_scale_q=plan.scores.dtype == "float32")
        own, following = (Place.of(plan, writer, x) for x in (task, task + 1))
        self.ahead, head, first = Ahead(plan, writer, own, following), own.head, own.first_query
        count = tirx.min(plan.attention.query.extent - first, plan.task_panels * plan.panel)
        self.staging = Staging(plan, writer, self.scores, own, count)
        self.head, self.first_query, self.queries = head, first, count

        def rows(count: int, name: str, on_stack: bool = False) -> Buffer:
            return writer.allocate([count, plan.panel], "float32", name, on_stack)

        self.largest, self.sums = (rows(plan.task_panels, x, True) for x in ("largest", "sums"))
        self.totals = rows(plan.task_panels * plan.width, "totals")
        self.shares, self.share_words = plan.values.panel(writer, BLOCK_KEYS, plan.panel, "shares")
        self.block = self.shares if plan.values.word == 1 else rows(BLOCK_KEYS, "scores")

    def write(self) -> None:
        writer, plan, causal = self.writer, self.plan, self.attention.causal
        self.staging.stage_queries()
        with writer.session(plan.scores.grid or plan.values.grid):
            if causal:
                self._sweep_while_it_matters(causal)
            else:
                self._sweep(None)
        self.staging.store_results(self.totals, self.sums)

    def _sweep_while_it_matters(self, causal: Causal) -> None:
        """A row with no score above the floor shares in later keys too, in a second sweep."""
        writer, floor = self.writer, substitute(causal.floor, self.head)
        least = writer.allocate([1], "float32", "least", on_stack=True)
        writer.store(least, [0], f32(-math.inf))
        first = tirx.Select(floor < f32(0), index(0), index(1))
        with (
            writer.span(first, 2, 2, name="sweep") as sweep,
            writer.only_if(load(least, [0]) <= floor),
        ):
            self._sweep(tirx.Select(sweep > 0, index(self.attention.key.extent), causal.offset))
            self._find_least(least)

    def _find_least(self, least: Buffer) -> None:
        """Of the rows' largest scores."""
        writer, plan = self.writer, self.plan
        writer.store(least, [0], f32(math.inf))
        with writer.span(0, self.queries, plan.task_panels * plan.panel, name="query") as at:
            row = load(self.largest, [at // plan.panel, at % plan.panel])
            writer.store(least, [0], tirx.Select(row < load(least, [0]), row, load(least, [0])))

    def _sweep(self, reach: Expr | None) -> None:
        """Through the keys that are at most `reach` after a query."""
        writer, plan, keys = self.writer, self.plan, self.attention.key.extent

        def end(queries_end: Expr) -> Expr:
            if reach is None:
                return index(keys)
            return tirx.max(tirx.min(queries_end + reach, index(keys)), index(0))

        panels = in_steps(self.queries, plan.panel)
        for buffer, count, start in (
            (self.largest, 1, LOWEST),
            (self.sums, 1, 0),
            (self.totals, plan.width, 0),
        ):
            with writer.span(0, panels * count, plan.task_panels * count, name="row") as row:
                for lane in writer.lanes(plan.panel, plan.lanes, UNROLLED):
                    writer.store(buffer, [row, lane], f32(start))
        last = end(self.first_query + self.queries)
        blocks = (keys + BLOCK_KEYS - 1) // BLOCK_KEYS
        with writer.span(0, in_steps(last, BLOCK_KEYS), blocks, name="block") as block:
            first_key = block * BLOCK_KEYS
            self.staging.stage_keys(first_key, tirx.min(last - first_key, BLOCK_KEYS))
            for panel, column, vectors in self._pieces():
                first_query = self.first_query + panel * plan.panel + column
                seen = tirx.min(end(first_query + vectors * plan.lanes), last) - first_key
                seen = writer.bounds.simplify_index(tirx.min(seen, BLOCK_KEYS))
                with writer.only_if(*([] if reach is None else [seen > 0])):
                    is_last = first_key + BLOCK_KEYS >= last
                    self._step(
                        _Piece(panel, column, vectors, first_query, first_key, seen, is_last)
                    )

    def _pieces(self) -> Iterator[tuple[Expr, Expr, int]]:
        """Whole panels, and then what is left. Each is a panel, a column and a width."""
        writer, plan = self.writer, self.plan
        vectors = in_steps(self.queries, plan.lanes)
        whole = writer.bounds.simplify_index(vectors // plan.vectors)
        with writer.span(0, whole, plan.task_panels, name="panel") as panel:
            yield panel, index(0), plan.vectors
        for width in plan.widths[1:]:
            with writer.span(0, vectors % plan.vectors // width, plan.vectors, name="piece") as at:
                yield whole, at * (width * plan.lanes), width

    def _step(self, piece: _Piece) -> None:
        writer, plan = self.writer, self.plan
        shape = [piece.vectors * plan.lanes]
        largest, fading = (
            writer.allocate(shape, "float32", x, True) for x in ("largest", "fading")
        )
        for lane in self._lanes(piece):
            writer.store(largest, [lane], load(self.largest, [piece.panel, piece.column + lane]))
        self.staging.stage_terms(piece.first_query, piece.vectors, piece.first_key, piece.keys)
        self._scores(piece, largest)
        for lane in self._lanes(piece):
            at, new = [piece.panel, piece.column + lane], load(largest, [lane])
            share = self.scores.share(load(self.largest, at) - new)
            writer.store(fading, [lane], weight(self.attention, share))
            writer.store(self.largest, at, new)
        keys = writer.bounds.simplify_index(in_steps(piece.keys, plan.key_step) * plan.key_step)
        keys = index(BLOCK_KEYS) if plan.values.grid else keys
        with writer.span(piece.keys, keys, BLOCK_KEYS + 1, name="padding") as key:
            for lane in self._lanes(piece):
                writer.store(self.block, [key, lane], f32(-math.inf))
        self._shares(piece, keys, largest, fading)
        self._values(piece, keys, fading)

    def _lanes(self, piece: _Piece) -> Iterator[Expr]:
        """As one long vector, whose parts' chains LLVM interleaves, if it has such a type."""
        width, is_power = piece.vectors * self.plan.lanes, piece.vectors.bit_count() == 1
        return self.writer.lanes(width, width if is_power else self.plan.lanes, UNROLLED)

    def _scores(self, piece: _Piece, largest: Buffer) -> None:
        """Beyond the last key a tile repeats it, which leaves the largest score as it is."""
        writer, plan, attention, staging = self.writer, self.plan, self.attention, self.staging
        product = plan.scores
        for first, rows in product.tiles(writer, piece.keys, BLOCK_KEYS, piece.vectors):
            queries = staging.queries, piece.panel * staging.depth, piece.column
            keys = staging.keys, first
            totals = product.tile(writer, rows, piece.vectors, keys, queries, plan.depth)
            for score in self._forms(piece, piece.first_key + first + rows - 1):
                for i, j in product.elements(writer, totals):
                    row = first + i
                    point = self.head | {x: load(y, [row, j]) for x, y in staging.terms.items()}
                    point[attention.product] = load(totals, [i, j])
                    point[attention.query.var] = piece.first_query + j
                    point[attention.key.var] = staging.clamped_key(piece.first_key + row)
                    writer.store(totals, [i, j], substitute(score, point))
            for i, j in product.elements(writer, totals):
                new, old = load(totals, [i, j]), load(largest, [j])
                writer.store(self.block, [first + i, j], new)
                writer.store(largest, [j], larger(new, old))

    def _forms(self, piece: _Piece, last_key: Expr) -> Iterator[Expr]:
        if self.scores.in_sight is None or self.attention.causal is None:
            yield self.scores.anywhere
            return
        reach = piece.first_query + self.attention.causal.offset
        for is_in_sight in self.writer.either(last_key <= reach):
            yield self.scores.in_sight if is_in_sight else self.scores.anywhere

    def _shares(self, piece: _Piece, keys: Expr, largest: Buffer, fading: Buffer) -> None:
        writer, product, width = self.writer, self.plan.values, piece.vectors * self.plan.lanes
        word, dtype = product.word, product.record.b.staged_dtype
        sums = writer.allocate([width], "float32", "sums", on_stack=True)
        shares = writer.allocate([word, width], "float32", "shares", on_stack=True)
        for lane in self._lanes(piece):
            writer.store(sums, [lane], f32(0))
        with writer.span(0, keys // word, BLOCK_KEYS // word, name="key") as group:
            for lane in self._lanes(piece):
                for at in range(word):
                    below = load(self.block, [group * word + at, lane]) - load(largest, [lane])
                    writer.store(shares, [at, lane], self.scores.share(below, dtype))
                    writer.store(sums, [lane], load(sums, [lane]) + load(shares, [at, lane]))
                parts = [weight(self.attention, load(shares, [at, lane])) for at in range(word)]
                parts = parts if dtype == "float32" else [as_bfloat16(x) for x in parts]
                writer.store(self.share_words, [group, lane], product.joined(parts))
        for lane in self._lanes(piece):
            place = [piece.panel, piece.column + lane]
            earlier = load(self.sums, place) * load(fading, [lane])
            writer.store(self.sums, place, earlier + load(sums, [lane]))

    def _fetch_ahead(self, piece: _Piece, share: Share) -> None:
        writer, plan = self.writer, self.plan
        last_whole = tirx.max(in_steps(self.queries, plan.lanes) // plan.vectors - 1, 0)
        with writer.only_if(tirx.EQ(piece.panel, last_whole)):
            self.ahead.keys(piece.first_key, piece.is_last_block, share)
        with writer.only_if(piece.is_last_block):
            first = piece.panel * plan.panel + piece.column
            self.ahead.queries(first, piece.vectors * plan.lanes, share)

    def _values(self, piece: _Piece, keys: Expr, fading: Buffer) -> None:
        writer, plan, product = self.writer, self.plan, self.plan.values
        width = self.attention.value.extent
        for first, rows in product.tiles(writer, index(width), plan.width, piece.vectors):
            self._fetch_ahead(piece, Share(first, rows, width))

            values, shares = (self.staging.values, first), (self.shares, index(0), index(0))
            totals = product.tile(writer, rows, piece.vectors, values, shares, keys)
            for i, j in product.elements(writer, totals):
                place = [piece.panel * plan.width + first + i, piece.column + j]
                earlier = load(self.totals, place) * load(fading, [j])
                writer.store(self.totals, place, earlier + load(totals, [i, j]))
