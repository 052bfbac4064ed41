"""Several instructions along k as one, so that a lane fills its fragments in one wide access.

The order of k does not matter to a sum, as long as A and B agree on it. So each lane takes
neighbours along k, whatever the instruction's layout calls them.
"""

from dataclasses import dataclass, replace

from tvm import tirx

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InLanes, operand_of
from tensorize.intrin.lanes_tir import register_after
from tensorize.intrin.warp_emitters import WarpEmitter
from tensorize.kernels.simt.device import VECTOR_BYTES, Statement
from tensorize.tir.expressions import Expr


@dataclass(frozen=True)
class InTurn(WarpEmitter):
    part: Instruction

    def multiply(self, instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Statement:
        def share(name: str, first: Expr, number: int) -> Expr:
            return register_after(first, number * operand_of(part, name).carriers)

        part = self.part
        assert isinstance(part.emit, WarpEmitter)
        turns = range(instruction.shape.k // part.shape.k)
        pairs = ((share("a", a, number), share("b", b, number)) for number in turns)
        return tirx.stmt_seq(*(part.emit.multiply(part, *pair, c) for pair in pairs))


def joined(instruction: Instruction, k: int) -> Instruction:
    """For a product of depth `k`. A tile takes two steps, so the result is shorter than that."""
    a, b, depth = instruction.a, instruction.b, instruction.shape.k
    if not (isinstance(a, InLanes) and isinstance(b, InLanes)):
        return instruction
    if any(axis != "k" for x in (a, b) for axis, _ in x.register_steps):
        return instruction
    count = max(1, 8 * VECTOR_BYTES // max(x.registers * x.bits for x in (a, b)))
    while count > 1 and count * depth >= k:
        count //= 2
    # The bits of k, from the lowest: a lane's registers, the turn, and then its lane.
    turns = [f"turn{bit}" for bit in range(count.bit_length() - 1)]
    order = [*a.register.split(), *turns, *(x for x in a.lane.split() if x.startswith("k"))]
    names = {word: f"k{1 << bit}" for bit, word in enumerate(order)}

    def renamed(operand: InLanes) -> InLanes:
        lane, register = (
            " ".join(names.get(word, word) for word in words)
            for words in (operand.lane.split(), operand.register.split() + turns)
        )
        return replace(operand, lane=lane, register=register)

    if (renamed(a), renamed(b)) == (a, b):
        return instruction
    return replace(
        instruction,
        name=f"{instruction.name}.times{count}",
        shape=instruction.shape._replace(k=count * depth),
        a=renamed(a),
        b=renamed(b),
        emit=InTurn(instruction),
    )
