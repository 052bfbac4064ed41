"""Which tilings can be built, and one spelling for those that give the same code."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from tensorize.intrin.x86.emitters import PairSumCall
from tensorize.kernels.cpu.default import LATENCY
from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.cpu.tiling import Staging, Tiling
from tensorize.support.integers import ceil_div

MOST_ROWS, MOST_COLUMNS = 14, 16
# Each pattern of padding is one more copy of the main loop.
MOST_PATTERNS = 10
MOST_PARTIAL_SUMS = 4 << 20


def _largest_tile(problem: Problem) -> tuple[int, int]:
    rows, columns = ceil_div(problem.m, problem.step.m), ceil_div(problem.n, problem.step.n)
    return min(MOST_ROWS, rows), min(MOST_COLUMNS, columns)


def tiles_of(problem: Problem) -> list[tuple[int, int]]:
    most_rows, most_columns = _largest_tile(problem)
    every = product(range(1, most_rows + 1), range(1, most_columns + 1))
    return [tile for tile in every if _fits(problem, *tile)]


def _fits(problem: Problem, rows: int, columns: int) -> bool:
    return _fits_registers(problem, rows, columns) and _patterns(problem, rows) <= MOST_PATTERNS


def _fits_registers(problem: Problem, rows: int, columns: int) -> bool:
    if problem.grid:
        return problem.grid.holds(rows, columns)
    # One register for A, and one for the product where the instruction does not accumulate.
    record = problem.instruction
    spare = 1 if record and not isinstance(record.emit, PairSumCall) else 2
    held_b = columns if rows > 1 else 1
    return rows * columns + held_b + spare <= problem.machine.vector_registers


def _patterns(problem: Problem, rows: int) -> int:
    windows = problem.windows
    return sum(len(windows.patterns(rows, at_edge)) for at_edge in (False, True)) if windows else 0


def aligned(problem: Problem, tiles: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Over windows, the tiles that line up with the image's rows, if any are tall enough."""
    tall = [tile for tile in tiles if tile[0] >= LATENCY and problem.windows]
    fewest = min((_patterns(problem, rows) for rows, _ in tall), default=0)
    return [tile for tile in tall if _patterns(problem, tile[0]) == fewest] or tiles


def is_valid(t: Tiling) -> bool:
    if t.k_parts > 1 and t.k_parts * t.part_rows * t.tile_width > MOST_PARTIAL_SUMS:
        return False
    return _fits(t.problem, t.rows, t.columns) and not _has_empty_block(t)


def _has_empty_block(t: Tiling) -> bool:
    return (t.k_parts * t.k_blocks - 1) * t.block_steps >= t.steps > 0


def canonical(t: Tiling) -> Tiling:
    problem, (most_rows, most_columns) = t.problem, _largest_tile(t.problem)
    t = replace(
        t,
        rows=min(t.rows, most_rows),
        columns=min(t.columns, most_columns),
        k_parts=t.k_parts if t.is_threaded and not problem.in_memory else 1,
        threaded="auto" if t.is_threaded == problem.is_worth_threads else t.threaded,
    )
    whole_k = problem.in_memory or t.order == "mnk"
    t = replace(
        t,
        row_blocks=min(t.row_blocks, t.row_tiles),
        column_blocks=min(t.column_blocks, t.panels),
        k_blocks=1 if whole_k else ceil_div(t.steps, t.block_steps * t.k_parts),
        stage_a=int((bool(t.stage_a) or problem.a_stride is None) and not problem.windows),
        pack_b=int(bool(t.pack_b) or not problem.b_fits_in_place),
    )
    while t.k_blocks > 1 and _has_empty_block(t):
        t = replace(t, k_blocks=t.k_blocks - 1)
    if t.order == "knm" and (t.k_blocks == 1 or t.task_panels == 1):
        t = replace(t, order="nkm")
    if t.b_staging in (Staging.CONSTANT, Staging.AHEAD):
        streams_b = t.order == "nkm"
    else:
        streams_b = problem.b_fits_in_place and t.order != "mnk" and problem.step.k == 1
    return replace(
        t,
        prefetch=int(bool(t.prefetch) and streams_b and not problem.in_memory),
        prefetch_a=int(bool(t.prefetch_a) and not t.stage_a and problem.a_can_be_prefetched),
        prefetch_c=int(bool(t.prefetch_c and problem.streamed) and t.k_parts == 1 < t.k_blocks),
    )
