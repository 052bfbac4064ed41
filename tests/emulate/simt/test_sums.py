"""Each chip's sums. The benchmark `dot_products` holds them to recordings and to published models.

Here they are held to what they gave when that passed, and to cases that can be worked by hand.
"""

import zlib

import numpy as np
import pytest

from tensorize.bundle.recordings import TYPES
from tensorize.workloads.benchmarks import dot_products as dots

NVIDIA = {
    (75, "mma", "f16"): 0x362A1A6A,
    (80, "mma", "f16"): 0x214E267D,
    (80, "mma", "bf16"): 0x4BC06041,
    (80, "mma", "tf32"): 0x6CF2A418,
    (89, "mma", "f16"): 0x214E267D,
    (89, "mma", "e4m3"): 0x223DE991,
    (89, "mma", "e5m2"): 0x459D7303,
    (90, "mma", "f16"): 0xF6EA033F,
    (90, "mma", "bf16"): 0xB2BB3F74,
    (90, "mma", "tf32"): 0x7004B954,
    (90, "wgmma", "f16"): 0xF6EA033F,
    (90, "wgmma", "bf16"): 0xB2BB3F74,
    (90, "wgmma", "tf32"): 0x7004B954,
    (90, "wgmma", "e4m3"): 0xCC3BE97D,
    (90, "wgmma", "e5m2"): 0xB0385CF1,
    (120, "mma", "bf16"): 0xB2BB3F74,
    (120, "mma", "e4m3"): 0x6510D798,
    (120, "mma", "e5m2"): 0xCC16F911,
    (100, "mma", "f16"): 0xF6EA033F,
    (100, "mma", "e4m3"): 0x37A3E858,
}
AMD = {
    ("gfx908", "f16"): 0xD211097B,
    ("gfx908", "bf16"): 0x5614E54D,
    ("gfx908", "f32"): 0xE999CC80,
    ("gfx90a", "f16"): 0x848A7574,
    ("gfx90a", "bf16"): 0xAF5F2EFF,
    ("gfx90a", "bf16.1k"): 0xFD0A9B6B,
    ("gfx942", "f16"): 0x4345E6FB,
    ("gfx942", "bf16.1k"): 0x8F981080,
    ("gfx942", "xf32"): 0x417C6C8E,
    ("gfx942", "f32"): 0xE999CC80,
    ("gfx942", "fp8"): 0x915C6C0D,
    ("gfx942", "bf8"): 0x63145D17,
}
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")


def checksum(sums):
    return zlib.crc32(np.where(np.isnan(sums), np.float32(0.5), sums).tobytes())


@pytest.mark.parametrize("capability, family, kind", NVIDIA)
def test_nvidia(capability, family, kind):
    operands = dots.drawn(TYPES[kind][0], dots.depth_of(capability, kind), 300)
    sums = dots.on_nvidia(capability, family, kind, *operands)
    assert checksum(sums) == NVIDIA[capability, family, kind]


@pytest.mark.parametrize("chip, kind", AMD)
def test_amd(chip, kind):
    operands = dots.drawn(*dots.ON_AMD[kind][:2], 300)
    assert checksum(dots.on_amd(chip, kind, *operands)) == AMD[chip, kind]


@pytest.mark.parametrize("capability, expected", [(80, [0, 4, -0.5]), (90, [2, 4, -0.5])])
def test_hopper_keeps_one_more_bit_than_ampere_and_both_cut_the_result(capability, expected):
    """In units of the last place of 1: eight quarters, eight halves, and less a half."""
    a, b = np.full((2, 3, 8), 2.0**-12, "float32")
    b[0] /= 2
    b[2] = [-(2.0**-12), *[0] * 7]
    sums = dots.on_nvidia(capability, "mma", "f16", a, b, np.ones(3, "float32"))
    assert ((sums - 1) * 2**23).tolist() == expected


@pytest.mark.parametrize(
    "chip, expected", [("gfx908", 2.0**-20), ("gfx90a", 0), ("gfx942", 2.0**-20)]
)
def test_only_the_second_cdna_flushes_subnormal_halves(chip, expected):
    a, b = np.zeros((2, 1, 16), "float16")
    a[0, 5], b[0, 5] = 2.0**-20, 1
    assert dots.on_amd(chip, "f16", a, b, np.zeros(1, "float32")) == expected
