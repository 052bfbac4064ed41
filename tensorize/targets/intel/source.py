"""From scheduled TensorIR to OpenCL C."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call

from tensorize.intrin.intel.emitters import DEFINED_CALL
from tensorize.targets.intel.dialect import LARGE_REGISTER_FILE
from tensorize.targets.intel.words import in_words
from tensorize.targets.simt.lowering import DeviceFunction, device_function
from tensorize.tir.expressions import bytes_of, call_name, collect, rewrite
from tensorize.workarounds.opencl_printer import printed

HALF = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n"
FEW_THREADS = """\
#ifndef POCL_DEVICE_ADDRESS_BITS  // PoCL crashes on an annotated kernel
__attribute__((annotate("num-thread-per-eu 4")))
#endif"""
SUB_GROUPS = """\
#if defined(cl_intel_subgroups) && defined(cl_intel_required_subgroup_size)
#define HAS_SUB_GROUPS
#define SUB_GROUPS_OF(size) __attribute__((intel_reqd_sub_group_size(size)))
// In this form the compiler sees which values a whole sub-group shares.
#define WORK_ITEM(size) (get_sub_group_id() * size | (get_sub_group_local_id() & (size - 1)))
#else
#define SUB_GROUPS_OF(size)
#define WORK_ITEM(size) get_local_id(0)
#endif
"""


@dataclass(frozen=True, eq=False)
class OpenClKernel(DeviceFunction):
    text: str
    # What must come before it, each part once in a file.
    definitions: tuple[str, ...]

    def facts(self, unit: str) -> dict[str, Any]:
        """Local memory is declared in the text, and a launch asks for none."""
        return super().facts(unit) | {"shared_bytes": 0}


def _uses(name: str, text: str) -> bool:
    return bool(re.search(rf"\b(as_|convert_)?{name}\b", text))


def tvm_target() -> Any:
    return tvm.target.Target({"kind": "opencl", "max_num_threads": 1024}, host="llvm")


def lower(symbol: str, function: Any) -> OpenClKernel:
    launch = device_function(symbol, function, tvm_target())
    definitions: dict[str, str] = {}
    sizes: set[int] = set()

    def undefined(call: Any) -> Any:
        if call_name(call) != "call_extern" or call.args[0].value != DEFINED_CALL:
            return call
        _, name, text, lanes, *arguments = call.args
        definitions[name.value] = text.value
        sizes.add(int(lanes))
        return tirx.call_extern(call.ty, name.value, *arguments)

    kernel = launch.function.with_body(rewrite(in_words(launch.function.body), Call, undefined))
    head, body = printed(symbol, kernel, tvm_target())
    attributes = ["__attribute__((reqd_work_group_size({}, {}, {})))".format(*launch.block)]
    if lanes := max(sizes, default=0):
        attributes.append(f"SUB_GROUPS_OF({lanes})")
        if launch.block[0] == math.prod(launch.block):
            body = body.replace("get_local_id(0)", f"WORK_ITEM({lanes})")
    if any(x.attr_key == LARGE_REGISTER_FILE for x in collect(kernel.body, tirx.AttrStmt)):
        attributes.append(FEW_THREADS)
    if "exchange" in definitions:
        body = f"  EXCHANGE_MEMORY({launch.block[0]})\n{body}"
    if not function.attrs.get("tirx.noalias"):  # it may read what it wrote, across a barrier
        head = head.replace(" restrict ", " ")
        body = body.replace("CLK_LOCAL_MEM_FENCE", "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE")
    text = "\n".join([*attributes, head, body])
    arrays = (x.buffer for x in collect(kernel.body, tirx.AllocBuffer))
    local_bytes = sum(bytes_of(x) for x in arrays if x.scope().startswith("shared"))
    before = [HALF] * _uses("half", text) + [SUB_GROUPS] * bool(lanes)
    parts = (*before, *definitions.values())
    return OpenClKernel(symbol, kernel, launch.grid, launch.block, local_bytes, text, parts)


def opencl_source(kernels: Sequence[OpenClKernel]) -> str:
    definitions = dict.fromkeys(text for kernel in kernels for text in kernel.definitions)
    return "\n".join([*definitions, *(kernel.text for kernel in kernels)])
