"""The record that describes one instruction."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from tensorize.intrin.operands import AXES, Operand, steps_in
from tensorize.support.errors import TensorizeError


class Unit(StrEnum):
    """From strongest to weakest."""

    MATRIX = "matrix"
    DOT = "dot"
    VECTOR = "vector"

    @cached_property
    def strength(self) -> int:
        return -list(Unit).index(self)


class Form(StrEnum):
    """What kernels can feed."""

    PLAIN = "plain"
    # With the further operands `SCALES`, one for each block of a row of A and of B.
    SCALED = "scaled"
    # A has two of each four k, and the further operand `PLACES` says which.
    SPARSE = "sparse"


SCALES, PLACES = ("a_scale", "b_scale"), "places"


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
    """`C[m, n] += A[m, k] * B[k, n]`, times any further operands, such as scales."""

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
    # The operands beyond a, b and c, by name. Each gives its `axes`.
    further: Mapping[str, Operand] = field(default_factory=dict, kw_only=True, hash=False)
    # What is added at one point, if not the operands' product, as with sparsity's metadata.
    # `term(read, m, n, k)` gets an element by `read("a")`, or another's by `read("a", k=k + 1)`.
    term: Callable[..., Any] | None = field(default=None, kw_only=True)
    # Whether the matcher leaves it alone unless it is named. Its kernels may then still hand a
    # contraction back to an ordinary instruction of the same types.
    on_request: ClassVar[bool] = False

    @property
    def types(self) -> tuple[str, str, str]:
        return self.a.dtype, self.b.dtype, self.c.dtype

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        """All of them, in the order of its TensorIR's parameters."""
        return {"a": self.a, "b": self.b, "c": self.c, **self.further}

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is the product of a whole A and a whole B."""
        return not (self.term or any(operand.axes for operand in self.operands.values()))

    @cached_property
    def form(self) -> Form | None:
        """None if no kernel can feed it."""
        further = {name: x.dtype for name, x in self.further.items()}
        if tuple(further) == SCALES and all(x.startswith("float8") for x in further.values()):
            return Form.SCALED
        return (
            Form.SPARSE if further == {PLACES: "uint2"} else Form.PLAIN if self.is_plain else None
        )

    def steps_of(self, name: str) -> dict[str, int]:
        """An operand's axes, and how far along each one of its elements reaches."""
        own = self.operands[name].axes
        return dict(steps_in(own)) if own else dict.fromkeys(AXES.get(name, ()), 1)

    def extents_of(self, name: str) -> dict[str, int]:
        return {x: getattr(self.shape, x) // step for x, step in self.steps_of(name).items()}

    def __post_init__(self) -> None:
        shape = "x".join(map(str, self.shape))
        if min(self.shape) < 1:
            raise TensorizeError(f"{self.name}: the shape {shape} needs positive extents.")
        for name in self.further:
            if name in AXES or not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
                raise TensorizeError(
                    f"{self.name}: {name!r} cannot name a further operand. Take a lower-case "
                    "identifier other than a, b and c."
                )
        for name, operand in self.operands.items():
            if (operand.axes or name in self.further) and not self._has_sound_axes(name):
                raise TensorizeError(
                    f"{self.name}: {name} has axes='{operand.axes}'. Give some of m, n and k, once "
                    f"each, with steps that divide the shape {shape}, as in 'm1 k32'."
                )
            operand.check(self.name, self.extents_of(name))

    def _has_sound_axes(self, name: str) -> bool:
        steps, extents = self.steps_of(name), self.shape._asdict()
        return 0 < len(steps) == len(self.operands[name].axes.split()) and all(
            axis in extents and step and extents[axis] % step == 0 for axis, step in steps.items()
        )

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
