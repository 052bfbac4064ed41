"""TVM imports PyTorch if it can, which takes a second that most commands have no use for."""

import sys
from typing import Any


class _Refusal:
    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        specs = (getattr(sys.modules.get(x), "__spec__", None) for x in ("tvm", "tvm_ffi"))
        if name == "torch" and any(getattr(x, "_initializing", False) for x in specs):
            raise ModuleNotFoundError(name=name)


def keep_torch_from_tvm() -> None:
    """Only for a process of our own: in a user's, TVM may be given PyTorch's tensors."""
    sys.meta_path.insert(0, _Refusal)
