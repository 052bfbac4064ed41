"""From scheduled TensorIR to CUDA source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from tensorize.kernels.ring.kernel import CLUSTER, PERSISTENT
from tensorize.targets.cuda import tensor_maps
from tensorize.targets.simt.lowering import DeviceFunction, device_function
from tensorize.workarounds.cuda_printer import printable


@dataclass(frozen=True, eq=False)
class FedFunction(DeviceFunction):
    """One with a ring."""

    tensor_maps: list[dict[str, Any]]
    # Whether any smaller grid of whole clusters does the same work.
    is_persistent: bool
    cluster: int

    def facts(self, unit: str) -> dict[str, Any]:
        own = {"tensor_maps": self.tensor_maps, "persistent": self.is_persistent}
        return super().facts(unit) | own | {"cluster": self.cluster}


def tvm_target(chip: str) -> Any:
    return tvm.target.Target({"kind": "cuda", "arch": chip}, host="llvm")


def lower(symbol: str, function: Any, chip: str) -> DeviceFunction:
    grid = bool(function.attrs.get(PERSISTENT, False)), int(function.attrs.get(CLUSTER, 1))
    function, maps = tensor_maps.numbered(function)
    launch = device_function(symbol, function, tvm_target(chip))
    module = tvm.IRModule({symbol: printable(launch.function)})
    module = tirx.transform.LowerIntrin()(tirx.transform.BF16StorageLegalize()(module))
    if not maps:
        return replace(launch, function=module[symbol])
    function = tensor_maps.with_parameters(module[symbol], len(maps))
    return FedFunction(
        **vars(launch) | {"function": function},
        tensor_maps=maps,
        is_persistent=grid[0],
        cluster=grid[1],
    )


def cuda_source(functions: Sequence[DeviceFunction], chip: str) -> str:
    module = tvm.IRModule({x.symbol: x.function for x in functions})
    built = tvm.get_global_func("target.build.cuda")(module, tvm_target(chip))
    source = str(built.inspect_source("cuda"))
    for x in functions:  # TVM knows only clusters that are chosen at the launch
        if isinstance(x, FedFunction) and x.cluster > 1:
            source = source.replace(f" {x.symbol}(", f" __cluster_dims__({x.cluster}) {x.symbol}(")
    return source
