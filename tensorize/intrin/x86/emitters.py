"""How each kind of x86 instruction is spelt. TVM loads only once one is defined."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tensorize.intrin.instruction import Instruction, Shape


@dataclass(frozen=True)
class VectorCall:
    """`c = intrinsic(c, a in every lane, b)`."""

    intrinsic: str

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        from tensorize.intrin.x86 import tensorir as x86_tensorir

        return x86_tensorir.define_vector(instruction, self.update)

    def update(self, a: Any, b: Any, c: Any) -> Any:
        from tvm import tirx

        return tirx.call_llvm_pure_intrin(c.ty, self.intrinsic, c, a, b)


@dataclass(frozen=True)
class Fma(VectorCall):
    intrinsic: str = "llvm.fma"

    def update(self, a: Any, b: Any, c: Any) -> Any:
        from tvm import tirx

        return tirx.call_llvm_pure_intrin(c.ty, self.intrinsic, a, b, c)


@dataclass(frozen=True)
class PairSumCall(VectorCall):
    """The intrinsic multiplies and sums pairs, but does not accumulate."""

    def update(self, a: Any, b: Any, c: Any) -> Any:
        from tvm import tirx

        return c + tirx.call_llvm_pure_intrin(c.ty, self.intrinsic, a, b)


@dataclass(frozen=True)
class BytePairCall(VectorCall):
    """The intrinsic sums pairs in 16 bits. With operands of 4 and 8, eight sums fit there."""

    intrinsic: str = "llvm.x86.avx2.pmadd.ub.sw"
    most_narrow_sums: ClassVar[int] = 8

    def update(self, a: Any, b: Any, c: Any) -> Any:
        return self.widened(self.narrow_sums(a, b), c)

    def narrow_sums(self, a: Any, b: Any) -> Any:
        from tvm import tirx

        return tirx.call_llvm_pure_intrin("int16x16", self.intrinsic, a, b)

    def widened(self, sums: Any, c: Any) -> Any:
        from tvm import tirx

        ones = tirx.Broadcast(tirx.const(1, "int16"), 16)
        return c + tirx.call_llvm_pure_intrin(c.ty, "llvm.x86.avx2.pmadd.wd", sums, ones)


@dataclass(frozen=True)
class Bfloat16Call(VectorCall):
    def update(self, a: Any, b: Any, c: Any) -> Any:
        from tensorize.workarounds.bfloat_intrinsics import call_with_bfloat_operands

        return call_with_bfloat_operands(self.intrinsic, c, a, b)


@dataclass(frozen=True)
class AmxCall:
    """With `repeat`, the caller brackets its tiles with `session`."""

    intrinsic: str

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        from tensorize.intrin.x86 import tensorir as x86_tensorir

        return x86_tensorir.define_amx(instruction, self.intrinsic, repeat)

    def holds(self, rows: int, columns: int) -> bool:
        from tensorize.intrin.x86 import tensorir as x86_tensorir

        return rows * columns + rows + columns <= x86_tensorir.AMX_TILES

    def session(self) -> tuple[list[Any], list[Any]]:
        from tensorize.intrin.x86 import tensorir as x86_tensorir

        before, after = x86_tensorir.amx_session()
        return [before], [after]
