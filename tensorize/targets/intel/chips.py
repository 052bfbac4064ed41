"""Intel's chips with matrix engines."""

import re
from typing import NamedTuple

from tensorize.support.errors import TensorizeError, did_you_mean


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
    products: str


ARCHITECTURES = [
    Architecture(
        "dg2", 8, 64, False, False, 32, 1024, "acm-g10", 0x1000002,
        "alchemist acm xehpg a310 a380 a580 a750 a770 a40 a50 a60 flex140 flex170",
    ),
    Architecture(
        "pvc", 16, 128, True, True, 64, 2048, "pvc", 0x1000004,
        "pontevecchio xehpc max1100 max1550",
    ),
    Architecture(
        "bmg", 16, 128, True, True, 20, 1024, "bmg-g21", 0x2000000,
        "battlemage xe2hpg b570 b580 b50 b60",
    ),
]  # fmt: skip
BY_NAME = {name: x for x in ARCHITECTURES for name in (x.name, *x.products.split())}
WITHOUT_MATRIX_ENGINES = re.compile(r"dg1|gen\d+|tgl(lp)?|iris(xe)?(max)?|uhd\d*|xelp|mtl")


def _spelling(chip: str) -> str:
    """`Intel Arc A770` is `a770`; `dg2-g11` is `dg2`."""
    words = r"intel|\((r|tm)\)|arc|pro\b|data ?center|gpu|graphics|-g\d\d$|[-_ ]"
    return re.sub(words, "", re.sub(r"^arc[-_ ]?pro", "", chip.lower()))


def is_chip(chip: str) -> bool:
    name = _spelling(chip)
    return name in BY_NAME or bool(WITHOUT_MATRIX_ENGINES.fullmatch(name))


def architecture(chip: str) -> Architecture:
    name = _spelling(chip)
    if name in BY_NAME:
        return BY_NAME[name]
    known = ", ".join(x.name for x in ARCHITECTURES)
    advice = f"Use intel:CHIP with one of {known}, or a product such as a770."
    if WITHOUT_MATRIX_ENGINES.fullmatch(name):
        raise TensorizeError(f"The Intel chip '{chip}' has no matrix engines. {advice}")
    if not name:
        raise TensorizeError(f"The OpenCL target names no Intel chip. {advice}")
    hint = did_you_mean(name, BY_NAME)
    raise TensorizeError(f"Unknown Intel chip '{chip}'.{hint} {advice}")
