"""One thread multiplies what the ring holds, and warp groups finish the tile before meanwhile.

`summed` completes when a set of sums is whole, and `drained` when it has been read. If A must be
converted, a warp group writes it to tensor memory, and completes the slot's `converted`. In a pair
of blocks, the first issues the products of both, and so has the barriers that they wait for.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tensorize.intrin.lanes import InLanes
from tensorize.intrin.lanes_tir import scoped_buffer
from tensorize.intrin.nvidia.tcgen05_emitters import LANES, Tcgen05
from tensorize.intrin.operands import steps_to
from tensorize.kernels.blackwell.memory import ISSUER, ROWS, SUMS, TensorMemory
from tensorize.kernels.blackwell.tiling import ATOM_BYTES, ATOM_COLUMNS, STEP_COLUMNS, TensorTiling
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.epilogue import WarpEpilogue
from tensorize.kernels.ring.feeds import MAP_TYPES
from tensorize.kernels.ring.fragments import load_fragments
from tensorize.kernels.ring.kernel import Ring
from tensorize.kernels.ring.program import WARPS
from tensorize.kernels.ring.tiling import WARP_ROWS
from tensorize.tir.expressions import Buffer, Expr, cast, constant, index, load


class TensorRing(Ring):
    tiling: TensorTiling

    def __init__(self, tiling: TensorTiling) -> None:
        self.converts = tiling.problem.a_in_registers
        self.tells_leader = tiling.cluster > 1 and not self.converts
        super().__init__(tiling, tells_leader=self.tells_leader)
        word = self._barrier(tiling.barriers - 1)
        self.tensor = TensorMemory(self.program, word, tiling.tensor_columns, tiling.cluster)
        self.rank = self.program.block % tiling.cluster

    def _converted(self, use: Expr) -> Expr:
        return self._barrier(2 * self.tiling.slots + use % self.tiling.slots)

    def _summed(self, tile: Expr) -> Expr:
        return self._barrier(3 * self.tiling.slots + tile % self.tiling.buffers)

    def _drained(self, tile: Expr) -> Expr:
        buffers = self.tiling.buffers
        return self._barrier(3 * self.tiling.slots + buffers + tile % buffers)

    def _a_column(self, use: Expr, step: int | Expr = 0) -> Expr:
        tiling = self.tiling
        place = (use % tiling.slots * tiling.depth + step) * STEP_COLUMNS
        return tiling.buffers * tiling.columns + place

    def _initialise(self) -> None:
        program, tiling, warps = self.program, self.tiling, WARPS * self.tiling.cluster
        with program.unrolled("slot", tiling.slots) as slot:
            program.emit(ptx.initialise(self._full(slot), 1))
            program.emit(ptx.initialise(self._empty(slot), 1))
            if self.converts:
                program.emit(ptx.initialise(self._converted(slot), warps))
        with program.unrolled("buffer", tiling.buffers) as buffer:
            program.emit(ptx.initialise(self._summed(buffer), 1))
            program.emit(ptx.initialise(self._drained(buffer), warps * tiling.consumers))

    def _work(self) -> None:
        program, groups = self.program, 1 + self.tiling.consumers
        with self.tensor.allocated(self._meet) as warp:
            with program.when(warp < 1):
                self._produce()
            with program.when(tirx.EQ(warp, index(ISSUER)), self.rank < 1):
                self._issue()
            with program.when(warp >= WARPS, warp < groups * WARPS):
                self._finish(warp)
            if self.converts:
                with program.when(warp >= groups * WARPS):
                    self._convert(warp)
            program.emit(ptx.warp_barrier())

    def _fill(self, use: Expr, corner: tuple[Expr, Expr, Expr], number: Expr) -> None:
        program, tiling, (batch, m, n) = self.program, self.tiling, corner
        nbytes = sum(tiling.loaded_bytes + tiling.scale_bytes) * (1 + self.tells_leader)
        with program.when(*[self.rank < 1] * self.tells_leader):
            program.emit(ptx.arrive_expecting(self._full(use), nbytes))
        self._copy(0, use, batch, m, number)
        self._copy(1, use, batch, n + self.rank * tiling.b_rows, number)
        for side, words in enumerate(self.problem.contraction.words):
            (batches, rows, count), box = (x.extent for x in words.axes), tiling.block[side]
            fields = {"dtype": MAP_TYPES[4], "swizzle": 0, "offset": 0, "steps": [1, 1, 1]}
            fields |= {"extents": [rows, count, batches], "strides": [4 * rows, 4 * rows * count]}
            source = ptx.tensor_map(words.value.source, fields | {"box": [box, tiling.words, 1]})
            first = [
                program.simplified(x) for x in (corner[1 + side], number * tiling.words, batch)
            ]
            to, full = self._scales(use, side), self._full(use)
            program.emit(ptx.copy_box(to, source, full, first, [], 1, self.tells_leader))

    def _scales(self, use: Expr, side: int, atom: int = 0) -> Expr:
        tiling = self.tiling
        start = sum(tiling.tile_bytes) + side * tiling.scale_bytes[0] + atom * ATOM_BYTES
        return load(
            self.memory, [self.program.simplified(use % tiling.slots * tiling.slot_bytes + start)]
        )

    def _scales_at(self, atom: int) -> Expr:
        """A's come first. One slot's are enough, since copies and products keep their order."""
        return self.tensor.at(self.tiling.buffers * self.tiling.columns + atom * ATOM_COLUMNS)

    def _scales_of(self, step: int) -> dict[str, Expr]:
        tiling = self.tiling
        if not tiling.words:
            return {}
        word, byte = divmod(step * 4 * tiling.words // tiling.depth, 4)
        b_scale = self._scales_at(tiling.words + word * tiling.columns // LANES)
        return {
            "a_scale": self._scales_at(word),
            "b_scale": b_scale,
            "byte": constant(byte, "uint32"),
        }

    def _issue(self) -> None:
        program, tiling, tensor = self.program, self.tiling, self.tensor
        with program.when(ptx.is_elected()), self._tiles(0, 1) as (before, *_):
            tensor.await_use(self._drained(before), before, tiling.buffers, earlier=1)
            with program.loop(tiling.counts.k) as k:
                use = before * tiling.counts.k + k
                ready = self._converted(use) if self.converts else self._full(use)
                tensor.await_use(ready, use, tiling.slots)
                self._multiply(use, tensor.at(before % tiling.buffers * tiling.columns), k)
                tensor.commit(self._empty(use))
            tensor.commit(self._summed(before))

    def _multiply(self, use: Expr, sums: Expr, number: Expr) -> None:
        program, tiling, record = self.program, self.tiling, self.tiling.record
        (a, b), size = tiling.layouts, self.problem.item_bytes
        assert isinstance(record.emit, Tcgen05)
        emitter = replace(record.emit, a=None if self.converts else a, b=b, blocks=tiling.cluster)
        for atom in range(sum(tiling.scale_bytes) // ATOM_BYTES):
            self.tensor.copy_scales(self._scales_at(atom), self._scales(use, 0, atom))
        for step in range(tiling.depth):
            left, right = (
                load(view, [program.simplified(self._start(side, use) + offset)])
                for side, (view, layout) in enumerate(zip(self.views, (a, b), strict=True))
                for offset in [layout.offset(0, step * self.problem.step, size)]
            )
            left = self.tensor.at(self._a_column(use, step)) if self.converts else left
            adds = cast("uint32", index(1) if step else number)
            program.emit(emitter.multiply(record, left, right, sums, adds, **self._scales_of(step)))

    def _registers(self, name: str, steps: int, count: int, dtype: str) -> Buffer:
        shape = [1, steps, count]
        return self.program.declare(scoped_buffer(name, shape, dtype, "local", data_alignment=16))

    def _convert(self, warp: Expr) -> None:
        program, tiling, tensor = self.program, self.tiling, self.tensor
        rows, k = (" ".join(steps_to(*x)) for x in (("m", LANES), ("k", self.problem.step)))
        operand = InLanes(tiling.record.a.dtype, rows, k)
        held = self._registers("a", tiling.depth, operand.registers, operand.carrier)
        with self._tiles(0, 1) as (before, *_), program.loop(tiling.counts.k) as number:
            use = before * tiling.counts.k + number
            tensor.await_use(self._full(use), use, tiling.slots)
            start = self._start(0, use)
            load_fragments(program, tiling, operand, held, self.views[0], start, index(0))
            address = tensor.at(self._a_column(use), tensor.quarter(warp))
            tensor.move("st", ROWS, load(held, [0, 0, 0]), tiling.depth * STEP_COLUMNS, address)
            tensor.signal(self._converted(use))

    def _finish(self, warp: Expr) -> None:
        program, tiling, tensor = self.program, self.tiling, self.tensor
        consumer = program.named("consumer", warp // WARPS - 1, tiling.consumers)
        count, pieces = tiling.piece // 2, 2 * tiling.columns // tiling.piece // tiling.consumers
        sums = self._registers("sums", 1, count, tiling.record.c.dtype)
        with self._tiles(0, 1) as (before, batch, m, n):
            tensor.await_use(self._summed(before), before, tiling.buffers)
            with program.rolled("piece", pieces, pieces) as piece:
                row = tensor.quarter(warp) + piece % 2 * WARP_ROWS
                column = (piece // 2 * tiling.consumers + consumer) * tiling.piece
                address = tensor.at(before % tiling.buffers * tiling.columns + column, row)
                tensor.move("ld", SUMS, load(sums, [0, 0, 0]), count, address)
                with program.when(piece >= pieces - 1):
                    tensor.signal(self._drained(before))
                epilogue = WarpEpilogue(program, tiling, (batch, m + row, n + column), sums)
                if tiling.relay:
                    epilogue.relayed(self.memory, consumer, piece)
                else:
                    epilogue.from_registers()
                program.emit(ptx.warp_barrier())
        if tiling.relay:
            with program.when(ptx.is_elected()):
                program.emit(ptx.await_stores(0))
