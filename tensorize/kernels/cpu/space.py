"""The configurations of the tiled CPU kernel, and the analytic default among them."""

from __future__ import annotations

import math
from dataclasses import fields, replace
from functools import cached_property

from tensorize.intrin.x86_emitters import PairSumCall
from tensorize.intrin.x86_tensorir import AMX_TILES
from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.cpu.tiling import Staging, Tiling, ceil_div
from tensorize.kernels.kernel import Config

ORDERS = ("nkm", "mnk", "knm")
KNOBS = [field.name for field in fields(Tiling) if field.name != "problem"]
BLOCK_COUNTS = sorted({n << shift for n in (1, 3) for shift in range(12)})
MOST_ROWS, MOST_COLUMNS = 14, 16
LARGEST_TASK_BUFFER = 64 << 20
# A step of k takes at least the latency of an accumulation, whatever the tile.
LATENCY = 4


class CpuSpace:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.machine = problem, problem.machine
        self.most_rows = min(MOST_ROWS, ceil_div(problem.m, problem.step.m))
        self.most_columns = min(MOST_COLUMNS, ceil_div(problem.n, problem.step.n))

    def tiling(self, config: Config) -> Tiling:
        return Tiling(self.problem, **config)  # type: ignore[arg-type]

    @cached_property
    def knobs(self) -> dict[str, tuple[int | str, ...]]:
        problem, default = self.problem, self.default
        tiles = [tile for tile in self._tiles() if tile[0] * tile[1] * 2 >= self._default_size]

        def counts(name: str, most: int) -> list[int]:
            return sorted({int(default[name]), *(n for n in BLOCK_COUNTS if n <= most)})

        choices: dict[str, list[int] | list[str]] = {
            "rows": sorted({rows for rows, _ in tiles}),
            "columns": sorted({columns for _, columns in tiles}),
            "row_blocks": counts("row_blocks", problem.m // 8),
            "column_blocks": counts("column_blocks", problem.n // problem.step.n),
            "k_blocks": counts("k_blocks", 1 if problem.in_memory else problem.k // 16),
            "order": list(ORDERS),
            "stage_a": [1] if problem.a_stride is None else [0, 1],
            "pack_b": [0, 1] if problem.b_fits_in_place else [1],
            "prefetch": [0, 1],
        }
        return {name: tuple(values) for name, values in choices.items()}

    @property
    def _default_size(self) -> int:
        return int(self.default["rows"]) * int(self.default["columns"])

    def _fits_registers(self, rows: int, columns: int) -> bool:
        if self.problem.in_memory:
            return rows * columns + rows + columns <= AMX_TILES
        # One register for A, and one for the product where the instruction does not accumulate.
        record = self.problem.instruction
        spare = 1 if record and not isinstance(record.emit, PairSumCall) else 2
        held_b = columns if rows > 1 else 1
        return rows * columns + held_b + spare <= self.machine.vector_registers

    def _tiles(self) -> list[tuple[int, int]]:
        return [
            (rows, columns)
            for rows in range(1, self.most_rows + 1)
            for columns in range(1, self.most_columns + 1)
            if self._fits_registers(rows, columns)
        ]

    def _tile_cycles(self, rows: int, columns: int) -> float:
        """For one step of k over the whole result, with two products and two loads a cycle."""
        problem = self.problem

        def pieces(total: int, size: int) -> list[tuple[int, int]]:
            return [(size, total // size), (total % size, int(total % size > 0))]

        return sum(
            tall * wide * (max(r * c / 2, (r + c) / 2, LATENCY) + (r + 2 * c) / 8)
            for r, tall in pieces(ceil_div(problem.m, problem.step.m), rows)
            for c, wide in pieces(ceil_div(problem.n, problem.step.n), columns)
        )

    def normalise(self, config: Config) -> Config | None:
        problem = self.problem
        numbers = [value for name, value in config.items() if name != "order"]
        if sorted(config) != sorted(KNOBS) or config["order"] not in ORDERS:
            return None
        if not all(isinstance(n, int) and n >= 0 for n in numbers):
            return None
        t = self.tiling(config)
        if min(t.rows, t.columns, t.row_blocks, t.column_blocks, t.k_blocks) < 1:
            return None
        t = replace(t, rows=min(t.rows, self.most_rows), columns=min(t.columns, self.most_columns))
        whole_k = problem.in_memory or t.order == "mnk"
        t = replace(
            t,
            row_blocks=min(t.row_blocks, t.row_tiles),
            column_blocks=min(t.column_blocks, t.panels),
            k_blocks=1 if whole_k else ceil_div(t.steps, t.block_steps),
            stage_a=int(bool(t.stage_a) or problem.a_stride is None),
            pack_b=int(bool(t.pack_b) or not problem.b_fits_in_place),
        )
        if t.order == "knm" and (t.k_blocks == 1 or t.task_panels == 1):
            t = replace(t, order="nkm")
        if t.order == "mnk" and not t.pack_b and problem.n % problem.step.n:
            t = replace(t, pack_b=1)
        streams_b = t.b_staging in (Staging.CONSTANT, Staging.AHEAD) and t.order == "nkm"
        t = replace(t, prefetch=int(bool(t.prefetch) and streams_b and not problem.in_memory))
        if not self._fits_registers(t.rows, t.columns) or self._too_large(t):
            return None
        return {name: getattr(t, name) for name in KNOBS}

    def _too_large(self, t: Tiling) -> bool:
        rows = t.task_row_tiles * t.tile_m
        staged = rows * t.a_row_length if t.a_staging is Staging.ON_THE_WAY else 0
        partials = rows * t.task_panels * t.tile_n if t.order == "knm" else 0
        return t.task_row_tiles > 1 and max(staged, partials) * 4 > LARGEST_TASK_BUFFER

    @cached_property
    def default(self) -> Config:
        problem, l2 = self.problem, self.machine.l2_bytes
        rows, columns = min(self._tiles(), key=lambda tile: self._tile_cycles(*tile))
        t = Tiling(problem, rows, columns, 1, 1, 1, "nkm", stage_a=0, pack_b=1, prefetch=1)
        row_bytes = problem.padded_k * problem.element_bytes
        b_bytes = row_bytes * t.panels * t.tile_n
        # A strided A is worth a copy only if several panels read it.
        in_place = problem.a_stride is not None and (problem.a_stride == 1 or t.panels <= 2)
        t = replace(t, stage_a=int(not in_place))
        if problem.b_fits_in_place and (t.row_tiles <= 2 or b_bytes <= l2 // 32):
            t = replace(t, pack_b=0)
        # A block of B stays in the cache while every row tile of the task passes over it.
        t = replace(t, k_blocks=ceil_div(row_bytes * t.tile_n, l2 // 8))
        if not t.pack_b and b_bytes > l2 // 2:  # few rows of B at a time, each read from end to end
            t = replace(t, order="knm", k_blocks=ceil_div(problem.k, 16))
        if b_bytes <= l2 // 4 and (problem.b_is_constant or not t.pack_b):
            t, block_rows = replace(t, order="mnk"), max(t.tile_m, l2 // 32 // row_bytes)
        else:
            block_rows = max(128, l2 // 4 // row_bytes)
        t = replace(t, row_blocks=min(t.row_tiles, max(1, round(problem.m / block_rows))))
        config = self.normalise(
            {name: getattr(self._shared_out(t, b_bytes), name) for name in KNOBS}
        )
        assert config is not None
        return config

    def _shared_out(self, t: Tiling, b_bytes: int) -> Tiling:
        """Cut further, as little as keeps the cores evenly busy.

        Each thread then reads all of one operand, so the larger one is cut first.
        """
        problem, cores = self.problem, self.machine.cores
        a_bytes = problem.m * problem.k * problem.element_bytes

        def cost(option: Tiling) -> float:
            longest = option.task_row_tiles * option.task_panels * ceil_div(option.tasks, cores)
            if option.tasks >= 4 * cores:  # long and short tasks then even out
                longest = ceil_div(option.tasks, cores) * t.row_tiles * t.panels
                longest /= option.row_blocks * option.column_blocks
            waste = longest * cores / (problem.batches * t.row_tiles * t.panels)
            traffic = a_bytes * option.column_blocks + b_bytes * option.row_blocks
            return waste + traffic / (problem.m * problem.n * problem.k)

        options = [
            replace(t, row_blocks=row_blocks, column_blocks=column_blocks)
            for row_blocks in range(t.row_blocks, min(t.row_tiles, t.row_blocks + cores) + 1)
            for column_blocks in range(1, min(t.panels, cores) + 1)
        ]
        return min(options, key=cost)

    def features(self, config: Config) -> list[float]:
        problem, t = self.problem, self.tiling(config)
        size, cores = problem.element_bytes, self.machine.cores
        block_k = t.block_steps * problem.step.k
        rows, columns = t.task_row_tiles * t.tile_m, t.task_panels * t.tile_n
        ideal = ceil_div(problem.m, problem.step.m) * ceil_div(problem.n, problem.step.n) / 2
        sizes = [
            *(problem.batches, problem.m, problem.n, problem.k, t.tasks, block_k, rows, columns),
            block_k * t.tile_n * size,  # a block of B
            rows * block_k * size,  # a block of A
            rows * problem.k * size,  # a task's A
            columns * problem.k * size,  # a task's B
        ]
        return [
            *map(math.log2, sizes),
            t.rows,
            t.columns,
            t.rows * t.columns / (t.rows + t.columns),
            ideal / self._tile_cycles(t.rows, t.columns),
            t.tasks / (ceil_div(t.tasks, cores) * cores),
            t.row_blocks / problem.m,  # reads of B for each product
            t.column_blocks / problem.n,
            ORDERS.index(t.order),
            t.a_staging.value,
            t.b_staging.value,
            t.prefetch,
        ]
