"""Matrix units cut their sums towards zero, and that adds up over a long k.

Here an instruction sums only its own products. Plain additions, which round to nearest, go on.
"""

from dataclasses import dataclass, replace

from tvm import tirx

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import operand_of
from tensorize.intrin.lanes_tir import ONE, fragments, register_after
from tensorize.intrin.warp_emitters import WarpEmitter
from tensorize.kernels.simt.device import Statement
from tensorize.tir.expressions import Expr, constant, load


@dataclass(frozen=True)
class FromZero(WarpEmitter):
    part: Instruction

    def multiply(self, instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Statement:
        assert isinstance(self.part.emit, WarpEmitter)
        own, registers = fragments(self.part, "c", ONE), range(operand_of(self.part, "c").registers)
        first = load(own, [0, 0, 0])

        def assign(to: Expr, value: Expr) -> Statement:
            return tirx.BufferStore(to.source, value, to.indices)

        pairs = [(register_after(c, at), register_after(first, at)) for at in registers]
        return tirx.stmt_seq(
            tirx.AllocBuffer(own),
            *(assign(x, constant(0, "float32")) for _, x in pairs),
            self.part.emit.multiply(self.part, a, b, first),
            *(assign(total, total + x) for total, x in pairs),
        )


def promoted(instruction: Instruction) -> Instruction:
    return replace(instruction, name=f"{instruction.name}.from_zero", emit=FromZero(instruction))
