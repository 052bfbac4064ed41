"""The configurations of the SME kernel, and the analytic default among them."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import cached_property
from itertools import product

from tensorize.intrin.arm.routine import (
    LONGEST_SIDE,
    LONGEST_UNROLL,
    MOST_OPERATIONS,
    SHORTEST_VECTOR_BYTES,
    Transpose,
)
from tensorize.intrin.arm.za import TooManyTilesError
from tensorize.kernels.cpu.space import BLOCK_COUNTS
from tensorize.kernels.kernel import Config, Knobs, Space
from tensorize.kernels.sme import costs
from tensorize.kernels.sme.plan import Plan
from tensorize.kernels.sme.problem import SmeProblem
from tensorize.kernels.sme.way_out import split_epilogue
from tensorize.support.integers import ceil_div, round_up

KNOBS = [field.name for field in fields(Plan) if field.name not in ("problem", "epilogues")]
UNROLLS = [1 << shift for shift in range(LONGEST_UNROLL.bit_length())]


class SmeSpace(Space):
    def __init__(self, problem: SmeProblem, threads: int | None = None) -> None:
        self.problem, self.threads = problem, threads or problem.machine.cores
        self._epilogues = split_epilogue(problem, 0), split_epilogue(problem, MOST_OPERATIONS)

    def on_threads(self, threads: int | None) -> SmeSpace:
        return SmeSpace(self.problem, threads)

    def plan(self, config: Config) -> Plan:
        return Plan(self.problem, self._epilogues, **config)  # type: ignore[arg-type]

    @cached_property
    def knobs(self) -> Knobs:
        problem, default = self.problem, self.default

        def counts(name: str, most: int) -> list[int]:
            return sorted({1, int(default[name]), *(n for n in BLOCK_COUNTS if n <= most)})

        sides, widest = list(range(1, LONGEST_SIDE + 1)), round_up(problem.n, problem.step.n)
        panels = {min(widest, side * problem.tile_side) for side in (*sides, 2 * LONGEST_SIDE)}
        transposing = [Transpose.AHEAD.value, Transpose.INSIDE.value]
        choices: dict[str, list[int] | list[str]] = {
            "rows": sides,
            "columns": sides,
            "panel": sorted(panels),
            "row_blocks": counts("row_blocks", problem.m // problem.tile_side),
            "column_blocks": counts("column_blocks", problem.n // problem.tile_side),
            "transpose": [Transpose.NONE.value] if problem.a_lies_in_columns else transposing,
            "unroll": UNROLLS,
            "pack_b": self._packings,
            "fuse": [0, 1] if self._epilogues[1].steps else [0],
        }
        return {name: tuple(values) for name, values in choices.items()}

    def normalise(self, config: Config) -> Config | None:
        problem = self.problem
        if sorted(config) != sorted(KNOBS) or config["transpose"] not in list(Transpose):
            return None
        if not all(isinstance(n, int) and n >= 0 for x, n in config.items() if x != "transpose"):
            return None
        plan = self.plan(config)
        counts = (plan.rows, plan.columns, plan.panel, plan.row_blocks, plan.column_blocks)
        if min(counts) < 1 or max(counts[:2]) > LONGEST_SIDE or plan.unroll not in UNROLLS:
            return None
        transpose = Transpose.AHEAD if plan.transpose == Transpose.NONE else plan.transpose
        transpose = Transpose.NONE if problem.a_lies_in_columns else transpose
        plan = replace(
            plan,
            panel=round_up(min(plan.panel, problem.n), problem.step.n),
            transpose=str(transpose),
            unroll=1 if transpose == Transpose.INSIDE else plan.unroll,
            pack_b=int(bool(plan.pack_b) or problem.b_stride is None),
            fuse=int(bool(plan.fuse and self._epilogues[1].steps)),
        )
        plan = replace(
            plan,
            row_blocks=ceil_div(plan.tiling.row_tiles, plan.tiling.task_row_tiles),
            column_blocks=ceil_div(plan.tiling.panels, plan.tiling.task_panels),
        )
        try:
            plan.routine.tiles()
        except TooManyTilesError:
            return None
        return {name: getattr(plan, name) for name in KNOBS}

    @cached_property
    def default(self) -> Config:
        problem, (rows, columns) = self.problem, self._arrangement()
        start: Config = {
            "rows": rows,
            "columns": columns,
            "panel": columns * problem.tile_side,
            "transpose": Transpose.AHEAD.value,
            "unroll": max(n for n in UNROLLS if n == 1 or 2 * n <= problem.words),
            "fuse": 1,
        }
        row_tiles = ceil_div(problem.m, rows * problem.tile_side)
        panels = ceil_div(problem.n, columns * problem.tile_side)
        cuts = [[n for n in BLOCK_COUNTS if n < most] + [most] for most in (row_tiles, panels)]
        options = (
            self.normalise({**start, "row_blocks": down, "column_blocks": across, "pack_b": pack})
            for down, across, pack in product(*cuts, self._packings)
        )
        cores = problem.machine.cores
        return min(filter(None, options), key=lambda x: costs.cycles(self.plan(x), cores))

    @property
    def _packings(self) -> list[int]:
        return [1] if self.problem.b_stride is None else [0, 1]

    def _arrangement(self) -> tuple[int, int]:
        """A square loads least, unless one vector covers a side at any length that may be met."""
        problem = self.problem
        side = (problem.vector_bytes or SHORTEST_VECTOR_BYTES) // problem.word_bytes
        if min(problem.m, problem.n) <= side:
            return (1, LONGEST_SIDE) if problem.m <= problem.n else (LONGEST_SIDE, 1)
        return 2, problem.word_bytes // 2

    def features(self, config: Config) -> list[float]:
        return costs.describe(self.plan(config), self.threads)
