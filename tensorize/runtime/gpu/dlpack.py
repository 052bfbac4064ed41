"""Borrow a DLPack tensor that lies on a GPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tensorize.runtime.dlpack import tensor_in
from tensorize.runtime.gpu.streams import Memories
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError

# DLPack's number for CUDA's default stream, whose handle is 0.
_DEFAULT_CUDA_STREAM, _CUDA = 1, 2


class DeviceTensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    nbytes: int
    # What keeps it alive: a capsule that is left unconsumed, or the tensor itself.
    owner: Any

    def overlaps(self, other: DeviceTensor) -> bool:
        start = max(self.address, other.address)
        return start < min(self.address + self.nbytes, other.address + other.nbytes)


def borrow(value: Any, spec: TensorSpec, role: str, gpu: Memories, stream: int) -> DeviceTensor:
    """Its producer makes the stream wait until it is written."""
    (kind, number), name = map(int, value.__dlpack_device__()), f"The {role} '{spec.name}'"
    if kind != gpu.managed and (kind, number) != (gpu.own, gpu.ordinal):
        where = f"GPU {number}" if kind == gpu.own else f"a device of DLPack type {kind}"
        raise TensorizeError(
            f"{name} is on {where}, and the model runs on GPU {gpu.ordinal}. "
            f"Move it there, or choose the GPU with {gpu.variable}."
        )
    try:
        capsule = value.__dlpack__(stream=stream or _DEFAULT_CUDA_STREAM * (gpu.own == _CUDA))
        tensor = tensor_in(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TensorizeError(
            f"{name} cannot be read by DLPack ({error}). Pass a plain tensor, "
            "such as one from .detach(), or a NumPy array."
        ) from None
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if tensor.dtype != spec.dtype:
        raise TensorizeError(
            f"{name} is {tensor.dtype}{list(shape)}, and the model takes "
            f"{spec.dtype}{list(spec.shape)}. Convert it."
        )
    if tensor.strides and 0 not in shape:
        for axis, extent in enumerate(shape):
            if extent > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise TensorizeError(
                    f"{name} is on the GPU and is not contiguous. "
                    "Pass a contiguous copy, as .contiguous() makes."
                )
    address = (tensor.data or 0) + tensor.byte_offset
    return DeviceTensor(address, shape, math.prod(shape) * spec.item_bytes, capsule)
