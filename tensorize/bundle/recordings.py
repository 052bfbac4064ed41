"""Kernels of one matrix instruction each. What a GPU makes of their inputs tests the emulator.

They owe nothing to the code generator: `mma.sync` takes its registers straight from memory.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator, Sequence

import ml_dtypes  # noqa: F401  (gives NumPy the names "bfloat16" and its kin)
import numpy as np

from tensorize.bundle.checks import first_difference
from tensorize.bundle.writer import limits_for
from tensorize.emulate.simt.cuda import PtxProgram
from tensorize.emulate.simt.device import Program

# By PTX's name: NumPy's type, and the width.
TYPES = {
    "f16": ("float16", 16),
    "bf16": ("bfloat16", 16),
    "tf32": ("float32", 32),
    "e4m3": ("float8_e4m3fn", 8),
    "e5m2": ("float8_e5m2", 8),
    "s8": ("int8", 8),
    "u8": ("uint8", 8),
    "s4": ("int4", 4),
    "u4": ("uint4", 4),
    "f32": ("float32", 32),
    "s32": ("int32", 32),
    "f64": ("float64", 64),
}
NAME = re.compile(r"(w?mma)\.m(\d+)n(\d+)k(\d+)\.({0})({0})?\.({0})".format("|".join(TYPES)))


class Probe:
    """`d = a * b + c` by one warp, with the instruction of this registry name.

    With `mma`, each block has operands of its own, one after another.
    """

    def __init__(self, name: str) -> None:
        parts = NAME.fullmatch(name)
        if parts is None:
            raise ValueError(f"{name} is not an NVIDIA matrix instruction")
        self.name, self.symbol, self._family = name, name.replace(".", "_"), parts[1]
        self._shape = m, n, k = tuple(map(int, parts.group(2, 3, 4)))
        self._types = {"a": parts[5], "b": parts[6] or parts[5], "c": parts[7]}
        counts = {"a": m * k, "b": n * k, "c": m * n}
        self._bytes = {x: counts[x] * TYPES[self._types[x]][1] // 8 for x in "abc"}
        self.dtype = TYPES[parts[7]][0]
        # For a chip that adds in another way than the emulator takes it to.
        is_fp8 = TYPES[parts[5]][0].startswith("float8")
        self.tolerance = {"s32": 0, "f64": 1e-14}.get(parts[7], 1e-3 if is_fp8 else 1e-5)

    @property
    def source(self) -> str:
        head = f'extern "C" __global__ void {self.symbol}(void* a, void* b, void* c, void* d)'
        text = " ".join(self._statements(["%0", "%1", "%2", "%3"])).replace("%tid", "%%tid")
        text = text.replace("%ctaid", "%%ctaid")
        return f'{head} {{ asm volatile("{{ {text} }}" :: "l"(a), "l"(b), "l"(c), "l"(d)); }}\n'

    @property
    def ptx(self) -> str:
        """The same kernel, for a machine without nvcc."""
        parameters = ", ".join(f".param .u64 given_{x}" for x in "abcd")
        loads = [f".reg .b64 of_{x}; ld.param.u64 of_{x}, [given_{x}];" for x in "abcd"]
        body = "\n".join([*loads, *self._statements([f"of_{x}" for x in "abcd"])])
        return f".visible .entry {self.symbol}({parameters}) {{\n{body}\n}}\n"

    def _statements(self, addresses: list[str]) -> Iterator[str]:
        (m, n, k), (a, b, c) = self._shape, self._types.values()
        shape, size, held = f"sync.aligned.m{m}n{n}k{k}", 8 if c == "f64" else 4, {}
        is_wmma, word = self._family == "wmma", f"b{8 * size}"
        yield ".reg .b32 lane, block; .reg .b64 at; mov.u32 lane, %tid.x; mov.u32 block, %ctaid.x;"
        yield "mad.lo.u32 lane, block, 32, lane;"
        for name, operand, address in zip("abcd", "abcc", addresses, strict=True):
            kind, count = self._types[operand], self._bytes[operand] // 32 // size
            count = 8 if is_wmma and kind == "f16" else count
            held[name] = "{" + ",".join(f"{name}{i}" for i in range(count)) + "}"
            yield f".reg .{word} {name}<{count}>;"
            if name == "d":
                kinds = f"{c}.{c}" if is_wmma and a == "f16" else f"{c}.{a}.{b}.{c}"
                verb = "wmma.mma" if is_wmma else "mma"
                yield f"{verb}.{shape}.row.col.{kinds} {', '.join(held[x] for x in 'dabc')};"
            if is_wmma:
                form = f"{name}.{shape}.{'col' if name == 'b' else 'row'}.{kind}"
                yield (
                    f"wmma.store.{form} [{address}], {held[name]}, {n};"
                    if name == "d"
                    else f"wmma.load.{form} {held[name]}, [{address}], {n if name == 'c' else k};"
                )
                continue
            yield f"mad.wide.u32 at, lane, {count * size}, {address};"
            for i in range(count):
                place, register = f"[at+{i * size}]", f"{name}{i}"
                yield (
                    f"st.{word} {place}, {register};"
                    if name == "d"
                    else f"ld.{word} {register}, {place};"
                )

    def inputs(self) -> list[np.ndarray]:
        """As bytes. Integers take their whole range, and floats all their precision."""
        random, arrays = np.random.default_rng(0), []
        for operand, name in self._types.items():
            dtype, bits = TYPES[name]
            if name == "s32":
                values = random.integers(-(1 << 20), 1 << 20, self._bytes[operand] // 4, "int32")
            elif "int" in dtype:
                values = random.integers(0, 256, self._bytes[operand], "uint8")
            else:
                values = random.standard_normal(self._bytes[operand] * 8 // bits).astype(dtype)
            if name == "tf32":
                values = values.view("uint32") & np.uint32(0xFFFFE000)
            arrays.append(values.view(np.uint8))
        return arrays

    def emulate(self, program: Program, inputs: Sequence[np.ndarray]) -> np.ndarray:
        result = np.full(self._bytes["c"], 0xFF, np.uint8)
        program.launch(self.symbol, [1], [32], 0, [*inputs, result])
        return result.view(self.dtype)


def source_of(probes: Sequence[Probe]) -> str:
    return "".join(probe.source for probe in probes)


def program_of(kernels: Sequence[str], capability: int) -> Program:
    header = f".version 9.0\n.target sm_{capability}\n.address_size 64\n"
    return PtxProgram(header + "".join(kernels), capability)


def disagreements(
    recordings: dict[str, Sequence[str]], capability: int, is_exact: bool
) -> list[str]:
    """The instructions for which the emulator does not give what was recorded on that chip."""
    probes = [Probe(name) for name in recordings]
    program, wrong = program_of([probe.ptx for probe in probes], capability), []
    for probe in probes:
        *inputs, raw = (
            np.frombuffer(base64.b64decode(x), np.uint8) for x in recordings[probe.name]
        )
        ours = probe.emulate(program, inputs)
        limits = limits_for(ours, 0 if is_exact else probe.tolerance)
        if first_difference(raw.view(probe.dtype), ours, limits) is not None:
            wrong.append(probe.name)
    return wrong
