"""TVM cannot spell LLVM's `bfloat`, so an intrinsic that takes it is called through LLVM text."""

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
