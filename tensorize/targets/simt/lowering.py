"""From scheduled TensorIR to the device's function and its launch.

The kernels place their own barriers and buffers. TVM's usual pipeline would move both, and its
simplifier changes the rounding of floats, so only the passes that code generation needs are run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.ir import Call

from tensorize.kernels.float8 import without_float8
from tensorize.tir.expressions import call_name, collect
from tensorize.workarounds.cuda_printer import with_plain_names
from tensorize.workarounds.hidden_nodes import with_flat_buffers
from tensorize.workarounds.values import with_exact_values


@dataclass(frozen=True, eq=False)
class DeviceFunction:
    symbol: str
    function: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int

    def facts(self, unit: str) -> dict[str, Any]:
        """What an executor needs to launch it from the files named `unit`."""
        sizes = {"grid": list(self.grid), "block": list(self.block)}
        return {"file": unit, **sizes, "shared_bytes": self.shared_bytes}


class Unit(NamedTuple):
    """What a vendor's tools make of one source file."""

    # What the artifact stores, by suffix.
    files: Mapping[str, bytes]
    # For each kernel: its "registers", its "spill_bytes", and whatever else the tools say.
    usage: Mapping[str, Mapping[str, int]]
    disassembly: str | None = None
    warnings: Sequence[str] = ()


def launches_in(function: Any) -> list[Any]:
    return [x for x in collect(function.body, Call) if call_name(x) == "call_ffi_kernel"]


def device_function(
    symbol: str, function: Any, tvm_target: Any, uses_llvm: bool = False
) -> DeviceFunction:
    """The function's one launch. The result takes the same arguments, in the same order.

    Its intrinsics are not lowered yet, so that a vendor can rewrite them first.
    """
    function = with_exact_values(function, uses_llvm)
    function = function.with_body(without_float8(function.body))
    attributes = {"global_symbol": "host", "target": tvm_target}
    module = tvm.IRModule({"host": with_plain_names(function).with_attr(attributes)})
    for step in (
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.ConvertSSA(),
        lambda old: tvm.IRModule({"host": with_flat_buffers(old["host"])}),
        tirx.transform.NarrowDataType(32),
        tirx.transform.SplitHostDevice(),
    ):
        module = step(module)
    host, kernel = module["host"], module["host_kernel"]
    (launch,) = launches_in(host)
    tags = list(launch.attrs.launch_params)
    sizes = dict(zip(tags, map(int, list(launch.args)[-len(tags) :]), strict=True))

    parameters = _in_callers_order(host, list(launch.args)[1:], kernel.params)
    kernel = tirx.PrimFunc(parameters, kernel.body, attrs=kernel.attrs)
    # TVM promises for every kernel that no other thread writes what it reads.
    is_restricted = bool(function.attrs.get("tirx.noalias", False))
    return DeviceFunction(
        symbol,
        kernel.with_attr({"global_symbol": symbol, "tirx.noalias": is_restricted}),
        grid=tuple(sizes.get(f"blockIdx.{axis}", 1) for axis in "xyz"),
        block=tuple(sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz"),
        shared_bytes=sizes.get("tirx.use_dyn_shared_memory", 0),
    )


def _in_callers_order(host: Any, arguments: list[Any], parameters: Sequence[Any]) -> list[Any]:
    """TVM sorts a kernel's parameters by name, and drops those that are not used."""
    views = {x.buffer: x.data for x in collect(host.body, tirx.DeclBuffer)}

    def owner(address: Any) -> Any:
        buffer = address.args[0] if isinstance(address, Call) else address
        return owner(views[buffer]) if buffer in views else buffer

    taken = {owner(x): parameter for x, parameter in zip(arguments, parameters, strict=False)}
    ordered = [taken.pop(x, tirx.Var(x.name, "handle")) for x in host.params]
    if taken or len(set(ordered) & set(parameters)) < len(parameters):
        raise ValueError("its launch takes something other than each tensor once")
    return ordered
