"""The configurations of a ring's main loop, alone or beside those of `mma.sync`'s."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from itertools import product

from tensorize.intrin.instruction import Form
from tensorize.intrin.registry import available
from tensorize.kernels.kernel import Config, Kernel, Knobs, Space
from tensorize.kernels.ring.feeds import UnfedError
from tensorize.kernels.ring.problem import FedContraction
from tensorize.kernels.ring.tiling import MOST_SLOTS, RingTiling
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.space import TilingSpace
from tensorize.kernels.simt.tiling import LEAST_MACS, Tiling
from tensorize.rules.chip import Chip
from tensorize.tir.expressions import extent_of

STARTS = 6
# A shorter side leaves most of an instruction idle.
LEAST_SIDE = 64


def rank(tiling: Tiling | RingTiling) -> tuple[bool, float]:
    return tiling.leaves_idle, tiling.cycles


def is_for_ring(config: Config) -> bool:
    return config.get("loop", "mma") != "mma"


class RingSpace(Space):
    """Its knobs are the fields of its tiling, and `loop`, whose one value is the family."""

    def __init__(self, problem: FedContraction, kind: type[RingTiling]) -> None:
        self.problem, self.kind = problem, kind

    @cached_property
    def knobs(self) -> Knobs:
        return {"loop": (self.problem.family,), **self.kind.knobs(self.problem)}

    @cached_property
    def _ranked(self) -> list[Config]:
        """Each tile with as many slots as fit, best first."""
        knobs = self.knobs | {"slots": (MOST_SLOTS,)}
        every = (dict(zip(knobs, x, strict=True)) for x in product(*knobs.values()))
        valid = {tuple(x.values()): x for x in map(self.normalise, every) if x}
        return sorted(valid.values(), key=lambda config: rank(self.tiling(config)))

    @property
    def is_empty(self) -> bool:
        return not self._ranked

    @property
    def default(self) -> Config:
        return self._ranked[0]

    @cached_property
    def starts(self) -> list[Config]:
        """The best of each kind, since no measurement has checked the estimate that orders them."""
        kinds: dict[tuple[int | str, ...], Config] = {}
        for config in self._ranked:
            kinds.setdefault(tuple(config[x] for x in self.kind.KIND), config)
        (best, *others), main = kinds.values(), self.kind.KIND[0]
        rival = [x for x in others if x[main] != best[main]][:1]
        return [best, *rival, *(x for x in others if x not in rival)][:STARTS]

    def tiling(self, config: Config) -> RingTiling:
        return self.kind(self.problem, **{x: int(config[x]) for x in self.knobs if x != "loop"})

    def normalise(self, config: Config) -> Config | None:
        config = {"cluster": 1, **config}
        if any(config.get(name) not in values for name, values in self.knobs.items()):
            return None
        if not (tiling := self.tiling(config).tidied()):
            return None
        return {x: config[x] if x == "loop" else getattr(tiling, x) for x in self.knobs}

    def features(self, config: Config) -> list[float]:
        """In the places that `TilingSpace` gives their nearest kin."""
        tiling, problem = self.tiling(config), self.problem
        rows, registers, under_way = tiling.sizes
        sizes = [
            *(rows, tiling.columns, 4 * tiling.consumers, 1, 1, tiling.depth, tiling.slots),
            problem.roles.batches,
            *problem.roles.shape,
            *tiling.block,
            *tiling.counts,
            *tiling.tile_cycles,
            *(x.line_bytes for x in tiling.layouts),
            tiling.tiles / problem.device.processors,
            tiling.threads,
            registers,
            tiling.shared_bytes,
            under_way,
            tiling.cycles,
        ]
        return [math.log2(size or 1) for size in sizes]


def ring_space(
    kernel: Kernel, chip: Chip, device: Device, kind: type[RingTiling]
) -> RingSpace | str:
    """Over the instructions that were named, or else all; or why there is no such space."""
    assert kernel.mapping is not None
    record, records = kernel.mapping.instruction, kernel.mapping.requested
    assert record is not None
    types = record.types
    if record.further:
        alike = (x for x in available(chip.features, Form.SCALED) if x.further == record.further)
        records = tuple(x for x in alike if x.types == types and not kernel.mapping.is_forced)
    if not records:
        others = (x for x in chip.on_request if x.types == types)
        records = (record,) if record.on_request else tuple(others)
    if not records:
        return f"{chip.on_request[0].family} does not take its types."
    ordinary = record if record.further else next(x for x in chip.instructions if x.types == types)
    try:
        space = RingSpace(FedContraction(kernel, device, ordinary, records), kind)
    except UnfedError as error:
        return str(error)
    return f"No tile of {records[-1].name} fits the chip." if space.is_empty else space


class BothSpace(Space):
    """`mma.sync`'s configurations, spelt as they are on every chip, and those of a ring.

    The default is the ring's for a large product, unless only `mma.sync`'s tiles fill the chip.
    """

    def __init__(self, ordinary: TilingSpace, groups: Callable[[], RingSpace | str]) -> None:
        self._ordinary, self.problem, self._groups = ordinary, ordinary.problem, groups

    @property
    def ordinary_default(self) -> Config:
        return self._ordinary.default

    @cached_property
    def groups(self) -> RingSpace | None:
        """Made late, since a small kernel only asks for its default."""
        found = self._groups()
        return None if isinstance(found, str) else found

    @cached_property
    def knobs(self) -> Knobs:
        more: Knobs = {}
        if self.groups:
            more = self.groups.knobs | {"loop": ("mma", self.groups.problem.family)}
        return self._ordinary.knobs | more

    @cached_property
    def default(self) -> Config:
        problem = self.problem
        sides = [x.extent for x in (problem.m, problem.n)]
        is_large = extent_of([problem.batch, problem.m, problem.n, problem.k]) >= LEAST_MACS
        if not (is_large and max(sides) >= LEAST_SIDE and self.groups):
            return self._ordinary.default
        tiling = self.groups.tiling(self.groups.default)
        if min(sides) >= LEAST_SIDE and not tiling.leaves_idle:
            return self.groups.default
        return min(self.groups.default, self._ordinary.default, key=lambda x: rank(self.tiling(x)))

    @property
    def starts(self) -> list[Config]:
        every = [*(self.groups.starts if self.groups else []), self._ordinary.default]
        return [config for config in every if config != self.default]

    def normalise(self, config: Config) -> Config | None:
        if not is_for_ring(config):
            return self._ordinary.normalise(config)
        return self.groups.normalise(config) if self.groups else None

    def tiling(self, config: Config) -> Tiling | RingTiling:
        return self._of(config).tiling(config)

    def features(self, config: Config) -> list[float]:
        return self._of(config).features(config)

    def _of(self, config: Config) -> TilingSpace | RingSpace:
        return self.groups if is_for_ring(config) and self.groups else self._ordinary
