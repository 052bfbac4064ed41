"""PyTorch's tensors as NumPy arrays, and back."""

from __future__ import annotations

import ctypes

import numpy as np
import torch

from tensorize.sizes.tensors import name_narrow_types

TYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
name_narrow_types()


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def address_of(tensor: torch.Tensor) -> int:
    """Unlike `data_ptr`, it does not count as a write."""
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()


def memory_of(tensor: torch.Tensor, address: int, nbytes: int) -> np.ndarray:
    """Unlike `numpy`, it leaves the storage as it was. It keeps the tensor alive."""
    memory = (ctypes.c_char * nbytes).from_address(address or 1)
    vars(memory)["owner"] = tensor
    return np.frombuffer(memoryview(memory), np.uint8)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    plain = tensor.detach().cpu().resolve_neg().contiguous()
    array = memory_of(plain, address_of(plain), plain.nbytes).view(type_name(plain.dtype))
    return array.reshape(tuple(plain.shape))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    as_array(tensor)[...] = array
    return tensor
