"""The configurations of the tiled kernel, for a device with a choice of main loops."""

from __future__ import annotations

from functools import cached_property

from tensorize.kernels.kernel import Code, Config, Knobs, Space
from tensorize.kernels.simt.contraction import Contraction
from tensorize.kernels.simt.direct import Direct, DirectTiling
from tensorize.kernels.simt.producers import Producers, ProducerTiling
from tensorize.kernels.simt.readers import reader_for
from tensorize.kernels.simt.space import TilingSpace
from tensorize.kernels.simt.tiled import Pipeline
from tensorize.kernels.simt.tiling import Tiling


class _PipelineSpace(TilingSpace):
    writer: type[Pipeline | Direct] = Pipeline

    @cached_property
    def knobs(self) -> Knobs:
        return super().knobs | {"stages": (2, 3, 4), "producers": (0,)} | self._own_knobs()

    def _own_knobs(self) -> Knobs:
        return {}

    def _sizes(self, config: Config) -> dict[str, int]:
        return {name: int(x) for name, x in config.items() if name not in ("loop", "producers")}

    def tiling(self, config: Config) -> Tiling:
        return Tiling(self.problem, **self._sizes(config))

    def best(self, **fixed: int) -> Config:
        """The estimate tells few depths apart, so trying one saves most of its time."""
        narrowed = type(self)(self.problem)
        narrowed.knobs = self.knobs | {name: (value,) for name, value in fixed.items()}
        return narrowed.default

    @cached_property
    def preferred(self) -> Config:
        return self.best(stages=2)


class _ProducerSpace(_PipelineSpace):
    writer = Producers

    def _own_knobs(self) -> Knobs:
        return {"producers": (1, 2, 4, 8, 16), "warps_k": (1,)}

    def tiling(self, config: Config) -> Tiling:
        producers = int(config["producers"])
        return ProducerTiling(self.problem, **self._sizes(config), producers=producers)


class _DirectSpace(_PipelineSpace):
    writer = Direct

    def __init__(self, problem: Contraction) -> None:
        super().__init__(problem)
        self.readers = reader_for(problem, problem.a), reader_for(problem, problem.b)

    def _own_knobs(self) -> Knobs:
        least = max(reader.steps for reader in self.readers)
        return {"steps": tuple(x for x in (1, 2, 4) if x % least == 0), "stages": (1, 2, 3, 4)}

    def tiling(self, config: Config) -> Tiling:
        return DirectTiling(self.problem, **self._sizes(config), readers=self.readers)

    @cached_property
    def preferred(self) -> Config:
        best = self.best(stages=2)
        return {**best, "stages": min(3, self.tiling(best).counts.k)}


SPACES = {"direct": _DirectSpace, "pipeline": _PipelineSpace, "producers": _ProducerSpace}


class LoopSpace(Space):
    """The knob `loop`, and the knobs of all the loops."""

    def __init__(self, problem: Contraction) -> None:
        self.problem = problem
        self._spaces = {name: SPACES[name](problem) for name in problem.device.main_loops}

    @cached_property
    def knobs(self) -> Knobs:
        every = [space.knobs for space in self._spaces.values()]
        joined = {name: tuple(sorted({x for y in every for x in y[name]})) for name in every[0]}
        return {"loop": tuple(self._spaces), **joined}

    @cached_property
    def default(self) -> Config:
        """Staging pays only where an operand is converted, reordered or gathered on the way."""
        direct = self._spaces.get("direct")
        if isinstance(direct, _DirectSpace) and all(x.reads_as_it_lies for x in direct.readers):
            return self.default_of("direct")
        return self.default_of("pipeline")

    def default_of(self, loop: str) -> Config:
        return {"loop": loop, **self._spaces[loop].preferred}

    def normalise(self, config: Config) -> Config | None:
        """A value that belongs to another loop becomes the nearest of this one's."""
        if any(config.get(name) not in values for name, values in self.knobs.items()):
            return None
        space = self._space(config)
        nearest = {
            name: min((abs(int(x) - int(config[name])), x) for x in values)[1]
            for name, values in space.knobs.items()
        }
        chosen = space.normalise(nearest)
        return None if chosen is None else {"loop": config["loop"], **chosen}

    def features(self, config: Config) -> list[float]:
        loops = [float(config["loop"] == x) for x in SPACES]
        return self._space(config).features(config) + loops

    def tiling(self, config: Config) -> Tiling:
        return self._space(config).tiling(config)

    def code(self, config: Config) -> Code:
        return self._space(config).writer(self.tiling(config)).write()

    def _space(self, config: Config) -> _PipelineSpace:
        return self._spaces[str(config["loop"])]
