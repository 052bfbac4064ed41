"""How a product in blocks is tiled, and the configurations of that."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from tensorize.intrin.instruction import GridEmitter, Instruction, Unit
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.kernel import Config, Knobs, Space
from tensorize.kernels.quantised import STRIP_ROWS
from tensorize.rules.blocks import FEW_ROWS, InBlocks
from tensorize.sizes import typical
from tensorize.support.integers import ceil_div, round_up

# How far ahead of its use a line of weights is fetched, in bytes.
DISTANCES, USUAL_DISTANCE = (0, 512, 1024, 2048, 4096, 8192), 2048
TASK_ROWS, USUAL_TASK_ROWS = (48, 96, 192, 384), 96
# A streaming unit's tile, which must be large to be worth entering it.
STREAMING_SIDE = 64
# Less is not worth waking the other threads for: elements of A, and multiply-accumulates.
LEAST_THREADED_ELEMENTS, LEAST_THREADED_MACS = 1 << 14, 1 << 16
# In cycles: an instruction's latency, and unpacking a vector of codes.
LATENCY, UNPACKING = 4, 2


@dataclass(frozen=True, eq=False)
class Plan:
    mapping: InBlocks
    machine: Machine
    # A tile's extents, in elements.
    rows: int
    columns: int
    # The most rows that share one unpacked copy of a panel.
    task_rows: int
    distance: int

    @property
    def record(self) -> Instruction:
        assert self.mapping.instruction
        return self.mapping.instruction

    @property
    def lanes(self) -> int:
        return self.mapping.dot.shape.n

    @property
    def blocks(self) -> int:
        return self.mapping.roles.shape.k // self.mapping.block

    @property
    def steps(self) -> int:
        """A block's words, in A and in the unpacked weights."""
        return self.mapping.block // self.mapping.dot.shape.k

    @property
    def padded_steps(self) -> int:
        """Zeros fill a block of A up to what one instruction takes."""
        return round_up(self.mapping.block, self.record.shape.k) // self.mapping.dot.shape.k

    @property
    def is_on_matrix(self) -> bool:
        return self.record.unit is Unit.MATRIX


class BlockSpace(Space):
    def __init__(self, mapping: InBlocks, machine: Machine) -> None:
        assert mapping.instruction
        self.mapping, self.machine, self.record = mapping, machine, mapping.instruction
        self.m, self.n, self.k = map(typical, mapping.roles.shape)

    def plan(self, config: Config) -> Plan:
        chosen = {name: int(value) for name, value in config.items()}
        return Plan(self.mapping, self.machine, **chosen)

    @cached_property
    def _tiles(self) -> list[tuple[int, int]]:
        """The best first."""
        step, emit = self.record.shape, self.record.emit
        if isinstance(emit, GridEmitter):
            counts = [(i, j) for i in (2, 1) for j in (8, 2, 1) if emit.holds(i, j)]
            return [(i * step.m, j * step.n) for i, j in counts if j * step.n % STRIP_ROWS == 0]
        if self.record.unit is Unit.MATRIX:
            return [(STREAMING_SIDE, STREAMING_SIDE), (STREAMING_SIDE // 2, STREAMING_SIDE)]
        registers = self.machine.vector_registers
        tiles = [
            (rows, columns)
            for columns in range(STRIP_ROWS, 5 * STRIP_ROWS, STRIP_ROWS)
            for rows in range(2, 13)
            if 6 <= rows * (vectors := columns // step.n) <= registers - vectors - 2
        ]
        return sorted(tiles, key=lambda tile: self._cycles(tile[0], tile[1], USUAL_TASK_ROWS))

    def _cycles(self, rows: int, columns: int, task_rows: int) -> float:
        """For each useful instruction."""
        step, steps = self.record.shape, self.mapping.block // self.mapping.dot.shape.k
        down, across = rows / step.m, columns / step.n
        # The sums in floats stay in registers only if there is room for both kinds.
        is_spilt = 2 * down * across + across + 2 > self.machine.vector_registers
        main = steps * max(down * across / 2, (down + across) * 0.7, LATENCY)
        tile = (main + down * across * (1.5 + is_spilt)) / (steps * down * across)
        unpacking = UNPACKING * step.m / min(task_rows, max(self.m, rows))
        return (tile + unpacking) * round_up(self.n, columns) / self.n

    @cached_property
    def knobs(self) -> Knobs:
        tiles = self._tiles[: 1 if self.m <= FEW_ROWS else 12]
        return {
            "rows": tuple(sorted({rows for rows, _ in tiles})),
            "columns": tuple(sorted({columns for _, columns in tiles})),
            "task_rows": TASK_ROWS if self.m > TASK_ROWS[0] else (USUAL_TASK_ROWS,),
            # Only a run with few rows uses it.
            "distance": DISTANCES if self.m <= FEW_ROWS else (USUAL_DISTANCE,),
        }

    @cached_property
    def default(self) -> Config:
        rows, columns = self._tiles[0]
        return {
            "rows": rows,
            "columns": columns,
            "task_rows": USUAL_TASK_ROWS,
            "distance": USUAL_DISTANCE,
        }

    def normalise(self, config: Config) -> Config | None:
        if config.keys() != self.knobs.keys():
            return None
        is_known = all(config[name] in values for name, values in self.knobs.items())
        is_tile = (config["rows"], config["columns"]) in self._tiles
        return {name: int(config[name]) for name in self.knobs} if is_known and is_tile else None

    def cycles(self, config: Config) -> float:
        plan = self.plan(config)
        count = round_up(self.m, plan.rows) * self.n * self.k / math.prod(self.record.shape)
        return count * self._cycles(plan.rows, plan.columns, plan.task_rows)

    def features(self, config: Config) -> list[float]:
        plan = self.plan(config)
        sizes = self.m, self.n, self.k, plan.task_rows, plan.distance + 1, plan.columns * self.k
        return [
            *map(math.log2, sizes),
            *(plan.rows, plan.columns, self.mapping.block, self.mapping.bits),
            ceil_div(self.m, plan.task_rows),
            self.cycles(self.default) / self.cycles(config),
        ]
