"""How much arithmetic a chip can do while it moves one byte. Only estimates depend on this."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from tensorize.intrin.arm.emitters import Scalable
from tensorize.intrin.instruction import Instruction, Shape, Unit
from tensorize.targets.cpu.target import CpuTarget
from tensorize.targets.target import Target


class Roofline(Protocol):
    @property
    def product(self) -> str: ...

    def macs_per_byte(self, instruction: Instruction | None, summed_in: str) -> float: ...


class _Gpu(NamedTuple):
    """A product's peak rates, rounded: gigabytes, and dense tera-operations, in a second."""

    product: str
    bandwidth: float
    plain: float
    float64: float
    # On the matrix unit, by the operands' type.
    float32: float
    tf32: float
    two_bytes: float
    one_byte: float

    def macs_per_byte(self, instruction: Instruction | None, summed_in: str) -> float:
        if summed_in == "float64":
            rate = self.float64
        elif instruction is None or instruction.unit is not Unit.MATRIX:
            rate = self.plain
        elif instruction.a.dtype == "tf32":
            rate = self.tf32
        else:
            rate = {1: self.one_byte, 2: self.two_bytes}.get(
                instruction.a.staged_bytes, self.float32
            )
        # A type that the product lacks can still come with a user's own instruction.
        return 1000 * (rate or self.plain) / 2 / self.bandwidth


_GPUS = {
    "cuda:sm_75": _Gpu("a T4", 320, 8.1, 0.25, 0, 0, 65, 130),
    "cuda:sm_80": _Gpu("an A100", 2040, 19.5, 19.5, 0, 156, 312, 624),
    "cuda:sm_86": _Gpu("an A10", 600, 31, 0.5, 0, 62, 125, 250),
    "cuda:sm_87": _Gpu("a Jetson AGX Orin", 205, 5.3, 0.08, 0, 21, 43, 85),
    "cuda:sm_89": _Gpu("an RTX 4090", 1010, 83, 1.3, 0, 83, 165, 660),
    "cuda:sm_90": _Gpu("an H100", 3350, 67, 67, 0, 495, 990, 1980),
    "cuda:sm_100": _Gpu("a B200", 8000, 75, 37, 0, 1100, 2250, 4500),
    "cuda:sm_103": _Gpu("a B300", 8000, 75, 1.2, 0, 1100, 2250, 4500),
    "cuda:sm_110": _Gpu("a Jetson Thor", 273, 8, 0.12, 0, 130, 260, 520),
    "cuda:sm_120": _Gpu("an RTX 5090", 1790, 105, 1.6, 0, 105, 210, 840),
    "cuda:sm_121": _Gpu("a GB10", 273, 31, 0.5, 0, 62, 125, 250),
    "rocm:gfx908": _Gpu("an MI100", 1230, 23, 11.5, 46, 0, 185, 185),
    "rocm:gfx90a": _Gpu("an MI210", 1640, 23, 45, 45, 0, 181, 181),
    "rocm:gfx942": _Gpu("an MI300X", 5300, 163, 163, 163, 654, 1310, 2610),
    "rocm:gfx950": _Gpu("an MI355X", 8000, 157, 79, 157, 0, 2500, 5000),
    "rocm:gfx1100": _Gpu("an RX 7900 XTX", 960, 61, 1, 0, 0, 123, 123),
    "rocm:gfx1101": _Gpu("an RX 7800 XT", 624, 37, 0.6, 0, 0, 75, 75),
    "rocm:gfx1102": _Gpu("an RX 7600", 288, 22, 0.3, 0, 0, 43, 43),
    "rocm:gfx1151": _Gpu("a Radeon 8060S", 256, 30, 0.5, 0, 0, 59, 59),
    "rocm:gfx1200": _Gpu("an RX 9060 XT", 320, 26, 0.4, 0, 0, 103, 205),
    "rocm:gfx1201": _Gpu("an RX 9070 XT", 640, 49, 0.8, 0, 0, 195, 390),
    "intel:dg2": _Gpu("an Arc A770", 560, 17, 0.5, 0, 0, 138, 275),
    "intel:pvc": _Gpu("a Max 1550", 3280, 52, 52, 0, 420, 840, 1680),
    "intel:bmg": _Gpu("an Arc B580", 456, 14, 0.9, 0, 58, 117, 233),
}

# What one core does in a cycle: bytes from beyond its own cache, instructions, and the most
# multiply-accumulates of one-byte operands. Wider operands are slower in proportion.
_CORE_BYTES, _CORE_PIPES, _CORE_MATRIX_BYTES = 8, 2, 1024
_TYPICAL_STREAMING_BYTES = 64


@dataclass(frozen=True)
class _Core:
    vector_bytes: int
    product = "a typical core"

    def macs_per_byte(self, instruction: Instruction | None, summed_in: str) -> float:
        if instruction is None:
            return _CORE_PIPES * self.vector_bytes / np.dtype(summed_in).itemsize / _CORE_BYTES
        m, n, k = instruction.shape
        most = _CORE_MATRIX_BYTES / instruction.a.staged_bytes
        return min(_CORE_PIPES * m * n * k, most) / _CORE_BYTES


def as_issued(record: Instruction, target: Target) -> Instruction:
    """A scalable record, with the shape that it has on the chip or else on a typical one."""
    if not isinstance(record.c, Scalable):
        return record
    m, n, k = record.shape
    scale = (getattr(target, "streaming_bytes", None) or _TYPICAL_STREAMING_BYTES) // 16
    return replace(record, shape=Shape(m * scale, n * scale, k))


def roofline_of(target: Target) -> Roofline | None:
    if isinstance(target, CpuTarget):
        return _Core(target.machine.vector_bytes)
    return _GPUS.get(target.chip.name)
