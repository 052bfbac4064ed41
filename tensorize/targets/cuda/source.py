"""From scheduled TensorIR to CUDA source."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx

from tensorize.targets.simt.lowering import DeviceFunction, device_function
from tensorize.workarounds.cuda_printer import printable


def tvm_target(chip: str) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": chip}, host="llvm")


def lower(symbol: str, function: Any, chip: str) -> DeviceFunction:
    launch = device_function(symbol, function, tvm_target(chip))
    module = tvm.IRModule({symbol: printable(launch.function)})
    module = tirx.transform.LowerIntrin()(tirx.transform.BF16StorageLegalize()(module))
    return replace(launch, function=module[symbol])


def cuda_source(functions: Sequence[DeviceFunction], chip: str) -> str:
    module = tvm.IRModule({x.symbol: x.function for x in functions})
    built = tvm.get_global_func("target.build.cuda")(module, tvm_target(chip))
    return str(built.inspect_source("cuda"))
