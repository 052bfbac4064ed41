"""Rewrite a kernel's optimised LLVM IR so that any host can run it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from tensorize.support.errors import NotEmulatedError

# LLVM's name after "llvm.x86." -> the instruction, whose semantics x86.c has.
_MNEMONICS = {
    "ldtilecfg": "ldtilecfg",
    "tilerelease": "tilerelease",
    "tilezero": "tilezero",
    "tileloadd64": "tileloadd",
    "tileloaddt164": "tileloadd",
    "tilestored64": "tilestored",
    **{name: name for name in ("tdpbf16ps", "tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud")},
    **{f"tdp{x}ps": f"tdp{x}ps" for x in ("fp16", "bf8", "bhf8", "hbf8", "hf8")},
    "avx2.pmadd.ub.sw": "vpmaddubsw",
    "avx512bf16.cvtneps2bf16.512": "vcvtneps2bf16",
    "avx2.pmadd.wd": "vpmaddwd",
    "avx512.pmaddw.d.512": "vpmaddwd",
    **{
        f"{prefix}.{bits}": mnemonic
        for bits in (128, 256, 512)
        for prefix, mnemonic in [
            ("avx512.vpdpbusd", "vpdpbusd"),
            ("avx512.vpdpwssd", "vpdpwssd"),
            ("avx512bf16.dpbf16ps", "vdpbf16ps"),
        ]
    },
}
# These only move data, and LLVM can say what they do without naming x86.
_PORTABLE = {
    "sse2.pause": "define internal void @{name}() {{\n  ret void\n}}",
    # TVM widens float16 with it.
    "avx512.mask.vcvtph2ps.512": """\
define internal <16 x float> @{name}(<16 x i16> %x, <16 x float> %old, i16 %mask, i32 %mode) {{
  %narrow = bitcast <16 x i16> %x to <16 x half>
  %wide = fpext <16 x half> %narrow to <16 x float>
  %lanes = bitcast i16 %mask to <16 x i1>
  %result = select <16 x i1> %lanes, <16 x float> %wide, <16 x float> %old
  ret <16 x float> %result
}}""",
}
_REGISTERS = {4: "%xmm", 8: "%ymm", 16: "%zmm"}
_DECLARATION = re.compile(r"^declare (.*) @llvm\.x86\.([\w.]+)\((.*)\).*$", re.MULTILINE)
_CALL = re.compile(r"\bcall .*?(?:<(\d+) x \w+>|void) @llvm\.(x86\.[\w.]+|fma\.v\d+f32)\(")
_TYPE = re.compile(r"<\d+ x \w+>|\b(?:ptr|i\d+|void)\b")


def count_calls(ir: str, counter_for: Callable[[str], int | None]) -> str:
    """Make each basic block add up the instructions that it runs.

    `counter_for` gets an instruction as a disassembler spells it, such as "vpdpbusd %zmm".
    """
    lines: list[str] = []
    # For each counter in the current block: the line that adds to it, and how much.
    tallies: dict[int, tuple[int, int]] = {}
    for line in ir.splitlines():
        if line and not line.startswith(" "):
            tallies = {}
        call = _CALL.search(line)
        counter = counter_for(_spelling(*call.groups())) if call else None
        if counter is not None:
            at, count = tallies.get(counter, (len(lines), 0))
            tallies[counter] = at, count + 1
            lines[at : at + 1] = [f"  call void @emulated_count(i32 {counter}, i64 {count + 1})"]
        lines.append(line)
    return "\n".join([*lines, "declare void @emulated_count(i32, i64)", ""])


def _spelling(lanes: str | None, intrinsic: str) -> str:
    name = intrinsic.removeprefix("x86.")
    longest_word = max(reversed(name.split(".")), key=len)
    mnemonic = "vfmadd231ps" if name.startswith("fma.") else _MNEMONICS.get(name, longest_word)
    words = int(lanes or 0) // (2 if mnemonic == "vpmaddubsw" else 1)
    return f"{mnemonic} {_REGISTERS.get(words, '%tmm')}"


def substitute(ir: str, outside: str = "") -> str:
    """Turn every x86 intrinsic into a call of its semantics, ours or those in the C `outside`."""
    externals: dict[str, None] = {}

    def define(declaration: re.Match[str]) -> str:
        result, intrinsic, parameters = declaration.groups()
        name = f"emulated.{intrinsic}"
        if intrinsic in _PORTABLE:
            return _PORTABLE[intrinsic].format(name=name)
        callee = f"llvm.x86.{intrinsic}".replace(".", "_")
        if intrinsic in _MNEMONICS:
            callee = f"emulated_{_MNEMONICS[intrinsic]}"
        elif not re.search(rf"\b{callee}\b", outside):
            raise NotEmulatedError(
                f"The emulator does not know llvm.x86.{intrinsic}. Run this model on a processor "
                f"that has the instruction, or define {callee} in its record's `semantics`."
            )
        result, types = _TYPE.findall(result)[-1], _TYPE.findall(parameters)
        body, external = (_by_value if result == "void" else _by_address)(callee, result, types)
        externals[external] = None
        signature = ", ".join(f"{kind} %x{i}" for i, kind in enumerate(types))
        return "\n  ".join([f"define internal {result} @{name}({signature}) {{", *body]) + "\n}"

    defined = _DECLARATION.sub(define, ir).replace("@llvm.x86.", "@emulated.")
    return "\n".join([defined, *externals, ""])


def _by_value(callee: str, result: str, types: list[str]) -> tuple[list[str], str]:
    passed = ["i8 zeroext" if kind == "i8" else kind for kind in types]
    arguments = ", ".join(f"{kind} %x{i}" for i, kind in enumerate(passed))
    body = [f"call {result} @{callee}({arguments})", "ret void"]
    return body, f"declare {result} @{callee}({', '.join(passed)})"


def _by_address(callee: str, result: str, types: list[str]) -> tuple[list[str], str]:
    lanes = result.removeprefix("<").split()[0]
    places = ["%out", *(f"%at{i}" for i in range(len(types)))]
    body = [
        *(f"{place} = alloca {kind}" for place, kind in zip(places, [result, *types], strict=True)),
        *(f"store {kind} %x{i}, ptr %at{i}" for i, kind in enumerate(types)),
        f"call void @{callee}(i32 {lanes}, {', '.join(f'ptr {place}' for place in places)})",
        f"%result = load {result}, ptr %out",
        f"ret {result} %result",
    ]
    return body, f"declare void @{callee}(i32{', ptr' * len(places)})"


def retarget(ir: str, target: Mapping[str, Any]) -> str:
    """Name another TVM target. x86-64 and AArch64 lay out alike all that a kernel keeps."""
    ir = re.sub(r'"(?:target-cpu|target-features|tune-cpu)"(?:="[^"]*")?', '"emulated"', ir)
    ir = re.sub(r"(?m)^target datalayout = .*$", "", ir)
    ir = re.sub(r"(?m)^target triple = .*$", f'target triple = "{target["mtriple"]}"', ir)
    escaped = json.dumps(dict(target)).replace('"', "\\22")
    return re.sub(r'!"tvm_target", !"[^"]*"', lambda _: f'!"tvm_target", !"{escaped}"', ir)
