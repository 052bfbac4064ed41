"""TVM cannot spell LLVM's `bfloat`, so an intrinsic that has it is called through LLVM text."""

from typing import Any

import tvm
from tvm import tirx

from tensorize.workarounds.walk import collect

PREFIX = "bfloat."
WRAPPER = """
declare {total} @{intrinsic}({total}, {wide}, {wide})
define {total} @{name}({total} %c, {bits} %a, {bits} %b) alwaysinline {{
  %x = bitcast {bits} %a to {wide}
  %y = bitcast {bits} %b to {wide}
  %r = call {total} @{intrinsic}({total} %c, {wide} %x, {wide} %y)
  ret {total} %r
}}
"""
ROUNDED_LANES = 16
ROUNDING = """
declare <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float>)
define <16 x i16> @rounded_to_bfloat(<16 x float> %x) alwaysinline {
  %narrow = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %x)
  %bits = bitcast <16 x bfloat> %narrow to <16 x i16>
  ret <16 x i16> %bits
}
"""


def call_with_bfloat_operands(intrinsic: str, total: Any, a: Any, b: Any) -> Any:
    """`intrinsic(total, a, b)` for uint16 vectors. Pass its statement to `with_wrappers`."""
    return tirx.call_pure_extern(total.ty, PREFIX + intrinsic, total, a, b)


def with_wrappers(statement: Any) -> Any:
    for call in collect(statement, tvm.ir.Call):
        name = call.args[0].value if isinstance(call.args[0], tvm.ir.StringImm) else ""
        if name.startswith(PREFIX):
            lanes = call.ty.dtype.lanes
            text = WRAPPER.format(
                name=name,
                intrinsic=name.removeprefix(PREFIX),
                total=f"<{lanes} x float>",
                bits=f"<{2 * lanes} x i16>",
                wide=f"<{2 * lanes} x bfloat>",
            )
            statement = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(text), statement)
    return statement


def call_rounding(vector: Any) -> Any:
    """AVX-512's, to uint16. Pass the function's body to `with_rounding_wrapper`."""
    return tirx.call_pure_extern(f"uint16x{ROUNDED_LANES}", "rounded_to_bfloat", vector)


def with_rounding_wrapper(statement: Any) -> Any:
    return tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(ROUNDING), statement)
