"""The online softmax, on a warp's sums as they lie in its registers."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager

from tvm import tirx

from tensorize.intrin.lanes import InLanes, operand_of
from tensorize.intrin.lanes_tir import fragments
from tensorize.kernels.attention import LOWEST
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Run, item_bytes
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    cast,
    constant,
    index,
    load,
    loads_in,
    shape_of,
    substitute,
)


class OnlineSoftmax:
    """Each of a lane's rows has its largest score so far, and a sum of shares relative to that.

    The lanes of a row agree on the largest score. Each sums only its own shares until the end.
    """

    def __init__(self, program: Program, tiling: AttentionTiling, spans: int = 1) -> None:
        """It holds the shares of so many spans of the keys at once."""
        self.program, self.problem, self.way = program, tiling.problem, tiling.handover
        way, (queries, others) = self.way, tiling.fragment
        self.lane = program.thread % program.device.lanes
        self._has_spare_rows = bool(self.problem.row.extent % tiling.rows)
        self.rows, self.keys = way.along("q"), way.along("k")
        count, steps = tiling.warp_rows // queries, way.span // way.second.shape.k
        scores = way.sides.shape(count, tiling.keys // others)
        shares = way.sides.shape(count, 1, steps * spans)
        self.scores = program.declare(fragments(way.first, "c", scores))
        self.shares = program.declare(fragments(way.second, way.sides.own, shares))
        self.largest, self.sums, self.decay = (
            program.array(x, self.rows.registers, "float32") for x in ("largest", "sums", "decay")
        )
        with self.each_row() as row:
            program.assign(load(self.largest, [row]), f32(LOWEST))
            program.assign(load(self.sums, [row]), f32(0))

    def each_row(self) -> AbstractContextManager[Expr]:
        return self.program.unrolled("row", self.rows.registers)

    def _numbered(self, buffer: Buffer, register: int | Expr) -> Expr:
        """An element of a grid of fragments, by its number among all."""
        _, columns, registers = shape_of(buffer)
        at = register // registers // columns, register // registers % columns, register % registers
        return load(buffer, map(self.program.simplified, at))

    def _held(self, layout: InLanes, register: Expr, first_key: int | Expr = 0) -> Expr:
        """The lane's score for the place that a register has in another layout."""
        q, k = (layout.position(axis, 0, register) for axis in "qk")
        return self._numbered(
            self.scores, self.way.scores.register_of({"q": q, "k": first_key + k})
        )

    def _score(self, row: Expr, column: Expr) -> Expr:
        place = {"q": self.rows.position("q", 0, row), "k": self.keys.position("k", 0, column)}
        return self._numbered(self.scores, self.way.scores.register_of(place))

    def score(self, value: Expr, corner: tuple[Expr, Expr, Expr], is_ragged: bool) -> None:
        """Turn the products into scores. `corner` is the warp's batch, first row and first key."""
        program, problem, product = self.program, self.problem, self.problem.attention.product
        if value.same_as(product) and not is_ragged:
            return
        axes, reads = (problem.batch, problem.row, problem.key), loads_in(value)
        most = min(self.keys.run_along("k"), VECTOR_BYTES // max(map(item_bytes, reads), default=4))
        run = Run.widest(axes, problem.key, most, lambda x: bool(x.vector_reads(value)))
        held, hidden = run.arrays(program, value, 1), f32(-math.inf)
        runs = self.keys.registers // run.width
        with program.nest(run=runs, row=self.rows.registers) as (part, row):
            query = corner[1] + self.rows.position("q", self.lane, row)
            key = corner[2] + self.keys.position("k", self.lane, part * run.width)
            exists = program.all_of([key < problem.key.extent] if is_ragged else [])
            # Beyond an edge, reading the last element again takes no branch.
            if reads and self._has_spare_rows:
                query = tirx.Min(query, index(problem.row.extent - 1))
            if reads and is_ragged:
                key = tirx.Min(key, index(problem.key.extent - run.width))
            point = program.point(axes, corner[0], query, key)
            run.fetch(program, value, point, held, index(0))
            with program.unrolled("step", run.width) as step:
                element = self._score(row, part * run.width + step)
                score = run.value_at(program, value, point, held, index(0), step)
                program.assign(element, substitute(score, {product: element}))
                if exists is not None and value.same_as(product):
                    # Under a select, LLVM would move products into the other branch, and spill.
                    program.assign(element, element + tirx.Select(exists, f32(0), hidden))
                elif exists is not None:
                    program.assign(element, tirx.Select(exists, element, hidden))

    def find_largest(self) -> None:
        """Take in a tile's scores. What was summed before must then be multiplied by `decay`."""
        program, larger = self.program, self.program.dialect.larger
        with self.each_row() as row:
            largest, decay = load(self.largest, [row]), load(self.decay, [row])
            program.assign(decay, largest)
            with program.unrolled("column", self.keys.registers) as column:
                program.assign(largest, larger(largest, self._score(row, column)))
            self._gather(largest, larger)
            program.assign(decay, self._weight(self._share(decay, row)))

    def exponentiate(self) -> None:
        """Turn the scores into shares."""
        with self.each_row() as row:
            total = load(self.sums, [row])
            self.program.assign(total, total * load(self.decay, [row]))
            with self.program.unrolled("column", self.keys.registers) as column:
                element = self._score(row, column)
                self.program.assign(element, self._share(element, row))
                self.program.assign(total, total + element)
                if self.problem.attention.drops_nan:
                    self.program.assign(element, self._weight(element))

    def _weight(self, share: Expr) -> Expr:
        drops_nan = self.problem.attention.drops_nan
        return self.program.dialect.larger(share, f32(0)) if drops_nan else share

    def _share(self, score: Expr, row: Expr) -> Expr:
        # One multiply-add would leave the rounding error of a huge score in the exponent.
        below = score - load(self.largest, [row])
        gain = constant(self.problem.scale / math.log(2), "float32")
        return self.program.dialect.rough_exp2(below * gain)

    def hand_over(self, span: Expr, place: int | Expr = 0) -> None:
        """Fill `shares`, the second product's operand, for one span of the keys."""
        program, way, dialect = self.program, self.way, self.program.dialect
        operand = operand_of(way.second, way.sides.own)
        per_word = 32 // operand.bits
        count = way.shares.registers // per_word
        words = program.array("words", count, "uint32")
        with program.unrolled("word", count) as word:
            parts = [
                self._held(way.shares, word * per_word + i, span * way.span)
                for i in range(per_word)
            ]
            if operand.dtype == "tf32":
                parts = [dialect.round_to_tf32(*parts)]
            bits = (
                dialect.paired(parts[0], parts[1], operand.dtype)
                if per_word > 1
                else tirx.reinterpret("uint32", *parts)
            )
            program.assign(load(words, [word]), bits)
        for lane_bit, register_bit in way.shuffles:
            self._spread(words, lane_bit, register_bit // per_word)
        with program.unrolled("word", count) as word:
            to = self._numbered(self.shares, (place * count + word) * per_word)
            bits = load(words, [word])
            if per_word > 1:
                program.emit(dialect.move(to, bits, 4))
            else:
                program.assign(to, tirx.reinterpret("float32", bits))

    def _spread(self, words: Buffer, lane_bit: int, distance: int) -> None:
        """Both words of each pair hold the lane's own share. One of them must hold the other's."""
        program, is_upper = self.program, self.lane // lane_bit % 2 > 0
        other = load(program.array("other", 1, "uint32"), [0])
        with program.unrolled("pair", shape_of(words)[0] // 2) as pair:
            first = program.simplified(pair // distance * 2 * distance + pair % distance)
            low, high = load(words, [first]), load(words, [first + distance])
            program.assign(other, program.dialect.exchange(low, lane_bit))
            program.assign(low, tirx.Select(is_upper, other, low))
            program.assign(high, tirx.Select(is_upper, high, other))

    def flag_low_rows(self, flag: Expr, batch: Expr) -> None:
        """A row with no score above the floor shares in hidden keys too."""
        assert self.problem.floor is not None
        floor = self.program.at(self.problem.floor, {self.problem.batch.var: batch})
        with self.each_row() as row:
            self.program.assign(flag, flag | cast("int32", load(self.largest, [row]) <= floor))

    def finish(self) -> None:
        """Make `sums` those of whole rows, and `decay` their reciprocals."""
        with self.each_row() as row:
            total = load(self.sums, [row])
            self._gather(total, tirx.Add)
            self.program.assign(load(self.decay, [row]), tirx.Div(f32(1), total))

    def _gather(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> None:
        for bit in self.way.row_lanes:
            self.program.assign(value, combine(value, self.program.dialect.exchange(value, bit)))
