"""Stage an operand that needs no arithmetic, for a chip that has no asynchronous copies."""

from tensorize.kernels.simt.staging import Staging
from tensorize.tir.expressions import Expr, constant, load


class CopyingStaging(Staging):
    """A run is loaded whole or stays zero, so no element is tested on its own."""

    def _declare_registers(self) -> None:
        self.runs, self.converts_late = self.width // self.matrix.run.width, False
        self.held = self.program.array("held", self.turns * self.width, self.matrix.operand.carrier)

    def fetch(self, number: Expr, slot: Expr) -> None:
        program, width = self.program, self.matrix.run.width
        with self._pieces() as (turn, line, along), program.unrolled("run", self.runs) as run:
            first = turn * self.width + run * width
            source, is_valid = self._source(number, turn, line, along + run * width)
            if is_valid is not None:
                with program.unrolled("step", width) as step:
                    zero = constant(0, self.matrix.operand.carrier)
                    program.assign(load(self.held, [first + step]), zero)
            with program.when(*([] if is_valid is None else [is_valid])):
                ends = load(self.held, [first]), source
                program.emit(program.dialect.move(*ends, width * self.item_bytes))
