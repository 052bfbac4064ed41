"""The configurations of the tiled kernel."""

import math
from functools import cached_property
from itertools import product

from tensorize.kernels.kernel import Config, Knobs, Space
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.program import power_of_two_over
from tensorize.kernels.simt.staging import is_asynchronous
from tensorize.kernels.simt.tiling import Tiling


class TilingSpace(Space):
    """Its knobs are the fields of `Tiling`."""

    def __init__(self, problem: Contraction) -> None:
        self.problem = problem

    @cached_property
    def knobs(self) -> Knobs:
        problem, shape = self.problem, self.problem.instruction.shape

        def doubling(least: int, most: int, needed: float) -> tuple[int, ...]:
            most = max(least, min(most, power_of_two_over(math.ceil(needed))))
            return tuple(least << i for i in range((most // least).bit_length()))

        overlaps = any(is_asynchronous(x, problem.device) for x in (problem.a, problem.b))
        return {
            "tile_m": doubling(shape.m, 64, problem.m.extent),
            "tile_n": doubling(shape.n, 64, problem.n.extent),
            "warps_m": doubling(1, problem.device.most_warps // 4, problem.m.extent / shape.m),
            "warps_n": doubling(1, 4, problem.n.extent / shape.n),
            "warps_k": doubling(1, 8, problem.k.extent / shape.k / 2),
            # Two sets of fragments take turns, so the count is even.
            "steps": doubling(2, 4, problem.k.extent / shape.k),
            "stages": (2, 3, 4) if overlaps else tuple(range(problem.device.least_stages, 3)),
        }

    @cached_property
    def default(self) -> Config:
        every = (dict(zip(self.knobs, x, strict=True)) for x in product(*self.knobs.values()))
        tilings = ((config, self.tiling(config)) for config in every)
        valid = ((c, tiling) for c, tiling in tilings if self._is_valid(tiling))
        return min(valid, key=lambda pair: self._rank(pair[1]))[0]

    def _rank(self, tiling: Tiling) -> tuple[bool, bool, float, int]:
        """One that spills is still valid, since a measurement may find it faster."""
        device, is_fp8 = self.problem.device, self.problem.instruction.a.dtype.startswith("float8")
        room = min(device.thread_registers, device.processor_registers // tiling.threads)
        spills = tiling.registers + is_fp8 * device.fp8_registers > room
        return spills, tiling.leaves_idle, tiling.cycles, tiling.shared_bytes

    def tiling(self, config: Config) -> Tiling:
        return Tiling(self.problem, **{name: int(value) for name, value in config.items()})

    def normalise(self, config: Config) -> Config | None:
        if any(config.get(name) not in values for name, values in self.knobs.items()):
            return None
        chosen = {name: int(config[name]) for name in self.knobs}
        chosen["stages"] = min(chosen["stages"], max(2, self.tiling(chosen).counts.k))
        return chosen if self._is_valid(self.tiling(chosen)) else None

    def _is_valid(self, tiling: Tiling) -> bool:
        if tiling.warps > self.problem.device.most_warps:
            return False
        if any(tiling.block.k % x.k_step for x in self.problem.words):
            return False
        if tiling.stages > max(2, tiling.counts.k):
            return False
        extents = self.problem.m.extent, self.problem.n.extent, self.problem.k.extent
        warps = tiling.warps_m, tiling.warps_n, tiling.warps_k
        sides = zip(warps, tiling.block, extents, strict=True)
        has_idle_warps = any(count > 1 and size >= 2 * extent for count, size, extent in sides)
        return not has_idle_warps and tiling.resident > 0

    def features(self, config: Config) -> list[float]:
        tiling, problem = self.tiling(config), self.problem
        sizes = [
            *(int(config[name]) for name in self.knobs),
            *(axis.extent for axis in (problem.batch, problem.m, problem.n, problem.k)),
            *tiling.block,
            *tiling.counts,
            *tiling.tile_cycles,
            problem.a.run.width,
            problem.b.run.width,
            tiling.blocks / problem.device.processors,
            tiling.threads,
            tiling.registers,
            tiling.shared_bytes,
            tiling.resident,
            tiling.cycles,
        ]
        return [math.log2(size or 1) for size in sizes]
