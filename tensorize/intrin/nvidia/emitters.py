"""The CUDA text of `mma.sync` and WMMA."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InFragment, operand_of
from tensorize.intrin.operands import AXES
from tensorize.intrin.warp_emitters import FragmentEmitter, WarpEmitter, word_of

PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "tf32": "tf32",
    "float32": "f32",
    "float64": "f64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float4_e2m1fn": "e2m1",
    "int32": "s32",
    "int8": "s8",
    "uint8": "u8",
    "int4": "s4",
    "uint4": "u4",
}
# Its `mma.sync` sums fp8 products in 13 bits, as Hopper's `wgmma` does.
ADA = 89
# A register's C type and its asm constraint. Narrower elements are packed in an `unsigned`.
REGISTERS = {"float32": ("float", "f"), "float64": ("double", "d"), "int32": ("int", "r")}
# The element type of a WMMA fragment, and what a pointer to its tile points at.
WMMA_TYPES = {
    "float16": ("half", "half"),
    "bfloat16": ("__nv_bfloat16", "__nv_bfloat16"),
    "tf32": ("nvcuda::wmma::precision::tf32", "float"),
    "float32": ("float", "float"),
    "float64": ("double", "double"),
    "int32": ("int", "int"),
    "int8": ("signed char", "signed char"),
    "uint8": ("unsigned char", "unsigned char"),
    "int4": ("nvcuda::wmma::experimental::precision::s4", "void"),
    "uint4": ("nvcuda::wmma::experimental::precision::u4", "void"),
}


def device_call(name: str, body: str, returns: str = "void", **arguments: tuple[str, Any]) -> Any:
    """Define a CUDA function and call it. Each argument is a C type and a value.

    For a pointer, the value may be a load of the element to point at. Without a result, the call
    is a statement.
    """
    from tvm import tirx
    from tvm.backend.cuda.op import cuda_func_call
    from tvm.ir import TensorLoad

    symbol = re.sub(r"\W", "_", name)
    header = "#include <mma.h>\n" if "nvcuda::" in body else ""
    parameters = ", ".join(f"{kind} {key}" for key, (kind, _) in arguments.items())
    result = {"void": "void", "uint32": "unsigned"}.get(returns) or REGISTERS[returns][0]
    source = f"{header}__forceinline__ __device__ {result} {symbol}({parameters}) {{\n{body}\n}}\n"
    values = [
        tirx.address_of(x) if "*" in kind and isinstance(x, TensorLoad) else x
        for kind, x in arguments.values()
    ]
    call = cuda_func_call(symbol, *values, source_code=source, return_type=returns)
    return tirx.Evaluate(call) if returns == "void" else call


@dataclass(frozen=True)
class MmaSync(WarpEmitter):
    def multiply(self, instruction: Instruction, a: Any, b: Any, c: Any) -> Any:
        numbers = count()
        (sums, outputs), (left, a_inputs), (right, b_inputs) = (
            asm_operands(instruction, name, numbers) for name in "cab"
        )
        types = ".".join(PTX_TYPES[instruction.operands[name].dtype] for name in "cabc")
        opcode = "mma.sync.aligned.m{}n{}k{}.row.col.".format(*instruction.shape) + types
        body = (
            f'  asm volatile("{opcode} {sums}, {left}, {right}, {sums};"\n'
            f"    : {outputs}\n    : {a_inputs}, {b_inputs});"
        )
        if instruction.a.dtype.startswith("float8"):
            on_ada = staged(instruction, body)
            body = f"#if __CUDA_ARCH__ == {10 * ADA}\n{on_ada}\n#else\n{body}\n#endif"
        return device_call(instruction.name, body, c=("void*", c), a=("void*", a), b=("void*", b))


@dataclass(frozen=True)
class FurtherMma(WarpEmitter):
    """With operands beyond the three, each in a register, whose selectors are all 0."""

    # Over its `shape` and its `types`.
    opcode: str
    # After the sums. `@` stands for the next further operand.
    operands: str

    def multiply(self, instruction: Instruction, a: Any, b: Any, c: Any, **further: Any) -> Any:
        numbers = count()
        (sums, outputs), (left, a_inputs), (right, b_inputs) = (
            asm_operands(instruction, name, numbers) for name in "cab"
        )
        types = ".".join(PTX_TYPES[instruction.operands[name].dtype] for name in "cabc")
        opcode = self.opcode.format(shape="m{}n{}k{}".format(*instruction.shape), types=types)
        rest = re.sub("@", lambda _: f"%{next(numbers)}", self.operands)
        words = ", ".join(f'"r"({name})' for name in further)
        body = (
            f'  asm volatile("{opcode} {sums}, {left}, {right}, {sums}, {rest};"\n'
            f"    : {outputs}\n    : {a_inputs}, {b_inputs}, {words});"
        )
        arguments = {"c": ("void*", c), "a": ("void*", a), "b": ("void*", b)}
        arguments |= {x: ("unsigned", word_of(instruction, x, y)) for x, y in further.items()}
        return device_call(instruction.name, body, "void", **arguments)


def staged(instruction: Instruction, product: str) -> str:
    """Make the product start from zero, and add its result to `c` in float32."""
    count = operand_of(instruction, "c").registers
    return (
        f"  float* sums = (float*)c;\n  float part[{count}] = {{}};\n  c = part;\n{product}\n"
        f"  #pragma unroll\n  for (int i = 0; i < {count}; ++i) sums[i] += part[i];"
    )


def asm_operands(instruction: Instruction, name: str, numbers: Iterator[int]) -> tuple[str, str]:
    operand = operand_of(instruction, name)
    kind, constraint = REGISTERS.get(operand.dtype, ("unsigned", "r"))
    words = range(operand.registers * operand.bits // max(operand.bits, 32))
    mode = "+" if name == "c" else ""
    return (
        "{" + ",".join(f"%{next(numbers)}" for _ in words) + "}",
        ", ".join(f'"{mode}{constraint}"((({kind}*){name})[{word}])' for word in words),
    )


@dataclass(frozen=True)
class Wmma(FragmentEmitter):
    """`across` names the operands whose tiles lie with their lines across k.

    That is column-major for A and row-major for B. It is part of a fragment's type.
    """

    across: str = ""

    def oriented(self, across: str) -> Wmma:
        return Wmma(across)

    def can_transpose(self, instruction: Instruction, operand: str) -> bool:
        bits = operand_of(instruction, operand).bits
        return bits >= 8 and getattr(instruction.shape, AXES[operand][0]) * bits >= 128

    def multiply(self, instruction: Instruction, a: Any, b: Any, c: Any) -> Any:
        call = "mma_sync({c}, {a}, {b}, {c})"
        return self._call(instruction, "mma", call, c=("void*", c), a=("void*", a), b=("void*", b))

    def load(self, instruction: Instruction, operand: str, to: Any, tile: Any, pitch: Any) -> Any:
        pointee = WMMA_TYPES[instruction.operands[operand].dtype][1]
        order = ", nvcuda::wmma::mem_row_major" if operand == "c" else ""
        call = f"load_matrix_sync({{{operand}}}, (const {pointee}*)tile, pitch{order})"
        arguments = {operand: ("void*", to), "tile": ("void*", tile), "pitch": ("unsigned", pitch)}
        return self._call(instruction, f"load_{operand}", call, **arguments)

    def clear(self, instruction: Instruction, c: Any) -> Any:
        call = f"fill_fragment({{c}}, ({WMMA_TYPES[instruction.c.dtype][0]})0)"
        return self._call(instruction, "clear", call, c=("void*", c))

    def store(self, instruction: Instruction, tile: Any, pitch: Any, c: Any) -> Any:
        pointee = WMMA_TYPES[instruction.c.dtype][1]
        call = f"store_matrix_sync(({pointee}*)tile, {{c}}, pitch, nvcuda::wmma::mem_row_major)"
        arguments = {"tile": ("void*", tile), "pitch": ("unsigned", pitch), "c": ("void*", c)}
        return self._call(instruction, "store", call, **arguments)

    def _call(
        self, instruction: Instruction, verb: str, call: str, **arguments: tuple[str, Any]
    ) -> Any:
        held = [name for name in instruction.operands if name in arguments]
        lines = [
            f"  using {name.upper()} = {self._fragment(instruction, name)};\n"
            f'  static_assert(sizeof({name.upper()}) <= {InFragment.BYTES}, "no room");'
            for name in held
        ]
        fragments = {name: f"*({name.upper()}*){name}" for name in held}
        body = "\n".join([*lines, f"  nvcuda::wmma::{call.format(**fragments)};"])
        suffix = self.across and f"_across_{self.across}"
        return device_call(f"{instruction.name}_{verb}{suffix}", body, "void", **arguments)

    def _fragment(self, instruction: Instruction, name: str) -> str:
        use = "accumulator" if name == "c" else f"matrix_{name}"
        element = WMMA_TYPES[instruction.operands[name].dtype][0]
        parts = [f"nvcuda::wmma::{use}", *map(str, instruction.shape), element]
        if name != "c":
            is_row_major = (name == "a") != (name in self.across)
            parts.append(f"nvcuda::wmma::{'row' if is_row_major else 'col'}_major")
        return f"nvcuda::wmma::fragment<{', '.join(parts)}>"
