"""The kernel for a mapping: stage tiles, multiply them in a pipeline, finish the sums."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate

from tvm import tirx

from tensorize.intrin.instruction import PLACES, Form, Shape, register_with_tvm
from tensorize.intrin.lanes_tir import fragments
from tensorize.intrin.warp_emitters import FragmentEmitter, WarpEmitter
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.codes import Unpacker
from tensorize.kernels.simt.epilogue import Epilogue, Position
from tensorize.kernels.simt.fragments import load_fragments, load_words
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.sparse import Watch, other_places, own_places
from tensorize.kernels.simt.tiles import SharedTile
from tensorize.kernels.simt.tiling import Tiling
from tensorize.kernels.simt.turning import staging_for
from tensorize.sizes import is_fixed, proven
from tensorize.tir.expressions import Buffer, Expr, cast, constant, index, is_float, load

# Blocks that run together take this many rows of tiles, so that they share operands in the cache.
BAND = 8


class BlockWriter:
    """What every main loop needs: its place in the contraction, its sums, and their end."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, problem = tiling, tiling.problem
        self.program = program = Program(problem.device, tiling.blocks, tiling.threads)
        self.instruction = problem.instruction
        across = "a" * problem.a.across + "b" * problem.b.across
        if across and isinstance(emitter := self.instruction.emit, FragmentEmitter):
            name = f"{self.instruction.name}.across_{across}"
            self.instruction = replace(self.instruction, name=name, emit=emitter.oriented(across))

        self.position = self._position()
        if tiling.shared_bytes:
            self.memory = program.array("tiles", tiling.shared_bytes, "uint8", "shared.dyn")
        self.sums = program.declare(fragments(self.instruction, "c", tiling.repeat))

    def _position(self) -> Position:
        tiling, program = self.tiling, self.program
        rows, columns, _ = tiling.counts
        band = min(rows & -rows, BAND) if is_fixed(rows) else 1
        tile = program.block % (rows * columns)
        warp = program.thread // program.device.lanes
        values = [
            program.block // (rows * columns),
            (tile // (band * columns) * band + tile % band) * tiling.block.m,
            tile // band % columns * tiling.block.n,
            warp // tiling.warps_n % tiling.warps_m * tiling.tile_m,
            warp % tiling.warps_n * tiling.tile_n,
            warp // (tiling.warps_m * tiling.warps_n),
        ]
        starts = values[1:3]
        for side, axis in enumerate(x.axes[1] for x in (tiling.problem.a, tiling.problem.b)):
            if self._moves_last_tile(side) and is_fixed(axis.extent):
                last = axis.extent - tiling.block[side]
                is_moved = last > 0 and axis.extent % tiling.block[side]
                values[1 + side] = tirx.Min(starts[side], index(last)) if is_moved else starts[side]
        return Position(*map(program.simplified, values + starts))

    def _moves_last_tile(self, side: int) -> bool:
        """Whether a tile that would cross the edge of m or n overlaps the one before instead."""
        return False

    def _clear_sums(self) -> None:
        program, instruction = self.program, self.instruction
        if not isinstance(instruction.emit, FragmentEmitter):
            program.clear(self.sums)
            return
        with program.nest(i=self.tiling.repeat.m, j=self.tiling.repeat.n) as at:
            program.emit(instruction.emit.clear(instruction, load(self.sums, [*at, 0])))

    def _multiply(self, held: list[Buffer], repeat: Shape) -> None:
        if (record := self.instruction).further:
            assert isinstance(record.emit, WarpEmitter)
            with self.program.nest(m=repeat.m, n=repeat.n) as (m, n):
                firsts = {
                    name: load(x, [m if "m" in record.steps_of(name) else n, 0, 0])
                    for name, x in zip(["a", "b", *record.further], held, strict=True)
                }
                self.program.emit(
                    record.emit.multiply(record, c=load(self.sums, [m, n, 0]), **firsts)
                )
            return
        intrinsic = register_with_tvm(self.instruction, repeat)
        self.program.tile(intrinsic, [(buffer, [0, 0, 0]) for buffer in (*held, self.sums)])

    def _finish_sums(self) -> None:
        epilogue = Epilogue(self.program, self.tiling, self.position, self.sums)
        if self.tiling.ends_in_registers:
            epilogue.from_registers()
        else:
            epilogue.through_shared(self.memory)


class Pipeline(BlockWriter):
    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling)
        program, at = self.program, self.position
        starts = accumulate((layout.nbytes for layout in tiling.layouts), initial=0)
        self._pitch = sum(layout.nbytes for layout in tiling.layouts)
        self.tiles = [
            SharedTile(program, self.memory, start, layout, matrix.across)
            for matrix, layout, start in zip(tiling.staged, tiling.layouts, starts, strict=False)
        ]
        self.stagings = [
            staging_for(x, tile, at.batch, (at.block_m, at.block_n)[x.side], tiling.staging_threads)
            for x, tile in zip(tiling.staged, self.tiles, strict=True)
        ]
        self.unpacker = tiling.codes and Unpacker(
            tiling.codes, program, at.block_n + at.warp_n, tiling.repeat.n, tiling.steps
        )
        # The slot of the tile that is being multiplied, and of the one before it.
        self._slot, self._earlier = (
            load(program.array(x, 1, "int32"), [0]) for x in ("slot", "earlier")
        )
        program.assign(self._slot, constant(0, "int32"))
        program.assign(self._earlier, constant((tiling.stages - 1) * self._pitch, "int32"))
        self.is_asynchronous = any(staging.is_asynchronous for staging in self.stagings)
        # One pair is multiplied while the other is loaded.
        names = "a", "b", *self.instruction.further
        self.pairs = [
            [program.declare(fragments(self.instruction, x, tiling.repeat)) for x in names]
            for _ in range(2)
        ]
        b = tiling.problem.b.operand
        self.watch = Watch(program, b) if self._is_sparse and is_float(b.dtype) else None

    @property
    def _is_sparse(self) -> bool:
        return self.instruction.form is Form.SPARSE

    def _moves_last_tile(self, side: int) -> bool:
        return side < len(self.tiling.staged) and not self.tiling.problem.words

    def write(self) -> Code:
        self._fill_pipeline()
        self._fetch_codes(index(0))
        self._clear_sums()
        self._await_tile()
        self._load_pair(0, 0)
        for number in self._tiles():
            self._multiply_tile(number)
        if self.watch:
            with self.program.when(self.watch.has_seen_any(self.memory)):
                self._multiply_by_skipped_zeros()
        self._finish_sums()
        return self.program.code(self.tiling.problem.arguments)

    def _multiply_by_skipped_zeros(self) -> None:
        """It is rare, so one tile at a time will do."""
        program, tiling = self.program, self.tiling
        program.assign(self._slot, constant(0, "int32"))
        with program.rolled("again", tiling.counts.k, tiling.counts.k) as number:
            program.barrier()
            self._fetch(number, index(0))
            self._deliver(number, index(0))
            if self.is_asynchronous:
                program.emit(program.dialect.await_copies(0))
            program.barrier()
            for step in range(tiling.steps):
                self._load_pair(0, step, other_places)
                program.clear(self.pairs[step % 2][0])
                self._multiply(self.pairs[step % 2], tiling.repeat)

    def _tiles(self) -> Iterator[Expr]:
        with self.program.loop(self.tiling.counts.k, name="tile") as number:
            yield number
            self.program.assign(self._earlier, self._slot)
            self.program.assign(self._slot, cast("int32", self._slot_after(1)))

    def _slot_after(self, tiles: int) -> Expr:
        stages = self.tiling.stages
        if stages == 1:
            return index(0)
        if tiles == stages - 1 > 1:
            return cast("int64", self._earlier)
        step, end = tiles % stages * self._pitch, stages * self._pitch
        slot = self._slot + tirx.Select(
            self._slot < end - step, *(constant(x, "int32") for x in (step, step - end))
        )
        return cast("int64", slot if step else self._slot)

    def _fill_pipeline(self) -> None:
        for number in map(index, range(max(self.tiling.stages - 1, 1))):
            self._fetch(number, number * self._pitch)
            self._deliver(number, number * self._pitch)

    def _multiply_tile(self, number: Expr) -> None:
        """The tile that is fetched here takes the slot of the one before this.

        Every warp loaded its last fragments from that one before the previous barrier, so a
        single barrier for each tile is enough. With one slot it takes this tile's, after another.
        """
        tiling, distance = self.tiling, max(self.tiling.stages - 1, 1)
        ahead, slot = number + distance, self._slot_after(distance)
        for step in range(tiling.steps):
            if step + 1 < tiling.steps:
                self._load_pair(0, step + 1)
            else:
                if tiling.stages == 1:
                    with self.program.when(ahead < tiling.counts.k):
                        self.program.barrier()
                self._deliver(ahead, slot)
                # After the last tile, loading an old one again costs less than a branch.
                has_old_tile = self.is_asynchronous and proven(tiling.counts.k - 2 * tiling.stages)
                with self.program.when(*[number + 1 < tiling.counts.k] * (not has_old_tile)):
                    self._enter_next_tile()
            if step == 0:
                self._fetch(ahead, slot)
                self._fetch_codes(number + 1)
                self.program.keep_order()
            self._multiply(self.pairs[step % 2], tiling.repeat)
            if self.watch:
                self.watch.look_at(self.pairs[step % 2][1])
            self.program.keep_order()

    def _enter_next_tile(self) -> None:
        """With a third slot, a tile that passes through registers was whole one barrier ago."""
        is_ready = self.tiling.stages > 2 and not self.is_asynchronous
        if not is_ready:
            self._await_tile()
        self._load_pair(1, 0)
        if is_ready:
            self._await_tile()

    def _fetch(self, number: Expr, slot: Expr) -> None:
        for tile in self._existing(number):
            for staging in self.stagings:
                staging.fetch(tile, slot)
        if self.is_asynchronous:  # an empty group too, since waiting counts groups
            self.program.emit(self.program.dialect.commit_copies())

    def _fetch_codes(self, number: Expr) -> None:
        if self.unpacker:
            tiling = self.tiling
            self.unpacker.fetch((number * tiling.warps_k + self.position.warp_k) * tiling.steps)

    def _deliver(self, number: Expr, slot: Expr) -> None:
        if not all(staging.is_asynchronous for staging in self.stagings):
            for tile in self._existing(number):
                for staging in self.stagings:
                    staging.deliver(tile, slot)

    def _existing(self, number: Expr) -> Iterator[Expr]:
        """The tile in that place, if any. A ragged one goes first, so no other is tested."""
        program, tiling, count = self.program, self.tiling, self.tiling.counts.k
        is_turned = (
            is_fixed(count) and tiling.problem.k.extent % tiling.block.k and not tiling.codes
        )
        with program.when(number < count):
            if not is_turned:
                yield number
            elif isinstance(number, tirx.IntImm):
                yield index((int(number) - 1) % count)
            else:
                yield program.assumed(number - 1, count - 1)

    def _await_tile(self) -> None:
        if self.is_asynchronous:
            self.program.emit(self.program.dialect.await_copies(self.tiling.stages - 2))
        self.program.barrier()

    def _load_pair(
        self, later: int, step: int, places: Callable[[Expr], Expr] = own_places
    ) -> None:
        """From the tile that comes so many after this one."""
        tiling, at = self.tiling, self.position
        k = (at.warp_k * tiling.steps + step) * self.instruction.shape.k
        for x, buffer, tile in zip(tiling.staged, self.pairs[step % 2], self.tiles, strict=False):
            own = k // self.instruction.steps_of(x.name)["k"]
            origin = self._slot_after(later), (at.warp_m, at.warp_n)[x.side], own
            where = self.program, self.instruction, x.name, buffer, tile, origin
            if x.name in self.instruction.further:
                load_words(*where, places if x.name == PLACES else lambda word: word)
            else:
                load_fragments(*where)
        if self.unpacker:
            if step == 0:
                self.unpacker.take_next()
            for fragment, register, value in self.unpacker.values(step):
                value = tiling.problem.b.staged(self.program, value, [])
                self.program.store(self.pairs[step % 2][1], [fragment, 0, register], value)
