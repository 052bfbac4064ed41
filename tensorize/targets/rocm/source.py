"""From scheduled TensorIR to LLVM IR, which is to AMD's chips what CUDA source is to NVIDIA's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call, TensorLoad

from tensorize.kernels.simt.program import STAYS_ROLLED
from tensorize.support.integers import ceil_div
from tensorize.targets.rocm.chips import SIMDS, Architecture
from tensorize.targets.rocm.dialect import shuffle
from tensorize.targets.rocm.functions import with_definitions, without_library_calls
from tensorize.targets.simt.lowering import DeviceFunction, device_function
from tensorize.tir.expressions import (
    COMPARISONS,
    call_name,
    cast,
    collect,
    constant,
    dtype_of,
    substitute,
)
from tensorize.workarounds.amd_ir import BFLOAT, ROLLED, UNROLLED, repaired
from tensorize.workarounds.llvm_process import run_llvm
from tensorize.workarounds.value_lets import without_value_lets
from tensorize.workarounds.walk import mapped

SHORT_LOOP = 12
# The lane that each of TVM's shuffles reads, within a group of `width`.
SHUFFLES: dict[str | None, Callable[..., Any]] = {
    "tvm_warp_shuffle": lambda own, n, width: own // width * width + n % width,
    "tvm_warp_shuffle_xor": lambda own, n, width: own ^ n,
    "tvm_warp_shuffle_up": lambda own, n, width: tirx.Select(own % width >= n, own - n, own),
    "tvm_warp_shuffle_down": lambda own, n, width: tirx.Select(
        own % width + n < width, own + n, own
    ),
}


def llvm_target(chip: Architecture) -> dict[str, Any]:
    return {"kind": "llvm", "mtriple": "amdgcn-amd-amdhsa", "mcpu": chip.name}


def tvm_target(chip: Architecture) -> Any:
    """For the passes over TensorIR, which need only a GPU whose lanes exchange values.

    Making a `rocm` target prints a warning where ROCm is not installed.
    """
    limits = {"thread_warp_size": chip.generation.lanes, "max_num_threads": 1024}
    return tvm.target.Target({"kind": "metal", **limits}, host="llvm")


def lower(symbol: str, function: Any, chip: Architecture) -> DeviceFunction:
    launch = device_function(symbol, function, tvm_target(chip), uses_llvm=True)
    numbers = count()

    def named(loop: Any) -> Any:
        is_unrolled = loop.kind == tirx.ForKind.UNROLLED
        if not (is_unrolled or STAYS_ROLLED in loop.annotations or _is_short_main_loop(loop)):
            return loop
        name = f"{UNROLLED if is_unrolled else ROLLED}_{next(numbers)}"
        counter = tirx.Var(name, loop.loop_var.ty)
        body = substitute(loop.body, {loop.loop_var: counter})
        return tirx.For(counter, loop.min, loop.extent, tirx.ForKind.SERIAL, body, step=loop.step)

    rules = [
        (tirx.For, named),
        (Call, _call),
        ((TensorLoad, tirx.BufferStore), _in_one_access),
        (COMPARISONS, _of_integers),
    ]
    body = mapped(without_library_calls(launch.function.body), *rules)
    function = without_value_lets(launch.function.with_body(body))
    module = tvm.IRModule({symbol: function.with_attr("target", tvm.target.Target("llvm"))})
    for step in (
        tirx.transform.BF16StorageLegalize(),
        tirx.transform.ConvertSSA(),
        tirx.transform.LowerIntrin(),
    ):
        module = step(module)
    return replace(launch, function=module[symbol])


def _is_short_main_loop(loop: Any) -> bool:
    """LLVM would unroll it, and then run out of registers."""
    is_short = isinstance(loop.extent, tirx.IntImm) and int(loop.extent) < SHORT_LOOP
    return is_short and "tvm_storage_sync" in map(call_name, collect(loop.body, Call))


def _in_one_access(access: Any) -> Any:
    """A vector is read element by element unless its index is a bare ramp."""
    if access.indices[0].ty.dtype.lanes == 1:
        return access
    indices = [tvm.sym.Analyzer().simplify(access.indices[0])]
    if isinstance(access, TensorLoad):
        return tirx.BufferLoad(access.source, indices)
    return tirx.BufferStore(access.buffer, access.value, indices)


def _of_integers(comparison: Any) -> Any:
    """TVM compares two bools as if they were floats."""
    dtype = dtype_of(comparison.a)
    if not dtype.startswith("bool"):
        return comparison
    sides = (tirx.Cast(dtype.replace("bool", "uint8"), x) for x in (comparison.a, comparison.b))
    return type(comparison)(*sides)


def _call(call: Any) -> Any:
    name = call_name(call)
    if name in SHUFFLES:
        _, value, operand, width, _ = call.args
        return shuffle(value, lambda own: SHUFFLES[name](own, cast("int32", operand), width))
    if name == "tvm_warp_activemask":  # only the shuffles' unused argument
        return constant(0, dtype_of(call))
    if name != "call_llvm_pure_intrin" or not any(map(_is_bfloat, call.args)):
        return call
    number, *arguments = call.args
    intrinsic = tvm.target.codegen.llvm_get_intrinsic_name(int(number))
    bits = (x.args[0] if _is_bfloat(x) else x for x in arguments)
    return tirx.call_pure_extern(call.ty, BFLOAT + intrinsic, *bits)


def _is_bfloat(value: Any) -> bool:
    return call_name(value) == "reinterpret" and dtype_of(value).startswith("bfloat16")


def llvm_source(functions: Sequence[DeviceFunction], chip: Architecture) -> str:
    """May raise `LlvmFailure`."""
    module = tvm.IRModule({x.symbol: x.function for x in functions})
    made = run_llvm("generate", tvm.ir.save_json(module), llvm_target(chip) | {"opt-level": 0})
    attributes = {x.symbol: _attributes(x, chip) for x in functions}
    return with_definitions(repaired(made["ll"].decode(), attributes))


def _attributes(function: DeviceFunction, chip: Architecture) -> str:
    threads = function.block[0] * function.block[1] * function.block[2]
    attributes = {"target-cpu": chip.name, "amdgpu-flat-work-group-size": f"{threads},{threads}"}
    # LLVM does not see dynamic shared memory, and would save registers for waves that cannot fit.
    if function.shared_bytes:
        least = ceil_div(threads, chip.generation.lanes * SIMDS)
        most = chip.generation.occupancy(threads, function.shared_bytes)
        attributes["amdgpu-waves-per-eu"] = f"{least},{max(least, most)}"
    return " ".join(f'"{key}"="{value}"' for key, value in attributes.items())
