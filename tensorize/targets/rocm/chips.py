"""AMD's chips."""

import re
from typing import NamedTuple

from tensorize.support.errors import TensorizeError, did_you_mean
from tensorize.support.integers import ceil_div, round_up

SIMDS = 4


class Generation(NamedTuple):
    # Those that its instructions' records name.
    features: str
    lanes: int
    # The most local data share for one block, and what the blocks on a processor share. A
    # processor is a compute unit, or on RDNA a pair of them: four SIMDs in either case.
    shared_kilobytes: int
    processor_shared_kilobytes: int
    # The most waves on one SIMD.
    waves: int
    # For each lane of a SIMD; the most that one wave gets; and the multiple that it gets them in.
    registers: int
    wave_registers: int
    granule: int
    # Multiply-accumulates of 16-bit floats that a processor does in a cycle.
    matrix_rate: int
    # Whether to pin the pipeline's order. Where not, that costs copies or occupancy.
    keeps_order: bool = True

    def occupancy(self, threads: int, shared_bytes: int, registers: int = 1) -> int:
        """The most waves of a kernel that one SIMD holds."""
        waves = ceil_div(threads, self.lanes)
        room = min(self.waves, self.registers // round_up(max(registers, 1), self.granule))
        blocks = (self.processor_shared_kilobytes << 10) // max(shared_bytes, 1)
        return ceil_div(min(blocks, room * SIMDS // waves) * waves, SIMDS)


# CDNA 1 has as many registers again, but only for sums.
CDNA1 = Generation("cdna1+ cdna1-2", 64, 64, 64, 10, 256, 256, 4, 512, keeps_order=False)
CDNA2 = Generation("cdna1+ cdna1-2 cdna2+", 64, 64, 64, 8, 512, 512, 8, 512)
CDNA3 = Generation("cdna1+ cdna2+ cdna3 cdna3+", 64, 64, 64, 8, 512, 512, 8, 1024)
CDNA4 = Generation("cdna1+ cdna2+ cdna3+ cdna4+", 64, 160, 160, 8, 512, 512, 8, 2048)
RDNA3 = Generation("rdna3", 32, 64, 128, 16, 1536, 256, 24, 512, keeps_order=False)
RDNA4 = Generation("rdna4", 32, 64, 128, 16, 1536, 256, 24, 1024)


class Architecture(NamedTuple):
    name: str
    generation: Generation
    # Of the best-known product. It only guides the default configuration.
    processors: int
    products: str


ARCHITECTURES = [
    Architecture("gfx908", CDNA1, 120, "mi100"),
    Architecture("gfx90a", CDNA2, 110, "mi210 mi250 mi250x"),
    Architecture("gfx942", CDNA3, 304, "mi300 mi300a mi300x mi308x mi325x"),
    Architecture("gfx950", CDNA4, 256, "mi350x mi355x"),
    Architecture("gfx1100", RDNA3, 48, "rx7900gre rx7900xt rx7900xtx w7800 w7900"),
    Architecture("gfx1101", RDNA3, 30, "rx7700xt rx7800xt w7700 v710"),
    Architecture(
        "gfx1102", RDNA3._replace(registers=1024, granule=16), 16, "rx7600 rx7600xt w7500 w7600"
    ),
    Architecture("gfx1151", RDNA3, 20, "8050s 8060s"),
    Architecture("gfx1200", RDNA4, 16, "rx9060 rx9060xt"),
    Architecture("gfx1201", RDNA4, 32, "rx9070 rx9070xt r9700"),
]
BY_NAME = {name: x for x in ARCHITECTURES for name in (x.name, *x.products.split())}
# Chips and products that have no matrix unit.
RETIRED = re.compile(r"gfx([678]\d\d|90[02469c]|10[13]\d)|mi(25|50|60)|rx[56]\d00(xt)?")


def _spelling(chip: str) -> str:
    """`AMD Instinct MI300X` is `mi300x`; `gfx942:sramecc+:xnack-` is `gfx942`."""
    return re.sub(r":.*|amd|instinct|radeon|\bai\b|\bpro\b|[-_ ]", "", chip.lower())


def is_chip(chip: str) -> bool:
    name = _spelling(chip)
    return name in BY_NAME or bool(re.match(r"gfx|mi\d", name) or RETIRED.fullmatch(name))


def architecture(chip: str) -> Architecture:
    name = _spelling(chip)
    if name in BY_NAME:
        return BY_NAME[name]
    known = ", ".join(x.name for x in ARCHITECTURES)
    advice = f"Use rocm:CHIP with one of {known}, or a product such as mi300x."
    if RETIRED.fullmatch(name):
        raise TensorizeError(f"The AMD chip '{chip}' has no matrix unit. {advice}")
    if not name:
        raise TensorizeError(f"The rocm target names no chip. {advice}")
    hint = did_you_mean(name, BY_NAME)
    raise TensorizeError(f"Unknown AMD chip '{chip}'.{hint} {advice}")
