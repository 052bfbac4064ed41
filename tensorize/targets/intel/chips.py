"""Intel's chips with matrix engines."""

import re
from typing import NamedTuple

from tensorize.targets.roofline import Peaks
from tensorize.targets.simt.chips import Catalog


class Architecture(NamedTuple):
    name: str
    # The sub-group size of DPAS. A register holds one word for each of these lanes.
    lanes: int
    # The most shared local memory for one work-group.
    shared_kilobytes: int
    has_block_loads_2d: bool
    has_float64: bool
    # Xe cores of the best-known product, and the multiply-accumulates of 16-bit floats that one
    # does in a cycle. These two only guide the default configuration.
    processors: int
    matrix_rate: int
    # Its name for the offline compiler, and its number for the disassembler.
    device: str
    generation: int
    peaks: Peaks
    products: str


ARCHITECTURES = [
    Architecture(
        "dg2", 8, 64, False, False, 32, 1024, "acm-g10", 0x1000002,
        Peaks("an Arc A770", 560, 17, 0.5, 0, 0, 138, 275),
        "alchemist acm xehpg a310 a380 a580 a750 a770 a40 a50 a60 flex140 flex170",
    ),
    Architecture(
        "pvc", 16, 128, True, True, 64, 2048, "pvc", 0x1000004,
        Peaks("a Max 1550", 3280, 52, 52, 0, 420, 840, 1680),
        "pontevecchio xehpc max1100 max1550",
    ),
    Architecture(
        "bmg", 16, 128, True, True, 20, 1024, "bmg-g21", 0x2000000,
        Peaks("an Arc B580", 456, 14, 0.9, 0, 58, 117, 233),
        "battlemage xe2hpg b570 b580 b50 b60",
    ),
]  # fmt: skip


def _spelling(chip: str) -> str:
    """`Intel Arc A770` is `a770`; `dg2-g11` is `dg2`."""
    words = r"intel|\((r|tm)\)|arc|pro\b|data ?center|gpu|graphics|-g\d\d$|[-_ ]"
    return re.sub(words, "", re.sub(r"^arc[-_ ]?pro", "", chip.lower()))


CATALOG = Catalog(
    "intel",
    "Intel",
    ARCHITECTURES,
    example="a770",
    spelling=_spelling,
    retired=r"dg1|gen\d+|tgl(lp)?|iris(xe)?(max)?|uhd\d*|xelp|mtl",
    why_retired="has no matrix engines",
)
