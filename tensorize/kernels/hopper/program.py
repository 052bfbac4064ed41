"""The roles of a block's warp groups."""

from collections.abc import Iterator

from tensorize.kernels.hopper.tiling import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from tensorize.kernels.ring import ptx
from tensorize.kernels.ring.program import WARPS, GroupProgram
from tensorize.tir.expressions import Expr


def roles(program: GroupProgram, consumers: int) -> Iterator[Expr | None]:
    """The caller's loop body for the producer's first warp, as None, and for each consumer."""
    warp = program.warp()
    # Each role must be one side of a single branch, or registers cannot change hands.
    for is_producer in program.either(warp // WARPS < 1):
        if consumers > 1:
            change = ("dec", PRODUCER_REGISTERS) if is_producer else ("inc", CONSUMER_REGISTERS)
            program.emit(ptx.set_registers(*change))
        if is_producer:
            with program.when(warp < 1):
                yield None
        else:
            yield program.named("consumer", warp // WARPS - 1, consumers)
