"""A warp's two products."""

from __future__ import annotations

from tensorize.intrin.instruction import Instruction, register_with_tvm
from tensorize.intrin.lanes_tir import fragments
from tensorize.kernels.simt.attention.softmax import OnlineSoftmax
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.kernels.simt.attention.totals import Totals
from tensorize.kernels.simt.fragments import load_fragments
from tensorize.kernels.simt.tiles import SharedTile
from tensorize.tir.expressions import Buffer, Expr, index, shape_of

# Each operand has one slot in shared memory.
SLOT = index(0)


class Products:
    def __init__(
        self,
        tiling: AttentionTiling,
        softmax: OnlineSoftmax,
        tiles: tuple[SharedTile, SharedTile, SharedTile],
        warp_row: Expr,
    ) -> None:
        self.tiling, self.softmax, self.warp_row = tiling, softmax, warp_row
        self.program, self.problem, self.way = softmax.program, tiling.problem, tiling.handover
        self.q, self.k, self.v = tiles
        program, way, (queries, _) = self.program, self.way, tiling.fragment
        self.steps, count = tiling.depth // way.first.shape.k, tiling.warp_rows // queries
        held = way.sides.shape(count, 1, self.steps if tiling.holds_queries else 1)
        self.queries = program.declare(fragments(way.first, way.sides.own, held))
        self.totals = Totals(tiling, softmax, warp_row)

    def take_queries(self) -> None:
        if self.tiling.holds_queries:
            with self.program.unrolled("step", self.steps) as step:
                self._load_queries(step, step)

    def _load_queries(self, step: Expr, column: Expr) -> None:
        first, origin = self.way.first, (SLOT, self.warp_row, step * self.way.first.shape.k)
        load_fragments(
            self.program, first, self.way.sides.own, self.queries, self.q, origin, column
        )

    def multiply_keys(self) -> None:
        first, scores = self.way.first, self.softmax.scores
        self.program.clear(scores)
        with self.program.unrolled("step", self.steps) as step:
            column = step if self.tiling.holds_queries else index(0)
            if not self.tiling.holds_queries:
                self._load_queries(step, column)
            self._multiply(first, (self.queries, column), self.k, step * first.shape.k, scores)

    def multiply_values(self) -> None:
        program, way, depth = self.program, self.way, self.way.second.shape.k
        with program.unrolled("span", way.keys // way.span) as span:
            self.softmax.hand_over(span)
            with program.unrolled("step", way.span // depth) as step:
                shares, k = (self.softmax.shares, step), span * way.span + step * depth
                self._multiply(way.second, shares, self.v, k, self.totals.sums)

    def _multiply(
        self,
        instruction: Instruction,
        own: tuple[Buffer, Expr],
        tile: SharedTile,
        k: Expr,
        sums: Buffer,
    ) -> None:
        """One step: a column of fragments in registers, times all the rows of a tile."""
        program, sides = self.program, self.way.sides
        count = shape_of(sums)["mn".index(sides.other)]
        at_once = self.tiling.streamed_at_once(instruction, count)
        repeat = sides.shape(shape_of(own[0])[0], at_once)
        streamed = program.declare(fragments(instruction, sides.streamed, repeat))
        with program.unrolled("group", count // at_once) as group:
            # As late as can be, since Intel's compiler puts each product in a new register.
            if sums is self.totals.sums:
                with program.when(k < 1):
                    self.totals.decay(group * at_once, at_once)
            origin = SLOT, group * at_once * self.tiling.fragment[1], k
            load_fragments(program, instruction, sides.streamed, streamed, tile, origin)
            corners: dict[str, tuple[Buffer, list[int | Expr]]] = {
                sides.own: (own[0], [0, own[1], 0]),
                sides.streamed: (streamed, [0, 0, 0]),
                "c": (sums, sides.place(0, group * at_once, 0)),
            }
            program.tile(register_with_tvm(instruction, repeat), [corners[x] for x in "abc"])
            if program.device.fences_products:
                program.keep_order()
