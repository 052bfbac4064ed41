"""TVM's walk over its IR takes callbacks only. This gives the nodes as a list."""

from typing import Any

import tvm_ffi


def collect(node: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found
