"""Made-up inputs: the same every time, and sensible for what the model does with them."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from tensorize.frontend.workload import Arrays
from tensorize.runtime.tensors import as_array
from tensorize.sizes import typical
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.support.memory import aligned_bytes, check_room

# Wide integers are usually counts or lengths, so they stay small.
_SMALL = 8


def made_up_inputs(specs: Iterable[TensorSpec], *, positive: bool = False) -> dict[str, np.ndarray]:
    """`positive` suits a model that takes roots or logarithms of its inputs."""
    specs = [replace(spec, shape=tuple(map(typical, spec.shape))) for spec in specs]
    check_room(sum(spec.nbytes for spec in specs))
    return {spec.name: aligned(_values(spec, positive), spec.dtype) for spec in specs}


def as_arrays(inputs: Mapping[str, Any] | None) -> dict[str, np.ndarray] | None:
    """The user's inputs, as every reference takes them."""
    if inputs is None:
        return None
    if not isinstance(inputs, Mapping):
        raise TensorizeError(f"The inputs are a {type(inputs).__name__}. Give a dict by name.")
    arrays = {}
    for name, value in inputs.items():
        array = as_array(value, name)
        arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return arrays


def shapes_of(arrays: Arrays | None) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in (arrays or {}).items()}


def carrier_type(dtype: str) -> str:
    """The type in which values travel in a .npz file: their own, if NumPy has it."""
    if np.dtype(dtype).type.__module__ == "numpy":
        return dtype
    return "float32" if "float" in dtype else "int8"


def from_carriers(arrays: Arrays, specs: Iterable[TensorSpec]) -> dict[str, np.ndarray]:
    """Convert the arrays that stand for a type that NumPy lacks."""
    converted = dict(arrays)
    for spec in specs:
        array, carrier = arrays.get(spec.name), carrier_type(spec.dtype)
        if array is None or carrier == spec.dtype or array.dtype.name == spec.dtype:
            continue
        if array.dtype.name != carrier:
            raise TensorizeError(
                f"Input {spec.name} is {array.dtype}, and the model takes {spec.dtype}. "
                f"Give its values as {carrier}."
            )
        converted[spec.name] = array.astype(spec.dtype)
        if carrier == "int8" and (converted[spec.name].astype("int8") != array).any():
            raise TensorizeError(f"Input {spec.name} has values outside {spec.dtype}. Clip them.")
    return converted


def aligned(values: np.ndarray, dtype: str) -> np.ndarray:
    """A copy that starts on a cache line, so that no engine's speed is left to chance."""
    size = values.size * np.dtype(dtype).itemsize
    array = aligned_bytes(size).view(dtype).reshape(values.shape)
    array[...] = values
    return array


def _values(spec: TensorSpec, positive: bool) -> np.ndarray:
    random = np.random.default_rng(zlib.crc32(spec.name.encode()))
    if "mask" in spec.name.lower() and spec.shape:
        length = spec.shape[-1]
        return np.broadcast_to(np.arange(length) < length - length // 8, spec.shape)
    if "float" in spec.dtype:
        values = random.random(spec.shape, "float64" if spec.dtype == "float64" else "float32")
        return np.asarray(values * 0.9 + 0.1 if positive else values * 2 - 1)
    if spec.dtype == "bool":
        return np.asarray(random.integers(0, 2, spec.shape, "int8"))
    limits = ml_dtypes.iinfo(np.dtype(spec.dtype))
    low, high = int(limits.min), int(limits.max)
    if spec.index_limit is not None:
        low, high = 0, max(0, min(spec.index_limit - 1, high))
    elif limits.bits > 16:
        low, high = 1, _SMALL
    integers = np.asarray(random.integers(low, high, spec.shape, "int64", endpoint=True))
    # What is no index may be a divisor.
    return integers if spec.index_limit is not None else np.where(integers, integers, 1)
