"""Read an ONNX file and its tensors."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from tensorize.frontend.limits import check_computed, check_tensor
from tensorize.frontend.onnx.links import may_read
from tensorize.support import notes
from tensorize.support.errors import TensorizeError
from tensorize.support.text import decoded, what_it_holds

_AGAIN = "Download or export it again."
_LARGEST_PROTOBUF = 1 << 31
# Raw weights have no format that could fail to parse, so a small tensor would be read from these.
_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)|/annex/objects/")
_TEXT_FAULTS = (onnx.parser.ParseError, text_format.Error, json_format.Error)


def read_model(path: Path) -> onnx.ModelProto:
    """The model in the file, without its external data."""
    try:
        notes.reading(path)
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size >= _LARGEST_PROTOBUF:
                raise TensorizeError(
                    f"{path} is not an ONNX model: the format's limit is 2 GiB. If it is a "
                    "model's external data, name the .onnx file beside it."
                )
            content = file.read()
    except OSError as error:
        raise TensorizeError(
            f"{path} cannot be read: {error.strerror}. Name an .onnx file that you may read."
        ) from None
    if not content:
        raise TensorizeError(f"{path} is empty. {_AGAIN}")
    model = (_from_binary if _form_of(path) == "protobuf" else _from_text)(content, path)
    for location in _locations(model):  # even those of tensors that no node needs
        if os.path.isfile(path.parent / location) and may_read(location, path):
            notes.reading(path.parent / location)
    return model


def portable(path: Path) -> Path | onnx.ModelProto:
    """The model as other engines take it. They read no text, and follow no links."""
    model = read_model(path)
    is_linked = any(os.path.islink(path.parent / x) for x in _locations(model))
    if not is_linked and _form_of(path) == "protobuf":
        return path
    for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(model)):
        tensor.CopyFrom(onnx.numpy_helper.from_array(read_tensor(tensor, path), tensor.name))
    return model


def _form_of(path: Path) -> str:
    registry = onnx.serialization.registry
    return registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def _from_text(content: bytes, path: Path) -> onnx.ModelProto:
    form = _form_of(path)
    try:
        text = decoded(content)
        if form == "onnxtxt":
            return onnx.parser.parse_model(text)
        return onnx.load_model_from_string(text, form)
    except (*_TEXT_FAULTS, DecodeError, ValueError, IndexError, RuntimeError) as error:
        said = error.args[0] if isinstance(error, onnx.parser.ParseError) else str(error)
        lines = os.fsdecode(said).splitlines()
        cause = " ".join(x[:200] for x in lines if not x.startswith("Error context"))[:400]
        raise TensorizeError(
            f"{path} is truncated, or is not an ONNX model in the text form '{form}' ({cause}). "
            f"Correct it, or write it again with onnx.save.{what_it_holds(path)}"
        ) from None


def _from_binary(content: bytes, path: Path) -> onnx.ModelProto:
    with suppress(DecodeError):
        if (model := onnx.ModelProto.FromString(content)).HasField("graph"):
            return model
    raise TensorizeError(
        f"{path} is truncated, or is not an ONNX model.{what_it_holds(path)} Export a checkpoint "
        "to ONNX, as with torch.onnx.export. End the name of TVMScript in .py, and of TVM's JSON "
        "in .json."
    )


def _locations(model: onnx.ModelProto) -> set[str]:
    external = filter(onnx.external_data_helper.uses_external_data, _tensors(model))
    return {os.fsdecode(x.value) for t in external for x in t.external_data if x.key == "location"}


def _tensors(part: Message) -> Iterator[onnx.TensorProto]:
    """Those of subgraphs, functions and attributes too."""
    if isinstance(part, onnx.TensorProto):
        yield part
        return
    for field, value in part.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)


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
    tensor: onnx.TensorProto | onnx.SparseTensorProto, model: Path | None
) -> np.ndarray:
    """External data lies beside `model`, the model's file. One from memory has none."""
    values = tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(values.data_type).name
        check = check_tensor if values is tensor else check_computed
        check(f"The tensor '{values.name}'", tensor.dims, dtype)
        if isinstance(tensor, onnx.SparseTensorProto):
            return _dense(tensor, model)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _read_external(tensor, model)
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, IndexError, OverflowError):
        raise TensorizeError(
            f"The data of the tensor '{values.name}' does not fit its type and its shape, "
            f"{list(tensor.dims)}: the model is damaged. {_AGAIN}"
        ) from None


def _dense(tensor: onnx.SparseTensorProto, model: Path | None) -> np.ndarray:
    values, indices = read_tensor(tensor.values, model), read_tensor(tensor.indices, model)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def _read_external(tensor: onnx.TensorProto, model: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries["location"]
    if model is None:
        raise TensorizeError(
            f"The tensor '{tensor.name}' is in the external file {location}, which is not loaded. "
            "Pass the model's path, or load it with its external data."
        )
    if not may_read(location, model):
        raise TensorizeError(
            f"The tensor '{tensor.name}' is in {location}, which is or leads outside the model's "
            "folder. Save the model with its external data beside it, as files and not as links."
        )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    is_packed = dtype.itemsize == 1 and dtype.kind not in "biu"
    needed = 0 if is_packed else math.prod(tensor.dims) * dtype.itemsize
    length = int(entries.get("length", needed or -1))
    content = _read_bytes(model.parent / location, int(entries.get("offset", 0)), length)
    if not is_packed:
        return content.view(dtype).reshape(tuple(tensor.dims))
    inline = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(content))
    return onnx.numpy_helper.to_array(inline)


def _read_bytes(path: Path, offset: int, length: int) -> np.ndarray:
    """A `length` of -1 reads to the end."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise OSError(0, "it is no regular file")
        notes.reading(path)
        with path.open("rb") as file:
            if _POINTER.match(file.read(64)):
                raise TensorizeError(
                    f"The model's external data, {path}, is a Git LFS or git-annex pointer. "
                    "Fetch the file itself, with `git lfs pull` or `git annex get`."
                )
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
            f"Put that file beside the model.{what_it_holds(path)}"
        ) from None
