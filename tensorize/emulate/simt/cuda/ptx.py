"""Turn an asm statement into C++ that does what its PTX text says."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from tensorize.emulate.simt.cuda.hopper import HOPPER_OPCODES
from tensorize.emulate.simt.cuda.opcodes import OPCODES, Meaning

LABEL = re.compile(r"\s*(\w+):(?!:)")


def translate_asm(body: str) -> str:
    """`body` is what stands between the parentheses of `asm(...)`."""
    template, outputs, inputs, *_ = [*split(body, ":"), "", ""]
    text = "".join(re.findall(r'"((?:[^"\\]|\\.)*)"', template))
    if not text.strip():  # only for the compiler: it touches none of its operands
        return "{}"
    bound = [
        re.fullmatch(r'\s*"([=+]?)&?\w"\s*\((.*)\)\s*', operand, re.S)
        for section in (outputs, inputs)
        for operand in split(section, ",")
        if operand.strip()
    ]
    if None in bound:
        return _unsupported("this form of asm operand")
    block = _Block([(x[1], " ".join(x[2].split())) for x in bound if x])
    return block.translated(re.sub(r"\\[nt]|[{}]", " ", text).replace("%%", ""))


class _Block:
    """One asm statement. Each operand is a mode (`=`, `+` or none) and a C++ expression."""

    def __init__(self, operands: list[tuple[str, str]]) -> None:
        self.operands = {f"simt_{number}": operand for number, operand in enumerate(operands)}
        self.labels: list[str] = []
        self.registers = {"simt__"}
        self.deferred: set[str] = set()

    def translated(self, text: str) -> str:
        statements = [self._labelled(statement) for statement in text.split(";")]
        before = [f"__label__ simt_{label};" for label in self.labels]
        before += [f"ptx::Word {name} = 0;" for name in sorted(self.registers)]
        after = []
        for name, (mode, value) in self.operands.items():
            if name in self.deferred:
                before.append(f"ptx::Word {name} = ptx::Word(&({value}));")
                continue
            if mode:
                before.append(f"auto& {name}_out = {value};")
                value = f"{name}_out"
                after.append(f"{value} = ptx::from_word<std::decay_t<decltype({value})>>({name});")
            first = "~0ull" if mode == "=" else f"ptx::to_word({value})"
            before.append(f"ptx::Word {name} = {first};")
        return "{ " + " ".join([*before, *statements, *after]) + " }"

    def _labelled(self, text: str) -> str:
        if found := LABEL.match(text):
            self.labels.append(found[1])
            return f"simt_{found[1]}:; {self._labelled(text[found.end() :])}"
        parts = re.fullmatch(r"\s*(?:@(!?)(\w+)\s+)?([\w.:]+)(.*)", text, re.S)
        if parts is None:
            return _unsupported(f"`{text.strip()}`") if text.strip() else ""
        negated, predicate, opcode, rest = parts.groups()
        if opcode == ".reg":
            self.registers.update(f"simt_{name}" for name in re.findall(r"\w+", rest)[1:])
            return ""
        code = self._instruction(opcode, [x for x in re.split("[,|]", rest) if x.strip()])
        if code is None:
            return _unsupported(f"the PTX instruction `{' '.join(text.split())}`")
        return f"if ({negated}simt_{predicate}) {code}" if predicate else code

    def _instruction(self, opcode: str, texts: list[str]) -> str | None:
        operands = [operand for operand in map(_operand, texts) if operand]
        if len(operands) < len(texts):
            return None
        if opcode in ("bra", "bra.uni") and len(operands) == 1:
            return f"goto {operands[0]};"
        meaning = _meaning(opcode, len(operands))
        if meaning is None or not set(operands[: meaning.deferred]) <= self.operands.keys():
            return None
        self.deferred.update(operands[: meaning.deferred])
        function = (
            "[](ptx::Word* o, simt_site site) __attribute__((always_inline)) "
            f"{{ constexpr int count = {len(operands)}; {meaning.code}; }}"
        )
        places = [self._place(operands[i]) for i in meaning.lent]
        call = ", ".join([function, "__builtin_return_address(0)", *operands, *places])
        results = "".join(f" {operands[i]} = simt_r.word[{i}];" for i in range(meaning.results))
        return f"{{ ptx::Results simt_r = ptx::execute({call});{results} }}"

    def _place(self, operand: str) -> str:
        value = self.operands[operand][1] if operand in self.operands else "0"
        return f"ptx::place_of<decltype({value})>({value})"


def _meaning(opcode: str, operands: int) -> Meaning | None:
    for pattern, build in (OPCODES | HOPPER_OPCODES).items():
        found = re.fullmatch(pattern, opcode)
        if found and (meaning := build(*found.groups())) and operands in meaning.operands:
            return meaning
    return None


def _operand(text: str) -> str | None:
    terms = []
    for term in text.strip("[] ").split("+"):
        term = term.strip()
        if re.fullmatch(r"-?(\d+|0x[\da-fA-F]+)", term):
            terms.append(f"ptx::Word({term})")
        elif re.fullmatch(r"%\d+|[a-zA-Z_]\w*", term):
            terms.append(f"simt_{term.removeprefix('%')}")
        else:
            return None
    return " + ".join(terms)


def _unsupported(what: str) -> str:
    # A fault only if it is reached: preambles define helpers that no kernel calls.
    return f"ptx::unsupported({json.dumps(what)}, __builtin_return_address(0));"


def outermost(text: str, start: int = 0) -> Iterator[tuple[int, str]]:
    """The punctuation that is outside strings and brackets, and any bracket closed too often."""
    depth = 0
    for token in re.compile(r'"(?:[^"\\]|\\.)*"|[()\[\],:]').finditer(text, start):
        depth += token[0] in "(["
        if depth == 0 and token[0][0] != '"':
            yield token.start(), token[0]
        depth -= token[0] in ")]"


def split(text: str, separator: str) -> list[str]:
    cuts = [at for at, mark in outermost(text) if mark == separator]
    return [text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
