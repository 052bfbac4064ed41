"""A workload's answer, from code that shares nothing with our compiler."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm

from tensorize.frontend.workload import Arrays, Workload
from tensorize.measure.peers import first_line, install_command, onnxruntime_session
from tensorize.support.errors import MissingToolError
from tensorize.workarounds.stock_reference import for_reference


@dataclass(frozen=True)
class Answer:
    reference: str
    outputs: Arrays
    # Why this is not the usual reference.
    note: str = ""


def reference_answer(workload: Workload, inputs: Arrays) -> Answer:
    with np.errstate(all="ignore"):
        if workload.numpy_function:
            return Answer("numpy", workload.numpy_function(inputs))
        if eager := workload.torch_module:
            return Answer("torch", eager.arrays(eager.bound(inputs)()))
        if workload.onnx_model is not None:
            return _onnx_answer(workload, inputs)
        return Answer("tvm", _stock_tvm(workload, inputs))


def whole_model(workload: Workload) -> onnx.ModelProto | None:
    """With its weights. None for another kind of workload, and for a model too large to copy."""
    model = workload.onnx_model
    weights = {id(x): x.nbytes for part in workload.with_bodies for x in part.weights}
    if model is None or sum(weights.values()) > onnx.checker.MAXIMUM_PROTOBUF // 2:
        return None
    try:
        return onnx.load(model, format="protobuf") if isinstance(model, Path) else model
    except onnx.checker.ValidationError:  # its weights are behind a link
        return None


def _onnx_answer(workload: Workload, inputs: Arrays) -> Answer:
    import onnx.reference

    names, model = list(workload.outputs), workload.onnx_model
    note = f"onnxruntime is not installed ({install_command('onnxruntime')})"
    if importlib.util.find_spec("onnxruntime"):
        try:
            session = onnxruntime_session(model, as_written=True)
            return Answer("onnxruntime", dict(zip(names, session.run(names, inputs), strict=True)))
        except Exception as error:  # its errors share no narrower base
            note = f"onnxruntime refuses the model ({first_line(error)})"
    try:
        proto = onnx.load(model, format="protobuf") if isinstance(model, Path) else model
        values = onnx.reference.ReferenceEvaluator(proto).run(names, dict(inputs))
    except Exception as error:
        raise MissingToolError(
            f"There is no reference for {workload.name}: {note}, and onnx.reference fails "
            f"({first_line(error)}). Install or upgrade onnxruntime, or compare the outputs of "
            "`tensorize run` with those of the model's own framework."
        ) from error
    return Answer("onnx.reference", dict(zip(names, map(np.asarray, values), strict=True)), note)


def _stock_tvm(workload: Workload, inputs: Arrays) -> Arrays:
    def flatten(value: Any) -> Iterator[np.ndarray]:
        if isinstance(value, tvm.runtime.Tensor):
            yield value.numpy()
        else:
            yield from (array for part in value for array in flatten(part))

    module, weights = workload.original or (workload.module, workload.weights)
    arrays = [*(inputs[spec.name] for spec in workload.inputs), *map(np.asarray, weights)]
    try:
        executable = tvm.compile(for_reference(module), "llvm")
        machine = tvm.relax.VirtualMachine(executable, tvm.cpu())
        result = machine["main"](*map(tvm.runtime.tensor, arrays))
    except (RuntimeError, ValueError, TypeError) as error:
        raise MissingToolError(
            f"There is no reference for {workload.name}: TVM's own pipeline cannot run it "
            f"({first_line(error)}). Compare the outputs of `tensorize run` with your own."
        ) from error
    return dict(zip(workload.outputs, flatten(result), strict=True))
