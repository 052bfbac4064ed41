"""A problem as the ONNX operator that other engines run fastest, where there is one."""

import string
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tensorize.frontend.expression.problem import Problem
from tensorize.frontend.expression.products import Matmul, as_convolution, as_matmul
from tensorize.sizes.tensors import TensorSpec


def to_onnx(problem: Problem) -> onnx.ModelProto | None:
    # ONNX packs 4 bits two to a byte, and other engines lack e8m0.
    if {"int4", "uint4"} & set(problem.dtypes.values()) or problem.in_bytes:
        return None
    statement, constants = problem.statement, []
    nodes: list[onnx.NodeProto] = []
    ranks = {spec.name: len(spec.shape) for spec in problem.inputs}

    def emit(operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}.{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def widened(name: str) -> str:
        if problem.dtypes[name] == problem.accumulator:
            return name
        return emit("Cast", name, to=_element_type(problem.accumulator))

    def transposed(value: str, rank: int, wanted: bool) -> str:
        permutation = [*range(rank - 2), rank - 1, rank - 2]
        return emit("Transpose", value, perm=permutation) if wanted else value

    def multiply(m: Matmul) -> str:
        is_8_bit = set(problem.dtypes.values()) <= {"int8", "uint8"}
        a, b = (m.a, m.b) if is_8_bit else (widened(m.a), widened(m.b))
        is_flipped = m.transpose_a or m.transpose_b
        if is_flipped and set(ranks.values()) == {2} and "float" in problem.accumulator:
            return emit("Gemm", a, b, transA=int(m.transpose_a), transB=int(m.transpose_b))
        a, b = transposed(a, ranks[m.a], m.transpose_a), transposed(b, ranks[m.b], m.transpose_b)
        return emit("MatMulInteger" if is_8_bit else "MatMul", a, b)

    if matmul := as_matmul(problem):
        result = multiply(matmul)
    elif (conv := as_convolution(problem)) and problem.accumulator == "float32":
        operands = widened(conv.data), widened(conv.weight)
        result = emit("Conv", *operands, strides=conv.strides, dilations=conv.dilations)
    elif equation := _equation(problem):
        result = emit("Einsum", *(widened(f.tensor) for f in statement.factors), equation=equation)
    else:
        return None
    if statement.scale != 1:
        scale = np.array(statement.scale, problem.accumulator)
        constants.append(numpy_helper.from_array(scale, f"{result}.scale"))
        emit("Mul", result, constants[0].name)
    nodes[-1].output[0] = statement.output.tensor
    inputs = [_value_info(spec) for spec in problem.inputs]
    graph = helper.make_graph(nodes, "expression", inputs, [_value_info(problem.output)], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def _equation(problem: Problem) -> str | None:
    statement = problem.statement
    read = {name for factor in statement.factors for name in factor.variables}
    if not all(map(problem.is_whole, statement.factors)) or read != set(statement.variables):
        return None
    if len(read) > len(string.ascii_lowercase):
        return None
    letters = dict(zip(statement.variables, string.ascii_lowercase, strict=False))
    output, *operands = (
        "".join(letters[str(index)] for index in access.indices)
        for access in (statement.output, *statement.factors)
    )
    return f"{','.join(operands)}->{output}"


def _element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value_info(spec: TensorSpec) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(spec.name, _element_type(spec.dtype), spec.shape)
