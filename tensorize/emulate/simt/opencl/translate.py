"""Make C++ of OpenCL C. Only the declarations of local arrays need new text."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorize.emulate.simt.build import SOURCE_NAME, preprocess
from tensorize.emulate.simt.device import ENTRY_PREFIX, Signature
from tensorize.support.errors import TensorizeError


class Chip(NamedTuple):
    smallest_sub_group: int
    local_bytes: int


CHIPS = {"dg2": Chip(8, 64 << 10), "pvc": Chip(16, 128 << 10), "bmg": Chip(16, 128 << 10)}
USUAL_EXTENSIONS = ("cl_khr_fp16", "cl_intel_subgroups", "cl_intel_required_subgroup_size")
MACROS = ("__OPENCL_VERSION__=300", "restrict=__restrict__", "__constant=const")
KERNEL = re.compile(r"__kernel\s+void\s+(\w+)\s*\(([^)]*)\)\s*\{")
LOCAL_ARRAY = re.compile(
    r"__local\s+(\w+)\s+(\w+)\s*(\[\d+\])\s*(?:__attribute__\(\(aligned\((\d+)\)\)\))?\s*;"
)


def translate(
    source: str, chip: str, extensions: Sequence[str]
) -> tuple[str, dict[str, Signature]]:
    """The C++, with every line where it was, and the kernels that it defines."""
    if chip not in CHIPS:
        raise TensorizeError(f"The emulator knows no Intel chip '{chip}'. Upgrade tensorize.")
    source = re.sub(r"^[ \t]*#[ \t]*pragma.*", "", source, flags=re.M)
    text = preprocess(source, (*MACROS, *extensions))
    found = list(KERNEL.finditer(text))
    kernels, entries = {}, []
    for kernel, after in zip(found, [*found[1:], None], strict=False):
        name, parameters = kernel.groups()
        attributes = re.split(r"[;}]", text[: kernel.start()])[-1]
        group = _numbers("reqd_work_group_size", attributes)
        (lanes,) = _numbers("intel_reqd_sub_group_size", attributes) or [0]
        count = len(re.findall(r"[^,]*\w[^,]*", parameters))
        kernels[name] = Signature(count, math.prod(group or [1024]), 0, lanes)
        arrays = LOCAL_ARRAY.findall(text[kernel.end() : after.start() if after else None])
        local = " + ".join(["0", *(f"sizeof({kind}{extent})" for kind, _, extent, _ in arrays)])
        needs = f"{{{', '.join(map(str, group))}}}, {lanes}, {local}"
        entries.append(
            f'extern "C" __attribute__((visibility("default"))) void {ENTRY_PREFIX}{name}'
            f"(const uint64_t* arguments) {{ cl::call_kernel({name}, arguments, {{{needs}}}); }}\n"
        )
    text = re.sub(r"\b__(kernel|global|local|private)\b", "", LOCAL_ARRAY.sub(_allocated, text))
    facts = "const cl::Chip cl::chip = {{{}, {}}};\n".format(*CHIPS[chip])
    return f'{facts}{text}\n#line 1 "entries of {SOURCE_NAME}.txt"\n{"".join(entries)}', kernels


def _numbers(attribute: str, text: str) -> list[int]:
    found = re.search(rf"\b{attribute}\(([\d,\s]+)\)", text)
    return [int(x) for x in found[1].split(",")] if found else []


def _allocated(found: re.Match[str]) -> str:
    element, name, extent, alignment = found.groups()
    kind, alignment = element + extent, alignment or f"alignof({element})"
    memory = f"simt_shared({found.start()}, sizeof({kind}), {alignment})"
    return f"auto& {name} = *(std::add_pointer_t<{kind}>){memory};"
