"""cuBLAS's matrix product, as a peer to time against. Bundles carry this file."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from ctypes import POINTER, byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorize.runtime.cuda.context import CudaContext
from tensorize.runtime.gpu.context import Owned
from tensorize.runtime.gpu.timing import Job, holding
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


class Products:
    """Made-up operands on the device, and room for the result unless that is given."""

    def __init__(
        self, cublas: Cublas, context: CudaContext, gemm: Gemm, result: Owned | None = None
    ) -> None:
        self._cublas, self._context, self._gemm = cublas, context, gemm
        random, values = np.random.default_rng(0), np.array([-3, -2, -1, 1, 2, 3], "int8")
        self._operands = [random.choice(values, (gemm.batch, x, gemm.k)) for x in (gemm.m, gemm.n)]
        self._result = np.empty((gemm.batch, gemm.m, gemm.n), TYPES[gemm.dtype].result_dtype)
        self._held = [
            holding(context, _stored(x, gemm.dtype.partition("_to_")[0])) for x in self._operands
        ]
        self._held.append(result or context.allocate(self._result.nbytes))

    def checked_jobs(self, then: Job = lambda: None) -> list[Job]:
        """One for each layout of B that cuBLAS takes, once its result is seen to be right."""
        context, (a, b), c, jobs = self._context, self._operands, self._result, list[Job]()
        for along_k in (True, False):

            def job(along_k: bool = along_k) -> None:
                left, right, result = (x.handle for x in self._held)
                self._cublas.enqueue(self._gemm, left, right, result, along_k)
                then()

            context.fill(self._held[2].handle, 0xFF, c.nbytes)
            try:
                job()
            except MissingToolError:  # int8 has few layouts and alignments
                if jobs or along_k:
                    continue
                raise
            context.download(c, self._held[2].handle)
            context.synchronize()
            column = b[-1, -1] if along_k else b[-1].reshape(self._gemm.k, -1)[:, -1]
            # float16 holds only the smaller of these sums exactly.
            share = 2e-3 * (c.dtype == "float16")
            if not np.allclose(c[-1, :, -1], a[-1] @ column.astype("int64"), share, 1e3 * share):
                raise MissingToolError("cuBLAS's result differs from NumPy's")
            jobs.append(job)
        return jobs


def _stored(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (values.astype("float32").view("uint32") >> 16).astype("uint16")
    return values.astype("float32" if dtype == "tf32" else dtype)


def _open() -> ctypes.CDLL:
    for name in LIBRARIES:
        wheels = [path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}")]
        for candidate in (name, *map(str, wheels)):
            with suppress(OSError):
                return ctypes.CDLL(candidate)
    raise MissingToolError("libcublas was not found; put its folder in LD_LIBRARY_PATH")
