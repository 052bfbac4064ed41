"""How each chip's matrix unit adds its products. `native/sums.cc` does the sums.

NVIDIA's figures are those of Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores", and of
Microsoft's MMA-Sim. AMD's are MMA-Sim's.
"""

from enum import IntEnum
from typing import NamedTuple

# In the order of `simt::Type`.
TYPES = (
    *("f16", "bf16", "tf32", "f32", "f64", "s32", "s8", "u8", "s4", "u4", "e4m3", "e5m2"),
    *("e4m3fnuz", "e5m2fnuz", "e2m3", "e3m2", "e2m1", "ue8m0", "ue4m3"),
)


class Method(IntEnum):
    # One fused multiply-add after another.
    CHAIN = 0
    # The sum so far and some products are each cut, towards zero, below the largest exponent among
    # them. They are added exactly, and the result is cut too; a half is rounded to nearest.
    CUT = 1
    # Bytes become halves for two such sums from zero, and the old sum is added last, to nearest.
    CUT_AS_HALVES = 2
    # Some products and the sum are added exactly, and rounded once.
    EXACT = 3
    # Products are added in pairs in float32, and every subnormal is zero.
    FLUSHED = 4
    # Products are cut and added. That and the sum are aligned by rounding down, then to nearest.
    FLOORED = 5
    # The same, with even and odd products added apart.
    FLOORED_IN_TWO = 6


class Summation(NamedTuple):
    method: Method = Method.CHAIN
    # How many products go into one addition.
    at_once: int = 0
    # Below the largest exponent, in each term and in the result.
    kept_bits: int = 0
    result_bits: int = 0
    # What the largest exponent is taken to be, at least.
    least_exponent: int = 0
    # How many products are added exactly, before anything is cut.
    together: int = 1


def _bytes_of(kind: str) -> int:
    return {"f16": 2, "bf16": 2, "tf32": 4}.get(kind, 1)


def on_nvidia(capability: int, family: str, factor: str, total: str) -> Summation:
    if total not in ("f32", "f16"):
        return Summation()
    # Bytes of one row at once, bits kept, and the least exponents for a float and for a half.
    row, kept, *least = (16, 24, -132, -20) if capability < 90 else (32, 25, -133, -21)
    method, size, result = Method.CUT, _bytes_of(factor), 23
    if size == 1 and (capability == 89 or family == "wgmma"):
        kept = result = 13
    elif size == 1 and capability < 120 and family == "mma":
        method, size = Method.CUT_AS_HALVES, 2
    if total == "f16":
        return Summation(method, row // size, kept, 10, least[1])
    return Summation(method, row // size, kept, result, least[0])


# For 64 products of 4 bits, with their scales.
SCALED_FOURS = Summation(Method.CUT, 64, 35, 23, -139, 16)


def on_amd(chip: str, factor: str, is_deep: bool) -> Summation:
    """`is_deep` is for bfloat16's instructions with `1k`. No model of later chips is published."""
    if factor not in ("f16", "bf16", "tf32", "e4m3fnuz", "e5m2fnuz"):
        return Summation()
    at_once = 2 if factor == "bf16" and not is_deep else 4
    floored = Method.FLOORED_IN_TWO if _bytes_of(factor) == 1 else Method.FLOORED
    return {
        "gfx908": Summation(Method.EXACT, at_once),
        "gfx90a": Summation(Method.FLUSHED, at_once),
        "gfx942": Summation(floored, 16 // _bytes_of(factor), 24, 31, -500),
    }.get(chip, Summation())
