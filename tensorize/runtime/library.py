"""A model's machine code in this process, loaded from memory and unloaded with its last user."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import importlib.util
import weakref
from pathlib import Path
from typing import Any

from tensorize.runtime.native import _native
from tensorize.support.errors import MissingToolError


class Library:
    """Its attributes are its functions, which must not outlive it."""

    def __init__(self, content: bytes, needs_tvm: bool = True) -> None:
        as_module = _load_tvm_runtime() if needs_tvm else None
        self.handle, name = _native.open_library(content)
        weakref.finalize(self, _ctypes.dlclose, self.handle).atexit = False
        self._code = ctypes.CDLL(name, handle=self.handle)
        # Loading it as a module gives it TVM's functions by name.
        self._module = as_module and as_module(name, "so")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._code, name)

    def __getitem__(self, name: str) -> Any:
        return self._code[name]


@functools.cache
def _load_tvm_runtime() -> Any:
    """Without the second that importing TVM's compiler takes. It gives TVM's loader."""
    if not ((package := importlib.util.find_spec("tvm")) and package.origin):
        raise MissingToolError(
            "This artifact calls TVM's runtime, which is not installed. Install tensorize with "
            "its dependencies, or compile the model again with this release."
        )
    import tvm_ffi  # these libraries link with its own

    folder = Path(package.origin).with_name("lib")
    ctypes.CDLL(str(folder / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(folder / "libtvm_runtime_extra.so"))
    return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
