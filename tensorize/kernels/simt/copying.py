"""Stage an operand that needs no arithmetic, for a chip that has no asynchronous copies."""

from tensorize.kernels.simt.staging import Staging
from tensorize.tir.expressions import Expr, constant, load, substitute


class CopyingStaging(Staging):
    """A run is loaded whole or stays zero, so no element is tested on its own."""

    def _declare_registers(self) -> None:
        self.runs, self.converts_late = self.width // self.matrix.run.width, False
        self.held = self.program.array("held", self.turns * self.width, self.matrix.operand.carrier)

    def fetch(self, number: Expr, slot: Expr) -> None:
        assert self.matrix.verbatim is not None
        program, (read, conditions) = self.program, self.matrix.verbatim
        width, zero = self.matrix.run.width, constant(0, self.matrix.operand.carrier)
        with self._pieces() as piece, self._runs(number, *piece) as (first, point, inside):
            tests = [*inside, *(substitute(x, point) for x in conditions)]
            if program.all_of(tests) is not None:
                with program.unrolled("step", width) as step:
                    program.assign(load(self.held, [first + step]), zero)
            with program.when(*tests):
                ends = load(self.held, [first]), program.at(read, point)
                program.emit(program.dialect.move(*ends, width * self.item_bytes))
