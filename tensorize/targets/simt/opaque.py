"""Compile TensorIR that is no list of loop nests, with TVM's own pipeline.

A function that binds threads is launched as it says. Any other runs in a single thread.
"""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call

from tensorize.graph.ir import Opaque
from tensorize.kernels.float8 import is_float8
from tensorize.kernels.kernel import Code, Scratch
from tensorize.kernels.simt.device import Device
from tensorize.support.errors import TensorizeError
from tensorize.targets.simt.lowering import DeviceFunction, launches_in
from tensorize.tir.expressions import bytes_of, call_name, collect, constant, dtype_of, rewrite
from tensorize.workarounds.values import safe_to_simplify
from tensorize.workarounds.walk import mapped

HOST_CALLS = {"tvm_call_packed", "tvm_call_cpacked"}
LLVM_CALLS = {"call_llvm_intrin", "call_llvm_pure_intrin"}
# The passes that make a host function, which `device_function` replaces.
LAST_PASSES = [
    "tirx.SplitHostDevice",
    "tirx.MakePackedAPI",
    "tirx.FP8StorageLegalize",
    "tirx.BF16StorageLegalize",
]
HOST_WORK = (tirx.For, tirx.While, tirx.IfThenElse, tirx.BufferStore, tirx.AllocBuffer)


def opaque_kernel(
    node: Opaque,
    chip: str,
    device: Device,
    tvm_target: Any,
    lower: Callable[[str, Any], DeviceFunction],
    uses_llvm: bool,
) -> Code:
    """`chip` is as `--target` spells it. `lower` is the vendor's, and is tried on the result."""

    def refuse(why: str) -> TensorizeError:
        return TensorizeError(
            f"{node.source} cannot run on {chip}: {why}. Write it as loop nests that each "
            "define a whole tensor, or as one launch within the chip's limits, or use a CPU target."
        )

    function = _at_offset_zero(node.function)
    if any(_is_for_the_host(call, uses_llvm) for call in collect(function.body, Call)):
        raise refuse("it calls a function of the host")
    if any(map(is_float8, collect(function, tirx.Var))):
        raise refuse("it holds 8-bit floats")
    is_serial = not _binds_threads(function.body)
    function = safe_to_simplify(function, uses_llvm)
    try:
        function = _lowered(_in_one_thread(function) if is_serial else function, tvm_target)
        scratch = _global_allocations(function) if is_serial else []
        function = _with_parameters(function, scratch)
        host = tirx.transform.SplitHostDevice()(tvm.IRModule({"main": function}))["main"]
        if len(launches_in(host)) != 1 or collect(host.body, HOST_WORK):
            raise refuse("it is not exactly one launch")
        launch = lower("trial", function)
    except (RuntimeError, ValueError, TypeError) as error:
        raise refuse(f"TVM reports '{str(error).strip().splitlines()[-1]}'") from None
    threads = launch.block[0] * launch.block[1] * launch.block[2]
    if threads > device.threads or launch.shared_bytes > device.shared_bytes:
        raise refuse(f"a block takes {threads} threads and {launch.shared_bytes} shared bytes")
    extra = (Scratch(bytes_of(buffer)) for buffer in scratch)
    return Code(function, (*range(len(node.arguments)), *extra))


def _is_for_the_host(call: Any, uses_llvm: bool) -> bool:
    """A device that LLVM compiles for has intrinsics of its own, and takes the general ones."""
    if call_name(call) not in LLVM_CALLS:
        return call_name(call) in HOST_CALLS
    name = tvm.target.codegen.llvm_get_intrinsic_name(int(call.args[0]))
    return not uses_llvm or name.startswith(("llvm.x86.", "llvm.aarch64."))


def _at_offset_zero(function: Any) -> Any:
    offsets = {x.ty.elem_offset for x in function.params if isinstance(x.ty.elem_offset, tirx.Var)}
    return rewrite(function, tirx.Var, lambda x: constant(0, dtype_of(x)) if x in offsets else x)


def _binds_threads(body: Any) -> bool:
    return any(x.kind == tirx.ForKind.THREAD_BINDING for x in collect(body, tirx.For)) or any(
        x.attr_key == "thread_extent" for x in collect(body, tirx.AttrStmt)
    )


def _in_one_thread(function: Any) -> Any:
    def serial(loop: Any) -> Any:
        kind = tirx.ForKind.SERIAL
        return tirx.For(loop.loop_var, loop.min, loop.extent, kind, loop.body, step=loop.step)

    module = tvm.IRModule({"main": function.with_body(rewrite(function.body, tirx.For, serial))})
    for name in ("LowerInitBlock", "ConvertBlocksToOpaque", "LowerMatchBuffer", "LowerOpaqueBlock"):
        module = getattr(tvm.s_tir.transform, name)()(module)
    thread = tirx.IterVar(None, tirx.Var("only", "int32"), tirx.IterVar.ThreadIndex, "threadIdx.x")
    launch = tirx.AttrStmt(thread, "thread_extent", tirx.const(1, "int32"), module["main"].body)
    return module["main"].with_body(launch)


def _lowered(function: Any, tvm_target: Any) -> Any:
    attributes = {"global_symbol": "main", "target": tvm_target, "tirx.noalias": False}
    module = tvm.IRModule({"main": function.with_attr(attributes)})
    # Sharing storage would mix the types of buffers, which then fail to print.
    options = {"tirx.disable_storage_rewrite": True}
    with tvm.transform.PassContext(config=options, disabled_pass=LAST_PASSES):
        pipeline, _, _ = tirx.get_tir_pipeline("s_tir")
        return tirx.transform.LowerWarpMemory()(pipeline(module))["main"]


def _global_allocations(function: Any) -> list[Any]:
    buffers = (x.buffer for x in collect(function.body, tirx.AllocBuffer))
    return [buffer for buffer in buffers if buffer.scope() == "global"]


def _with_parameters(function: Any, allocated: list[Any]) -> Any:
    def dropped(statement: Any) -> Any:
        return tirx.Evaluate(0) if statement.buffer in set(allocated) else statement

    body = mapped(function.body, (tirx.AllocBuffer, dropped))
    return tirx.PrimFunc([*function.params, *allocated], body, attrs=function.attrs)
