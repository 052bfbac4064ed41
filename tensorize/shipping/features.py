"""Where a processor says that it has a feature."""

from typing import NamedTuple

from tensorize.targets.aarch64.micro_kernel import CAPABILITIES


class Bit(NamedTuple):
    """In a register of CPUID's answer, or in a word of Linux's auxiliary vector."""

    leaf: int
    subleaf: int
    source: int
    bit: int
    # The registers that the system must save, as XCR0 has them.
    saved: int = 0


_EAX, _EBX, _ECX, _EDX = range(4)
_AVX, _AVX512, _TILES = 0x6, 0xE6, 0x60000
_WORDS = {"AT_HWCAP": 16, "AT_HWCAP2": 26}
BITS = {
    "x86_64": {
        "sse4.2": Bit(1, 0, _ECX, 20),
        "fma": Bit(1, 0, _ECX, 12, _AVX),
        "avx": Bit(1, 0, _ECX, 28, _AVX),
        "f16c": Bit(1, 0, _ECX, 29, _AVX),
        "avx2": Bit(7, 0, _EBX, 5, _AVX),
        "avxvnni": Bit(7, 1, _EAX, 4, _AVX),
        "avx512f": Bit(7, 0, _EBX, 16, _AVX512),
        "avx512dq": Bit(7, 0, _EBX, 17, _AVX512),
        "avx512bw": Bit(7, 0, _EBX, 30, _AVX512),
        "avx512vl": Bit(7, 0, _EBX, 31, _AVX512),
        "avx512vnni": Bit(7, 0, _ECX, 11, _AVX512),
        "avx512bf16": Bit(7, 1, _EAX, 5, _AVX512),
        "amx-bf16": Bit(7, 0, _EDX, 22, _TILES),
        "amx-tile": Bit(7, 0, _EDX, 24, _TILES),
        "amx-int8": Bit(7, 0, _EDX, 25, _TILES),
        "amx-fp16": Bit(7, 1, _EAX, 21, _TILES),
        "amx-fp8": Bit(0x1E, 1, _EAX, 4, _TILES),
    },
    "aarch64": {name: Bit(0, 0, _WORDS[word], bit) for name, (word, bit) in CAPABILITIES.items()},
}
