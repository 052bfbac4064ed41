"""A launch plan, loaded on a GPU. Bundles carry this file, so it imports no artifact."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_uint64, c_void_p
from typing import Any

import numpy as np

from tensorize.errors import MissingToolError
from tensorize.runtime.cuda.context import Context, Owned, image_kind
from tensorize.runtime.cuda.driver import CONSTANTS, DriverError

NEWER_DRIVER_NEEDED = (
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    "CUDA_ERROR_INVALID_IMAGE",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
)
EVERY = slice(None)


class LoadedPlan:
    """`steps` are an artifact's, or the same as lists."""

    def __init__(
        self,
        context: Context,
        facts: Mapping[str, Any],
        files: Mapping[str, bytes],
        steps: Sequence[Any],
        weights: np.ndarray,
        arena_bytes: int,
    ) -> None:
        self._context, self._steps = context, steps
        self._facts = {symbol: facts["kernels"][symbol] for symbol, _, _ in steps}
        kind = image_kind(context.gpu, facts)
        units = dict.fromkeys(kernel["file"] for kernel in self._facts.values())
        self._modules = {unit: self._load(files[f"{unit}.{kind}"]) for unit in units}
        self._functions = {symbol: self._find(symbol) for symbol in self._facts}
        self.arena, self._weights = context.allocate(arena_bytes), context.allocate(weights.nbytes)
        context.upload(self._weights.handle, weights)
        context.synchronize()

    def enqueue(self, inputs: Sequence[int], outputs: Sequence[int], steps: slice = EVERY) -> None:
        """Launch the steps, with the inputs and outputs at these device addresses."""
        tensors = {"input": inputs, "output": outputs}
        blocks = {"arena": self.arena.handle, "weights": self._weights.handle}
        for symbol, places, _ in self._steps[steps]:
            addresses = [
                tensors[region][at] if region in tensors else blocks[region] + at
                for region, at, _ in places
            ]
            self._launch(symbol, addresses)

    def _launch(self, symbol: str, addresses: Sequence[int]) -> None:
        kernel, values = self._facts[symbol], [c_uint64(address) for address in addresses]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = (*kernel["grid"], *kernel["block"], kernel["shared_bytes"])
        function, stream = self._functions[symbol], self._context.stream
        self._context.driver.call("cuLaunchKernel", function, *sizes, stream, pointers, None)

    def _load(self, image: bytes) -> Owned:
        driver = self._context.driver
        try:
            module = driver.get(c_void_p, "cuModuleLoadData", image + b"\0")
        except DriverError as error:
            if error.name not in NEWER_DRIVER_NEEDED:
                raise
            raise MissingToolError(
                f"The driver, for CUDA {driver.version[0]}.{driver.version[1]}, cannot load these "
                f"kernels ({error.name}). Upgrade it, or build them with an nvcc no newer than "
                f"that, for --target cuda:sm_{self._context.gpu.capability}."
            ) from None
        return Owned(self._context, module, "cuModuleUnload")

    def _find(self, symbol: str) -> int:
        driver, kernel = self._context.driver, self._facts[symbol]
        module = self._modules[kernel["file"]].handle
        function = driver.get(c_void_p, "cuModuleGetFunction", module, symbol.encode())
        if kernel["shared_bytes"]:
            limit = CONSTANTS["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"]
            driver.call("cuFuncSetAttribute", function, limit, kernel["shared_bytes"])
        return function
