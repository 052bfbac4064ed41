"""FlattenBuffer leaves a constant vector index as a sum, which is then accessed lane by lane.

LLVM keeps such a buffer in scalar registers, even if it holds a loop's accumulators.
"""

from typing import Any

from tvm import tirx

from tensorize.workarounds.walk import mapped


def _joined(node: Any) -> Any:
    if isinstance(node.a, tirx.Broadcast) and isinstance(node.b, tirx.Ramp):
        return tirx.Ramp(node.a.value + node.b.base, node.b.stride, node.b.lanes)
    return node


def with_whole_vectors(function: Any) -> Any:
    return function.with_body(mapped(function.body, (tirx.Add, _joined)))
