"""The configurations of Hopper's main loop, alone or beside those of `mma.sync`'s."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import product

from tensorize.intrin.nvidia.wgmma import ROWS
from tensorize.kernels.hopper.feeds import UnfedError
from tensorize.kernels.hopper.problem import FedContraction
from tensorize.kernels.hopper.tiling import GroupTiling
from tensorize.kernels.kernel import Config, Kernel, Knobs, Space
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.space import TilingSpace
from tensorize.kernels.simt.tiling import LEAST_MACS, Tiling
from tensorize.rules.chip import Chip
from tensorize.tir.expressions import extent_of

LOOP = "wgmma"
# Of the instruction's many widths, those that are worth trying.
USUAL_COLUMNS = (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
MOST_SLOTS, STARTS = 8, 6


def rank(tiling: Tiling | GroupTiling) -> tuple[bool, float]:
    return tiling.leaves_idle, tiling.cycles


class GroupSpace(Space):
    """Its knobs are the fields of `GroupTiling`, and `loop`, which has one value."""

    def __init__(self, problem: FedContraction) -> None:
        self.problem = problem

    @cached_property
    def knobs(self) -> Knobs:
        problem, (m, n, _) = self.problem, self.problem.roles.shape
        step = next(iter(problem.records.values())).shape.k

        def up_to(values: list[int] | tuple[int, ...], needed: int) -> tuple[int, ...]:
            return tuple(values[: 1 + sum(x < needed for x in values)])

        widths = [x for x in sorted(problem.records) if problem.b.can_cut(x)]
        usual = [x for x in widths if x in USUAL_COLUMNS] or widths
        # Tuning must not trade accuracy: no more than 128 products of fp8 are summed in few bits.
        depths = (1, 2, 4) if problem.promotes else (1, 2, 4, 8)
        return {
            "loop": (LOOP,),
            "rows": up_to((ROWS, 2 * ROWS), m),
            "columns": up_to(usual, n),
            "consumers": (1, 2),
            "alternate": (0, 1),
            "depth": up_to(depths, math.ceil(problem.depth / step)),
            "slots": tuple(range(2, MOST_SLOTS + 1)),
            "relay": (0, 1),
            "cluster": (1, 2),
        }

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
            kind = tuple(config[x] for x in ("rows", "columns", "consumers", "alternate"))
            kinds.setdefault(kind, config)
        best, *others = kinds.values()
        rival = [x for x in others if x["alternate"] != best["alternate"]][:1]
        return [best, *rival, *(x for x in others if x not in rival)][:STARTS]

    def tiling(self, config: Config) -> GroupTiling:
        return GroupTiling(self.problem, **{x: int(config[x]) for x in self.knobs if x != "loop"})

    def normalise(self, config: Config) -> Config | None:
        """Slots that do not fit, or would never be filled, are left out."""
        config = {"cluster": 1, **config}
        if any(config.get(name) not in values for name, values in self.knobs.items()):
            return None
        tiling = self.tiling(config)
        if tiling.alternate and (tiling.consumers == 1 or tiling.tiles <= tiling.blocks):
            tiling = replace(tiling, consumers=1, alternate=0)
        if tiling.sharers > 1 and tiling.rows >= self.problem.roles.shape.m:
            return None
        tiling = tiling if tiling.can_share else replace(tiling, cluster=1)
        uses = tiling.counts.k * math.ceil(tiling.tiles / tiling.blocks)
        slots = min(tiling.slots, max(uses, 2))
        tiling = replace(tiling, slots=slots, relay=tiling.relay * tiling.can_relay)
        excess = max(tiling.shared_bytes - self.problem.device.shared_bytes, 0)
        tiling = replace(tiling, slots=slots - math.ceil(excess / sum(tiling.tile_bytes)))
        if tiling.slots < 2 or not tiling.fits:
            return None
        return {x: LOOP if x == "loop" else getattr(tiling, x) for x in self.knobs}

    def features(self, config: Config) -> list[float]:
        """In the places that `TilingSpace` gives their nearest kin."""
        tiling, problem = self.tiling(config), self.problem
        sizes = [
            *(tiling.rows, tiling.columns, 4 * tiling.consumers, 1, 1, tiling.depth, tiling.slots),
            problem.roles.batches,
            *problem.roles.shape,
            *tiling.block,
            *tiling.counts,
            *tiling.tile_cycles,
            *(x.line_bytes for x in tiling.layouts),
            tiling.tiles / problem.device.processors,
            tiling.threads,
            tiling.registers,
            tiling.shared_bytes,
            1 + tiling.alternate,
            tiling.cycles,
        ]
        return [math.log2(size or 1) for size in sizes]


def group_space(kernel: Kernel, chip: Chip, device: Device) -> GroupSpace | str:
    """Over the instructions that were named, or else all; or why there is no such space."""
    assert kernel.mapping is not None
    record, records = kernel.mapping.instruction, kernel.mapping.requested
    assert record is not None
    types = record.types
    if not records:
        others = (x for x in chip.on_request if x.types == types)
        records = (record,) if record.on_request else tuple(others)
    if not records:
        return "wgmma does not take its types."
    ordinary = next(x for x in chip.instructions if x.types == types)
    try:
        space = GroupSpace(FedContraction(kernel, device, ordinary, records))
    except UnfedError as error:
        return str(error)
    return f"No tile of {records[-1].name} fits the registers." if space.is_empty else space


class BothSpace(Space):
    """`mma.sync`'s configurations, spelt as they are on every chip, and those of `wgmma`.

    The default is `wgmma`'s for a large product, unless only `mma.sync`'s tiles fill the chip.
    """

    def __init__(self, ordinary: TilingSpace, groups: Callable[[], GroupSpace | str]) -> None:
        self._ordinary, self.problem, self._groups = ordinary, ordinary.problem, groups

    @property
    def ordinary_default(self) -> Config:
        return self._ordinary.default

    @cached_property
    def groups(self) -> GroupSpace | None:
        """Made late, since a small kernel only asks for its default."""
        found = self._groups()
        return None if isinstance(found, str) else found

    @cached_property
    def knobs(self) -> Knobs:
        more = self.groups.knobs | {"loop": ("mma", LOOP)} if self.groups else {}
        return self._ordinary.knobs | more

    @cached_property
    def default(self) -> Config:
        problem = self.problem
        sides = [x.extent for x in (problem.m, problem.n)]
        is_large = extent_of([problem.batch, problem.m, problem.n, problem.k]) >= LEAST_MACS
        if not (is_large and max(sides) >= ROWS and self.groups):
            return self._ordinary.default
        tiling = self.groups.tiling(self.groups.default)
        if min(sides) >= ROWS and not tiling.leaves_idle:
            return self.groups.default
        return min(self.groups.default, self._ordinary.default, key=lambda x: rank(self.tiling(x)))

    @property
    def starts(self) -> list[Config]:
        every = [*(self.groups.starts if self.groups else []), self._ordinary.default]
        return [config for config in every if config != self.default]

    def normalise(self, config: Config) -> Config | None:
        if config.get("loop", "mma") == "mma":
            return self._ordinary.normalise(config)
        return self.groups.normalise(config) if self.groups else None

    def tiling(self, config: Config) -> Tiling | GroupTiling:
        return self._of(config).tiling(config)

    def features(self, config: Config) -> list[float]:
        return self._of(config).features(config)

    def _of(self, config: Config) -> TilingSpace | GroupSpace:
        return self.groups if config.get("loop") == LOOP and self.groups else self._ordinary
