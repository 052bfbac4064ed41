"""Operands that the lanes of a warp hold between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.operands import Operand, Step, steps_in, steps_to
from tensorize.support.errors import TensorizeError


@dataclass(frozen=True)
class InWarp(Operand, ABC):
    """Each lane holds a fragment of the tile, as an array of `carrier`."""

    @property
    def staged_dtype(self) -> str:
        return "float32" if self.dtype == "tf32" else self.dtype

    @property
    def bits(self) -> int:
        describe = ml_dtypes.finfo if "float" in self.staged_dtype else ml_dtypes.iinfo
        return int(describe(np.dtype(self.staged_dtype)).bits)

    @property
    def carrier(self) -> str:
        """The type of the arrays that hold it. 4-bit elements lie two to a byte, low bits first."""
        is_native = np.dtype(self.staged_dtype).isbuiltin == 1
        return self.staged_dtype if is_native else f"uint{8 * self.staged_bytes}"

    @property
    def per_carrier(self) -> int:
        return 8 * self.staged_bytes // self.bits

    @property
    @abstractmethod
    def lanes(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """The elements that a fragment has room for."""

    @property
    def carriers(self) -> int:
        return self.registers // self.per_carrier

    @property
    def words(self) -> int:
        """A fragment's size, in 32 bits."""
        return self.registers * self.bits // 32

    @abstractmethod
    def register_of(self, position: Mapping[str, Any]) -> Any:
        """Where in its lane's fragment an element lies."""


@dataclass(frozen=True)
class InLanes(InWarp):
    """A known map from a lane and a register to an element.

    Each word is the step that one bit contributes, lowest bit first. With `lane="k2 k4 m1"` and
    `register="k1"`, register 1 of lane 5 (bits 0 and 2) holds k = 1 + 2 and m = 1. The word `0`
    marks a bit that changes nothing: the element is held twice. Extents are powers of two.
    """

    lane: str
    register: str

    @staticmethod
    def of_steps(lane: Iterable[Step], register: Iterable[Step]) -> InLanes:
        """A layout of sums."""
        lanes, registers = (" ".join(f"{x}{n}" for x, n in steps) for steps in (lane, register))
        return InLanes("float32", lanes, registers)

    @property
    def lane_steps(self) -> list[Step]:
        return steps_in(self.lane)

    @property
    def register_steps(self) -> list[Step]:
        return steps_in(self.register)

    @property
    def lanes(self) -> int:
        return 1 << len(self.lane.split())

    @property
    def registers(self) -> int:
        return 1 << len(self.register.split())

    def check(self, instruction: str, extents: Mapping[str, int]) -> None:
        words = f"{self.lane} {self.register}".split()
        needed = [word for axis, extent in extents.items() for word in steps_to(axis, extent)]
        if any(n & (n - 1) for n in extents.values()):
            raise TensorizeError(
                f"{instruction}: a lane layout needs extents that are powers of 2."
            )
        if sorted(word for word in words if word != "0") != sorted(needed):
            raise TensorizeError(
                f"{instruction}: the layout lane='{self.lane}', register='{self.register}' does "
                f"not reach every element once. Use each of the steps {' '.join(needed)} once, "
                "and 0 for a duplicate."
            )
        if self.per_carrier > 1 and self.register_steps[:1] != [("k", 1)]:
            raise TensorizeError(f"{instruction}: 4-bit elements pair along k. Start with k1.")

    def position(self, axis: str, lane: Any, register: Any) -> Any:
        """One coordinate of the element that a register holds. Takes numbers or expressions."""
        return _moved(self.lane_steps, axis, lane) + _moved(self.register_steps, axis, register)

    def register_of(self, position: Mapping[str, Any]) -> Any:
        steps = enumerate(self.register_steps)
        return sum(position[axis] // step % 2 * (1 << bit) for bit, (axis, step) in steps if step)

    def run_along(self, axis: str) -> int:
        """How many neighbours along an axis lie in consecutive registers."""
        run = 1
        for step in self.register_steps:
            if step != (axis, run):
                break
            run *= 2
        return run


def _moved(steps: list[Step], axis: str, number: Any) -> Any:
    total, bit = 0, 0
    while bit < len(steps):
        name, step = steps[bit]
        width = 1
        while steps[bit + width : bit + width + 1] == [(name, step << width)]:
            width += 1
        if name == axis:
            total = total + number // (1 << bit) % (1 << width) * step
        bit += width
    return total


@dataclass(frozen=True)
class InFragment(InWarp):
    """A layout that the vendor keeps to itself. Only its own calls load and store it."""

    # Room for the vendor's fragment. Its compiler drops what the fragment does not fill.
    BYTES = 64

    warp: int = 32

    @property
    def lanes(self) -> int:
        return self.warp

    @property
    def registers(self) -> int:
        return 8 * self.BYTES // self.bits

    def register_of(self, position: Mapping[str, Any]) -> Any:
        return sum(position.values()) % self.registers  # no layout is promised, so any will do


@dataclass(frozen=True)
class InShared(InWarp):
    """The instruction reads it from shared memory by itself, so no lane holds any of it."""

    group: int

    @property
    def lanes(self) -> int:
        return self.group

    @property
    def registers(self) -> int:
        return 0

    def register_of(self, position: Mapping[str, Any]) -> Any:
        raise TypeError("an operand in shared memory has no registers")


def operand_of(instruction: Instruction, name: str) -> InWarp:
    operand = instruction.operands[name]
    if not isinstance(operand, InWarp) or operand.lanes != getattr(instruction.c, "lanes", None):
        raise TensorizeError(
            f"{instruction.name}: a warp's instruction needs operands of the kinds InLanes or "
            "InFragment, all over the same number of lanes."
        )
    return operand
