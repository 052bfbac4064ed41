"""Import an ONNX model as a workload."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import tvm

from tensorize.frontend.dimensions import Dimensions, Learned
from tensorize.frontend.onnx.boundary import AS_DECLARED, Boundary
from tensorize.frontend.onnx.files import check_complete, read_model
from tensorize.frontend.onnx.functions import check_size
from tensorize.frontend.onnx.gaps import Unknown
from tensorize.frontend.onnx.importer import Importer
from tensorize.frontend.onnx.inference import describe, tensor_type
from tensorize.frontend.onnx.node import (
    NARROW_TYPES,
    RUN_TIME_TYPES,
    Narrow,
    Value,
    dtype_of,
    is_tensor,
)
from tensorize.frontend.shapes import ShapeBindings
from tensorize.frontend.workload import Workload
from tensorize.sizes import NotFixedError
from tensorize.support.errors import TensorizeError


def load_onnx(
    source: Path | onnx.ModelProto, shapes: ShapeBindings, boundary: Boundary = AS_DECLARED
) -> Workload:
    if isinstance(source, onnx.ModelProto):
        model, path, name = source, None, source.graph.name or "model"
        check_complete(model, "The model")
    else:
        model, path, name = read_model(source), source, source.stem
        check_complete(model, str(source))
    check_size(model)
    try:
        workload = _learning(model, path, Dimensions(shapes), boundary)
    except NotFixedError as error:
        # Fixed sizes are no remedy for a node that cannot be imported at all.
        try:
            assumed = Dimensions(replace(shapes, assume=True, ranges={}))
            workload = _imported(model, path, assumed, boundary)
        except TensorizeError:
            raise error from None
        if not workload.not_imported:
            raise
    return replace(workload, name=name, onnx_model=source)


def _learning(
    model: onnx.ModelProto, path: Path | None, varying: Dimensions, boundary: Boundary
) -> Workload:
    while True:
        varying.start_again()
        with suppress(Learned):
            return _imported(model, path, varying, boundary)


def _imported(
    model: onnx.ModelProto, path: Path | None, varying: Dimensions, boundary: Boundary
) -> Workload:
    inputs = boundary.bind(model.graph, varying)
    importer = Importer(model, path, inputs)
    builder = importer.builder
    # Folding may overflow or divide by zero, just as the model would when it runs.
    with builder.building(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        values = importer.run(boundary.values(model.graph, inputs, builder))
        results = {
            declared.name: _checked(declared, value, bool(importer.gaps.nodes))
            for declared, value in zip(model.graph.output, values, strict=True)
            if not isinstance(value, Unknown)
        }
        results = results if importer.gaps.nodes else boundary.results(results, builder)
        outputs = {name: builder.emit(_held(value)) for name, value in results.items()}
        operands = [x for x in importer.gaps.operands if isinstance(x, tvm.ir.Var)]
    outputs |= {f"operand {at} of the nodes not imported": x for at, x in enumerate(operands)}
    return replace(
        builder.finish(outputs),
        not_imported=tuple(sorted(importer.gaps.nodes, key=lambda x: x.cause is not None)),
        output_types={name: dtype_of(value) for name, value in results.items()},
        assumed=inputs.assumed,
        requirements=varying.all_requirements(),
    )


def _held(value: Value) -> Value:
    if isinstance(value, np.ndarray) and value.dtype.name in NARROW_TYPES:
        return value.view("uint8")
    return value.bits if isinstance(value, Narrow) else value


def _checked(declared: onnx.ValueInfoProto, value: Value, has_gaps: bool) -> Value:
    if not is_tensor(value) or dtype_of(value) not in (*RUN_TIME_TYPES, *NARROW_TYPES):
        raise TensorizeError(
            f"The output '{declared.name}' is {describe(value)}, which is not supported. Export "
            "the model so that it returns tensors of booleans or real numbers."
        )
    # A declared shape is not held against the model: editing a batch size leaves it stale.
    ty = tensor_type(declared.type)
    if ty is not None and ty.dtype != dtype_of(value) and not has_gaps:
        raise TensorizeError(
            f"The output '{declared.name}' is declared as {ty.dtype}, but the graph computes "
            f"{dtype_of(value)}. The model is inconsistent; export it again."
        )
    return value
