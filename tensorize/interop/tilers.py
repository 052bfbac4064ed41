"""The schedules that `rules.TensorizeRule` offers: for a CPU's vectors, and for a GPU's warps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product as pairs
from typing import Any

from tvm import tirx
from tvm.s_tir import meta_schedule as ms

from tensorize.interop.rules import Product, TensorizeRule, Tiler, with_epilogue
from tensorize.intrin.description import for_any_index
from tensorize.intrin.instruction import Instruction, Shape, register_with_tvm
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.operands import InVector
from tensorize.intrin.x86.emitters import VectorCall
from tensorize.intrin.x86.tensorir import define_vector
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.simt.device import Device
from tensorize.support.integers import round_up
from tensorize.targets.target import Target
from tensorize.tir.storage import storage_type

# The tiles that are offered, and the bytes of a panel of B that stay in the cache.
TILES, PANEL_BYTES = 2, 512 << 10
# Padding costs copies of the operands and of the result.
PADDING_COST = 1.15
# TVM's postprocessor vectorises and shares out loops up to the first that has an annotation.
SETTLED = "tensorize.settled"
# Its rules leave a block with this one where it is. In a vector loop of ours it would be wrong.
PLACED = "meta_schedule.tiling_structure"


def schedule_rules(target: Target) -> list[Any]:
    tiler = WarpTiler(target) if target.device else VectorTiler(target)
    return [TensorizeRule(tiler), *ms.ScheduleRule.create("cuda" if target.device else "llvm")]


def _fitting(records: list[Instruction], product: Product) -> Instruction | None:
    """TVM's primitives cannot convert an operand, so its types must be the instruction's own."""
    return next((x for x in records if _staged(x) == product.types), None)


def _staged(record: Instruction) -> tuple[str, ...]:
    return tuple(storage_type(x.staged_dtype) for x in record.operands.values())


def _is_exact(record: Instruction) -> bool:
    return record.types == _staged(record)


@dataclass(frozen=True)
class InRegisters:
    """An instruction on vectors whose sums are `local`, with its factors in either order."""

    record: Instruction
    is_turned: bool

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        assert isinstance(self.record.emit, VectorCall)
        update = self.record.emit.update
        return for_any_index(*define_vector(instruction, update, "local", self.is_turned))

    def registered(self) -> str:
        name = f"{self.record.name}.local" + ".turned" * self.is_turned
        return register_with_tvm(replace(self.record, name=name, emit=self), None)


class VectorTiler(Tiler):
    def __init__(self, target: Any) -> None:
        self.machine: Machine = target.machine
        vectors = (x for x in target.chip.instructions if isinstance(x.b, InVector))
        exact = (x for x in vectors if _is_exact(x) and isinstance(x.emit, VectorCall))
        self.records = sorted(exact, key=lambda x: -x.shape.n * x.shape.k)
        # A trace names them, so they must be there for one that is only replayed.
        for record, is_turned in pairs(self.records, (False, True)):
            InRegisters(record, is_turned).registered()

    def schedules(self, schedule: Any, block: Any, product: Product) -> Iterator[Any]:
        record = _fitting(list(self.records), product)
        if not record or (record.shape.k > 1 and product.last[0] != product.k[-1]):
            return
        for (rows, columns), order in pairs(self._tiles(record, product), ("nm", "mn")):
            yield self._tiled(schedule.copy(), block, product, record, (rows, columns, order))

    def _tiles(self, record: Instruction, product: Product) -> list[tuple[int, int]]:
        m, n, (_, lanes, depth) = (
            product.extent(product.m[-1:]),
            product.extent(product.n[-1:]),
            record.shape,
        )
        costs = {}
        for rows, columns in pairs(range(1, min(m, 14) + 1), range(1, 7)):
            padding = product.padding(rows, columns * lanes, depth)
            if padding is None or (rows + 1) * columns + 1 > self.machine.vector_registers:
                continue
            step = max(rows * columns, rows + columns, 8) + (rows + 2 * columns) / 4
            steps = round_up(m, rows) / rows * round_up(n, columns * lanes) / columns
            is_cached = product.extent(product.k) // depth * columns * lanes * 4 <= PANEL_BYTES
            costs[rows, columns] = step * steps * PADDING_COST ** (bool(padding) + (not is_cached))
        return sorted(costs, key=costs.__getitem__)[:TILES]

    def _tiled(
        self,
        sch: Any,
        block: Any,
        product: Product,
        record: Instruction,
        tile: tuple[int, int, str],
    ) -> Any:
        (rows, columns, order), (_, lanes, depth) = tile, record.shape
        if padding := product.padding(rows, columns * lanes, depth):
            sch.pad_einsum(block, padding)
        loops = list(sch.get_loops(block))
        for producer in sch.get_producers(block):
            sch.annotate(producer, PLACED, "S")
        packed = _packed(sch, block, product, columns * lanes, depth)
        batch, m, n, k = (
            [loops[at] for at in x] for x in (product.batch, product.m, product.n, product.k)
        )
        down, row = sch.split(m[-1] if m else sch.add_unit_loop(loops[0]), [None, rows])
        panel, column, lane = sch.split(n[-1], [None, columns, lanes])
        step, *within = sch.split(k[-1], [None, depth]) if depth > 1 else k[-1:]
        above, beside = [*m[:-1], down], [*n[:-1], panel]
        outer = [*batch, *(beside + above if order == "nm" else above + beside)]
        sch.reorder(*outer, *k[:-1], step, row, column, lane, *within)
        sums = sch.cache_write(block, 0, "local")
        with_epilogue(sch, sums)
        sch.reverse_compute_at(sums, outer[-1], preserve_unit_loops=True)
        _in_vectors(sch, sums, lanes, unrolls=2)
        shared = [*batch, *beside] if order == "nm" else outer[:-1]
        if order == "nm":  # each thread packs the panels that it multiplies
            sch.compute_at(packed, panel, preserve_unit_loops=True)
        _fill_panels(sch, packed, product, columns * lanes, is_shared=order != "nm")
        sch.parallel(sch.fuse(*shared))
        start = sch.decompose_reduction(block, (k[:-1] or [step])[0])
        _in_vectors(sch, start, lanes, unrolls=3)
        sch.unroll(row)
        sch.unroll(column)
        sch.tensorize(lane, InRegisters(record, product.is_turned).registered())
        sch.unroll(sch.split(step, sch.sample_perfect_tile(step, 2, max_innermost_factor=4))[1])
        ends = [sch.get_loops(x)[at] for x in (packed, sums, start) for at in (0, -1)]
        for loop in {sch.get(x).loop_var: x for x in (*ends, column)}.values():
            sch.annotate(loop, SETTLED, 1)
        return sch


def _packed(sch: Any, block: Any, product: Product, width: int, depth: int) -> Any:
    """A copy of B in panels, as [..., panel, ..., k // depth, n, k % depth]."""
    n, k, used = product.n[-1], product.k[-1], product.used[1]

    def place(*at: Any) -> list[Any]:
        outer = [at[x] for x in (*product.batch, *product.n[:-1]) if x in used]
        taps = [at[x] for x in product.k[:-1] if x in used]
        inner = (
            [at[k] // depth, at[n] % width, at[k] % depth] if depth > 1 else [at[k], at[n] % width]
        )
        return [*outer, at[n] // width, *taps, *inner]

    dtype = str(sch.get(block).iter_vars[0].var.ty.dtype)
    mapping = tirx.IndexMap.from_func(place, ndim=len(product.extents), index_dtype=dtype)
    return sch.reindex_cache_read(block, product.reads[1], "global", mapping)


def _fill_panels(sch: Any, copy: Any, product: Product, width: int, is_shared: bool) -> None:
    """In the order in which they lie."""
    kept = sorted(product.used[1])
    loops = dict(zip(kept, sch.get_loops(copy)[-len(kept) :], strict=True))
    panel, column = sch.split(loops.pop(product.n[-1]), [None, width])
    outer = [x for at, x in loops.items() if at not in product.k]
    sch.reorder(*outer, panel, *(loops[at] for at in product.k if at in loops), column)
    sch.vectorize(column)
    if is_shared:
        sch.parallel(sch.fuse(*outer, panel))


def _in_vectors(sch: Any, block: Any, lanes: int, unrolls: int) -> None:
    """Its last loop, where that is whole vectors, and then so many loops are unrolled."""
    *outer, last = sch.get_loops(block)
    if int(sch.get(last).extent) % lanes:
        return
    several, lane = sch.split(last, [None, lanes])
    sch.vectorize(lane)
    for loop in [*outer, several][::-1][:unrolls]:
        sch.unroll(loop)


class WarpTiler(Tiler):
    """Each warp multiplies tiles in shared memory, one instruction at a time."""

    def __init__(self, target: Any) -> None:
        self.device: Device = target.device
        self.records = [
            x for x in target.chip.instructions if isinstance(x.c, InLanes) and _is_exact(x)
        ]
        for record in self.records:
            record.tensor_intrin()

    def schedules(self, schedule: Any, block: Any, product: Product) -> Iterator[Any]:
        record = _fitting(list(self.records), product)
        if record and product.m and not product.is_turned:
            for warps in (2, 2), (1, 1):
                m, n, k = record.shape
                if (padding := product.padding(m * warps[0], n * warps[1], k)) is not None:
                    yield self._tiled(schedule.copy(), block, product, record, warps, padding)

    def _tiled(
        self,
        sch: Any,
        block: Any,
        product: Product,
        record: Instruction,
        warps: tuple[int, int],
        padding: list[int],
    ) -> Any:
        if padding:
            sch.pad_einsum(block, padding)
        loops, (rows, columns, depth) = list(sch.get_loops(block)), record.shape
        copies = [self._in_lines(sch, block, product, side) for side in range(2)]
        sums = self._in_lines(sch, block, product, 2)
        with_epilogue(sch, sums)
        batch, m, n, k = (
            [loops[at] for at in x] for x in (product.batch, product.m, product.n, product.k)
        )
        down, warp_m, row = sch.split(m[-1], [None, warps[0], rows])
        across, warp_n, column = sch.split(n[-1], [None, warps[1], columns])
        tile, within = sch.split(k[-1], [None, depth])
        tile, step = sch.split(tile, sch.sample_perfect_tile(tile, 2, max_innermost_factor=8))
        outer = [*batch, *m[:-1], *n[:-1], down, across]
        sch.reorder(*outer, *k[:-1], tile, warp_m, warp_n, step, row, column, within)
        for copy in copies:
            sch.compute_at(copy, tile, preserve_unit_loops=True)
        sch.reverse_compute_at(sums, across, preserve_unit_loops=True)
        sch.bind(sch.fuse(*outer), "blockIdx.x")
        for copy, shared in (*((x, 1 + len(k)) for x in copies), (sums, 1)):
            every = sch.fuse(*sch.get_loops(copy)[shared:])
            _, warp, lane = sch.split(every, [None, warps[0] * warps[1], self.device.lanes])
            sch.bind(warp, "threadIdx.y")
            sch.bind(lane, "threadIdx.x")
        sch.bind(sch.fuse(warp_m, warp_n), "threadIdx.y")
        start = sch.decompose_reduction(block, (k[:-1] or [tile])[0])
        _, lane = sch.split(sch.fuse(*sch.get_loops(start)[-2:]), [None, self.device.lanes])
        sch.bind(lane, "threadIdx.x")
        sch.tensorize(row, record.tensor_intrin())
        return sch

    def _in_lines(self, sch: Any, block: Any, product: Product, side: int) -> Any:
        """A, B or the sums in shared memory, with the instruction's two axes last."""
        m, n, k = product.m[-1], product.n[-1], product.k[-1]
        used = (*product.used, frozenset(product.batch + product.m + product.n))[side]
        last = ((m, k), (n, k), (m, n))[side]
        order = [*(at for at in sorted(used) if at not in last), *last]
        dtype = str(sch.get(block).iter_vars[0].var.ty.dtype)
        mapping = tirx.IndexMap.from_func(
            lambda *at: [at[x] for x in order], ndim=len(product.extents), index_dtype=dtype
        )
        if side == 2:
            return sch.reindex_cache_write(block, 0, "shared", mapping)
        return sch.reindex_cache_read(block, product.reads[side], "shared", mapping)
