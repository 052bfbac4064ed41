"""NVIDIA's chips. TVM's own tags give every one 48 KB of shared memory."""

import re
from typing import NamedTuple

from tensorize.support.errors import TensorizeError, did_you_mean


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
    products: str

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


ARCHITECTURES = [
    Architecture(75, 64, 1024, 40, 512, (11, 0), "t4 rtx2060 rtx2070 rtx2080 rtx2080ti titanrtx"),
    Architecture(80, 163, 2048, 108, 1024, (11, 0), "a100 a30 a800"),
    Architecture(
        86, 99, 1536, 72, 512, (11, 1),
        "a10 a10g a16 a2 a40 rtxa4000 rtxa5000 rtxa6000 rtx3050 rtx3060 rtx3060ti rtx3070 "
        "rtx3070ti rtx3080 rtx3080ti rtx3090 rtx3090ti",
    ),
    Architecture(87, 163, 1536, 16, 1024, (11, 4), "orin"),
    Architecture(
        89, 99, 1536, 128, 512, (11, 8), "l4 l40 l40s rtx4060 rtx4070 rtx4080 rtx4090 rtx6000ada"
    ),
    Architecture(90, 227, 2048, 132, 1024, (11, 8), "h100 h200 h800 gh200"),
    Architecture(100, 227, 2048, 148, 1024, (12, 8), "b100 b200 gb200"),
    Architecture(103, 227, 2048, 148, 1024, (12, 9), "b300 gb300"),
    Architecture(110, 227, 1536, 20, 1024, (13, 0), "thor"),
    Architecture(120, 99, 1536, 170, 512, (12, 8), "rtx5060 rtx5060ti rtx5070 rtx5080 rtx5090"),
    Architecture(121, 99, 1536, 48, 512, (12, 9), "gb10"),
]  # fmt: skip
BY_NAME = {name: x for x in ARCHITECTURES for name in (x.name, *x.products.split())}
# Products from before the oldest architecture.
RETIRED = {"k80": 37, "p100": 60, "p4": 61, "p40": 61, "v100": 70}


def _spelling(chip: str) -> str:
    """`sm_90a` and `sm90` are `sm_90`; `GeForce RTX 4090` is `rtx4090`."""
    text = re.sub(r"nvidia|geforce|tesla|[-_ ]", "", chip.lower())
    found = re.fullmatch(r"(?:sm|compute)(\d+)[af]?", text)
    return f"sm_{found[1]}" if found else text


def is_chip(chip: str) -> bool:
    name = _spelling(chip)
    return name in BY_NAME or name in RETIRED or name.startswith("sm_")


def architecture(chip: str) -> Architecture:
    name = _spelling(chip)
    if name in BY_NAME:
        return BY_NAME[name]
    known = ", ".join(x.name for x in ARCHITECTURES)
    advice = f"Use cuda:CHIP with one of {known}, or a product such as a100."
    capability = int(name[3:]) if name.startswith("sm_") else RETIRED.get(name)
    if capability is not None and capability < ARCHITECTURES[0].capability:
        raise TensorizeError(f"The NVIDIA chip '{chip}' is older than tensorize supports. {advice}")
    if not name:
        raise TensorizeError(f"The cuda target names no chip. {advice}")
    hint = did_you_mean(name, BY_NAME)
    raise TensorizeError(f"Unknown NVIDIA chip '{chip}'.{hint} {advice}")
