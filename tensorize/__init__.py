"""Map the contractions of a model on matrix instructions."""

import importlib
from typing import TYPE_CHECKING, Any

from tensorize.support.errors import TensorizeError

if TYPE_CHECKING:
    from tensorize import backend
    from tensorize.api import (
        Instruction,
        check,
        compile,
        instruction,
        load,
        pipeline,
        profile,
        register,
        tensor_core,
        tune,
        verify,
    )

__all__ = [
    "Instruction",
    "TensorizeError",
    "backend",
    "check",
    "compile",
    "instruction",
    "load",
    "pipeline",
    "profile",
    "register",
    "tensor_core",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The functions load on first use, so that `tensorize --help` waits for none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'tensorize' has no attribute '{name}'")
    if name == "backend":
        return importlib.import_module("tensorize.backend")
    from tensorize import api

    return getattr(api, name)
