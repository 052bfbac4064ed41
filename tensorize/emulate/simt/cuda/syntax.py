"""Split PTX text into variables, functions and statements, each with its line."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

NAME = r"[a-zA-Z_$%][\w$]*"
SPACES = ("reg", "param", "local", "shared", "global", "const")
# Deeper scopes than this are no compiler's work.
MOST_DEPTH = 64

_IGNORED = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)|\.(?:loc|file)[ \t][^\n]*', re.S)
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_HEADER = re.compile(r"\.(version|target|address_size)[ \t]+([^\n]*)")
_SECTION = re.compile(r"\.section\s[^{]*\{[^}]*\}|\.(?:pragma|alias)\s[^;]*;")
_FUNCTION = re.compile(
    rf"{_LINKAGE}\.(entry|func)\s*(?:\.attribute\s*\([^)]*\)+\s*)?(?:\(([^)]*)\)\s*)?({NAME})\s*"
    r"(?:\(([^)]*)\))?((?:\.pragma[^;]*;|[^;{])*)([;{])"
)
_VARIABLE = re.compile(rf"{_LINKAGE}\.(?:shared|global|const|local)\b[^;]*;")
_ITEM = re.compile(rf"\s*(?:([{{}}])|({NAME})\s*:(?!:)|([^;]*);)")
_SPACE = re.compile(r"\s*")
_DECLARATION = re.compile(
    rf"({_LINKAGE})\.({'|'.join(SPACES)})\b((?:\s*\.(?:align\s+\w+|attribute\([^)]*\)|[\w:]+))+)(.*)",
    re.S,
)
_DECLARED = re.compile(
    rf"\s*({NAME})\s*(?:<(\d{{1,9}})>)?((?:\s*\[\s*\w*\s*\])*)\s*(?:=(.*))?", re.S
)
_TYPE = re.compile(r"\.(?:[busf](8|16|32|64|128)|(bf16)|(b?f16x2)|(pred))\b")
_INTEGER = re.compile(r"([-+]?)\s*(0[xX][\da-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d{0,19})U?")


class PtxError(Exception):
    """`is_unknown` if it may be good PTX, which the emulator lacks."""

    def __init__(self, what: str, line: int = 0, is_unknown: bool = False) -> None:
        super().__init__(what)
        self.what, self.line, self.is_unknown = what, line, is_unknown


@dataclass(frozen=True, eq=False)
class Declaration:
    line: int
    space: str
    name: str
    kind: str
    element_bytes: int
    alignment: int
    # None for an array whose size the launch gives.
    nbytes: int | None
    # For `%r<8>`, which declares eight.
    count: int | None
    initial: str | None


class Statement(NamedTuple):
    line: int
    text: str


class Label(NamedTuple):
    line: int
    name: str


@dataclass
class Scope:
    items: list[Statement | Label | Scope] = field(default_factory=list)


class Function(NamedTuple):
    line: int
    is_kernel: bool
    results: list[Declaration]
    parameters: list[Declaration]
    # Such as `maxntid`, with their numbers.
    directives: dict[str, list[int]]
    body: Scope | None


class Module(NamedTuple):
    # Such as `sm_90a`.
    target: str
    variables: dict[str, Declaration]
    functions: dict[str, Function]


def shortened(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 100 else words[:100] + "..."


def integer(text: str) -> int | None:
    if not (found := _INTEGER.fullmatch(text.strip())):
        return None
    sign, digits = found.groups()
    return int(sign + digits, 8 if digits.isdigit() and digits[0] == "0" else 0)


def split(text: str) -> list[str]:
    """At the commas that no bracket holds."""
    parts: list[str] = []
    depth = 0
    for piece in text.split(",") if text.strip() else ():
        if depth > 0:
            parts[-1] += "," + piece
        else:
            parts.append(piece)
        depth += sum(map(piece.count, "{[(")) - sum(map(piece.count, "}])"))
    return [x.strip() for x in parts]


def declarations(text: str, line: int) -> list[Declaration]:
    malformed = PtxError(f"`{shortened(text)}` is not a declaration", line)
    found = _DECLARATION.fullmatch(text.strip())
    kind = found and _TYPE.search(found[3])
    if not found or not kind or not found[4].strip():
        raise malformed
    size = int(kind[1] or (16 if kind[2] else 32 if kind[3] else 8)) // 8
    vector = re.search(r"\.v([248])\b", found[3])
    if vector and found[2] == "reg":
        raise PtxError("the emulator does not know vector registers", line, is_unknown=True)
    whole = size * int(vector[1] if vector else 1)
    # What follows `.ptr` describes the memory that is pointed at.
    asked = re.search(r"\.align\s+(\w+)", found[3].partition(".ptr")[0])
    alignment, made = integer(asked[1]) if asked else whole, []
    if not alignment or alignment & alignment - 1 or not 0 < alignment <= 1 << 16:
        raise malformed
    for one in map(_DECLARED.fullmatch, split(found[4])):
        if one is None:
            raise malformed
        sides = [x.strip() for x in re.findall(r"\[([^\]]*)\]", one[3])]
        extents = [integer(x) if x else len(re.findall(r"[^\s,{}]+", one[4] or "")) for x in sides]
        if None in extents:
            raise malformed
        nbytes = whole * math.prod(x or 0 for x in extents)
        known = nbytes if nbytes or "extern" not in found[1] else None
        count = int(one[2]) if one[2] else None
        facts = found[2], one[1], kind[0][1:], size, alignment, known, count, one[4]
        made.append(Declaration(line, *facts))
    return made


class _Reader:
    def __init__(self, text: str) -> None:
        def blank(found: re.Match[str]) -> str:
            return '""' if found[0][0] == '"' else " " + "\n" * found[0].count("\n")

        self.text, self.at, self.line = _IGNORED.sub(blank, text), 0, 1

    def move_to(self, at: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, at), at

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.move_to(found.end())
        return found

    def scope(self, name: str, depth: int = 0) -> Scope:
        made = Scope()
        while depth < MOST_DEPTH and (found := _ITEM.match(self.text, self.at)):
            self.move_to(found.start(found.lastindex or 0))
            line = self.line
            self.move_to(found.end())
            if found[1] == "}":
                return made
            if found[1]:
                made.items.append(self.scope(name, depth + 1))
            elif found[2] or found[3]:
                made.items.append(Label(line, found[2]) if found[2] else Statement(line, found[3]))
        if depth == MOST_DEPTH:
            raise PtxError("its braces are nested too deeply", self.line)
        self.move_to(len(self.text.rstrip()))
        raise PtxError(
            f"the text ends inside {shortened(name)}, so it may have been cut", self.line
        )

    def function(self, header: re.Match[str], line: int) -> Function:
        kind, returned, name, listed, rest, end = header.groups()
        results, parameters = (
            [x for one in split(text or "") for x in declarations(one, line)]
            for text in (returned, listed)
        )
        rest = re.sub(r"\.pragma[^;]*;", "", rest)
        if not re.fullmatch(r"\s*(?:\.\w+\b[\d\s,]*)*", rest):
            raise PtxError(f"`{shortened(rest)}` cannot follow a function's parameters", line)
        directives = {
            word: [int(x) for x in re.findall(r"\d{1,9}", numbers)]
            for word, numbers in re.findall(r"\.(\w+)([\d\s,]*)", rest)
        }
        body = self.scope(name) if end == "{" else None
        return Function(line, kind == "entry", results, parameters, directives, body)


def parse(text: str) -> Module:
    reader = _Reader(text)
    headers: dict[str, str] = {}
    variables: dict[str, Declaration] = {}
    functions: dict[str, Function] = {}
    while reader.take(_SPACE) and reader.at < len(reader.text):
        line = reader.line
        if found := reader.take(_HEADER):
            headers[found[1]] = found[2].strip()
        elif found := reader.take(_FUNCTION):
            function = reader.function(found, line)
            if function.body or found[3] not in functions:
                functions[found[3]] = function
        elif found := reader.take(_VARIABLE):
            variables |= {x.name: x for x in declarations(found[0][:-1], line)}
        elif not reader.take(_SECTION):
            start = reader.text[reader.at :].partition("\n")[0]
            raise PtxError(f"`{shortened(start)}` starts no whole variable or function", line)
    target = re.match(r"sm_\d{2,3}[af]?\b", headers.get("target", ""))
    if "version" not in headers or not target:
        raise PtxError("it must start with `.version`, and a `.target` such as `sm_80`", 1)
    if headers.get("address_size") != "64":
        raise PtxError("it must say `.address_size 64`", 1)
    return Module(target[0], variables, functions)
