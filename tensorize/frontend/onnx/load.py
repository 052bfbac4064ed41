"""Import an ONNX model."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, onnx_input

from tensorize.errors import TensorizeError
from tensorize.frontend.shapes import ShapeBindings
from tensorize.frontend.workload import Workload
from tensorize.tensors import TensorSpec


def load_onnx(source: Path | onnx.ModelProto, shapes: ShapeBindings) -> Workload:
    model = source if isinstance(source, onnx.ModelProto) else onnx.load(source)
    opset = next(o.version for o in model.opset_import if o.domain in ("", "ai.onnx"))
    values: dict[str, Any] = {
        t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer
    }
    inputs = tuple(_bind(i, shapes) for i in model.graph.input if i.name not in values)
    params = [relax.Var(i.name, relax.TensorType(i.shape, i.dtype)) for i in inputs]
    values.update(zip([i.name for i in inputs], params, strict=True))
    stock = ONNXGraphImporter({}, {})
    builder, weights, sources = stock.bb, [], {}

    def tensor(name: str) -> Any:
        value = values[name]
        if not isinstance(value, np.ndarray):
            return value
        if value.size <= 64:
            return relax.const(value, value.dtype.name)
        weights.append(value)
        ty = relax.TensorType(value.shape, value.dtype.name)
        params.append(relax.Var(f"weight{len(weights)}", ty))
        return params[-1]

    with builder.function("main"):
        with builder.dataflow():
            for node in model.graph.node:
                feeds = {name: values[name] for name in node.input if name}
                if node.op_type == "Shape" and isinstance(feeds[node.input[0]], relax.Var):
                    shape = [int(n) for n in feeds[node.input[0]].ty.shape.values]
                    feeds[node.input[0]] = np.broadcast_to(0, shape)
                if all(isinstance(x, np.ndarray) for x in feeds.values()):
                    untyped = onnx.helper.make_empty_tensor_value_info
                    ends = [[untyped(n) for n in names] for names in (feeds, node.output)]
                    graph = onnx.helper.make_graph([node], "fold", ends[0], ends[1])
                    results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
                    values.update(zip(node.output, map(np.asarray, results), strict=True))
                    continue
                attributes = stock._parse_attr(node.attribute)
                attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
                operands = onnx_input(tensor(name) if name else None for name in node.input)
                if node.op_type == "Gather":
                    result = _gather(operands[0], operands[1], attributes.get("axis", 0))
                else:
                    result = stock._convert_operator(node.op_type, operands, attributes, opset)
                fields = result.fields if isinstance(result, relax.Tuple) else [result]
                for name, field in zip(node.output, fields, strict=False):
                    values[name] = builder.emit(field, name_hint=f"node{len(sources)}")
                    sources[values[name].name] = _source(node)
            outputs = tuple(o.name for o in model.graph.output)
            returned = builder.emit_output(relax.Tuple([tensor(name) for name in outputs]))
        builder.emit_func_output(returned, params)
    name = source.stem if isinstance(source, Path) else model.graph.name
    return Workload(
        name, builder.get(), inputs, outputs, tuple(weights), sources, onnx_model=source
    )


def _gather(table: Any, index: Any, axis: int) -> Any:
    zero, rows = (relax.const(int(n), index.ty.dtype) for n in (0, table.ty.shape[axis]))
    return relax.op.take(table, relax.op.where(index < zero, index + rows, index), axis)


def _source(node: onnx.NodeProto) -> str:
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return ast.literal_eval(entry.value)[-2] or node.name
    return node.name


def _bind(info: onnx.ValueInfoProto, shapes: ShapeBindings) -> TensorSpec:
    ty = info.type.tensor_type
    shape: Any = shapes.given.get(info.name) or tuple(
        shapes.given.get(d.dim_param, d.dim_value or None) for d in ty.shape.dim
    )
    if None in shape:
        raise TensorizeError(f"Input '{info.name}' has unbound dimensions. Add --shape.")
    return TensorSpec(info.name, shape, onnx.helper.tensor_dtype_to_np_dtype(ty.elem_type).name)
