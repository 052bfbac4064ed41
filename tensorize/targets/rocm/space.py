"""The tiled kernel's configurations, with the registers that LLVM takes beyond the usual."""

from dataclasses import dataclass
from functools import cached_property

from tensorize.kernels.kernel import Config
from tensorize.kernels.simt.space import TilingSpace
from tensorize.kernels.simt.tiling import Tiling
from tensorize.support.integers import ceil_div
from tensorize.targets.rocm.source import SHORT_LOOP


@dataclass(frozen=True, eq=False)
class RocmTiling(Tiling):
    @cached_property
    def registers(self) -> int:
        words = super().registers
        # It may put the products off until all of a tile's fragments are loaded.
        record, is_short = self.problem.record, self.counts.k < SHORT_LOOP
        if record.family == "plain" or ("rdna3" in record.needs and (self.steps > 2 or is_short)):
            words += (self.steps - 1) * self._fragment_bytes // (4 * self.problem.device.lanes)
        # Each 4-bit element waits in a register of its own, and has an address.
        for matrix, _, loads in self._accesses:
            if matrix.operand.per_carrier > 1 and matrix.packer is None:
                words += 3 * ceil_div(loads, self.threads)
        return words


class RocmSpace(TilingSpace):
    def tiling(self, config: Config) -> Tiling:
        return RocmTiling(self.problem, **{name: int(value) for name, value in config.items()})
