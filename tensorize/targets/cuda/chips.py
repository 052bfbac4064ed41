"""NVIDIA's chips. TVM's own tags give every one 48 KB of shared memory."""

import re
from typing import NamedTuple

from tensorize.kernels.simt.device import Pace
from tensorize.targets.roofline import Peaks
from tensorize.targets.simt.chips import Catalog


class Architecture(NamedTuple):
    capability: int
    # The most for one block.
    shared_kilobytes: int
    processor_threads: int
    # Of the best-known product. These two only guide the default configuration.
    processors: int
    matrix_rate: int
    # The first CUDA release that compiles for it.
    toolkit: tuple[int, int]
    peaks: Peaks
    products: str

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


ARCHITECTURES = [
    Architecture(
        75, 64, 1024, 40, 512, (11, 0),
        Peaks("a T4", 320, 8.1, 0.25, 0, 0, 65, 130),
        "t4 rtx2060 rtx2070 rtx2080 rtx2080ti titanrtx",
    ),
    Architecture(
        80, 163, 2048, 108, 1024, (11, 0),
        Peaks("an A100", 2040, 19.5, 19.5, 0, 156, 312, 624),
        "a100 a30 a800",
    ),
    Architecture(
        86, 99, 1536, 72, 512, (11, 1),
        Peaks("an A10", 600, 31, 0.5, 0, 62, 125, 250),
        "a10 a10g a16 a2 a40 rtxa4000 rtxa5000 rtxa6000 rtx3050 rtx3060 rtx3060ti rtx3070 "
        "rtx3070ti rtx3080 rtx3080ti rtx3090 rtx3090ti",
    ),
    Architecture(
        87, 163, 1536, 16, 1024, (11, 4),
        Peaks("a Jetson AGX Orin", 205, 5.3, 0.08, 0, 21, 43, 85),
        "orin",
    ),
    Architecture(
        89, 99, 1536, 128, 512, (11, 8),
        Peaks("an RTX 4090", 1010, 83, 1.3, 0, 83, 165, 660),
        "l4 l40 l40s rtx4060 rtx4070 rtx4080 rtx4090 rtx6000ada",
    ),
    Architecture(
        90, 227, 2048, 132, 1024, (11, 8),
        Peaks("an H100", 3350, 67, 67, 0, 495, 990, 1980),
        "h100 h200 h800 gh200",
    ),
    Architecture(
        100, 227, 2048, 148, 1024, (12, 8),
        Peaks("a B200", 8000, 75, 37, 0, 1100, 2250, 4500),
        "b100 b200 gb200",
    ),
    Architecture(
        103, 227, 2048, 148, 1024, (12, 9),
        Peaks("a B300", 8000, 75, 1.2, 0, 1100, 2250, 4500),
        "b300 gb300",
    ),
    Architecture(
        110, 227, 1536, 20, 1024, (13, 0),
        Peaks("a Jetson Thor", 273, 8, 0.12, 0, 130, 260, 520),
        "thor",
    ),
    Architecture(
        120, 99, 1536, 170, 512, (12, 8),
        Peaks("an RTX 5090", 1790, 105, 1.6, 0, 105, 210, 840),
        "rtx5060 rtx5060ti rtx5070 rtx5080 rtx5090",
    ),
    Architecture(
        121, 99, 1536, 48, 512, (12, 9),
        Peaks("a GB10", 273, 31, 0.5, 0, 62, 125, 250),
        "gb10",
    ),
]  # fmt: skip

# What a chip has and the next need not.
OWN_FEATURES = {
    90: ("sm_90a",),
    100: ("tcgen05", "tcgen05-i8"),
    103: ("tcgen05",),
    110: ("tcgen05", "tcgen05-i8"),
    120: ("sm_120a",),
    121: ("sm_120a",),
}
# By capability. The benchmark `library_times` fits them, but says little of the latency.
PACES = {80: Pace(980, 5900, 32, 2.1, 0.78), 90: Pace(870, 4300, 46, 2.2, 0.91)}
PACES[100] = Pace(870, 4300, 87, 2.3, 0.81)


def _spelling(chip: str) -> str:
    """`sm_90a` and `sm90` are `sm_90`; `GeForce RTX 4090` is `rtx4090`."""
    text = re.sub(r"nvidia|geforce|tesla|[-_ ]", "", chip.lower())
    found = re.fullmatch(r"(?:sm|compute)(\d+)[af]?", text)
    return f"sm_{found[1]}" if found else text


CATALOG = Catalog(
    "cuda",
    "NVIDIA",
    ARCHITECTURES,
    example="a100",
    spelling=_spelling,
    retired=r"sm_0*([1-6]?\d|7[0-4])|k80|p100|p40?|v100",
    why_retired="is older than tensorize supports",
    unlisted=r"sm_\d+",
)
