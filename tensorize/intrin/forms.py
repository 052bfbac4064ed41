"""What block-scaled and sparse instructions are on every chip: their further operands.

Kernels pass such an operand in 32-bit words, each of consecutive k of one row, low bits first.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensorize.intrin.instruction import PLACES, SCALES, Instruction
from tensorize.intrin.lanes import InLanes, InWarp, operand_of
from tensorize.sizes.tensors import E8M0, FLOAT4

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
# A scale's type and its block. The chips ignore the sign of an e4m3 scale.
MX, NV = (E8M0, 32), (E4M3, 16)
# The types of A and of B, and their scales.
MXFP8 = [(a, b, MX) for a in (E4M3, E5M2) for b in (E4M3, E5M2)]
MXFP4, NVFP4 = (FLOAT4, FLOAT4, MX), (FLOAT4, FLOAT4, NV)


def with_scales(
    record: Instruction, scales: tuple[str, int], held: Callable[[str, str], InWarp]
) -> Instruction:
    """`held` says where scales of a type lie, for the axis m or n."""
    dtype, block = scales
    further = {
        name: replace(held(dtype, axis), axes=f"{axis}1 k{block}")
        for name, axis in zip(SCALES, "mn", strict=True)
    }
    suffix = f"{'ue8m0' if dtype == E8M0 else 'ue4m3'}x{block}"
    return replace(record, name=f"{record.name}.{suffix}", further=further)


def kept_half(dtype: str, lane: str, register: str) -> InLanes:
    """Two of each four k of a row."""
    return InLanes(dtype, lane, register, axes="m1 k2")


def sparse_term(read: Callable[..., Any], m: Any, n: Any, k: Any) -> Any:
    from tvm import tirx

    def kept(at: Any) -> Any:
        value, place = read("a", k=at), read(PLACES, k=at)
        return tirx.Select(
            place == (k % 4).astype(place.ty.dtype), value, tirx.const(0, value.ty.dtype)
        )

    return (kept(k // 4 * 4) + kept(k // 4 * 4 + 2)) * read("b")


def word_span(record: Instruction, name: str) -> int:
    """The k that one word of a further operand stands for."""
    return 32 // operand_of(record, name).bits * record.steps_of(name)["k"]
