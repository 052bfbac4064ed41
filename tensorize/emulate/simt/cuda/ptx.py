"""Turn an asm statement into C++ that does what its PTX text says."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

BITS = {"f16": 16, "bf16": 16, "tf32": 32, "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8, "s4": 4, "u4": 4}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
CACHE_HINT = r"(?:\.L2::\d+B)?"


class Meaning(NamedTuple):
    # C++ over `o`, the operands in order, and `site`.
    code: str
    operands: tuple[int, ...]
    results: int = 0


def _mma(m: str, n: str, k: str, d: str, a: str, b: str, c: str) -> Meaning | None:
    rows, depth = int(m), int(k)
    if {a, b, c} == {"f64"}:
        along_k = depth // 4
    elif a in BITS and BITS[a] == BITS.get(b) and c == ("s32" if a[0] in "su" else "f32"):
        along_k = depth * BITS[a] // 128
    else:
        return None
    if d != c or n != "8" or rows not in (8, 16) or along_k not in (1, 2):
        return None
    halves, types = rows // 8, ", ".join(f"ptx::Type::{name}" for name in (a, b, c))
    count = 4 * halves + (halves + 1) * along_k
    return Meaning(f"ptx::mma(o, site, {{{m}, {n}, {k}, {types}}})", (count,), 2 * halves)


def _ldmatrix(count: str, transposed: str | None) -> Meaning:
    code = f"ptx::ldmatrix(o, site, {count}, {int(bool(transposed))})"
    return Meaning(code, (int(count) + 1,), int(count))


def _load_or_store(verb: str, space: str, vector: str | None, bits: str) -> Meaning:
    count = int(vector or 1)
    code = f"ptx::{verb}(o, site, {int(space == 'shared')}, {count}, {int(bits) // 8})"
    return Meaning(code, (count + 1,), count if verb == "ld" else 0)


def _compare(test: str, kind: str, bits: str) -> Meaning:
    cast = f"{'' if kind == 's' else 'u'}int{bits}_t"
    return Meaning(f"o[0] = {cast}(o[1]) {COMPARISONS[test]} {cast}(o[2])", (3,), 1)


def _computes(value: str, sources: int = 1) -> Callable[[], Meaning]:
    return lambda: Meaning(f"o[0] = {value}", (1 + sources,), 1)


OPCODES: dict[str, Callable[..., Meaning | None]] = {
    r"mma\.sync\.aligned\.m(\d+)n(\d+)k(\d+)\.row\.col\.(\w+)\.(\w+)\.(\w+)\.(\w+)": _mma,
    r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared(?:::cta)?\.b16": _ldmatrix,
    rf"cp\.async\.c[ag]\.shared(?:::cta)?\.global{CACHE_HINT}": lambda: Meaning(
        "ptx::cp_async(o, site, count == 4)", (3, 4)
    ),
    r"cp\.async\.commit_group": lambda: Meaning("simt_copy_commit()", (0,)),
    r"cp\.async\.wait_group": lambda: Meaning("simt_copy_wait(o[0])", (1,)),
    r"cp\.async\.wait_all": lambda: Meaning("simt_copy_commit(), simt_copy_wait(0)", (0,)),
    rf"(ld|st)\.(shared|global)(?:\.nc)?{CACHE_HINT}(?:\.v([24]))?\.[buf](\d+)": _load_or_store,
    r"setp\.(eq|ne|lt|le|gt|ge)\.([bus])(16|32|64)": _compare,
    r"mov\.[busf](?:16|32|64)": _computes("o[1]"),
    r"cvt\.u32\.u64": _computes("uint32_t(o[1])"),
    r"cvt\.rna\.tf32\.f32": _computes("ptx::to_tf32(o[1])"),
    r"cvt\.rn\.f16x2\.f32": _computes("ptx::pair(ptx::to_f16, o[1], o[2])", 2),
    r"cvt\.rn\.bf16x2\.f32": _computes("ptx::pair(ptx::to_bf16, o[1], o[2])", 2),
    r"ex2\.approx\.ftz\.f32": _computes("ptx::exp2_flushed(o[1])"),
    r"cvta\.to\.shared\.u64": _computes("__cvta_generic_to_shared((void*)o[1])"),
}


def translate_asm(body: str) -> str:
    """`body` is what stands between the parentheses of `asm(...)`."""
    template, outputs, inputs, *_ = [*split(body, ":"), "", ""]
    text = "".join(re.findall(r'"((?:[^"\\]|\\.)*)"', template))
    bound = [
        re.fullmatch(r'\s*"([=+]?)&?\w"\s*\((.*)\)\s*', operand, re.S)
        for section in (outputs, inputs)
        for operand in split(section, ",")
        if operand.strip()
    ]
    before, after = [], []
    for number, binding in enumerate(bound):
        if binding is None:
            return _unsupported("this form of asm operand")
        mode, value = binding[1], " ".join(binding[2].split())
        if mode:
            before.append(f"auto& simt_out{number} = {value};")
            value = f"simt_out{number}"
            after.append(
                f"{value} = ptx::from_word<std::decay_t<decltype({value})>>(simt_{number});"
            )
        first = "~0ull" if mode == "=" else f"ptx::to_word({value})"
        before.append(f"ptx::Word simt_{number} = {first};")
    statements = map(_statement, re.sub(r"\\[nt]|[{}]", " ", text).split(";"))
    return "{ " + " ".join([*before, *statements, *after]) + " }"


def _statement(text: str) -> str:
    parts = re.fullmatch(r"\s*(?:@(!?)(\w+)\s+)?([\w.:]+)(.*)", text, re.S)
    if parts is None:
        return _unsupported(f"`{text.strip()}`") if text.strip() else ""
    negated, predicate, opcode, rest = parts.groups()
    if opcode == ".reg":
        return " ".join(f"ptx::Word simt_{name} = 0;" for name in re.findall(r"\w+", rest)[1:])
    operands = [_operand(operand) for operand in rest.split(",") if operand.strip()]
    meaning = _meaning(opcode)
    if meaning is None or len(operands) not in meaning.operands or None in operands:
        return _unsupported(f"the PTX instruction `{' '.join(text.split())}`")
    function = (
        "[](ptx::Word* o, simt_site site) __attribute__((always_inline)) "
        f"{{ constexpr int count = {len(operands)}; {meaning.code}; }}"
    )
    call = ", ".join([function, "__builtin_return_address(0)", *map(str, operands)])
    results = "".join(f" {operands[i]} = simt_r.word[{i}];" for i in range(meaning.results))
    guard = f"if ({negated}simt_{predicate}) " if predicate else ""
    return f"{guard}{{ ptx::Results simt_r = ptx::execute({call});{results} }}"


def _meaning(opcode: str) -> Meaning | None:
    for pattern, build in OPCODES.items():
        if found := re.fullmatch(pattern, opcode):
            return build(*found.groups())
    return None


def _operand(text: str) -> str | None:
    terms = []
    for term in text.strip().removeprefix("[").removesuffix("]").split("+"):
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
