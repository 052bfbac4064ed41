"""The kernel: a block keeps its queries, and streams tiles of K and V past them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tensorize.graph.expressions import (
    Buffer,
    Expr,
    cast,
    constant,
    index,
    load,
    shape_of,
    substitute,
)
from tensorize.intrin.instruction import Instruction, register_with_tvm
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.lanes_tir import fragments
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.attention.softmax import OnlineSoftmax, number
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.kernels.simt.device import VECTOR_BYTES
from tensorize.kernels.simt.fragments import load_fragments
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Run, item_bytes
from tensorize.kernels.simt.staging import Staging
from tensorize.kernels.simt.tiles import SharedTile
from tensorize.kernels.simt.turning import staging_for

# Each operand has one slot in shared memory.
SLOT = index(0)


@dataclass(frozen=True, eq=False)
class _Reordered(SharedTile):
    """The tile as staging sees it, when its lines are read in another order."""

    order: InLanes

    def at(self, slot: Expr, line: Expr, byte: Expr) -> Expr:
        return super().at(slot, self.order.position("k", line, 0), byte)


class AttentionWriter:
    def __init__(self, tiling: AttentionTiling) -> None:
        self.tiling, self.problem, self.way = tiling, tiling.problem, tiling.handover
        problem, way, (queries, others) = self.problem, self.way, tiling.fragment
        self.program = program = Program(problem.device, tiling.blocks, tiling.threads)

        row_block, rest = program.block % tiling.row_blocks, program.block // tiling.row_blocks
        if problem.attention.causal:  # the blocks with the most keys start first
            row_block = index(tiling.row_blocks - 1) - row_block
        self.batch = program.simplified(rest // tiling.slices)
        self.first_column = program.simplified(rest % tiling.slices * tiling.columns)
        self.first_row = program.simplified(row_block * tiling.rows)
        self.warp_row = program.simplified(
            program.thread // problem.device.lanes * tiling.warp_rows
        )

        self.memory = program.array("tiles", tiling.shared_bytes, "uint8", "shared.dyn")
        matrices = problem.q, problem.k, problem.v
        self.q, self.k, self.v = (
            SharedTile(program, self.memory, start, layout, matrix.across)
            for start, layout, matrix in zip(tiling.starts, tiling.layouts, matrices, strict=True)
        )
        k = _Reordered(**vars(self.k), order=way.lines) if way.lines else self.k
        self.q_staging = staging_for(problem.q, self.q, self.batch, self.first_row, tiling.threads)
        self.k_staging = staging_for(problem.k, k, self.batch, None, tiling.threads)
        self.v_staging = staging_for(
            problem.v, self.v, self.batch, self.first_column, tiling.threads
        )

        self.steps, count = tiling.depth // way.first.shape.k, tiling.warp_rows // queries
        held = way.sides.shape(count, 1, self.steps if tiling.holds_queries else 1)
        self.queries = program.declare(fragments(way.first, way.sides.own, held))
        totals = way.sides.shape(count, tiling.columns // others)
        self.totals = program.declare(fragments(way.second, "c", totals))
        self.softmax = OnlineSoftmax(program, tiling)

    def write(self) -> Code:
        program, tiling = self.program, self.tiling
        self._fetch(self.q_staging, index(0))
        self._clear(self.totals)
        if self.problem.floor == -math.inf:
            self._begin_sweep(index(0), self._tiles_in_sight())
            self._receive_queries()
            self._sweep(index(0), self._tiles_in_sight())
        else:
            self._receive_queries()
            self._sweep_while_it_matters(self._tiles_in_sight(), index(tiling.tiles))
        self._store()
        return program.code({x: i for i, x in enumerate(self.problem.attention.parameters)})

    def _receive_queries(self) -> None:
        self._receive(self.q_staging, index(0))
        if self.tiling.holds_queries:
            with self.program.unrolled("step", self.steps) as step:
                self._load_queries(step, step)

    def _load_queries(self, step: Expr, column: Expr) -> None:
        first, origin = self.way.first, (SLOT, self.warp_row, step * self.way.first.shape.k)
        load_fragments(
            self.program, first, self.way.sides.own, self.queries, self.q, origin, column
        )

    def _keys_in_sight(self, row: Expr) -> Expr:
        causal = self.problem.attention.causal
        assert causal is not None
        return row // self.problem.members + causal.offset + 1

    def _tiles_in_sight(self) -> Expr:
        tiling = self.tiling
        if not self.problem.attention.causal:
            return index(tiling.tiles)
        keys = tirx.Max(self._keys_in_sight(self.first_row + (tiling.rows - 1)), index(0))
        tiles = tirx.Min((keys + (tiling.keys - 1)) // tiling.keys, index(tiling.tiles))
        return self.program.simplified(tiles)

    def _sweep_while_it_matters(self, in_sight: Expr, tiles: Expr) -> None:
        """Under a finite mask, a row with no score above the floor shares in hidden keys too."""
        program, lanes = self.program, self.problem.device.lanes
        goes_on = load(program.array("goes_on", 1, "int32"), [0])
        program.assign(goes_on, constant(1, "int32"))
        with program.rolled("sweep", 2, 2) as sweep, program.when(goes_on > 0):
            start, count = sweep * in_sight, tirx.Select(sweep < 1, in_sight, tiles - in_sight)
            self._begin_sweep(start, count)
            self._sweep(start, count)
            program.assign(goes_on, constant(0, "int32"))
            with self.softmax.each_row() as row:
                is_low = load(self.softmax.largest, [row]) <= number(self.problem.floor)
                program.assign(goes_on, goes_on | cast("int32", is_low))
            for bit in range(lanes.bit_length() - 1):
                program.assign(goes_on, goes_on | program.dialect.exchange(goes_on, 1 << bit))
            # The warps vote in K's tile, which all have finished with.
            with program.when(program.thread % lanes < 1):
                program.assign(load(self.memory, [program.thread // lanes]), cast("uint8", goes_on))
            program.barrier()
            with program.unrolled("warp", self.tiling.warps) as warp:
                program.assign(goes_on, goes_on | cast("int32", load(self.memory, [warp])))
            program.barrier()

    def _begin_sweep(self, start: Expr, count: Expr) -> None:
        with self.program.when(count > 0):
            self._fetch(self.k_staging, start)

    def _sweep(self, start: Expr, count: Expr) -> None:
        """V is fetched while K is multiplied, and the next K while V is.

        The barrier that makes one of them whole also shows that no warp still reads the other.
        """
        program = self.program
        with program.rolled("tile", count, self.tiling.tiles) as turn:
            tile = start + turn
            self._receive(self.k_staging, tile)
            self._fetch(self.v_staging, tile)
            self._multiply_keys()
            # LLVM would put the products off until after the barrier, if nothing used them before.
            self._score(tile * self.tiling.keys)
            self.softmax.find_largest()
            self._receive(self.v_staging, tile)
            with program.when(turn + 1 < count):
                self._fetch(self.k_staging, tile + 1)
            self.softmax.exponentiate()
            self._multiply_values()

    def _fetch(self, staging: Staging, tile: Expr) -> None:
        staging.fetch(tile, SLOT)
        if staging.is_asynchronous:
            self.program.emit(self.program.dialect.commit_copies())
        self._keep_order()

    def _receive(self, staging: Staging, tile: Expr) -> None:
        self._keep_order()
        staging.deliver(tile, SLOT)
        if staging.is_asynchronous:
            self.program.emit(self.program.dialect.await_copies(0))
        self.program.barrier()

    def _keep_order(self) -> None:
        if fence := self.program.device.order_fence:
            self.program.emit(fence())

    def _clear(self, sums: Buffer) -> None:
        program, (rows, columns, registers) = self.program, shape_of(sums)
        with (
            program.unrolled("i", rows) as i,
            program.unrolled("j", columns) as j,
            program.unrolled("register", registers) as register,
        ):
            program.assign(load(sums, [i, j, register]), number(0))

    def _multiply_keys(self) -> None:
        first, scores = self.way.first, self.softmax.scores
        self._clear(scores)
        with self.program.unrolled("step", self.steps) as step:
            column = step if self.tiling.holds_queries else index(0)
            if not self.tiling.holds_queries:
                self._load_queries(step, column)
            self._multiply(first, (self.queries, column), self.k, step * first.shape.k, scores)

    def _multiply_values(self) -> None:
        program, way, depth = self.program, self.way, self.way.second.shape.k
        with program.unrolled("span", way.keys // way.span) as span:
            self.softmax.hand_over(span)
            with program.unrolled("step", way.span // depth) as step:
                shares, k = (self.softmax.shares, step), span * way.span + step * depth
                self._multiply(way.second, shares, self.v, k, self.totals)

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
            if sums is self.totals:
                with program.when(k < 1), self._each_total(group * at_once, at_once) as each:
                    program.assign(each[0], each[0] * load(self.softmax.decay, [each[1]]))
            origin = SLOT, group * at_once * self.tiling.fragment[1], k
            load_fragments(program, instruction, sides.streamed, streamed, tile, origin)
            corners = {
                sides.own: (own[0], [0, own[1], 0]),
                sides.streamed: (streamed, [0, 0, 0]),
                "c": (sums, sides.shape(0, group * at_once, 0)),
            }
            program.tile(register_with_tvm(instruction, repeat), [corners[x] for x in "abc"])
            if program.device.fences_products:
                self._keep_order()

    def _score(self, first_key: Expr) -> None:
        """Only the tiles on the diagonal or the edge test each key."""
        problem, end = self.problem, first_key + self.tiling.keys
        is_ragged, product = bool(problem.key.extent % self.tiling.keys), problem.attention.product
        is_open = tirx.const(True, "bool")
        if is_ragged:
            is_open &= end <= problem.key.extent
        if problem.attention.causal:
            is_open &= end <= self._keys_in_sight(self.first_row)
        elif is_ragged and not (problem.score_reads or problem.score.same_as(product)):
            is_open = tirx.const(False, "bool")  # the test is cheap beside such a score
        corner = self.batch, self.first_row + self.warp_row, first_key
        for side in self.program.either(is_open):
            value = problem.open_score if side else problem.score
            self.softmax.score(value, corner, is_ragged and not side)

    @contextmanager
    def _each_total(
        self, first: int | Expr, count: int, run: int = 1
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """For `count` fragments along the columns: each run's first register, row and column."""
        program, sides, layout = self.program, self.way.sides, self.way.second.c
        assert isinstance(layout, InLanes)
        queries, others = self.tiling.fragment
        with (
            program.unrolled("i", self.tiling.warp_rows // queries) as i,
            program.unrolled("j", count) as j,
            program.unrolled("run", layout.registers // run) as part,
        ):
            query = i * queries + layout.position(sides.query, 0, part * run)
            row = program.simplified(self.softmax.rows.register_of({"q": query}))
            column = layout.position(sides.other, self.softmax.lane, part * run)
            register = load(self.totals, sides.shape(i, first + j, part * run))
            yield register, row, (first + j) * others + column

    def _store(self) -> None:
        program, problem, softmax = self.program, self.problem, self.softmax
        axes, layout = (problem.batch, problem.row, problem.value), self.way.second.c
        assert isinstance(layout, InLanes)
        most = min(
            layout.run_along(self.way.sides.other), VECTOR_BYTES // item_bytes(problem.element)
        )
        run = Run.widest(
            axes, problem.value, most, lambda x: x.is_vector(problem.element.indices[0])
        )
        softmax.finish()
        count = self.tiling.columns // self.tiling.fragment[1]
        with self._each_total(0, count, run.width) as (first, row, column):
            query = self.first_row + self.warp_row + softmax.rows.position("q", softmax.lane, row)
            values = map(program.simplified, (self.batch, query, self.first_column + column))
            point = {axis.var: x for axis, x in zip(axes, values, strict=True)}
            with program.when(*(point[x.var] < x.extent for x in axes[1:])):
                value_at = run.read(program, problem.result, point)

                def result(step: Expr) -> Expr:
                    *fragment, register = first.indices
                    total = load(self.totals, [*fragment, register + step])
                    total *= load(softmax.decay, [row])
                    if problem.attention.zeroes_nan_rows:
                        total = tirx.Select(load(softmax.sums, [row]) > 0, total, number(0))
                    return substitute(value_at(step), {problem.attention.total: total})

                run.write(program, problem.element, point, result)
