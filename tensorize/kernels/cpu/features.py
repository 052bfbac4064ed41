"""What the cost model sees of a tiling: its use of the unit, its reuse, and its traffic."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorize.kernels.cpu.default import ALIASING_BYTES, imbalance, tile_cycles
from tensorize.kernels.cpu.tiling import ORDERS, Staging, Tiling
from tensorize.support.integers import ceil_div

L1_BYTES = 32 << 10
# Rough rates and costs in cycles. The model learns what they miss.
L2_BYTES_PER_CYCLE, FAR_BYTES_PER_CYCLE = 32, 12
TILE_CYCLES, WAKING_CYCLES = 30, 4000


def _bytes_beyond(t: Tiling, cache: int) -> float:
    """What one launch fetches from beyond a cache, copies of the operands aside.

    An operand is read again on each pass, unless what a pass reads fits in half of the cache.
    """
    problem, size = t.problem, t.problem.element_bytes
    a, b = (problem.batches * extent * problem.k * size for extent in (problem.m, problem.n))
    c = problem.batches * problem.m * problem.n * 4
    block, part = t.block_steps * problem.step.k * size, problem.k * size / t.k_parts
    rows, columns = t.task_row_tiles * t.tile_m, t.task_panels * t.tile_n
    # What each operand's next use finds behind it, and the sums that wait meanwhile.
    a_held, b_held, c_held = {
        "nkm": (rows * part, t.tile_n * block, rows * t.tile_width * 4),
        "knm": (rows * block, t.tile_n * block, rows * t.task_panels * t.tile_width * 4),
        "mnk": (t.tile_m * part, columns * part, 0),
    }[t.order]
    a_passes = t.panels if a_held > cache / 2 else t.column_blocks
    b_passes = t.row_tiles if b_held > cache / 2 else t.row_blocks
    waiting = 2 * problem.view.k_lanes * (t.k_blocks - 1) * (c_held > cache / 2)
    return a * a_passes + b * b_passes + c * (t.k_parts * (1 + waiting))


def _copy_cycles(t: Tiling) -> tuple[float, float]:
    """Of staging A, and of packing B."""
    problem = t.problem
    copies = {Staging.CONSTANT: 0, Staging.IN_PLACE: 0, Staging.AHEAD: 1}
    a = copies.get(t.a_staging, t.column_blocks * t.k_parts) * problem.m
    b = copies.get(t.b_staging, 1) * problem.n
    in_rows = problem.b_runs_along_n and problem.step.n > 1
    b_rate = problem.step.n if in_rows else max(2, problem.step.k) if problem.b_follows_k else 1
    a_rate = problem.lanes if problem.a_runs_along_k else 1
    return tuple(2 * problem.batches * problem.k * x for x in (a / a_rate, b / b_rate))  # type: ignore[return-value]


class Costs(NamedTuple):
    """Cycles of one launch, on one thread."""

    main_loop: float
    visits: float
    results: float
    staging_a: float
    packing_b: float
    from_l2: float
    from_afar: float  # the shared cache, or memory


def costs_of(t: Tiling) -> Costs:
    problem = t.problem
    inside = problem.windows.share_inside if problem.windows else 1.0
    visits = problem.batches * t.row_tiles * t.panels * t.k_parts * t.k_blocks
    results = problem.batches * problem.m * problem.n
    return Costs(
        problem.batches * tile_cycles(problem, t.rows, t.columns) * t.steps * inside,
        visits * (TILE_CYCLES + 2 * t.rows * t.columns),
        results * (3 * problem.view.k_lanes - 2) / problem.lanes
        + results * (not problem.stores_vectors),
        *_copy_cycles(t),
        _bytes_beyond(t, L1_BYTES) / L2_BYTES_PER_CYCLE,
        _bytes_beyond(t, problem.machine.l2_bytes) / FAR_BYTES_PER_CYCLE,
    )


def _working(t: Tiling, threads: int) -> float:
    return threads / imbalance(t, threads) if t.is_threaded else 1


def cycles_of(t: Tiling, threads: int, costs: Costs) -> float:
    ahead = [t.a_staging, t.b_staging].count(Staging.AHEAD) + (t.k_parts > 1)
    waking = WAKING_CYCLES * (1 + ahead) * (t.is_threaded and threads > 1)
    # Traffic hides behind the products, in part.
    busy = math.hypot(costs.main_loop, costs.from_l2, costs.from_afar) + sum(costs[1:-2])
    return busy / _working(t, threads) + waking


def describe(t: Tiling, threads: int) -> list[float]:
    """Stored records hold these, and train the cost model only while their number stays."""
    problem, size, step = t.problem, t.problem.element_bytes, t.problem.step
    block_k = t.block_steps * step.k
    rows, columns = t.task_row_tiles * t.tile_m, t.task_panels * t.tile_n
    instructions = ceil_div(problem.m, step.m) * ceil_div(problem.n, step.n)
    sizes = [
        *(problem.batches, problem.m, problem.n, problem.k, t.tasks, block_k, rows, columns),
        block_k * t.tile_n * size,  # a block of B
        rows * block_k * size,  # a block of A
        rows * problem.k * size,  # a task's A
        columns * problem.k * size,  # a task's B
    ]
    step_cycles = tile_cycles(problem, t.rows, t.columns)
    inside = problem.windows.share_inside if problem.windows else 1.0
    # The cycles that the useful products would take at the unit's peak.
    ideal = problem.roles.macs / math.prod(step) / 2
    costs, working = costs_of(t), _working(t, threads)
    a_aliases = t.a_staging is Staging.IN_PLACE and problem.k * size % ALIASING_BYTES == 0
    return [
        *map(math.log2, sizes),
        t.rows,
        t.columns,
        t.rows * t.columns / (t.rows + t.columns),
        instructions / 2 / step_cycles,
        imbalance(t),
        t.row_blocks / problem.m,  # reads of B for each product
        t.column_blocks / problem.n,
        ORDERS.index(t.order),
        t.a_staging.value,
        t.b_staging.value,
        t.prefetch,
        *problem.view,
        t.k_parts,
        t.prefetch_a,
        # Whether the epilogue waits for memory.
        t.k_blocks > 1 and not t.prefetch_c and bool(problem.streamed),
        t.k_blocks,
        len(problem.windows.patterns(t.rows, at_edge=False)) if problem.windows else 0,
        problem.lanes,
        t.rows * t.columns,
        ideal * 2 / (problem.batches * instructions * t.steps * inside),  # utilisation
        working / threads,
        t.tasks / threads,
        t.rows * a_aliases,
        math.log2(1 + abs(problem.a_stride or 0)),
        problem.b_runs_along_n,
        math.log2(ideal),
        *(cost / ideal for cost in costs),
        ideal / threads / cycles_of(t, threads, costs),
    ]
