"""One instruction, whose modifiers and operands are taken as it is turned into steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from tensorize.emulate.simt.cuda.builder import Address, Builder, Step, Target
from tensorize.emulate.simt.cuda.spaces import SPACES, Space, literal
from tensorize.emulate.simt.cuda.syntax import NAME, PtxError, integer, shortened, split

INTEGERS = tuple(f"{sign}{bits}" for sign in "usb" for bits in (8, 16, 32, 64))
SCALARS = (*INTEGERS, "f32", "f64", "f16", "bf16", "f16x2", "bf16x2")
SCOPES = ("cta", "cluster", "gpu", "sys")

_PARTS = re.compile(rf"(?:@(!?)\s*({NAME})\s+)?([a-z]\w*)((?:\.[\w:]+)*)(.*)", re.S)
_TERM = r"-?\d\w*\b(?:\s*\*\s*\d\w*\b)?"
_SUM = re.compile(rf"({NAME}(?:\.[xyz])?)?((?:\s*(?:^|[-+])\s*{_TERM})*)")
_CONSTANTS = {"WARP_SZ": 32, "%nwarpid": 64, "%nsmid": 64, "%gridid": 0}
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
# Each is 2**laneid times the first number, plus the second.
_LANE_MASKS = {"eq": (1, 0), "lt": (1, -1), "le": (2, -1), "ge": (-1, 0), "gt": (-2, 0)}


def bits_of(kind: str) -> int:
    if kind == "pred":
        return 1
    width, _, count = kind.lstrip("bustf").partition("x")
    return int(width) * int(count or 1)


def spare(kind: str) -> int:
    """The bits of a register that a value of this type does not use."""
    return 64 - bits_of(kind)


def sign_of(kind: str) -> str:
    """As the names of the machine's steps have it."""
    return "s" if kind[0] == "s" else "u"


class Instruction:
    def __init__(self, builder: Builder, text: str, line: int) -> None:
        parts = _PARTS.fullmatch(text)
        if parts is None:
            raise PtxError(f"`{shortened(text)}` is not an instruction")
        negated, guard, self.name, modifiers, rest = parts.groups()
        self.builder, self.line, self.opcode = builder, line, self.name + modifiers
        self.modifiers, self.operands = modifiers.split(".")[1:], split(rest)
        self.guard: int | None = None
        self.is_negated = bool(negated)
        if guard:
            # Its own first step may change the predicate.
            held = self.register(guard)
            self.guard = self.value("mov", held) if guard in re.findall(NAME, rest) else held

    def finish(self) -> None:
        if self.modifiers:
            raise self.unknown()
        if self.operands:
            raise self.malformed("has too many operands")

    def unknown(self) -> PtxError:
        what = f"the emulator does not know the PTX instruction `{shortened(self.opcode)}`"
        return PtxError(what, is_unknown=True)

    def malformed(self, how: str) -> PtxError:
        return PtxError(f"`{shortened(self.opcode)}` {how}")

    def require(self, condition: object) -> None:
        if not condition:
            raise self.unknown()

    # Modifiers

    def take(self, *choices: str) -> str | None:
        """The first modifier that is one of these."""
        for at, modifier in enumerate(self.modifiers):
            if modifier in choices:
                return self.modifiers.pop(at)
        return None

    def need(self, *choices: str) -> str:
        if (found := self.take(*choices)) is None:
            raise self.unknown()
        return found

    def needs(self, *every: str) -> None:
        for modifier in every:
            self.need(modifier)

    def has(self, *choices: str) -> bool:
        return self.take(*choices) is not None

    def drop(self, *choices: str) -> None:
        self.modifiers = [x for x in self.modifiers if x not in choices]

    def matching(self, pattern: str) -> re.Match[str] | None:
        for modifier in self.modifiers:
            if found := re.fullmatch(pattern, modifier):
                self.modifiers.remove(modifier)
                return found
        return None

    def space(self) -> Space:
        return SPACES.get(self.take(*SPACES) or "", Space.GENERIC)

    def ignore(self) -> None:
        """For a hint, which changes no result."""
        self.modifiers, self.operands = [], []

    # Operands

    def next(self) -> str:
        if not self.operands:
            raise self.malformed("lacks an operand")
        return self.operands.pop(0)

    def register(self, text: str) -> int:
        found = self.builder.temporary() if text == "_" else self.builder.find(text)
        if not isinstance(found, int):
            raise self.malformed(f"needs a register in place of `{shortened(text)}`")
        return found

    def _writable(self, text: str) -> int:
        if (found := self.register(text)) in self.builder.specials.values():
            raise self.malformed(f"cannot write {text}")
        return found

    def result(self) -> int:
        (made,) = self.results(1)
        return made

    def result_pair(self) -> tuple[int, int]:
        """Such as `d|p`, of which the second may be left out."""
        first, _, second = self.next().partition("|")
        return self._writable(first.strip()), self._writable(second.strip() or "_")

    def _listed(self, read: Callable[[str], int], counts: Collection[int]) -> list[int]:
        text, found = self.next(), []
        for part in split(text[1:-1]) if text[:1] + text[-1:] == "{}" else [text]:
            wide = self.builder.find(part) if "b128" in self.opcode and part != "_" else None
            found += wide if isinstance(wide, list) else [read(part)]
        if len(found) not in counts:
            raise self.malformed(
                f"takes {' or '.join(map(str, counts))} registers, not {len(found)}"
            )
        return found

    def results(self, *counts: int) -> list[int]:
        return self._listed(self._writable, counts)

    def sources(self, *counts: int, kind: str = "b32") -> list[int]:
        return self._listed(lambda text: self.read(text, kind), counts)

    def source(self, kind: str = "b32") -> int:
        text = self.next()
        return self.read(text[1:-1].strip() if text[:1] + text[-1:] == "{}" else text, kind)

    def source_or(self, default: int) -> int:
        return self.source() if self.operands else self.constant(default)

    def number(self, allowed: Collection[int]) -> int:
        text = self.next()
        _, base, value = self._sum(text, Space.GENERIC)
        if base != self.constant(0) or value not in allowed:
            raise self.malformed(f"cannot take `{shortened(text)}`")
        return value

    def peek(self) -> str:
        return self.operands[0] if self.operands else ""

    def read(self, text: str, kind: str = "b32") -> int:
        scope = self.builder.scopes[-1].symbols
        if type(known := scope.get(text)) is int:
            return known
        if text[:1] == "!":
            return self.value("bits_xor", self.register(text[1:].strip()), self.constant(1))
        if (bits := _CONSTANTS.get(text, literal(text, kind))) is not None:
            return self.constant(bits)
        if text in _CLOCKS:
            return self.value("clock")
        if form := text.startswith("%lanemask_") and _LANE_MASKS.get(text[10:]):
            own = self.value("shl", self.constant(1), self.builder.special("%laneid"))
            return self.value("mad", own, *map(self.constant, form))
        _, base, offset = self._sum(text, Space.GENERIC)
        return self.value("add", base, self.constant(offset)) if offset else base

    def _offset(self, text: str) -> int:
        total = 0
        for sign, first, second in re.findall(r"([-+]?)\s*(-?\d\w*)\s*(?:\*\s*(\w+))?", text):
            factors = integer(first), integer(second or "1")
            if factors[0] is None or factors[1] is None:
                raise self.malformed(f"cannot take `{shortened(text)}`")
            total += factors[0] * factors[1] * (-1 if sign == "-" else 1)
        return total

    def _sum(self, text: str, space: Space) -> Address:
        if not text or not (found := _SUM.fullmatch(text)):
            how = f"cannot take `{shortened(text)}`; a comma or a semicolon may be missing"
            raise self.malformed(how)
        offset = self._offset(found[2])
        base = self.builder.find(found[1]) if found[1] else self.constant(0)
        if not isinstance(base, Address):
            return Address(space, self.register(found[1]) if found[1] else self.constant(0), offset)
        is_same = space in (Space.GENERIC, Space.PARAMETER, base.space)
        if not is_same and (space, base.space) != (Space.CLUSTER, Space.SHARED):
            raise self.malformed(f"is given {found[1]}, which is in another state space")
        return base._replace(offset=base.offset + offset)

    def bracketed(self) -> list[str]:
        text = self.next()
        if text[:1] + text[-1:] != "[]" or not text[1:-1].strip():
            raise self.malformed(f"needs an address in brackets, not `{shortened(text)}`")
        return split(text[1:-1])

    def address(self, space: Space) -> Address:
        """What follows it in the brackets becomes the next operand."""
        first, *rest = self.bracketed()
        self.operands[:0] = rest
        is_inlined = space == Space.PARAMETER and self.builder.returns
        found = self._sum(first, space)
        return found._replace(space=Space.LOCAL) if is_inlined else found

    def whole_address(self) -> int:
        _, base, offset = self.address(Space.GENERIC)
        return self.value("add", base, self.constant(offset)) if offset else base

    def target(self, name: str) -> Target:
        if not isinstance(found := self.builder.find(name), Target):
            raise self.malformed(f"needs a label in place of `{shortened(name)}`")
        return found

    # Steps

    def constant(self, value: int) -> int:
        return self.builder.constant(value)

    def emit(
        self,
        name: str,
        results: Sequence[int] = (),
        sources: Sequence[int] = (),
        options: Sequence[int] = (),
    ) -> None:
        facts = self.guard, self.is_negated, self.name == "mov"
        self.builder.add(Step(name, self.line, [*results], [*sources], [*options], *facts))

    def value(self, name: str, *sources: int, options: Sequence[int] = (0, 0)) -> int:
        self.emit(name, [made := self.builder.temporary()], sources, options)
        return made

    def put(self, result: int, value: int) -> None:
        """`value` must not be used again."""
        last = self.builder.steps[-1] if self.builder.steps else None
        is_fresh = value in self.builder.temporaries and value != self.guard
        if is_fresh and isinstance(last, Step) and last.results == [value]:
            last.results = [result]
        else:
            self.emit("mov", [result], [value], (0, 0))

    def extended(self, value: int, kind: str) -> int:
        if bits_of(kind) == 64:
            return value
        return self.value(f"extend_{sign_of(kind)}", value, options=(spare(kind), 0))

    def unpacked(self, value: int, bits: int, count: int) -> list[int]:
        shifts = (self.constant(at * bits) for at in range(1, count))
        return [value, *(self.value("shr_u", value, shift) for shift in shifts)]

    def packed(self, parts: Sequence[int], bits: int) -> int:
        whole = parts[-1]
        for part in parts[-2::-1]:
            whole = self.value("pack", part, whole, options=(64 - bits, 0))
        return whole


Opcodes: TypeAlias = dict[str, Callable[[Instruction], None]]
