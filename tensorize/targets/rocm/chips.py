"""AMD's chips."""

import re
from typing import NamedTuple

from tensorize.support.integers import ceil_div, round_up
from tensorize.targets.roofline import Peaks
from tensorize.targets.simt.chips import Catalog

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
SMALL_RDNA3 = RDNA3._replace(registers=1024, granule=16)
RDNA4 = Generation("rdna4", 32, 64, 128, 16, 1536, 256, 24, 1024)


class Architecture(NamedTuple):
    name: str
    generation: Generation
    # Of the best-known product. It only guides the default configuration.
    processors: int
    peaks: Peaks
    products: str


ARCHITECTURES = [
    Architecture("gfx908", CDNA1, 120, Peaks("an MI100", 1230, 23, 11.5, 46, 0, 185, 185), "mi100"),
    Architecture(
        "gfx90a", CDNA2, 110, Peaks("an MI210", 1640, 23, 45, 45, 0, 181, 181),
        "mi210 mi250 mi250x",
    ),
    Architecture(
        "gfx942", CDNA3, 304, Peaks("an MI300X", 5300, 163, 163, 163, 654, 1310, 2610),
        "mi300 mi300a mi300x mi308x mi325x",
    ),
    Architecture(
        "gfx950", CDNA4, 256, Peaks("an MI355X", 8000, 157, 79, 157, 0, 2500, 5000),
        "mi350x mi355x",
    ),
    Architecture(
        "gfx1100", RDNA3, 48, Peaks("an RX 7900 XTX", 960, 61, 1, 0, 0, 123, 123),
        "rx7900gre rx7900xt rx7900xtx w7800 w7900",
    ),
    Architecture(
        "gfx1101", RDNA3, 30, Peaks("an RX 7800 XT", 624, 37, 0.6, 0, 0, 75, 75),
        "rx7700xt rx7800xt w7700 v710",
    ),
    Architecture(
        "gfx1102", SMALL_RDNA3, 16, Peaks("an RX 7600", 288, 22, 0.3, 0, 0, 43, 43),
        "rx7600 rx7600xt w7500 w7600",
    ),
    Architecture(
        "gfx1151", RDNA3, 20, Peaks("a Radeon 8060S", 256, 30, 0.5, 0, 0, 59, 59),
        "8050s 8060s",
    ),
    Architecture(
        "gfx1200", RDNA4, 16, Peaks("an RX 9060 XT", 320, 26, 0.4, 0, 0, 103, 205),
        "rx9060 rx9060xt",
    ),
    Architecture(
        "gfx1201", RDNA4, 32, Peaks("an RX 9070 XT", 640, 49, 0.8, 0, 0, 195, 390),
        "rx9070 rx9070xt r9700",
    ),
]  # fmt: skip


def _spelling(chip: str) -> str:
    """`AMD Instinct MI300X` is `mi300x`; `gfx942:sramecc+:xnack-` is `gfx942`."""
    return re.sub(r":.*|amd|instinct|radeon|\bai\b|\bpro\b|[-_ ]", "", chip.lower())


CATALOG = Catalog(
    "rocm",
    "AMD",
    ARCHITECTURES,
    example="mi300x",
    spelling=_spelling,
    retired=r"gfx([678]\d\d|90[02469c]|10[13]\d)|mi(25|50|60)|rx[56]\d00(xt)?",
    why_retired="has no matrix unit",
    unlisted=r"(gfx|mi\d).*",
)
