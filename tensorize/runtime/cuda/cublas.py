"""cuBLAS's matrix product, as a peer to time against. Bundles carry this file."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from ctypes import POINTER, byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from tensorize.runtime.cuda.context import CudaContext
from tensorize.support.errors import MissingToolError

LIBRARIES = ("libcublas.so.13", "libcublas.so.12")
# What NVIDIA recommends for Hopper, the most of any chip.
WORKSPACE_BYTES = 32 << 20
_matrix = (c_void_p, c_int, c_int)
_matrices = (*_matrix, c_longlong)
_head = (c_void_p, *[c_int] * 5, c_void_p)
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (POINTER(c_void_p),),
    "cublasGetVersion_v2": (c_void_p, POINTER(c_int)),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmEx": (*_head, *_matrix, *_matrix, c_void_p, *_matrix, c_int, c_int),
    "cublasGemmStridedBatchedEx": (*_head, *_matrices * 2, c_void_p, *_matrices, *[c_int] * 3),
}
DEFAULT_ALGORITHM = -1


class Types(NamedTuple):
    # Two of cudaDataType, and a cublasComputeType_t.
    operand: int
    result: int
    compute: int
    scalar: Any
    result_dtype: str


TYPES = {
    "float16": Types(2, 0, 68, c_float, "float32"),
    # As a layer of a model is run: the sums are float32 all the same.
    "float16_to_float16": Types(2, 2, 68, c_float, "float16"),
    "bfloat16": Types(14, 0, 68, c_float, "float32"),
    "tf32": Types(0, 0, 77, c_float, "float32"),
    "float32": Types(0, 0, 68, c_float, "float32"),
    "float64": Types(1, 1, 70, c_double, "float64"),
    "int8": Types(3, 10, 72, c_int, "int32"),
}


class Gemm(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    dtype: str


class Cublas:
    """It lasts as long as the process. Make and use it within `context.current()`."""

    def __init__(self, context: CudaContext) -> None:
        self._library, self._handle, version = _open(), c_void_p(), c_int()
        for name, parameters in PROTOTYPES.items():
            getattr(self._library, name).argtypes = parameters
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasGetVersion_v2", self._handle, byref(version))
        self._call("cublasSetStream_v2", self._handle, context.stream)
        # With a workspace of its own it allocates nothing, so its calls can be captured.
        self._workspace = context.allocate(WORKSPACE_BYTES)
        self._call("cublasSetWorkspace_v2", self._handle, self._workspace.handle, WORKSPACE_BYTES)
        self.version = version.value

    def enqueue(self, gemm: Gemm, a: int, b: int, c: int, b_along_k: bool) -> None:
        """Row-major C[m, n] from A[m, k], and B as [n, k] or else as [k, n]."""
        (batch, m, n, k, _), types = gemm, TYPES[gemm.dtype]
        one, zero = byref(types.scalar(1)), byref(types.scalar(0))
        # cuBLAS is column-major, where this is the product of B and A.
        head = (self._handle, int(b_along_k), 0, n, m, k, one)
        first, second = (b, types.operand, k if b_along_k else n), (a, types.operand, k)
        result, tail = (c, types.result, n), (types.compute, DEFAULT_ALGORITHM)
        if batch == 1:
            self._call("cublasGemmEx", *head, *first, *second, zero, *result, *tail)
        else:
            matrices = (*first, n * k, *second, m * k, zero, *result, m * n, batch)
            self._call("cublasGemmStridedBatchedEx", *head, *matrices, *tail)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise MissingToolError(f"{function} failed with status {status}")


def _open() -> ctypes.CDLL:
    for name in LIBRARIES:
        wheels = [path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")]
        for candidate in (name, *map(str, wheels)):
            with suppress(OSError):
                return ctypes.CDLL(candidate)
    raise MissingToolError("libcublas was not found; put its folder in LD_LIBRARY_PATH")
