"""The configurations of the tiled CPU kernel, and the analytic default among them."""

from __future__ import annotations

import math
from dataclasses import fields, replace
from functools import cached_property

from tensorize.intrin.x86_emitters import PairSumCall
from tensorize.intrin.x86_tensorir import AMX_TILES
from tensorize.kernels.cpu.default import default_tiling, imbalance, tile_cycles
from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.cpu.tiling import Staging, Tiling
from tensorize.kernels.kernel import Config
from tensorize.runtime.memory import ceil_div

ORDERS = ("nkm", "mnk", "knm")
KNOBS = [field.name for field in fields(Tiling) if field.name != "problem"]
BLOCK_COUNTS = sorted({n << shift for n in (1, 3) for shift in range(12)})
MOST_ROWS, MOST_COLUMNS = 14, 16


def _config_of(tiling: Tiling) -> Config:
    return {name: getattr(tiling, name) for name in KNOBS}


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
        packed = t.b_staging in (Staging.CONSTANT, Staging.AHEAD)
        streams_b = t.order == "nkm" if packed else problem.b_fits_in_place and t.order != "mnk"
        t = replace(t, prefetch=int(bool(t.prefetch) and streams_b and not problem.in_memory))
        return _config_of(t) if self._fits_registers(t.rows, t.columns) else None

    @cached_property
    def default(self) -> Config:
        config = self.normalise(_config_of(default_tiling(self.problem, self._tiles())))
        assert config is not None
        return config

    def features(self, config: Config) -> list[float]:
        problem, t = self.problem, self.tiling(config)
        size = problem.element_bytes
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
            ideal / tile_cycles(problem, t.rows, t.columns),
            imbalance(t),
            t.row_blocks / problem.m,  # reads of B for each product
            t.column_blocks / problem.n,
            ORDERS.index(t.order),
            t.a_staging.value,
            t.b_staging.value,
            t.prefetch,
        ]
