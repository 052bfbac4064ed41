"""The analytic choice of a tiling, which untuned models get."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.cpu.tiling import Staging, Tiling
from tensorize.support.integers import ceil_div

# A step of k takes at least the latency of an accumulation, whatever the tile.
LATENCY = 4
# Rows of A that are this far apart, or a multiple, compete for the 8 ways of one L1 set.
ALIASING_BYTES, FREE_WAYS = 2048, 7
# Tiles this close to the best are told apart by how evenly they share out between threads.
NEAR_BEST = 1.04
TASKS_PER_CORE = 8
# A thread that keeps its rows from kernel to kernel finds them in its own cache. Otherwise an
# element of A or of the result costs as much as this many products.
CROSSING = 8
# For so few rows, weights are expanded in blocks that stay in the L1 cache.
FEW_ROWS, EXPANDED_BLOCK_BYTES = 32, 16 << 10


def tile_cycles(problem: Problem, rows: int, columns: int) -> float:
    """For one step of k over the whole result, with two products and two loads a cycle."""
    aliased = problem.a_stride == 1 and problem.k * problem.element_bytes % ALIASING_BYTES == 0

    def step(r: int, c: int) -> float:
        misses = 1.5 * r if aliased and r > FREE_WAYS else 0
        return max(r * c / 2, (r + c) / 2, LATENCY, misses) + (r + 2 * c) / 8

    def pieces(total: int, size: int) -> list[tuple[int, int]]:
        return [(size, total // size), (total % size, int(total % size > 0))]

    return sum(
        tall * wide * step(r, c)
        for r, tall in pieces(ceil_div(problem.m, problem.step.m), rows)
        for c, wide in pieces(ceil_div(problem.n, problem.step.n), columns)
    )


def default_tiling(problem: Problem, tiles: list[tuple[int, int]]) -> Tiling:
    if problem.m == 1:  # memory is the limit, and reads best as a few streams
        tiles = [tile for tile in tiles if tile[1] <= (8 if problem.b_is_constant else 4)]
    cycles = {tile: tile_cycles(problem, *tile) for tile in tiles}
    best = min(cycles.values())
    options = [
        option
        for tile in sorted(tiles, key=cycles.__getitem__)[:4]
        if cycles[tile] <= best * NEAR_BEST
        for option in _cuts(_blocked(problem, *tile))
    ]
    return _finer(min(options, key=lambda t: cycles[t.rows, t.columns] ** 0.5 * _overhead(t)))


def _finer(t: Tiling) -> Tiling:
    """Cut where that costs nothing, so that a thread that is ahead can take another's tasks."""
    if not t.is_threaded:
        return t
    wanted = ceil_div(TASKS_PER_CORE * t.problem.machine.cores, t.tasks)
    if t.order == "mnk":
        return replace(t, row_blocks=_evenly(t.row_tiles, t.row_blocks * wanted))
    if t.order == "nkm" and t.a_staging is not Staging.ON_THE_WAY:
        return replace(t, column_blocks=_evenly(t.panels, t.column_blocks * wanted))
    return t


def _evenly(tiles: int, blocks: int) -> int:
    """At least so many blocks, unless that leaves some empty, and none twice as long as another."""
    return tiles if tiles < 2 * blocks else blocks


def _blocked(problem: Problem, rows: int, columns: int) -> Tiling:
    """Cut for the caches."""
    l2 = problem.machine.l2_bytes
    t = Tiling(problem, rows, columns, 1, 1, 1, "nkm", stage_a=0, pack_b=1, prefetch=0)
    row_bytes = problem.padded_k * problem.element_bytes
    b_bytes = row_bytes * t.panels * t.tile_n
    # A strided A is worth a copy only if several panels read it.
    in_place = problem.a_stride is not None and (problem.a_stride == 1 or t.panels <= 2)
    t = replace(t, stage_a=int(not in_place))
    # Packing pays only for a B that is read again, and whose panels lie scattered.
    along_k = problem.step.k > 1
    if problem.b_fits_in_place and (1 in (t.row_tiles, t.panels) or b_bytes <= l2 // 16 or along_k):
        t = replace(t, pack_b=0)
    if problem.b_is_quantised and problem.m <= FEW_ROWS:
        return replace(t, k_blocks=ceil_div(row_bytes * t.tile_n, EXPANDED_BLOCK_BYTES))
    if t.row_tiles == 1:
        if t.pack_b or along_k or b_bytes <= l2 // 2:
            return t
        # A few rows of B at a time, each read from end to end.
        k_blocks = ceil_div(problem.k, 8 if problem.m == 1 else 16)
        return replace(t, order="knm", k_blocks=k_blocks, prefetch=1)
    if b_bytes <= l2 // 4 and (problem.b_is_constant or not t.pack_b):
        # All of B stays in the cache, so the result can be written row after row.
        block_rows = max(t.tile_m, l2 // 32 // row_bytes) if t.stage_a else problem.m
        t = replace(t, order="mnk")
    else:
        # A block of B stays in the cache while every row tile of the task passes over it.
        block_rows = max(128 if problem.b_is_constant else 256, l2 // 4 // row_bytes)
        is_packed_ahead = problem.b_is_constant or (t.pack_b and problem.m > 2 * block_rows)
        block_bytes = l2 // (4 if is_packed_ahead else 16)
        t = replace(t, k_blocks=ceil_div(row_bytes * t.tile_n, block_bytes), prefetch=1)
    return replace(t, row_blocks=min(t.row_tiles, max(1, round(problem.m / block_rows))))


def _cuts(t: Tiling) -> list[Tiling]:
    """The ways to cut further, for threads."""
    cores = t.problem.machine.cores
    if not t.is_threaded:
        return [t]
    extra = sorted({0, *(n - t.row_blocks % n for n in range(1, cores + 1) if cores % n == 0)})
    return [
        replace(t, row_blocks=min(t.row_tiles, t.row_blocks + more), column_blocks=column_blocks)
        for more in extra
        for column_blocks in range(1, min(t.panels, cores) + 1)
    ]


def imbalance(t: Tiling, threads: int | None = None) -> float:
    """The busiest thread's work over the mean. Threads start on equal runs of tasks."""
    problem, cores = t.problem, threads or t.problem.machine.cores
    if not t.is_threaded:
        return 1.0
    if t.tasks > 64 * cores:
        return ceil_div(t.tasks, cores) * cores / t.tasks

    def lengths(blocks: int, tiles: int, size: int, total: int) -> np.ndarray:
        return np.diff(np.minimum(np.arange(blocks + 1) * tiles // blocks * size, total))

    rows = lengths(t.row_blocks, t.row_tiles, t.tile_m, problem.m)
    columns = lengths(t.column_blocks, t.panels, t.tile_n, problem.n)
    work = np.tile(np.outer(rows, columns).ravel(), problem.batches * t.k_parts)
    runs = np.add.reduceat(work, np.arange(0, t.tasks, ceil_div(t.tasks, cores)))
    return float(runs.max() * cores / work.sum())


def _overhead(t: Tiling) -> float:
    """Each block of rows reads all of B, and each block of columns all of A."""
    problem = t.problem
    packed_ahead = not problem.b_is_constant and t.pack_b and t.row_blocks > 1
    b_reads = t.row_blocks + (4 if packed_ahead else 0)
    keeps_rows = t.row_blocks % problem.machine.cores == 0 or not t.is_threaded
    crossing = (
        0 if keeps_rows or problem.batches > 1 else CROSSING / problem.n + CROSSING / problem.k
    )
    return imbalance(t) + 2 * (t.column_blocks / problem.n + b_reads / problem.m) + crossing
