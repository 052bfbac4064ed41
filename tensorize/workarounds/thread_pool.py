"""TVM's thread pool, set up so that it leaves the process alone.

By default it starts half as many threads as there are processors, pins them and the calling
thread, and spins for half a second after each kernel. It reads these settings from the
environment only, so those that the user has not set are set when a model first runs.
"""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

import tvm_ffi

# About a millisecond: long enough to bridge the gap between two kernels.
SPIN_COUNT = 3000

_forked = False


@functools.cache
def runtime_library() -> ctypes.CDLL:
    """TVM's runtime, without the second that importing its compiler takes."""
    package = importlib.util.find_spec("tvm")
    assert package is not None and package.origin is not None
    folder = Path(package.origin).with_name("lib")
    runtime = ctypes.CDLL(str(folder / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(folder / "libtvm_runtime_extra.so"))
    return runtime


def pool_size(wanted: int) -> int:
    """Start the calling thread's pool, with `wanted` threads unless it has a size already."""
    if _forked:
        return 1
    os.environ.setdefault("TVM_NUM_THREADS", str(wanted))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", str(SPIN_COUNT))
    runtime_library()
    _watch_forks()
    return int(tvm_ffi.get_global_func("runtime.NumThreads")())


@functools.cache
def _watch_forks() -> None:
    """A forked child has the pool but not its threads, and would wait for them for ever."""
    os.register_at_fork(after_in_child=lambda: globals().update(_forked=True))
