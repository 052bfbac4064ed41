"""The steps that one kernel becomes, and the names that are in scope while they are made."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorize.emulate.simt.cuda.spaces import MASK, SPACES, Frame, Space
from tensorize.emulate.simt.cuda.syntax import Declaration, Module, PtxError, shortened

# Calls are inlined, so a small text could otherwise ask for any number.
MOST_STEPS = 2_000_000
_SPECIAL = re.compile(
    r"%(?:n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.[xyz]"
    r"|%(?:laneid|warpid|smid|cluster_n?ctarank|dynamic_smem_size)"
)


@dataclass(slots=True)
class Step:
    """What the machine's handler of this name does. A negative register is a constant."""

    name: str
    line: int
    results: list[int]
    sources: list[int]
    options: list[int]
    guard: int | None = None
    is_negated: bool = False
    # Whether it only carries bits from register to register.
    is_move: bool = False


class Address(NamedTuple):
    space: Space
    base: int
    offset: int


class Target(NamedTuple):
    """A label."""

    number: int


class Targets(NamedTuple):
    names: list[str]


# A register is a number, and one of 128 bits is two.
Symbol: TypeAlias = int | list[int] | Address | Target | Targets


@dataclass
class Names:
    symbols: dict[str, Symbol] = field(default_factory=dict)
    # Such as `%r<8>`, by what precedes the number.
    ranges: dict[str, Declaration] = field(default_factory=dict)


class Builder:
    def __init__(self, module: Module, capability: int) -> None:
        self.module, self.capability = module, capability
        self.steps: list[Step | Target] = []
        self.constants: dict[int, int] = {}
        self.specials: dict[str, int] = {}
        # Each is written and read within one instruction.
        self.temporaries: set[int] = set()
        self.predicates: set[int] = set()
        self.scopes: list[Names] = []
        # Where `ret` goes in each function that is being inlined.
        self.returns: list[Target] = []
        self.frames = {name: Frame(name) for name in ("param", "local", "data")}
        # The register that holds each one's address.
        self.shared: dict[Declaration, int] = {}
        self._data: dict[Declaration, Address] = {}
        self._numbers = itertools.count()
        self.carry = self.register()

    def register(self) -> int:
        return next(self._numbers)

    def temporary(self) -> int:
        self.temporaries.add(made := next(self._numbers))
        return made

    def label(self) -> Target:
        return Target(next(self._numbers))

    def constant(self, value: int) -> int:
        return self.constants.setdefault(value & MASK, ~len(self.constants))

    def special(self, name: str) -> int:
        if name not in self.specials:
            self.specials[name] = self.register()
        return self.specials[name]

    def add(self, step: Step | Target) -> None:
        if len(self.steps) > MOST_STEPS:
            raise PtxError("the kernel is too long, with its calls inlined", is_unknown=True)
        self.steps.append(step)

    def declare(self, variables: Sequence[Declaration]) -> None:
        for variable in variables:
            if variable.count is not None and variable.space == "reg":
                self.scopes[-1].ranges[variable.name] = variable
            else:
                self.scopes[-1].symbols[variable.name] = self.place(variable)

    def place(self, variable: Declaration) -> Symbol:
        if variable.space == "reg":
            made = self.register()
            if variable.kind == "pred":
                self.predicates.add(made)
            return [made, self.register()] if variable.kind == "b128" else made
        if variable.space == "shared":
            return Address(Space.SHARED, self.shared.setdefault(variable, self.register()), 0)
        # The parameters of a call are in the thread's own memory.
        if variable.space in ("local", "param"):
            return Address(Space.LOCAL, self.constant(0), self.frames["local"].add(variable))
        if variable not in self._data:
            offset = self.frames["data"].add(variable)
            self._data[variable] = Address(SPACES[variable.space], self.special("data"), offset)
        return self._data[variable]

    def find(self, name: str) -> Symbol:
        for scope in reversed(self.scopes):
            if name in scope.symbols:
                return scope.symbols[name]
            stem = name.rstrip("0123456789")
            declared, number = scope.ranges.get(stem), name[len(stem) :]
            if declared and 0 < len(number) < 10 and int(number) < (declared.count or 0):
                return scope.symbols.setdefault(name, self.place(declared))
        if name in self.module.variables:
            return self.scopes[0].symbols.setdefault(name, self.place(self.module.variables[name]))
        if _SPECIAL.fullmatch(name):
            return self.special(name)
        if name in self.module.functions:
            raise PtxError("the emulator does not know the addresses of functions", is_unknown=True)
        raise PtxError(f"`{shortened(name)}` is not declared")
