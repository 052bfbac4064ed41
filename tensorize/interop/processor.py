"""Code that TVM builds and runs asks the processor for its features before it uses them."""

import re
from collections.abc import Iterable
from typing import Any

import tvm
from tvm import tirx

from tensorize.support import host
from tensorize.tir.expressions import call_name, collect
from tensorize.workarounds.target_features import CHECK_PREFIX

# The first processor's entry is shorter.
_READ_BYTES = 8191
# It looks once. Where there is no list to look in, it assumes the best.
_CHECK = """
@"{name}.known" = linkonce_odr hidden global i32 -1
@path = private constant [14 x i8] c"/proc/cpuinfo\\00"
{words}
declare i32 @open(ptr, i32, ...)
declare i64 @read(i32, ptr, i64)
declare i32 @close(i32)
declare ptr @strstr(ptr, ptr)

define i32 @"{name}"() {{
  %text = alloca i8, i32 {size}
  %known = load atomic i32, ptr @"{name}.known" monotonic, align 4
  %is_new = icmp slt i32 %known, 0
  br i1 %is_new, label %look, label %answer
look:
  %file = call i32 (ptr, i32, ...) @open(ptr @path, i32 0)
  %count = call i64 @read(i32 %file, ptr %text, i64 {most})
  call i32 @close(i32 %file)
  %is_blind = icmp slt i64 %count, 1
  br i1 %is_blind, label %assume, label %search
search:
  %end = getelementptr i8, ptr %text, i64 %count
  store i8 0, ptr %end
  %all0 = and i32 1, 1
{searches}
  store atomic i32 %all{last}, ptr @"{name}.known" monotonic, align 4
  ret i32 %all{last}
assume:
  ret i32 1
answer:
  ret i32 %known
}}
"""
_WORDS = """\
@inner{at} = private constant [{length} x i8] c" {flag} \\00"
@final{at} = private constant [{length} x i8] c" {flag}\\0A\\00"
"""
_SEARCH = """\
  %inner{at} = call ptr @strstr(ptr %text, ptr @inner{at})
  %final{at} = call ptr @strstr(ptr %text, ptr @final{at})
  %differ{at} = icmp ne ptr %inner{at}, %final{at} ; unless both are null
  %has{at} = zext i1 %differ{at} to i32
  %all{next} = and i32 %all{at}, %has{at}
"""


def names_a_processor(code: Any) -> bool:
    """Code that calls only LLVM's portable intrinsics is built for whichever target it is given."""
    calls = (x for x in collect(code, tvm.ir.Call) if "llvm" in (call_name(x) or ""))
    names = [tvm.target.codegen.llvm_get_intrinsic_name(int(x.args[0])) for x in calls]
    names += [str(text.value) for text in collect(code, tvm.ir.StringImm)]
    return any(re.search(r"llvm\.(x86|aarch64)\.", name) for name in names)


def with_features_checked(body: Any, features: Iterable[str]) -> Any:
    """It then raises where the processor would end the process."""
    wanted = sorted(features)
    known = host.X86_FEATURES | host.ARM_FEATURES
    flags = [flag for flag, feature in known.items() if feature in wanted]
    if not flags:
        return body
    name = CHECK_PREFIX + "__".join(feature.replace("-", "_") for feature in wanted)
    parts = [
        {"at": at, "next": at + 1, "flag": flag, "length": len(flag) + 3}
        for at, flag in enumerate(flags)
    ]
    text = _CHECK.format(
        name=name,
        words="".join(_WORDS.format(**part) for part in parts),
        searches="".join(_SEARCH.format(**part) for part in parts),
        last=len(flags),
        most=_READ_BYTES,
        size=_READ_BYTES + 1,
    )
    message = (
        f"This code needs a processor with {', '.join(wanted)}, and this one lacks some of that. "
        "Build it for this processor, or with tensorize.compile, which emulates."
    )
    has_all = tirx.NE(tirx.call_extern("int32", name), tirx.const(0, "int32"))
    check = tirx.AssertStmt(has_all, tvm.ir.StringImm("RuntimeError"), [tvm.ir.StringImm(message)])
    imported = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(text), check)
    return tirx.stmt_seq(imported, body)
