"""AMD's spelling of vector accesses and exchanges between lanes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from tensorize.kernels.simt.device import Statement
from tensorize.kernels.simt.plain_dialect import PlainDialect
from tensorize.kernels.simt.runs import item_bytes
from tensorize.tir.expressions import Expr, cast, constant, dtype_of, shared
from tensorize.workarounds.amd_ir import MOVE


def intrinsic(dtype: str, name: str, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *arguments)


def shuffle(value: Expr, source: Callable[[Expr], Expr]) -> Expr:
    """The value of the lane that `source` makes of this lane's number."""
    dtype, bits, every = dtype_of(value), 8 * item_bytes(value), constant(-1, "int32")
    below = intrinsic("int32", "amdgcn.mbcnt.lo", every, constant(0, "int32"))
    address = source(intrinsic("int32", "amdgcn.mbcnt.hi", every, below)) * 4

    def by_words(own: Expr) -> Expr:
        words = []
        for shift in (constant(n, dtype_of(own)) for n in range(0, bits, 32)):
            word = intrinsic("int32", "amdgcn.ds.bpermute", address, cast("int32", own >> shift))
            words.append(cast(dtype_of(own), cast("uint32", word)) << shift)
        return reduce(tirx.BitwiseOr, words)

    return tirx.reinterpret(dtype, shared(tirx.reinterpret(f"uint{bits}", value), by_words))


def _from_other_row(value: Expr) -> Expr:
    """RDNA swaps the halves of a wave without going through the LDS."""
    word, off = tirx.reinterpret("int32", value), constant(False, "bool")
    in_order = (constant(x, "int32") for x in (0x76543210, 0xFEDCBA98 - (1 << 32)))
    swapped = intrinsic("int32", "amdgcn.permlanex16", word, word, *in_order, off, off)
    return tirx.reinterpret(dtype_of(value), swapped)


def order_fence() -> Statement:
    """LLVM would wait for a tile as soon as it has asked for it."""
    nothing_crosses = constant(0, "int32")
    return tirx.Evaluate(
        tirx.call_llvm_intrin("void", "llvm.amdgcn.sched.barrier", nothing_crosses)
    )


@dataclass(frozen=True)
class RocmDialect(PlainDialect):
    lanes: int

    def move(self, to: Expr, source: Expr, nbytes: int) -> Statement:
        # LLVM's pointers have a type for each address space.
        spaces = (x.source.scope().partition(".")[0] for x in (to, source))
        name = "_".join([MOVE, str(nbytes), *spaces])
        return tirx.Evaluate(tirx.call_extern("void", name, *map(tirx.address_of, (to, source))))

    def exchange(self, value: Expr, distance: int) -> Expr:
        if self.lanes == 2 * distance == 32 and item_bytes(value) == 4:
            return shared(value, _from_other_row)
        return shuffle(value, lambda lane: lane ^ distance)

    def larger(self, a: Expr, b: Expr) -> Expr:
        return intrinsic("float32", "maxnum", a, b)

    def rough_exp2(self, value: Expr) -> Expr:
        return intrinsic("float32", "amdgcn.exp2", value)
