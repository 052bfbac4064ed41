"""ONNX's standard backend interface, `onnx.backend.base.Backend`, as a module."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tensorize import api
from tensorize.frontend.onnx.bodies import RANK_FROM_DATA
from tensorize.frontend.onnx.deciding import deciding_inputs
from tensorize.frontend.onnx.inference import declaration
from tensorize.runtime.model import Model
from tensorize.sizes import NotFixedError
from tensorize.support.errors import TensorizeError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_MOST_VERSIONS = 16


class _Prepared(base.BackendRep):
    """What `compile` needs as a constant is taken from the inputs, and compiled for each value."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        if not isinstance(model, onnx.ModelProto):
            raise TensorizeError(f"A {type(model).__name__} is no onnx.ModelProto. Use onnx.load.")
        self._model, self._options = model, options
        weights = {tensor.name for tensor in model.graph.initializer}
        self._names = [x.name for x in model.graph.input if x.name not in weights]
        self._deciding = deciding_inputs(model.graph)
        self._version = functools.lru_cache(_MOST_VERSIONS)(self._compile)
        dimensions = (n for x in model.graph.input for n in x.type.tensor_type.shape.dim)
        self._varies = not all(n.HasField("dim_value") for n in dimensions)
        self._for_all: Model | None = None
        try:
            self._for_all = None if self._deciding else api.compile(model, **options)
        except NotFixedError:
            pass
        except TensorizeError as error:
            given = (x for x in model.graph.input if x.name not in weights)
            self._deciding = [x.name for x in given if _may_be_sizes(x.type.tensor_type)]
            if RANK_FROM_DATA not in str(error) or not self._deciding:
                raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _Prepared, (self._model, self._options)

    def _compile(self, constants: tuple[bytes, ...], shapes: tuple[Any, ...]) -> Model:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        model.graph.initializer.extend(map(onnx.TensorProto.FromString, constants))
        return api.compile(model, **{**self._options, "shapes": dict(shapes)})

    def run(self, inputs: Any, **_: Any) -> tuple[np.ndarray, ...]:
        results = self._results(self._by_name(inputs))
        names = [x.name for x in self._model.graph.output]
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))

    def _results(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self._for_all:
            try:
                return self._for_all.run(arrays)
            except TensorizeError:  # unless these sizes only give some tensor another rank
                if not self._varies or "shapes" in self._options:
                    raise
        known = (onnx.numpy_helper.from_array(arrays.pop(x), x) for x in self._deciding)
        constants = tuple(tensor.SerializeToString() for tensor in known)
        return self._version(constants, tuple((n, x.shape) for n, x in arrays.items())).run(arrays)

    def _by_name(self, inputs: Any) -> dict[str, np.ndarray]:
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            is_complete = len(values) == len(self._names)
            inputs = dict(zip(self._names, values, strict=True)) if is_complete else {}
        if set(inputs) != set(self._names):
            raise TensorizeError(f"Give one array for each input: {', '.join(self._names)}.")
        return {name: _as_array(name, inputs[name]) for name in self._names}


def _may_be_sizes(ty: onnx.TypeProto.Tensor) -> bool:
    is_whole = ty.elem_type in (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)
    return is_whole and len(ty.shape.dim) <= 1


def _as_array(name: str, value: Any) -> np.ndarray:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if value is None or (isinstance(value, list) and any(map(np.ndim, value))):
        raise TensorizeError(f"The input '{name}' is a sequence or is absent. Give an array.")
    return np.asarray(value)


def supports_device(device: str) -> bool:
    """The chip is chosen by `target`, and inputs and outputs are in host memory."""
    return device.upper().partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """The options are the keywords of `tensorize.compile`."""
    if not supports_device(device):
        raise TensorizeError(f"The device {device} is not supported. Use 'CPU', and give target=.")
    # ONNX's test runner passes its tolerances to every backend.
    return _Prepared(model, {k: x for k, x in options.items() if k not in ("rtol", "atol")})


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether every node can be imported. True too where that depends on the inputs' values."""
    if not supports_device(device) or deciding_inputs(model.graph):
        return supports_device(device)
    try:
        return not api.check(model, options.get("target", "host")).not_imported
    except TensorizeError:
        return False


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> Any:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> Any:
    names = [name for name in node.input if name]
    if len(inputs) != len(names):
        raise TensorizeError(f"Give one array for each of the node's inputs: {', '.join(names)}.")
    arrays = {name: _as_array(name, x) for name, x in zip(names, inputs, strict=True)}
    declared = [declaration(name, x) for name, x in arrays.items()]
    results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = onnx.helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    graph = onnx.helper.make_graph([node], "node", declared, results)
    model = onnx.helper.make_model(graph, opset_imports=[opset])
    return run_model(model, arrays, device, **options)
