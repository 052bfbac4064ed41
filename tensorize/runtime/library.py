"""A model's machine code in this process, loaded from memory and unloaded with its last user."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import importlib.util
import itertools
import os
import threading
import weakref
from pathlib import Path
from typing import Any

from tensorize.support.errors import MissingToolError
from tensorize.support.files import path_of

_numbers = itertools.count(1)
# Those that cannot be unloaded wait here, by their content, for the next model that has it.
_spare: dict[bytes, list[tuple[ctypes.CDLL, Any]]] = {}
# Each borrows the same signal.
_stopping = threading.Lock()


class Library:
    """Its attributes are its functions, which must not outlive it."""

    def __init__(self, content: bytes, needs_tvm: bool = True) -> None:
        try:
            self._code, module = _spare[content].pop()
        except LookupError:
            self._code, module = _load(content, needs_tvm)
        weakref.finalize(self, _unload, content, self._code, module).atexit = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._code, name)

    def __getitem__(self, name: str) -> Any:
        return self._code[name]

    def stop(self, thread: int) -> None:
        """Try to make that thread's run fail, wherever its kernels are."""
        if hasattr(self._code, "tensorize_stop"):
            with _stopping:
                self._code.tensorize_stop(thread)


def _load(content: bytes, needs_tvm: bool) -> tuple[ctypes.CDLL, Any]:
    as_module = _load_tvm_runtime() if needs_tvm else None
    try:
        with open(os.memfd_create("tensorize-model"), "wb") as file:
            file.write(content)
            file.flush()
            code = ctypes.CDLL(name := _new_name(path_of(file.fileno())))
            # Loading it as a module gives it TVM's allocator, and TVM's functions by name.
            return code, as_module and as_module(name, "so")
    except OSError as error:
        raise MissingToolError(
            f"Cannot load the model's code: {error}. Check the process's limits (`ulimit -a`), "
            "or compile the model on this machine."
        ) from None


def _new_name(path: Path) -> str:
    """The loader takes a name that it knows for the same library, and descriptors are reused."""
    unique = f"{next(_numbers):b}".replace("0", "/").replace("1", "./")
    return f"{path.parent}/{unique}{path.name}"


def _unload(content: bytes, code: ctypes.CDLL, module: Any) -> None:
    if hasattr(code, "tensorize_end_threads"):
        code.tensorize_end_threads()
        _ctypes.dlclose(code._handle)
    else:  # an older artifact's threads cannot be waited for
        _spare.setdefault(content, []).append((code, module))


@functools.cache
def _load_tvm_runtime() -> Any:
    """Without the second that importing TVM's compiler takes. It gives TVM's loader."""
    import tvm_ffi  # these libraries link with its own

    package = importlib.util.find_spec("tvm")
    assert package is not None and package.origin is not None
    folder = Path(package.origin).with_name("lib")
    ctypes.CDLL(str(folder / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(folder / "libtvm_runtime_extra.so"))
    return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
