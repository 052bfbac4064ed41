"""The pipeline with its work divided: some warps only stage tiles, and the rest only multiply."""

from __future__ import annotations

from dataclasses import dataclass

from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.tiled import Pipeline
from tensorize.kernels.simt.tiling import Tiling
from tensorize.tir.expressions import Expr


@dataclass(frozen=True, eq=False, kw_only=True)
class ProducerTiling(Tiling):
    """Its producers come after the warps that multiply, which alone count as `warps`."""

    producers: int

    @property
    def codes(self) -> None:
        return None

    @property
    def staging_threads(self) -> int:
        return self.producers * self.problem.device.lanes

    @property
    def threads(self) -> int:
        return self.warps * self.problem.device.lanes + self.staging_threads


class Producers(Pipeline):
    """Both kinds meet at one barrier for each tile, which lies outside the branch between them."""

    def write(self) -> Code:
        program, tiling = self.program, self.tiling
        multiplies = program.thread < tiling.threads - tiling.staging_threads
        # With a third slot the next tile is whole already, so its first fragments need not wait.
        reads_ahead = tiling.stages > 2
        with program.when(program.thread >= tiling.threads - tiling.staging_threads):
            self._fill_pipeline()
        self._clear_sums()
        program.barrier()
        if reads_ahead:
            with program.when(multiplies):
                self._load_pair(0, 0)
        for number in self._tiles():
            for is_consumer in program.either(multiplies):
                if is_consumer:
                    self._consume(number, reads_ahead)
                else:
                    ahead = number + (tiling.stages - 1), self._slot_after(tiling.stages - 1)
                    self._fetch(*ahead)
                    self._deliver(*ahead)
            program.barrier()
        with program.when(multiplies):
            self._finish_sums()
        return program.code(tiling.problem.arguments)

    def _consume(self, number: Expr, reads_ahead: bool) -> None:
        program, tiling = self.program, self.tiling
        if not reads_ahead:
            self._load_pair(0, 0)
        for step in range(tiling.steps):
            if step + 1 < tiling.steps:
                self._load_pair(0, step + 1)
            elif reads_ahead:
                with program.when(number + 1 < tiling.counts.k):
                    self._load_pair(1, 0)
            self._multiply(self.pairs[step % 2], tiling.repeat)
