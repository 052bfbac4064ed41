"""The OpenCL C text of DPAS."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InWarp, operand_of
from tensorize.intrin.warp_emitters import WarpEmitter

# An external call of this name carries a function's symbol, text and sub-group size before its
# arguments. Printing takes them out.
DEFINED_CALL = "tensorize.opencl_function"
ADDRESS_SPACES = {"local": "__private", "shared": "__local", "global": "__global"}
BUILT_IN_TYPES = {"float16": "f16", "bfloat16": "bf16", "int8": "i8", "uint8": "u8"}
BUILT_IN_TYPES |= {"int4": "i4", "uint4": "u4"}
# Compilers from before the extension have the instruction under their own name.
TF32 = """\
#ifdef cl_intel_subgroup_matrix_multiply_accumulate_tf32
#define mad_tf32(a, b, c) intel_sub_group_tf32_tf32_matrix_mad_k8(a, b, c)
#else
float8 __builtin_IB_sub_group16_fdpas_f_f_tf32_tf32_8_8(float8, float4, float8);
#define mad_tf32(a, b, c) __builtin_IB_sub_group16_fdpas_f_f_tf32_tf32_8_8(c, a, b)
#endif
"""


def space_of(element: Any) -> str:
    return ADDRESS_SPACES[element.source.scope().partition(".")[0]]


def defined_call(symbol: str, text: str, lanes: int, returns: str, *arguments: Any) -> Any:
    """Call what `text` defines. It needs sub-groups of `lanes`, unless that is 0."""
    from tvm import tirx

    return tirx.call_extern(returns, DEFINED_CALL, symbol, text, lanes, *arguments)


def procedure(
    name: str, body: str, lanes: int = 0, header: str = "", **arguments: tuple[str, Any]
) -> Any:
    """The statement that calls a new function. Each argument is a C type and a value.

    For a pointer, the value is a load of the element to point at.
    """
    from tvm import tirx

    parameters, values, symbol = [], [], re.sub(r"\W", "_", name)
    for key, (kind, value) in arguments.items():
        if kind.endswith("*"):
            space = space_of(value)
            kind, value = f"{space} {kind}", tirx.address_of(value)
            symbol += "" if space == "__private" else f"_{key}{space[1:]}"
        parameters.append(f"{kind} {key}")
        values.append(value)
    text = f"{header}static inline __attribute__((always_inline))\n"
    text += f"void {symbol}({', '.join(parameters)}) {{\n{body}\n}}\n"
    return tirx.Evaluate(defined_call(symbol, text, lanes, "void", *values))


def _vector_type(operand: InWarp) -> str:
    """A fragment, as the built-in function takes it: eight words, or fewer floats."""
    if operand.staged_dtype == "float32":
        return f"float{operand.registers}"
    word = {16: "short", 32: "int"}[operand.registers * operand.bits // 8]
    return f"{'u' * operand.dtype.startswith('u')}{word}8"


@dataclass(frozen=True)
class Dpas(WarpEmitter):
    def multiply(self, instruction: Instruction, a: Any, b: Any, c: Any) -> Any:
        left, right, sums = (_vector_type(operand_of(instruction, x)) for x in instruction.operands)
        function, header = "mad_tf32", TF32
        if instruction.a.dtype != "tf32":
            types = "_".join(BUILT_IN_TYPES[x.dtype] for x in (instruction.a, instruction.b))
            function = f"intel_sub_group_{types}_matrix_mad_k{instruction.shape.k}"
            # Older compilers define these, and do not declare them.
            header = f"{sums} __attribute__((overloadable)) {function}({left}, {right}, {sums});\n"
        body = (
            f"  *({sums}*)c = {function}(\n"
            f"      *(const {left}*)a, *(const {right}*)b, *(const {sums}*)c);"
        )
        fragments = {"c": ("void*", c), "a": ("const void*", a), "b": ("const void*", b)}
        lanes = operand_of(instruction, "c").lanes
        return procedure(instruction.name, body, lanes, header, **fragments)
