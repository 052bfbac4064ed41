"""Operators across element types, and the forms that random nodes do not reach."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.onnx_graphs import (
    Fixed,
    assert_agrees,
    assert_same,
    by_reference,
    floats,
    model,
    node,
    ours,
    single,
)

UNARY = (
    *("Abs", "Acos", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Ceil", "Celu", "Cos", "Cosh"),
    *("Elu", "Erf", "Exp", "Floor", "Gelu", "GlobalAveragePool", "HardSigmoid", "HardSwish"),
    *("IsInf", "IsNaN", "LeakyRelu", "LogSoftmax", "Mish", "Neg", "Reciprocal", "ReduceMax"),
    *("ReduceMean", "ReduceProd", "ReduceSum", "Relu", "Round", "Selu", "Shrink", "Sigmoid"),
    *("Sign", "Sin", "Sinh", "Softmax", "Softplus", "Softsign", "Tan", "Tanh", "ThresholdedRelu"),
    *("Transpose", "Trilu"),
)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "uint8", "int32"])
def test_unary_operators_in_other_types(dtype):
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    spelled = f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})"
    operators = [
        operator
        for operator in UNARY
        if spelled in onnx.defs.get_schema(operator, 22).inputs[0].types
        and ("float" in dtype or operator not in ("Erf", "Shrink"))
    ]
    x = floats(1, 2, 3) if "float" in dtype else np.array([[[3, -2, 1], [-5, 7, 2]]])
    x, wide = x.astype(dtype), "float64" if "float" in dtype else dtype
    nodes, names = [node(operator, "X", operator) for operator in operators], " ".join(operators)
    got = ours(model(nodes, {"X": x}, None, names, 22), {"X": x})
    widened = {"X": x.astype(wide)}
    expected = by_reference(model(nodes, widened, None, names, 22), widened)
    assert len(operators) > 5
    for operator, mine, theirs in zip(operators, got, expected, strict=True):
        try:
            assert_same([mine], [theirs if theirs.dtype == bool else theirs.astype(dtype)])
        except AssertionError as error:
            raise AssertionError(operator) from error


def test_weights_of_four_bits():
    weight = (floats(8, 16) * 7).astype("int8")
    scale = floats(2, 16)
    constants = {"Q": weight.astype(ml_dtypes.int4), "S": scale}
    nodes = [node("DequantizeLinear", "Q S", "W", axis=0, block_size=4), node("MatMul", "X W")]
    inputs = {"X": floats(3, 8)}
    expected = inputs["X"] @ (weight * scale.repeat(4, axis=0))
    assert_same(ours(model(nodes, inputs, constants), inputs), [expected])


@pytest.mark.parametrize(
    "case",
    [
        single("Pow", np.array([3, -7]), Fixed(3)),
        single("Pow", floats(4), Fixed([[5]], "float32")),
        single("PRelu", floats(2, 3, 3), floats(3, 1)),
        single("TopK", floats(2, 500), [40], outputs=2),
        single("ScatterND", floats(3, 2) > 0, np.array([[1]]), np.array([[True, False]])),
        single("Pad", floats(3) > 0, [1, 1]),
        single("Expand", floats(3, 1), [2, 1, 4]),
        single("Cast", floats(9) * 100, to=onnx.TensorProto.INT8),
        single("BatchNormalization", floats(2, 3, 2), *[Fixed(floats(3) + 2)] * 4, opset=9),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_rarer_forms_agree_in_silence(case, capfd):
    assert_agrees(*case)
    assert capfd.readouterr() == ("", "")
