"""The kernel: one thread fills a ring of slots by TMA, and warp groups multiply what they hold.

A block takes tiles until there are none left, and the ring runs on from one tile into the next.
Each slot has two barriers. `full` completes when the slot's bytes have landed, and `empty` when
every warp that reads it has seen its products finish.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from tensorize.intrin.instruction import Shape, register_with_tvm
from tensorize.intrin.lanes_tir import fragments
from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.intrin.nvidia.wgmma_emitters import CHUNK_BYTES, Wgmma
from tensorize.kernels.hopper import ptx
from tensorize.kernels.hopper.epilogue import GroupEpilogue
from tensorize.kernels.hopper.feeds import MAP_TYPES
from tensorize.kernels.hopper.fragments import load_fragments
from tensorize.kernels.hopper.program import GroupProgram
from tensorize.kernels.hopper.tiling import (
    BARRIER_BYTES,
    CONSUMER_REGISTERS,
    PRODUCER_REGISTERS,
    TILE_ALIGNMENT,
    GroupTiling,
)
from tensorize.kernels.kernel import Code
from tensorize.tir.expressions import (
    Axis,
    Buffer,
    Expr,
    bytes_of,
    cast,
    dtype_of,
    index,
    load,
    shape_of,
    unravel,
)

WARPS = 4


class Ring:
    def __init__(self, tiling: GroupTiling) -> None:
        self.tiling, self.problem = tiling, tiling.problem
        self.program = program = GroupProgram(self.problem.device, tiling.blocks, tiling.threads)
        self.memory = program.shared(tiling.shared_bytes, TILE_ALIGNMENT)
        self.feeds = self.problem.a, self.problem.b
        # The ring as each operand's elements.
        self.views = [program.view(self.memory, dtype_of(x.access.read)) for x in self.feeds]
        self.maps = [self._map(side) for side in range(2)]

    def write(self) -> Code:
        program, tiling = self.program, self.tiling
        with program.when(program.thread < 1):
            self._initialise()
        program.barrier()
        lanes = self.problem.device.lanes
        warp = program.named("warp", ptx.uniform(program.thread // lanes), tiling.threads // lanes)
        group = warp // WARPS
        # Each role must be one side of a single branch, or registers cannot change hands.
        for is_producer in program.either(group < 1):
            if tiling.consumers > 1:
                change = ("dec", PRODUCER_REGISTERS) if is_producer else ("inc", CONSUMER_REGISTERS)
                program.emit(ptx.set_registers(*change))
            if is_producer:
                with program.when(warp < 1), program.when(ptx.is_elected()):
                    self._produce()
            else:
                self._consume(program.named("consumer", group - 1, tiling.consumers))
        code = program.code(self.problem.contraction.arguments)
        return replace(code, instruction=tiling.record)

    def _barrier(self, number: Expr | int) -> Expr:
        offset = self.tiling.barriers_start + index(number) * BARRIER_BYTES
        return load(self.memory, [self.program.simplified(offset)])

    def _full(self, use: Expr) -> Expr:
        """A use counts the slots that the block has filled before."""
        return self._barrier(use % self.tiling.slots)

    def _empty(self, use: Expr) -> Expr:
        return self._barrier(self.tiling.slots + use % self.tiling.slots)

    def _turn(self, consumer: Expr) -> Expr:
        return self._barrier(2 * self.tiling.slots + consumer)

    def _start(self, side: int, use: Expr) -> Expr:
        """Of an operand's tile, in its elements."""
        a, b = self.tiling.tile_bytes
        size = self.feeds[side].access.item_bytes
        return use % self.tiling.slots * ((a + b) // size) + side * a // size

    def _initialise(self) -> None:
        program, tiling = self.program, self.tiling
        program.emit(ptx.require_alignment(load(self.memory, [0]), TILE_ALIGNMENT))
        for address in self.maps:
            program.emit(ptx.prefetch(address))
        with program.unrolled("slot", tiling.slots) as slot:
            program.emit(ptx.initialise(self._full(slot), 1))
            program.emit(ptx.initialise(self._empty(slot), WARPS * tiling.sharers))
        for consumer in range(tiling.consumers * tiling.alternate):
            program.emit(ptx.initialise(self._turn(index(consumer)), WARPS))
        program.emit(ptx.publish_barriers())

    @contextmanager
    def _tiles(self, first: Expr | int, step: int) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Every `step`th of the block's tiles: how many came before, its batch, m and n."""
        program, tiling = self.program, self.tiling
        # A chip with fewer processors is given fewer blocks.
        blocks = program.named("blocks", ptx.blocks_launched(), tiling.blocks + 1)
        later = tirx.Div(*(cast("int32", x) for x in (tiling.tiles - 1 - program.block, blocks)))
        own = program.named("own", later + 1, tiling.tiles + 1)
        with program.span(0, (own - first + step - 1) // step, tiling.tiles, name="pass") as count:
            before = program.named("before", count * step + first, tiling.tiles)
            number = program.named("tile", before * blocks + program.block, tiling.tiles)
            (rows, columns, _), band = tiling.counts, tiling.band
            tile = number % (rows * columns)
            top, inside = tile // (band * columns) * band, tile % (band * columns)
            row, column = top + inside % band, inside // band
            if last := rows % band:
                row = tirx.Select(top < rows - last, row, top + inside % last)
                column = tirx.Select(top < rows - last, column, inside // last)
            m = program.named("row", row, rows) * tiling.block.m
            n = program.named("column", column, columns) * tiling.block.n
            yield before, program.simplified(number // (rows * columns)), m, n

    def _box(self, side: int) -> tuple[int, int]:
        """The rows and the k of one copy, which fills a panel."""
        layout = self.tiling.layouts[side]
        along = layout.line_bytes // self.feeds[side].access.item_bytes
        return (along, layout.lines) if layout.across else (layout.lines, along)

    def _map(self, side: int) -> Expr:
        feed, width = self.feeds[side], self.tiling.layouts[side].line_bytes
        matrix = (self.problem.contraction.a, self.problem.contraction.b)[side]
        rounds = matrix.needs_rounding and not (side == 0 and self.problem.a_in_registers)
        fields = {
            "dtype": "tf32" if rounds else MAP_TYPES[feed.access.item_bytes],
            "swizzle": 0 if width == CHUNK_BYTES else width,
        }
        return ptx.tensor_map(feed.access.tensor, fields | feed.fields(*self._box(side)))

    def _produce(self) -> None:
        program, tiling = self.program, self.tiling
        with self._tiles(0, 1) as (before, batch, m, n), program.loop(tiling.counts.k) as k:
            use = before * tiling.counts.k + k
            parity = program.simplified((use // tiling.slots + 1) % 2)
            program.emit(ptx.await_phase(self._empty(use), parity))
            # Zeros from beyond a tensor's edge count as bytes too.
            program.emit(ptx.arrive_expecting(self._full(use), sum(tiling.loaded_bytes)))
            self._copy(0, use, batch, m, k)
            self._copy(1, use, batch, n, k)

    def _copy(self, side: int, use: Expr, batch: Expr, first_row: Expr, number: Expr) -> None:
        program, tiling, problem = self.program, self.tiling, self.problem
        feed, layout, (rows, depth) = self.feeds[side], tiling.layouts[side], self._box(side)
        row_axes: tuple[Axis, ...] = (problem.roles.m, problem.roles.n)[side]
        for row in range(0, tiling.block[side], rows):
            for k in range(0, tiling.block.k, depth):
                point = unravel(batch, problem.roles.batch) | unravel(first_row + row, row_axes)
                point |= unravel(number // tiling.inner_count, problem.outer_k)
                point |= unravel(number % tiling.inner_count * tiling.block.k + k, problem.inner_k)
                corner, taps = ([*map(program.simplified, x)] for x in feed.corner(point))
                offset = self._start(side, use) + layout.offset(row, k, feed.access.item_bytes)
                to = load(self.views[side], [program.simplified(offset)])
                program.emit(ptx.copy_box(to, self.maps[side], self._full(use), corner, taps))

    def _consume(self, consumer: Expr) -> None:
        program, tiling, problem = self.program, self.tiling, self.problem
        repeat = Shape(tiling.rows // ROWS, 1, tiling.depth)
        sums = program.declare(fragments(tiling.record, "c", repeat))
        part = program.declare(fragments(tiling.record, "c", repeat)) if problem.promotes else sums
        first, step = (consumer, tiling.consumers) if tiling.alternate else (0, 1)
        first_row = index(0) if tiling.alternate else consumer * tiling.rows
        # Registers that products read or write cannot be touched until those have finished.
        overlaps = not (problem.promotes or problem.a_in_registers)
        with self._tiles(first, step) as (before, batch, m, n):
            self._clear(sums)
            if tiling.alternate:
                # A parity tells only two phases apart, so neither may run ahead of the other.
                parity = program.simplified((before // 2 + 1 - consumer) % 2)
                program.emit(ptx.await_phase(self._turn(consumer), parity))
            with program.loop(tiling.counts.k) as k:
                use = before * tiling.counts.k + k
                parity = program.simplified(use // tiling.slots % 2)
                program.emit(ptx.await_phase(self._full(use), parity))
                if problem.promotes:
                    self._clear(part)
                self._multiply(use, first_row, part, repeat, pending=int(overlaps))
                with program.when(k >= int(overlaps)):
                    self._signal(self._empty(use + tiling.slots - int(overlaps)))
                if problem.promotes:
                    with program.nest(i=repeat.m, j=1, register=shape_of(sums)[2]) as at:
                        program.assign(load(sums, at), load(sums, at) + load(part, at))
            if tiling.alternate:
                self._signal(self._turn(1 - consumer))
            if overlaps:
                program.emit(ptx.await_products(0))
                self._pin(sums)
                self._signal(self._empty((before + 1) * tiling.counts.k - 1))
            epilogue = GroupEpilogue(program, tiling, (batch, m + first_row, n), sums)
            epilogue.relayed(self.memory, consumer) if tiling.relay else epilogue.from_registers()

    def _multiply(
        self, use: Expr, first_row: Expr, sums: Buffer, repeat: Shape, pending: int
    ) -> None:
        program, tiling, record = self.program, self.tiling, self.tiling.record
        (a, b), size, held = tiling.layouts, self.problem.item_bytes, None
        if self.problem.a_in_registers:
            held = program.declare(fragments(record, "a", repeat))
            load_fragments(program, tiling, held, self.views[0], self._start(0, use), first_row)
            self._pin(held)
        emitter = Wgmma(None if held is not None else a, b)
        variant = replace(record, name=f"{record.name}.{emitter.a or 'held'}.{b}", emit=emitter)
        intrinsic = register_with_tvm(variant, Shape(1, 1, 1))
        program.emit(ptx.begin_products())
        with program.unrolled("step", repeat.k) as step, program.unrolled("i", repeat.m) as i:
            k = step * record.shape.k
            left = self._start(0, use) + a.offset(first_row + i * ROWS, k, size)
            corners = [
                (self.views[0], [left]) if held is None else (held, [i, step, index(0)]),
                (self.views[1], [self._start(1, use) + b.offset(0, k, size)]),
                (sums, [i, index(0), index(0)]),
            ]
            program.tile(intrinsic, corners)
        program.emit(ptx.commit_products())
        program.emit(ptx.await_products(pending))
        if not pending:
            self._pin(sums)
            if held is not None:
                self._pin(held)
                program.emit(ptx.warp_barrier())  # one lane answers for the loads of all

    def _signal(self, barrier: Expr) -> None:
        with self.program.when(self.program.thread % self.problem.device.lanes < 1):
            self.program.emit(ptx.arrive(barrier))

    def _clear(self, sums: Buffer) -> None:
        self.program.clear(sums)
        self._pin(sums)

    def _pin(self, registers: Buffer) -> None:
        self.program.emit(ptx.pin(load(registers, [0, 0, 0]), bytes_of(registers) // 4))
