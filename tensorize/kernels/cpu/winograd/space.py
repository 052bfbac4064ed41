"""The configurations of the Winograd kernel, and the analytic default among them."""

from __future__ import annotations

import math
from dataclasses import fields, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.problem import Problem
from tensorize.kernels.cpu.winograd.kernel import WinogradKernel
from tensorize.kernels.cpu.winograd.plan import Plan
from tensorize.kernels.kernel import Code, Config, Kernel, Knobs, Space
from tensorize.rules.winograd.choice import Convolution, overlapped
from tensorize.sizes import is_fixed, typical
from tensorize.support.integers import ceil_div

# What one core can fetch from beyond its cache in the time of a multiply-accumulate.
CORE_BYTES_PER_MAC = 0.45
KNOBS = [field.name for field in fields(Plan) if field.name not in ("problem", "convolution")]
MOST_ROWS, MOST_COLUMNS = 14, 6
# More rows at once gain little, and are more streams than the first cache follows well.
USUAL_ROWS = 8
# Accumulators that are needed to cover the latency of the instruction.
FEWEST_CHAINS = 8
BLOCK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# The cache that the cores share is so many times as fast as memory.
SHARED_CACHE_GAIN = 2.5
# The share of its own cache that a core can fill, and of reads from beyond that it waits for.
USABLE_CACHE, UNHIDDEN_READS = 0.75, 0.25
# Starting a product, in the time of one instruction.
VISIT = 20
# Image tiles that are estimated to be this much slower than the best are not searched.
MOST_LOSS = 1.5


class Costs(NamedTuple):
    """Of one launch, in the time of one instruction."""

    products: float
    transforms: float
    # Of weights, the first time and again.
    fetches: float
    refetches: float
    # Of the transformed data and the sums, where they do not stay in a core's own cache.
    spills: float


def _products(plan: Plan) -> float:
    tiled, rows, columns = plan.convolution, plan.rows, plan.columns
    step = max(rows * columns, rows + columns, FEWEST_CHAINS) + (rows + 3 * columns) / 8
    visit = VISIT + rows * columns
    return typical(plan.groups) * plan.panels * (tiled.steps * step + tiled.points * visit)


def costs_of(plan: Plan) -> Costs:
    tiled, cache, blocks = plan.convolution, plan.problem.machine.l2_bytes, typical(plan.row_blocks)
    weights, data, sums = (
        4 * n for n in (tiled.steps * plan.panels * plan.width, plan.data_block, plan.sums_block)
    )
    far = CORE_BYTES_PER_MAC * tiled.lanes
    near = far * SHARED_CACHE_GAIN

    def evicted(nbytes: float) -> float:
        return min(1, max(0, nbytes / cache - USABLE_CACHE))

    # Weights that stream through the cache displace data that is only read, which costs little.
    reread = evicted(data + sums + weights / plan.column_blocks)
    moved = data * plan.column_blocks * reread * UNHIDDEN_READS
    moved += (data * plan.column_tasks + sums * plan.column_blocks) * evicted(data + sums)
    # Before the next block of rows, a task has read the weights of all its column blocks.
    refetched = evicted(data + sums + weights / plan.column_tasks)
    return Costs(
        _products(plan),
        tiled.to_points * plan.column_tasks + tiled.from_points,
        weights / far,
        (blocks - 1) * weights * refetched / near,
        blocks * moved / near,
    )


def _working(plan: Plan, threads: int) -> float:
    """How many threads are busy, on average."""
    if not plan.problem.is_worth_threads:
        return 1
    blocks = ceil_div(plan.column_blocks, plan.column_tasks)
    largest = plan.block_groups * min(plan.panels, blocks * plan.block_panels)
    busiest = ceil_div(typical(plan.tasks), threads) * largest
    return max(1, typical(plan.groups) * plan.panels / busiest)


def time_of(plan: Plan, threads: int) -> float:
    """Threads that share out the rows each wait for all of the weights."""
    costs, working = costs_of(plan), _working(plan, threads)
    fetching = costs.fetches / min(working, plan.column_tasks) + costs.refetches / working
    multiplying = overlapped(costs.products / working, fetching)
    return multiplying + (costs.transforms + costs.spills) / working


def _config_of(plan: Plan) -> Config:
    tile = {"down": plan.convolution.y.outputs, "across": plan.convolution.x.outputs}
    return tile | {name: getattr(plan, name) for name in KNOBS}


class WinogradSpace(Space):
    def __init__(self, kernel: Kernel, machine: Machine, threads: int | None = None) -> None:
        self.problem = problem = Problem(kernel, machine)
        self.machine, self.threads = machine, threads or machine.cores
        self.convolution = Convolution.of(problem.stage.term.a, problem.roles, problem.step)

    def on_threads(self, threads: int | None) -> WinogradSpace:
        return WinogradSpace(self.problem.kernel, self.machine, threads)

    def plan(self, config: Config) -> Plan:
        tiled = self.convolution.with_tile(int(config["down"]), int(config["across"]))
        return Plan(self.problem, tiled, **{name: int(config[name]) for name in KNOBS})

    def _fits(self, rows: int, columns: int) -> bool:
        return rows * columns + columns + 1 <= self.machine.vector_registers

    def _analytic(self, tiled: Convolution) -> Plan:
        cores = self.machine.cores
        tiles = product(range(1, USUAL_ROWS + 1), range(1, MOST_COLUMNS + 1))
        plans = (Plan(self.problem, tiled, *x, 1, 1, 1, 1) for x in tiles if self._fits(*x))
        options = (
            replace(plan, block_groups=groups, column_blocks=blocks, column_tasks=tasks)
            for plan in sorted(plans, key=_products)[:4]
            for groups in {_evened(typical(plan.groups), n) for n in BLOCK_COUNTS}
            for blocks in {min(plan.panels, n) for n in BLOCK_COUNTS}
            for tasks in BLOCK_COUNTS
            if tasks <= min(blocks, cores)
            if is_fixed(tiled.tiles) or blocks >= min(plan.panels, cores)
        )
        # The number of threads is only chosen when the model is loaded.
        return min(options, key=lambda plan: time_of(plan, cores) * time_of(plan, 1))

    @cached_property
    def default(self) -> Config:
        return _config_of(self._analytic(self.convolution))

    @cached_property
    def starts(self) -> list[Config]:
        """The analytic choice for each other tile of the image, the most promising first."""
        usual = self.convolution
        others = (usual.with_tile(*x) for x in product(usual.y.choices, usual.x.choices))
        near = sorted((x for x in others if x.cost < MOST_LOSS * usual.cost), key=lambda x: x.cost)
        return [x for x in map(_config_of, map(self._analytic, near)) if x != self.default]

    @cached_property
    def knobs(self) -> Knobs:
        tiled = self.convolution
        usual = {
            "rows": range(2, MOST_ROWS + 1),
            "columns": range(1, min(MOST_COLUMNS, tiled.vectors) + 1),
            "block_groups": [n for n in BLOCK_COUNTS if 2 * n <= typical(tiled.tiles)],
            "column_blocks": [n for n in BLOCK_COUNTS if n <= tiled.vectors],
            "column_tasks": [n for n in BLOCK_COUNTS if n <= min(tiled.vectors, 2 * self.threads)],
            "prefetch": (0, 1),
        }
        started = [self.default, *self.starts]
        return {
            name: tuple(sorted({*usual.get(name, ()), *(int(x[name]) for x in started)}))
            for name in self.default
        }

    def normalise(self, config: Config) -> Config | None:
        if config.keys() != {"down", "across", *KNOBS}:
            return None
        for name, value in config.items():
            if not (
                isinstance(value, int) and (value in (0, 1) if name == "prefetch" else value > 0)
            ):
                return None
        plan, usual = self.plan(config), self.convolution
        if config["down"] not in usual.y.choices or config["across"] not in usual.x.choices:
            return None
        rows = min(plan.rows, typical(plan.convolution.tiles))
        plan = replace(plan, rows=rows, columns=min(plan.columns, usual.vectors))
        plan = replace(
            plan,
            block_groups=min(plan.block_groups, typical(plan.groups)),
            column_blocks=min(plan.column_blocks, plan.panels),
            column_tasks=min(plan.column_tasks, plan.column_blocks, plan.panels),
        )
        return _config_of(plan) if self._fits(plan.rows, plan.columns) else None

    def features(self, config: Config) -> list[float]:
        plan = self.plan(config)
        tiled, costs, ideal = plan.convolution, costs_of(plan), self.convolution.cost
        sizes = (typical(tiled.tiles), plan.channels, tiled.vectors, plan.block_rows)
        return [
            *map(math.log2, (*sizes, plan.data_block, plan.sums_block, typical(plan.tasks))),
            tiled.points,
            *(int(config[name]) for name in KNOBS),
            _working(plan, self.threads) / self.threads,
            *(cost / ideal for cost in costs),
            ideal / self.threads / time_of(plan, self.threads),
        ]


def _evened(total: int, most: int) -> int:
    """The length of each of the fewest pieces that have at most so many."""
    return ceil_div(total, ceil_div(total, most))


def generate(kernel: Kernel, machine: Machine, config: Config) -> Code:
    """The configuration is one for the kernel's typical sizes, and serves for all others."""
    return WinogradKernel(WinogradSpace(kernel, machine).plan(config)).generate()
