"""The record that describes one instruction."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from tensorize.intrin.operands import Operand
from tensorize.support.errors import TensorizeError


class Unit(StrEnum):
    """From strongest to weakest."""

    MATRIX = "matrix"
    DOT = "dot"
    VECTOR = "vector"

    @cached_property
    def strength(self) -> int:
        return -list(Unit).index(self)


class Shape(NamedTuple):
    m: int
    n: int
    k: int


class Emitter(Protocol):
    """Derives an instruction's TensorIR from its record."""

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        """The description and the implementation.

        Without `repeat` they cover one instruction and need no set-up by their caller. With it
        they cover a grid of instructions, for an emitter that keeps state from one to the next.
        """


@runtime_checkable
class GridEmitter(Emitter, Protocol):
    """For operands `InMemory` on a CPU: its code loads and stores a whole grid of tiles."""

    def holds(self, rows: int, columns: int) -> bool:
        """Whether the registers suffice for a grid of so many instructions."""

    def session(self) -> tuple[list[Any], list[Any]]:
        """The statements that a thread runs before its first grid, and after its last."""


_registering = threading.Lock()


@dataclass(frozen=True)
class Instruction:
    """`C[m, n] += A[m, k] * B[k, n]`."""

    name: str
    family: str
    unit: Unit
    shape: Shape
    a: Operand
    b: Operand
    c: Operand
    # The target features that it needs, all of them.
    needs: frozenset[str]
    emit: Emitter
    # A regular expression that the disassembly of a kernel with this instruction matches.
    disassembly: str
    # Where the vendor specifies it.
    source: str
    # For an x86 instruction from outside: C that does for the emulator what its intrinsics do.
    semantics: str = field(default="", kw_only=True)
    # Whether the matcher leaves it alone unless it is named. Its kernels may then still hand a
    # contraction back to an ordinary instruction of the same types.
    on_request: ClassVar[bool] = False

    @property
    def types(self) -> tuple[str, str, str]:
        return self.a.dtype, self.b.dtype, self.c.dtype

    def __post_init__(self) -> None:
        from tensorize.intrin.outside import completed  # its operand kinds need this module

        for name, value in completed(self).items():
            object.__setattr__(self, name, value)
        m, n, k = self.shape
        if min(self.shape) < 1:
            raise TensorizeError(f"{self.name}: the shape {m}x{n}x{k} needs positive extents.")
        self.a.check(self.name, {"m": m, "k": k})
        self.b.check(self.name, {"k": k, "n": n})
        self.c.check(self.name, {"m": m, "n": n})

    def tensor_intrin(self) -> str:
        """Register the instruction with TVM, and return its name for `Schedule.tensorize`."""
        return register_with_tvm(self, None)


def register_with_tvm(instruction: Instruction, repeat: Shape | None) -> str:
    from tvm import s_tir  # listing instructions should not wait for TVM to load

    name = f"tensorize.{instruction.name}"
    if repeat is not None:
        name += f"*{repeat.m}x{repeat.n}x{repeat.k}"
    with _registering:
        if _registered.get(name) != instruction:
            description, implementation = instruction.emit.define(instruction, repeat)
            s_tir.TensorIntrin.register(name, description, implementation, override=True)
            _registered[name] = instruction
    return name


_registered: dict[str, Instruction] = {}
