"""Make IR for the host of IR for an AMD chip: intrinsics become calls, and accesses are checked."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from tensorize.emulate.simt.device import ENTRY_PREFIX, Signature
from tensorize.emulate.simt.rocm.forms import (
    Form,
    further_form,
    matrix_form,
    shared_bytes,
    wave_size,
)

RUNTIME = """
declare i32 @amd_workitem(i32)
declare i32 @amd_workgroup(i32)
declare i32 @amd_mbcnt(i32, i32, i32)
declare i32 @amd_bpermute(i32, i32, i32, i64)
declare i32 @amd_permlanex16(i32, i32, i32, i64)
declare i32 @amd_readlane(i32, i32, i64)
declare i32 @amd_dpp(i32, i32, i32, i32, i32, i32, i64)
declare i32 @amd_swizzle(i32, i32, i64)
declare ptr @amd_buffer(ptr, i64, i32, i32, i64, i64, i32, i64)
declare float @amd_exp2(float)
declare void @amd_barrier(i32, i64)
declare void @amd_access(ptr, i64, i64, i32, i64)
declare void @amd_private_access(ptr, i64, i64, ptr, i64, i64)
declare void @amd_poison(ptr, i64)
declare void @amd_divisor(i32, i64)
declare void @amd_trap(i64)
declare void @amd_unsupported(ptr, i64)
declare void @amd_matrix(ptr, ptr, ptr, ptr, i32, i32, i64)
declare ptr @simt_shared(i32, i64, i64)
declare ptr @simt_dynamic_shared(i64)
"""
TYPE, NAME = r"(?:<\d+ x \w+>|\w+)", r"%[\w.]+"
KERNEL = re.compile(r"define .*amdgpu_kernel void @(\w+)\((.*)\) (.*){")
SHARED = re.compile(rf"^(@[\w.]+) = .*global \[(\d+) x ({TYPE})\].*?(?:align (\d+))?$", re.M)
ALLOCA = re.compile(rf"  ({NAME}) = alloca ({TYPE})(?:, i\d+ (\d+))?")
OFFSET = re.compile(rf"  ({NAME}) = getelementptr .*?, ptr ({NAME})")
ACCESS = re.compile(
    rf"  (?:{NAME} = )?(load|store) (?:volatile )?({TYPE}).*, ptr ({NAME}), align (\d+)"
)
UPDATE = re.compile(rf"  {NAME} = (?:atomicrmw \w+|cmpxchg) ptr ({NAME}), ({TYPE}) ")
FLOAT = re.compile(r"(?<= )(?:f0x([\dA-F]+)|[-+](?:inf|qnan)|-?\d\.\d+e[-+]\d+)\b")
DIVISION = re.compile(rf"  {NAME} = [su](?:div|rem) (?:exact )?(i\d+) \S+, ({NAME}|0)$")
INTRINSIC = re.compile(rf"  (?:({NAME}) = )?call .*?({TYPE}) @llvm\.([\w.]+)\((.*)\)")
# The chip computes these only roughly, so the host's results would flatter it.
ROUGH = ("pow.", "sin.", "cos.")
# These only guide the compiler, or the order of waves.
HINTS = ("sched.barrier", "sched.group.barrier", "iglp.opt", "s.setprio", "s.waitcnt")


def translate(source: str, chip: str) -> tuple[str, dict[str, Signature]]:
    """The host's IR, and the kernels that it defines."""
    source = re.sub(r',? addrspace\(\d+\)|, !.*| syncscope\("[\w-]*"\)', "", source)
    # Numbered values must count up, which new ones between them would break.
    source = re.sub(r"(%|^)(\d+)\b", r"\1v.\2", source.replace("bfloat>", "i16>"), flags=re.M)
    source = re.sub(r"^(  (?:%\S+ = )?)tail call ", r"\1call ", source, flags=re.M)
    source = re.sub(r"^  .*?\b(half|float|double)\b.*", _with_plain_floats, source, flags=re.M)
    # The chip fuses each of these.
    source = source.replace("@llvm.fmuladd.", "@llvm.fma.")
    arrays = {
        name: (int(count) * _size(element), int(alignment or _size(element)))
        for name, count, element, alignment in SHARED.findall(source)
    }
    lines, kernels = source.split("\n"), {}
    # LLVM declares its own intrinsics where they are used.
    pieces = [RUNTIME, *(x for x in lines if x.startswith("declare") and "@llvm." not in x)]
    # Functions of numbers need no change.
    pieces += re.findall(r"^define internal .*?^}", source, re.M | re.S)
    for start, line in enumerate(lines):
        if header := KERNEL.match(line):
            body = lines[start + 1 : lines.index("}", start)]
            parameters = {x.split()[-1]: x.split()[0] for x in _arguments(header[2])}
            kernel = _Kernel(header[1], parameters, arrays, chip)
            pieces.append(kernel.translated(body, start + 2))
            threads = re.search(r'work-group-size"="\d+,(\d+)"', header[3])
            kernels[header[1]] = Signature(
                len(kernel.parameters),
                int(threads[1]) if threads else 1024,
                shared_bytes(chip) - kernel.static_bytes,
                layout=[(8 * at, _size(kind)) for at, kind in enumerate(parameters.values())],
            )
    return "\n".join(pieces), kernels


def _with_plain_floats(line: re.Match[str]) -> str:
    """Triton's LLVM is newer than TVM's, which takes only a double's bits or an exact decimal."""
    dtype = np.dtype({"half": "float16", "float": "float32", "double": "float64"}[line[1]])

    def bits(found: re.Match[str]) -> str:
        if found[1]:
            value = np.frombuffer(bytes.fromhex(found[1]), f">f{len(found[1]) // 2}")[0]
        else:
            value = dtype.type(found[0].replace("qnan", "nan"))
        return f"0x{np.float64(value).view(np.uint64):016X}"

    return FLOAT.sub(bits, line[0])


def _size(kind: str) -> int:
    count, _, element = kind.strip("<>").rpartition(" x ")
    bits = {"half": 16, "float": 32, "double": 64, "ptr": 64}.get(element) or int(element[1:])
    return math.ceil(int(count or 1) * bits / 8)


def _arguments(text: str) -> list[str]:
    """Those of a call, each with its type. A constant vector has commas of its own."""
    return [x.strip() for x in re.findall(r"(?:<[^>]*>|\([^)]*\)|[^,])+", text)]


class _Kernel:
    def __init__(
        self, symbol: str, parameters: dict[str, str], arrays: dict[str, tuple[int, int]], chip: str
    ) -> None:
        """`parameters` has each one's type."""
        self.symbol, self.parameters, self.arrays, self.chip = symbol, parameters, arrays, chip
        self.static_bytes = 0
        # What must come before the function, and before its first instruction.
        self._constants: dict[str, str] = {}
        self._entry: list[str] = []
        # For each pointer into a local array, the array and its bytes.
        self._private: dict[str, tuple[str, int]] = {}
        self._hoisted: dict[str, str] = {}
        # For each buffer resource, its address and its bytes.
        self._resources: dict[str, tuple[str, str]] = {}

    def translated(self, body: list[str], first_line: int) -> str:
        for number, (name, kind) in enumerate(self.parameters.items()):
            place = self._hoist(f"getelementptr ptr, ptr %simt.arguments, i32 {number}")
            self._entry.append(f"{name} = load {kind}, ptr {place}")
        code: list[str] = []
        for at, line in enumerate(body):
            around = "".join(body[max(at - 1, 0) : at + 2])
            code += self._instruction(self._with_shared_arrays(line), first_line + at, around)
        # An entry with no label is known by the number that follows the parameters'.
        label = (
            f"v.{len(self.parameters)}:" if code[0].startswith((" ", "%", "call")) else code.pop(0)
        )
        header = f"define void @{ENTRY_PREFIX}{self.symbol}(ptr %simt.arguments) nounwind {{"
        constants = (f"{name} = private constant {x}" for x, name in self._constants.items())
        return "\n".join([*constants, header, label, *self._entry, *code, "}"])

    def _hoist(self, instruction: str) -> str:
        if instruction not in self._hoisted:
            self._hoisted[instruction] = name = f"%simt.hoisted{len(self._hoisted)}"
            self._entry.append(f"{name} = {instruction}")
        return self._hoisted[instruction]

    def _with_shared_arrays(self, line: str) -> str:
        """Each block has its own, so their addresses are no longer constants."""

        def array(found: re.Match[str]) -> str:
            if found[0] not in self.arrays:
                return found[0]
            nbytes, alignment = self.arrays[found[0]]
            number = list(self.arrays).index(found[0])
            call = f"call ptr @simt_shared(i32 {number}, i64 {nbytes}, i64 {alignment})"
            self.static_bytes += 0 if call in self._hoisted else nbytes
            return self._hoist(
                call if nbytes else f"call ptr @simt_dynamic_shared(i64 {alignment})"
            )

        line = re.sub(r"@[\w.]+", array, line)
        offset = r"getelementptr [a-z ]*\(([^()]*)\)"
        return re.sub(offset, lambda found: self._hoist(f"getelementptr {found[1]}"), line)

    def _constant(self, value: str) -> str:
        return self._constants.setdefault(value, f"@{self.symbol}.{len(self._constants)}")

    def _text(self, text: str) -> str:
        return self._constant(f'[{len(text) + 1} x i8] c"{text}\\00"')

    def _instruction(self, line: str, number: int, around: str) -> Iterator[str]:
        if line.startswith("  fence "):
            return
        if found := INTRINSIC.match(line):
            if found[3].startswith(("amdgcn.", "trap", *ROUGH)):
                result, kind, name, arguments = found.groups()
                yield from self._intrinsic(result, kind, name, arguments, number, around)
                return
        elif found := ACCESS.match(line):
            verb, kind, pointer, alignment = found.groups()
            access = f"ptr {pointer}, i64 {_size(kind)}, i64 {alignment}"
            if pointer in self._private:
                array = "ptr {}, i64 {}".format(*self._private[pointer])
                yield f"call void @amd_private_access({access}, {array}, i64 {number})"
            else:
                yield f"call void @amd_access({access}, i32 {int(verb == 'store')}, i64 {number})"
        elif found := UPDATE.match(line):
            access = f"ptr {found[1]}, i64 {_size(found[2])}, i64 {_size(found[2])}"
            yield f"call void @amd_access({access}, i32 2, i64 {number})"
        elif found := OFFSET.match(line):
            if found[2] in self._private:
                self._private[found[1]] = self._private[found[2]]
            line = line.replace(" inbounds", "")  # it is checked where it is used
        elif found := DIVISION.match(line):
            yield f"%simt.zero{number} = icmp eq {found[1]} {found[2]}, 0"
            yield f"%simt.flag{number} = zext i1 %simt.zero{number} to i32"
            yield f"call void @amd_divisor(i32 %simt.flag{number}, i64 {number})"
        yield line
        if found := ALLOCA.match(line):
            self._private[found[1]] = found[1], _size(found[2]) * int(found[3] or 1)
            yield "call void @amd_poison(ptr {}, i64 {})".format(*self._private[found[1]])

    def _intrinsic(
        self, result: str | None, kind: str, name: str, text: str, number: int, around: str
    ) -> Iterator[str]:
        name, arguments, line = name.removeprefix("amdgcn."), _arguments(text), f"i64 {number}"
        modifiers = [x.split()[1] for x in arguments if re.fullmatch(r"i1 \w+|i32 \d+", x)]
        if found := re.fullmatch(r"(workitem|workgroup)\.id\.([xyz])", name):
            yield f"{result} = call i32 @amd_{found[1]}(i32 {'xyz'.index(found[2])})"
        elif name in ("mbcnt.lo", "mbcnt.hi"):
            yield f"{result} = call i32 @amd_mbcnt(i32 {int(name == 'mbcnt.hi')}, {text})"
        elif name == "ds.bpermute":
            yield f"{result} = call i32 @amd_bpermute({text}, i32 {wave_size(self.chip)}, {line})"
        elif name == "permlanex16.i32" and wave_size(self.chip) == 32:
            yield f"{result} = call i32 @amd_permlanex16({', '.join(arguments[1:4])}, {line})"
        elif name == "exp2.f32":
            yield f"{result} = call float @amd_exp2({text})"
        elif name == "s.barrier":
            is_fenced = re.match(r"  fence .*release  call .*  fence .*acquire", around)
            yield f"call void @amd_barrier(i32 {int(bool(is_fenced))}, {line})"
        elif name in HINTS:
            return
        elif name == "sqrt.f32":
            yield f"{result} = call float @llvm.sqrt.f32({text})"
        elif name in ("rcp.f32", "rsq.f32"):
            yield f"{result}.root = call float @llvm.sqrt.f32({text})"
            divisor = text.split()[-1] if name == "rcp.f32" else f"{result}.root"
            yield f"{result} = fdiv float 1.0, {divisor}"
        elif re.fullmatch(r"(read(first)?lane|update\.dpp)\.[if]32|ds\.swizzle", name):
            yield from self._across_lanes(result, kind, name, arguments, line)
        elif name.startswith("make.buffer.rsrc.") and result and arguments[1] == "i16 0":
            yield f"{result}.bytes = bitcast {arguments[2]} to i64"
            self._resources[result] = arguments[0], f"i64 {result}.bytes"
        elif found := re.match(r"raw\.ptr\.buffer\.(load|store|atomic\.(f?add))\.", name):
            yield from self._buffer_access(result, kind, found[2] or found[1], arguments, number)
        elif name == "trap":
            yield f"call void @amd_trap({line})"
        elif form := matrix_form(name, modifiers[-3:], self.chip):
            yield from self._product(result, kind, arguments, line, form, [])
        elif further := further_form(name, arguments, self.chip):
            yield from self._product(result, kind, arguments, line, *further)
        else:
            what = self._text(f"this call of {name} on {self.chip}")
            yield f"call void @amd_unsupported(ptr {what}, {line})"
            if result:
                yield f"{result} = freeze {kind} poison"

    def _product(
        self,
        result: str | None,
        kind: str,
        arguments: list[str],
        line: str,
        form: Form,
        words: list[tuple[str, str]],
    ) -> Iterator[str]:
        operands = [x for x in arguments if not x.startswith("i1 ")][:3]
        slots = [self._hoist(f"alloca [32 x i32], align 128 ; {x}") for x in "abc"]
        for operand, slot in zip(operands, slots, strict=True):
            yield f"store {operand}, ptr {slot}"
        numbers = [*form[1:-1], *form.summation]
        fields = ", ".join(f"i32 {field:d}" for field in numbers)
        described = f"{{ptr{', i32' * len(numbers)}}} {{ptr {self._text(form.name)}, {fields}}}"
        pointers = ", ".join(f"ptr {x}" for x in (self._constant(described), *slots))
        for at, (word, byte) in enumerate([*words, ("0", "0"), ("0", "0")][:2]):
            yield f"{result}.further{at} = lshr i32 {word}, {8 * int(byte)}"
        further = f"i32 {result}.further0, i32 {result}.further1"
        yield f"call void @amd_matrix({pointers}, {further}, {line})"
        yield f"{result} = load {kind}, ptr {slots[2]}"

    def _across_lanes(
        self, result: str | None, kind: str, name: str, arguments: list[str], line: str
    ) -> Iterator[str]:
        words = []
        for at, argument in enumerate(arguments):
            cast = "zext" if argument.startswith("i1 ") else "bitcast"
            yield f"{result}.{at} = {cast} {argument.replace('poison', 'zeroinitializer')} to i32"
            words.append(f"i32 {result}.{at}")
        words += ["i32 0"] * name.startswith("readfirst")
        function = "readlane" if name.startswith("read") else name.split(".")[1]
        yield f"{result}.word = call i32 @amd_{function}({', '.join(words)}, {line})"
        yield f"{result} = bitcast i32 {result}.word to {kind}"

    def _buffer_access(
        self, result: str | None, kind: str, verb: str, arguments: list[str], number: int
    ) -> Iterator[str]:
        value = "" if verb == "load" else arguments.pop(0)
        kind, place = re.findall(TYPE, value or kind)[0], f"%simt.place{number}"
        if (resource := self._resources.get(arguments[0].split()[-1])) is None:
            raise ValueError(f"line {number} uses a buffer resource that is not made before it")
        mode = {"load": 0, "store": 1}.get(verb, 2)
        sizes = f"i64 {_size(kind)}, i64 {min(_size(kind), 4)}, i32 {mode}, i64 {number}"
        yield f"{place} = call ptr @amd_buffer({', '.join([*resource, *arguments[1:3]])}, {sizes})"
        if mode == 2:
            yield f"{result} = atomicrmw {verb} ptr {place}, {value} monotonic"
        else:
            access = f"store {value}" if value else f"{result} = load {kind}"
            yield f"{access}, ptr {place}, align 1"
