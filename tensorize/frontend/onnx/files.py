"""Read an ONNX file and its tensors."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tensorize.errors import TensorizeError

_AGAIN = "Download or export it again."
_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> onnx.ModelProto:
    """The model in the file, without its external data."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise TensorizeError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise TensorizeError(f"{path} is a folder. Name the .onnx file.") from None
    except OSError as error:
        raise TensorizeError(
            f"{path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    if not content:
        raise TensorizeError(f"{path} is empty. {_AGAIN}")
    _refuse_pointer(path, content)
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        raise TensorizeError(f"{path} is truncated, or is not an ONNX model. {_AGAIN}") from None


def _refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise TensorizeError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def check_complete(model: onnx.ModelProto, label: str) -> None:
    """A file that is cut between two fields still parses."""
    for part, present in (("graph", model.HasField("graph")), ("opset list", model.opset_import)):
        if not present:
            raise TensorizeError(
                f"{label} has no {part}: it is truncated, or is not an ONNX model. {_AGAIN}"
            )
    if not all(isinstance(x.name, str) for x in (*model.graph.input, *model.graph.output)):
        raise TensorizeError(f"{label} has an input or output whose name is not UTF-8. {_AGAIN}")
    if not model.graph.output:
        raise TensorizeError(f"{label} has no outputs. Export it with at least one.")


def read_tensor(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, folder: Path | None
) -> np.ndarray:
    """`folder` holds the external data; there is none for a model that came from memory."""
    try:
        if isinstance(tensor, onnx.SparseTensorProto):
            return _dense(tensor, folder)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _read_external(tensor, folder)
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, IndexError):
        name = tensor.values.name if isinstance(tensor, onnx.SparseTensorProto) else tensor.name
        raise TensorizeError(
            f"The data of the tensor '{name}' does not fit its type and its shape, "
            f"{list(tensor.dims)}: the model is damaged. {_AGAIN}"
        ) from None


def _dense(tensor: onnx.SparseTensorProto, folder: Path | None) -> np.ndarray:
    values, indices = read_tensor(tensor.values, folder), read_tensor(tensor.indices, folder)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _read_external(tensor: onnx.TensorProto, folder: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries["location"]
    if folder is None:
        raise TensorizeError(
            f"The tensor '{tensor.name}' is in the external file {location}, which is not loaded. "
            "Pass the model's path, or load it with its external data."
        )
    # Links are followed, because model caches are made of them.
    if os.path.isabs(location) or os.pardir in Path(os.path.normpath(location)).parts:
        raise TensorizeError(
            f"The tensor '{tensor.name}' is in {location}, outside the model's folder. "
            "Save the model with its external data beside it."
        )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    is_packed = dtype.itemsize == 1 and dtype.kind not in "biu"
    needed = 0 if is_packed else math.prod(tensor.dims) * dtype.itemsize
    length = int(entries.get("length", needed or -1))
    content = _read_bytes(folder / location, int(entries.get("offset", 0)), length)
    if not is_packed:
        return content.view(dtype).reshape(tuple(tensor.dims))
    inline = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(content))
    return onnx.numpy_helper.to_array(inline)


def _read_bytes(path: Path, offset: int, length: int) -> np.ndarray:
    """A `length` of -1 reads to the end."""
    try:
        with path.open("rb") as file:
            _refuse_pointer(path, file.read(len(_LFS_POINTER)))
            size = os.fstat(file.fileno()).st_size
            if size < offset + max(length, 0):
                raise TensorizeError(
                    f"The model's external data, {path}, is truncated: it has {size} bytes, "
                    f"and the model reads up to {offset + length}. {_AGAIN}"
                )
            file.seek(offset)
            return np.fromfile(file, np.uint8, length)
    except OSError as error:
        raise TensorizeError(
            f"The model's external data, {path}, cannot be read: {error.strerror}. "
            "Put that file beside the model."
        ) from None
