"""Kernels of one matrix instruction each. What a GPU makes of their inputs tests the emulator.

They owe nothing to the code generator: `mma.sync` takes its registers straight from memory.
"""

from __future__ import annotations

import base64
import itertools
import re
from collections.abc import Sequence

import ml_dtypes  # noqa: F401  (gives NumPy the names "bfloat16" and its kin)
import numpy as np

from tensorize.bundle.checks import first_difference
from tensorize.bundle.writer import limits_for
from tensorize.emulate.simt.cuda import CudaProgram
from tensorize.emulate.simt.device import Program

# By PTX's name: NumPy's type, the width, and WMMA's type.
TYPES = {
    "f16": ("float16", 16, "half"),
    "bf16": ("bfloat16", 16, "__nv_bfloat16"),
    "tf32": ("float32", 32, "precision::tf32"),
    "e4m3": ("float8_e4m3fn", 8, ""),
    "e5m2": ("float8_e5m2", 8, ""),
    "s8": ("int8", 8, "signed char"),
    "u8": ("uint8", 8, "unsigned char"),
    "s4": ("int4", 4, "experimental::precision::s4"),
    "u4": ("uint4", 4, "experimental::precision::u4"),
    "f32": ("float32", 32, "float"),
    "s32": ("int32", 32, "int"),
    "f64": ("float64", 64, "double"),
}
# The C++ type, the asm constraint and the bytes of a register that is no packed word.
REGISTERS = {"f32": ("float", "f", 4), "f64": ("double", "d", 8)}
NAME = re.compile(r"(w?mma)\.m(\d+)n(\d+)k(\d+)\.({0})({0})?\.({0})".format("|".join(TYPES)))
HEADER = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n#include <mma.h>\n"


class Probe:
    """`d = a * b + c` by one warp, with the instruction of this registry name."""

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
        # Chips add in another order and round otherwise; for fp8, some keep only 13 bits.
        is_fp8 = TYPES[parts[5]][0].startswith("float8")
        self.tolerance = {"s32": 0, "f64": 1e-14}.get(parts[7], 1e-3 if is_fp8 else 1e-5)

    @property
    def source(self) -> str:
        head = f'extern "C" __global__ void {self.symbol}(void* a, void* b, void* c, void* d)'
        return f"{head} {{\n{self._mma() if self._family == 'mma' else self._wmma()}}}\n"

    def _mma(self) -> str:
        numbers, groups, bound = itertools.count(), [], {}
        for name, operand in zip("dabc", "cabc", strict=True):
            kind, letter, size = REGISTERS.get(self._types[operand], ("unsigned", "r", 4))
            count, mode = self._bytes[operand] // 32 // size, "=" * (name == "d") + letter
            own = f"(({kind}*){name} + threadIdx.x * {count})"
            bound[name] = ", ".join(f'"{mode}"({own}[{i}])' for i in range(count))
            groups.append("{" + ",".join(f"%{next(numbers)}" for _ in range(count)) + "}")
        (m, n, k), (a, b, c) = self._shape, self._types.values()
        text = f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{c}.{a}.{b}.{c} {', '.join(groups)};"
        return '  asm volatile("{}" : {d} : {a}, {b}, {c});\n'.format(text, **bound)

    def _wmma(self) -> str:
        (m, n, k), (a, b, c) = self._shape, (TYPES[self._types[x]][2] for x in "abc")
        held = {"tf32": "float", "s4": "void", "u4": "void"}.get(self._types["a"], a)
        return f"""  using namespace nvcuda::wmma;
  fragment<matrix_a, {m}, {n}, {k}, {a}, row_major> x;
  fragment<matrix_b, {m}, {n}, {k}, {b}, col_major> y;
  fragment<accumulator, {m}, {n}, {k}, {c}> z;
  load_matrix_sync(x, ({held}*)a, {k});
  load_matrix_sync(y, ({held}*)b, {k});
  load_matrix_sync(z, ({c}*)c, {n}, mem_row_major);
  mma_sync(z, x, y, z);
  store_matrix_sync(({c}*)d, z, {n}, mem_row_major);
"""

    def inputs(self) -> list[np.ndarray]:
        """As bytes. Integers take their whole range, and floats all their precision."""
        random, arrays = np.random.default_rng(0), []
        for operand, name in self._types.items():
            dtype, bits, _ = TYPES[name]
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
    return HEADER + "".join(probe.source for probe in probes)


def disagreements(recordings: dict[str, Sequence[str]]) -> list[str]:
    """The instructions for which the emulator does not give what was recorded."""
    probes = [Probe(name) for name in recordings]
    program, wrong = CudaProgram(source_of(probes)), []
    for probe in probes:
        *inputs, raw = (
            np.frombuffer(base64.b64decode(x), np.uint8) for x in recordings[probe.name]
        )
        ours = probe.emulate(program, inputs)
        limits = limits_for(ours, probe.tolerance)
        if first_difference(raw.view(probe.dtype), ours, limits) is not None:
            wrong.append(probe.name)
    return wrong
