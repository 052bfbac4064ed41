"""MFMA and WMMA as calls of LLVM's intrinsics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import operand_of
from tensorize.intrin.warp_emitters import WarpEmitter, word_of

# As a scaled MFMA numbers its operands' types.
FORMATS = {"float8_e4m3fn": 0, "float8_e5m2": 1, "float4_e2m1fn": 4}


def _whole(instruction: Instruction, name: str, first: Any) -> Any:
    """A load of all of a fragment, given the load of its first carrier."""
    from tvm import tirx  # listing instructions should not wait for TVM

    *outer, start = first.indices
    count = operand_of(instruction, name).carriers
    if count == 1:
        return first
    return tirx.BufferLoad(first.source, [*outer, tirx.Ramp(start, tirx.const(1, start.ty), count)])


@dataclass(frozen=True)
class _Intrinsic(WarpEmitter):
    # After `llvm.amdgcn.`.
    intrinsic: str
    # The type in which it takes a lane's share of A, and of B if that is another.
    takes: str

    def arguments(self, instruction: Instruction, a: Any, b: Any, c: Any, *words: Any) -> list[Any]:
        return [a, b, c]

    def multiply(self, instruction: Instruction, a: Any, b: Any, c: Any, **further: Any) -> Any:
        from tvm import tirx

        left, right, sums = (_whole(instruction, *x) for x in zip("abc", (a, b, c), strict=True))
        kinds = self.takes.split()
        left, right = tirx.reinterpret(kinds[0], left), tirx.reinterpret(kinds[-1], right)
        words = (tirx.reinterpret("int32", word_of(instruction, *x)) for x in further.items())
        arguments = self.arguments(instruction, left, right, sums, *words)
        call = tirx.call_llvm_pure_intrin(sums.ty, f"llvm.amdgcn.{self.intrinsic}", *arguments)
        return tirx.BufferStore(sums.source, call, sums.indices)


@dataclass(frozen=True)
class Mfma(_Intrinsic):
    def arguments(self, instruction: Instruction, a: Any, b: Any, c: Any, *words: Any) -> list[Any]:
        from tvm import tirx

        # CBSZ, ABID and BLGP would pass operands between lanes. A sparse one has no BLGP.
        return [a, b, c, *words, *[tirx.const(0, "int32")] * (3 - len(words))]


@dataclass(frozen=True)
class ScaledMfma(_Intrinsic):
    def arguments(self, instruction: Instruction, a: Any, b: Any, c: Any, *words: Any) -> list[Any]:
        from tvm import tirx

        formats = (tirx.const(FORMATS[x], "int32") for x in instruction.types[:2])
        first_byte = tirx.const(0, "int32")
        return [a, b, c, *formats, first_byte, words[0], first_byte, words[1]]


@dataclass(frozen=True)
class RdnaWmma(_Intrinsic):
    def arguments(self, instruction: Instruction, a: Any, b: Any, c: Any, *words: Any) -> list[Any]:
        from tvm import tirx

        if instruction.c.dtype != "int32":
            return [a, b, c]
        a_is_signed, b_is_signed = (
            tirx.const(x.dtype.startswith("int"), "bool") for x in (instruction.a, instruction.b)
        )
        saturates = tirx.const(False, "bool")
        return [a_is_signed, a, b_is_signed, b, c, saturates]
