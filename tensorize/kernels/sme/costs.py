"""The work of an SME kernel, by kind. It ranks configurations, and is no time."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorize.intrin.arm.routine import Transpose
from tensorize.kernels.cpu.default import imbalance
from tensorize.kernels.cpu.tiling import Staging
from tensorize.kernels.sme.plan import Plan
from tensorize.support.integers import ceil_div

# Where a chip's length is not known, its work is the geometric mean over all.
VECTOR_BYTES = (16, 32, 64, 128, 256)
# Rough costs in cycles, with one outer product and one vector's load in each.
PRODUCT_LATENCY, BLOCK_CYCLES, MODE_SWITCH_CYCLES, WAKING_CYCLES = 4, 16, 150, 4000
ISSUE_WIDTH, FAR_BYTES_PER_CYCLE, PAGE_BYTES = 3, 12, 4096


class Work(NamedTuple):
    main_loop: float
    transposing: float
    way_out: float
    # Outside streaming mode: staging, packing and the rest of the epilogue.
    copying: float
    calls: float
    # Waiting for what the core's own cache does not hold.
    memory: float


def work(plan: Plan, vector_bytes: int) -> Work:
    problem, t, routine = plan.problem, plan.tiling, plan.routine
    side, tiles = vector_bytes // problem.word_bytes, plan.rows * plan.columns
    strips = t.row_blocks * ceil_div(plan.task_rows, plan.rows * side)
    # A block of tiles does not reach across panels.
    width = plan.panel if plan.pack_b else plan.task_columns
    whole, rest = divmod(problem.n, width)
    across = whole * ceil_div(width, plan.columns * side) + ceil_div(rest, plan.columns * side)
    blocks, inside = problem.batches * strips * across, routine.transpose is Transpose.INSIDE
    vectors = plan.rows + plan.columns
    several = "sme2" in routine.extensions and not inside
    issued = tiles + (2 if several else vectors + 1) + 4 / plan.unroll
    step = max(tiles, PRODUCT_LATENCY, vectors) + issued / ISSUE_WIDTH / PRODUCT_LATENCY
    passes = {Transpose.NONE: 0, Transpose.AHEAD: 2 * t.column_blocks, Transpose.INSIDE: across}
    a_vectors = problem.batches * strips * plan.rows * problem.words
    results = problem.batches * problem.m * problem.n
    a, b = (problem.batches * x * problem.words for x in (problem.m, problem.n))
    copies = {Staging.AHEAD: 1, Staging.ON_THE_WAY: t.column_blocks}
    left = len(plan.epilogues[1].steps) - len(plan.epilogue.steps)
    copied: float = copies.get(t.a_staging, 0) * a + (t.b_staging is Staging.AHEAD) * b
    copied += (plan.output_stride is None) * results * (1 + left / 2)
    cache = problem.machine.l2_bytes / problem.word_bytes
    held = plan.task_columns * problem.words
    held += plan.task_rows * plan.task_columns * (plan.output_stride is None)
    held += plan.task_rows * problem.words * (t.a_staging is Staging.ON_THE_WAY)
    # Rows of B that lie a page apart compete for a few sets of the cache.
    scattered = not plan.pack_b and abs(problem.b_stride or 0) * problem.word_bytes >= PAGE_BYTES
    b_passes = strips if held > cache * 3 / 4 or scattered else t.row_blocks
    return Work(
        blocks * problem.words * step,
        a_vectors * passes[routine.transpose],
        blocks * BLOCK_CYCLES + results / side * (1 + len(routine.way_out)),
        2 * copied / problem.machine.lanes,
        t.tasks * MODE_SWITCH_CYCLES,
        (a * t.column_blocks + b * b_passes + results) * problem.word_bytes / FAR_BYTES_PER_CYCLE,
    )


def cycles(plan: Plan, threads: int) -> float:
    t = plan.tiling
    working = threads / imbalance(t, threads) if t.is_threaded else 1
    waking = WAKING_CYCLES * (t.is_threaded and threads > 1)

    def at(vector_bytes: int) -> float:
        main_loop, *others, memory = work(plan, vector_bytes)
        return (math.hypot(main_loop, memory) + sum(others)) / working + waking

    lengths = _lengths(plan)
    return math.prod(map(at, lengths)) ** (1 / len(lengths))


def describe(plan: Plan, threads: int) -> list[float]:
    """Stored records hold these, so a new one goes at the end."""
    problem, t, lengths = plan.problem, plan.tiling, _lengths(plan)
    middle = lengths[len(lengths) // 2]
    # The cycles that the useful products would take at the unit's peak.
    ideal = max(1, problem.roles.macs) / problem.depth / (middle // problem.word_bytes) ** 2
    sizes = [problem.batches, problem.m, problem.n, problem.words, t.tasks, plan.panel]
    sizes += [plan.task_rows, plan.task_columns, plan.task_columns * problem.words]
    return [
        *(math.log2(1 + size) for size in sizes),
        plan.rows,
        plan.columns,
        (plan.rows + plan.columns) / (plan.rows * plan.columns),  # vectors for each product
        list(Transpose).index(Transpose(plan.transpose)),
        plan.unroll,
        t.a_staging.value,
        t.b_staging.value,
        len(plan.epilogue.steps),
        plan.output_stride is None,
        imbalance(t, threads),
        t.tasks / threads,
        *(part / ideal for part in work(plan, middle)),
        ideal / threads / cycles(plan, threads),
    ]


def _lengths(plan: Plan) -> tuple[int, ...]:
    return (plan.problem.vector_bytes,) if plan.problem.vector_bytes else VECTOR_BYTES
