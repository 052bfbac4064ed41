"""Ordinary multiplications in the shape of a warp's instruction, so that one kernel serves both."""

import functools
from dataclasses import dataclass
from itertools import product

import numpy as np
from tvm import tirx

from tensorize.intrin.instruction import Instruction, Shape, Unit
from tensorize.intrin.lanes import InLanes
from tensorize.intrin.lanes_tir import register_after
from tensorize.intrin.operands import steps_to
from tensorize.intrin.warp_emitters import WarpEmitter
from tensorize.kernels.simt.device import VECTOR_BYTES, Statement
from tensorize.tir.expressions import Expr


@dataclass(frozen=True)
class PlainProducts(WarpEmitter):
    def multiply(self, instruction: Instruction, a: Expr, b: Expr, c: Expr) -> Statement:
        depth, updates = instruction.shape.k, []
        for k, n in product(range(depth), range(2)):
            total = register_after(c, n)
            value = total + register_after(a, k) * register_after(b, n * depth + k)
            updates.append(tirx.BufferStore(total.source, value, total.indices))
        return tirx.SeqStmt(updates)


@functools.cache
def plain_instruction(dtype: str, lanes: int) -> Instruction:
    """Each lane makes two neighbouring sums from one vector of A and two of B."""
    if np.dtype(dtype).itemsize < 4:  # a narrow integer's sum wraps to the same bits
        dtype = "int32"
    depth = VECTOR_BYTES // np.dtype(dtype).itemsize
    along_k = " ".join(steps_to("k", depth))
    rows = steps_to("m", lanes // 4)
    return Instruction(
        name=f"plain.{lanes}.{dtype}",
        family="plain",
        unit=Unit.VECTOR,
        shape=Shape(m=lanes // 4, n=8, k=depth),
        a=InLanes(dtype, lane=" ".join(["0 0", *rows]), register=along_k),
        b=InLanes(dtype, lane="n2 n4" + " 0" * len(rows), register=f"{along_k} n1"),
        c=InLanes(dtype, lane=" ".join(["n2 n4", *rows]), register="n1"),
        needs=frozenset(),
        emit=PlainProducts(),
        disassembly="",
        source="",
    )
