"""The configurations of the tiled CPU kernel, and the analytic default among them."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import cached_property
from itertools import product

from tensorize.kernels.cpu import features, k_lanes
from tensorize.kernels.cpu.default import default_tiling
from tensorize.kernels.cpu.limits import aligned, canonical, is_valid, tiles_of
from tensorize.kernels.cpu.problem import AS_MAPPED, DIRECT, Problem, View
from tensorize.kernels.cpu.tiling import ORDERS, Tiling
from tensorize.kernels.kernel import Config, Knobs, Space
from tensorize.support.integers import ceil_div

KNOBS = [field.name for field in fields(Tiling) if field.name != "problem"]
# A configuration leaves these out while they have these values, as all of the first release do.
OPTIONAL: Config = {
    **AS_MAPPED._asdict(),
    "k_parts": 1,
    "threaded": "auto",
    "prefetch_a": 0,
    "prefetch_c": 0,
}
THREADED = ("auto", "yes", "no")
BLOCK_COUNTS = sorted({n << shift for n in (1, 3) for shift in range(12)})
# Whether threads pay is in doubt within this factor of `LEAST_PARALLEL_STEPS`.
DOUBT = 16
# The share of the default's estimated speed that a view needs to be searched, and tried early.
LEAST_PROMISE, PROMISE_OF_A_START = 0.7, 0.92


def _config_of(tiling: Tiling) -> Config:
    every = {name: getattr(tiling, name) for name in KNOBS} | tiling.problem.view._asdict()
    return {name: value for name, value in every.items() if OPTIONAL.get(name) != value}


class CpuSpace(Space):
    def __init__(self, problem: Problem, threads: int | None = None) -> None:
        self.problem, self.machine = problem, problem.machine
        self.threads = threads or self.machine.cores
        self._views: dict[View, Problem | None] = {AS_MAPPED: problem}

    def on_threads(self, threads: int | None) -> CpuSpace:
        return CpuSpace(self.problem, threads)

    def tiling(self, config: Config) -> Tiling:
        chosen = {**OPTIONAL, **config}
        problem = self._seen(View(*(int(chosen[name]) for name in View._fields)))
        assert problem is not None
        return Tiling(problem, **{name: chosen[name] for name in KNOBS})  # type: ignore[arg-type]

    def _seen(self, view: View) -> Problem | None:
        if view not in self._views:
            record, self._views[view] = self.problem.instruction, None
            can_swap = record is None or record.a == record.b
            if view.swap <= can_swap and view.k_lanes in k_lanes.choices(record):
                problem = Problem(self.problem.kernel, self.machine, view)
                if not view.direct or (view.direct == 1 and problem.windows):
                    self._views[view] = problem
        return self._views[view]

    @cached_property
    def _analytic(self) -> list[Tiling]:
        """The analytic choice for each view that is worth a search, the most promising first."""
        views = product((0, 1), k_lanes.choices(self.problem.instruction), (0, 1))
        problems = (self._seen(View(*view)) for view in views)
        tilings = [
            canonical(default_tiling(problem, aligned(problem, tiles)))
            for problem in problems
            if problem and self._may_gain(problem) and (tiles := tiles_of(problem))
        ]
        least = LEAST_PROMISE * self._promise(self.tiling(self.default_as_mapped))
        tilings += [self.tiling(self.default)] * (self.default != self.default_as_mapped)
        return sorted((t for t in tilings if self._promise(t) >= least), key=self._promise)[::-1]

    @property
    def _may_use_threads(self) -> bool:
        return self.threads > 1 and self.problem.steps_over_least_parallel > 1 / DOUBT

    def _promise(self, tiling: Tiling) -> float:
        return features.describe(tiling, self.threads)[-1]

    def _may_gain(self, problem: Problem) -> bool:
        view, plain = problem.view, self._seen(problem.view._replace(direct=0))
        if view.direct and plain and plain.a_stride is not None:
            return False  # A is one run already
        # More k in a vector must fill idle lanes or registers, or save a transposition.
        is_narrow = problem.n < 4 * problem.lanes or problem.n % (2 * problem.step.n) > 0
        saves_packing = problem.b_runs_along_k and not problem.b_is_constant
        is_long = problem.k >= 4 * problem.step.k
        return view.k_lanes == 1 or (is_long and (is_narrow or saves_packing))

    @cached_property
    def starts(self) -> list[Config]:
        tilings = list(self._analytic)
        for t in self._analytic:
            if self._may_use_threads and t.problem.k > max(t.problem.m, t.problem.n):
                t = replace(t, row_blocks=1, column_blocks=1, k_parts=self.threads, threaded="yes")
                tilings.append(canonical(replace(t, k_blocks=ceil_div(t.k_blocks, t.k_parts))))
        least = PROMISE_OF_A_START * self._promise(self.tiling(self.default))
        ranked = sorted(filter(is_valid, tilings), key=self._promise, reverse=True)
        ranked = [t for t in ranked if self._promise(t) >= least]
        return [config for config in map(_config_of, ranked) if config != self.default]

    @cached_property
    def knobs(self) -> Knobs:
        problems, starts, problem = [t.problem for t in self._analytic], self.starts, self.problem
        least = min(t.rows * t.columns for t in self._analytic) / 2
        tiles = [tile for x in problems for tile in tiles_of(x) if tile[0] * tile[1] >= least]

        def counts(name: str, most: int) -> list[int]:
            started = (int(x.get(name, 1)) for x in [self.default, *starts])
            return sorted({1, *started, *(n for n in BLOCK_COUNTS if n <= most)})

        most_k = 1 if problem.in_memory else problem.k // 16
        many = self._may_use_threads
        in_doubt = many and problem.steps_over_least_parallel < DOUBT
        choices: dict[str, list[int] | list[str]] = {
            "rows": sorted({rows for rows, _ in tiles}),
            "columns": sorted({columns for _, columns in tiles}),
            "row_blocks": counts("row_blocks", max(x.m for x in problems) // 8),
            "column_blocks": counts("column_blocks", max(x.n // x.lanes for x in problems)),
            "k_blocks": counts("k_blocks", most_k),
            "order": list(ORDERS),
            "stage_a": [0, 1] if any(x.a_stride is not None for x in problems) else [1],
            "pack_b": [0, 1] if any(x.b_fits_in_place for x in problems) else [1],
            "prefetch": [0, 1],
            **{name: sorted({getattr(x.view, name) for x in problems}) for name in View._fields},
            "k_parts": counts("k_parts", min(most_k // 4, 4 * self.threads) if many else 1),
            "threaded": list(THREADED if in_doubt else THREADED[:1]),
            "prefetch_a": [0, 1] if any(x.a_can_be_prefetched for x in problems) else [0],
            "prefetch_c": [0, 1] if most_k > 1 and any(x.streamed for x in problems) else [0],
        }
        return {
            name: tuple(values)
            for name, values in choices.items()
            if name not in OPTIONAL or len(values) > 1
        }

    def normalise(self, config: Config) -> Config | None:
        config = {**OPTIONAL, **config}
        if config.keys() != {*KNOBS, *OPTIONAL}:
            return None
        numbers = [value for name, value in config.items() if name not in ("order", "threaded")]
        if not all(isinstance(n, int) and n >= 0 for n in numbers):
            return None
        if config["order"] not in ORDERS or config["threaded"] not in THREADED:
            return None
        if self._seen(View(*(int(config[name]) for name in View._fields))) is None:
            return None
        t = self.tiling(config)
        if min(t.rows, t.columns, t.row_blocks, t.column_blocks, t.k_blocks, t.k_parts) < 1:
            return None
        t = canonical(t)
        return _config_of(t) if is_valid(t) else None

    @cached_property
    def default(self) -> Config:
        """Against constant weights, two other views win often enough to need no tuning."""
        problem, plain = self.problem, self.tiling(self.default_as_mapped)
        leaves_half_idle = (
            problem.n < 4 * problem.lanes and 0 < problem.n % problem.lanes <= problem.lanes // 2
        )
        views = [DIRECT, *([View(k_lanes=2)] if leaves_half_idle else [])]
        tilings = [
            canonical(default_tiling(seen, choice))
            for view in (views if problem.b_is_constant else ())
            if (seen := self._seen(view)) and self._may_gain(seen) and (tiles := tiles_of(seen))
            # Tiles that line up with the image need less code, and taller ones fewer loads.
            for choice in (aligned(seen, tiles), tiles)
        ]
        cores = self.machine.cores  # whatever `threads` is
        return _config_of(
            max([plain, *filter(is_valid, tilings)], key=lambda t: features.describe(t, cores)[-1])
        )

    @cached_property
    def default_as_mapped(self) -> Config:
        config = self.normalise(_config_of(default_tiling(self.problem, tiles_of(self.problem))))
        assert config is not None
        return config

    def features(self, config: Config) -> list[float]:
        return features.describe(self.tiling(config), self.threads)
