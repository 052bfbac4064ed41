"""Map the contractions of a model on matrix instructions."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorize.support.errors import TensorizeError

if TYPE_CHECKING:
    from tensorize import backend
    from tensorize.api import (
        check,
        compile,
        decoder,
        export,
        pipeline,
        profile,
        run_ptx,
        save,
        schedule_rules,
        tensor_core,
        tune,
        verify,
    )
    from tensorize.emulate.simt.cuda.tensor_map import TensorMap
    from tensorize.executors import load
    from tensorize.intrin.outside import OutsideInstruction as Instruction
    from tensorize.intrin.registry import instruction, register

__all__ = [
    "Instruction",
    "TensorMap",
    "TensorizeError",
    "backend",
    "check",
    "compile",
    "decoder",
    "export",
    "instruction",
    "load",
    "pipeline",
    "profile",
    "register",
    "run_ptx",
    "save",
    "schedule_rules",
    "tensor_core",
    "tune",
    "verify",
]

# `load` needs only NumPy.
_HOMES = {"instruction": "intrin.registry", "register": "intrin.registry", "load": "executors"}
_HOMES["TensorMap"] = "emulate.simt.cuda.tensor_map"


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that `tensorize --help` waits for none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'tensorize' has no attribute '{name}'")
    if name == "backend":
        return importlib.import_module("tensorize.backend")
    # The instructions are slow to load, and a compile that is cached has no need of them.
    if name == "Instruction":
        return importlib.import_module("tensorize.intrin.outside").OutsideInstruction
    return getattr(importlib.import_module(f"tensorize.{_HOMES.get(name, 'api')}"), name)
