"""For each replaced converter, a node that tensorize gets right and TVM's importer does not."""

import inspect
import warnings

import numpy as np
import pytest
import tvm
from support.onnx_graphs import (
    Fixed,
    assert_same,
    by_onnxruntime,
    by_reference,
    floats,
    ints,
    ours,
    single,
)
from support.onnx_node_cases import has_converter
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx, onnx_frontend

from tensorize.frontend.onnx import load_onnx
from tensorize.frontend.onnx.ops import stock
from tensorize.frontend.onnx.ops.table import OPERATORS
from tensorize.frontend.shapes import ShapeBindings
from tensorize.support.errors import TensorizeError


def f32(*values):
    return np.array(values, "float32")


INF, IMAGE, AT = np.inf, floats(1, 4, 7, 7), np.array([[1, -1]])
SAME_LOWER = {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}
NO_AXES = {"noop_with_empty_axes": 1}
BLOCKS = Fixed(floats(2, 2) + 2), Fixed(ints(2, 2) // 8)

# TVM fails on these, or gives a wrong answer.
WRONG = {
    "ArgMax": single("ArgMax", f32(-INF, -INF)),
    "ArgMin": single("ArgMin", f32(INF, INF)),
    "AveragePool": single(
        "AveragePool", IMAGE, kernel_shape=[3, 3], dilations=[2, 2], auto_pad="SAME_UPPER"
    ),
    "BitShift": single(
        "BitShift", np.array([9, 9], "uint32"), np.array([32, 33], "uint32"), direction="RIGHT"
    ),
    "Clip": single("Clip", floats(4, dtype="float16"), min=0.0, max=0.5, opset=10),
    "Conv": single("Conv", *[np.ones((1, 4096, 1), "float16")] * 2),
    "ConvTranspose": single("ConvTranspose", IMAGE, floats(4, 1, 3, 3), output_shape=[7, 7]),
    "DequantizeLinear": single("DequantizeLinear", ints(2, 4), *BLOCKS, block_size=2),
    "Dropout": single("Dropout", floats(4), outputs=2),
    "DynamicQuantizeLinear": single("DynamicQuantizeLinear", f32(0, 0), outputs=3),
    "Gemm": single("Gemm", np.float16([[6e4]]), np.float16([[0.25]]), alpha=2.0),
    "GlobalLpPool": single("GlobalLpPool", np.float16([[[300, 400]]])),
    "GlobalMaxPool": single("GlobalMaxPool", f32([[-INF, -INF]])),
    "GroupNormalization": single(
        "GroupNormalization", IMAGE + 30, floats(4), floats(4), num_groups=2
    ),
    "Hardmax": single("Hardmax", f32(-INF, -INF)),
    "IsInf": single("IsInf", f32(-INF, INF), detect_negative=0),
    "LRN": single("LRN", floats(4, 4, 2, 2), size=2, alpha=1.0),
    "LayerNormalization": single("LayerNormalization", floats(2, 4), floats(4), outputs=3),
    "LpPool": single("LpPool", IMAGE, kernel_shape=[3, 3], dilations=[2, 2], auto_pad="SAME_UPPER"),
    "Max": single("Max", f32(-INF, np.nan), f32(-INF, 1)),
    "MaxPool": single("MaxPool", IMAGE, **SAME_LOWER),
    "Min": single("Min", f32(INF, np.nan), f32(INF, 1)),
    "Mod": single("Mod", f32(1e20), f32(7), opset=28),
    "OneHot": single("OneHot", AT, Fixed(3), Fixed([0, 1], "float32")),
    "Pad": single("Pad", floats(4), [1, 1], floats()),
    "Pow": single("Pow", floats(2), np.array([2, 3])),
    "QuantizeLinear": single("QuantizeLinear", floats(2, 4) * 99, *BLOCKS, block_size=2),
    "ReduceL1": single("ReduceL1", f32(-2), **NO_AXES),
    "ReduceL2": single("ReduceL2", f32(-2), **NO_AXES),
    "ReduceLogSum": single("ReduceLogSum", f32(2), **NO_AXES),
    "ReduceLogSumExp": single("ReduceLogSumExp", f32(INF, 1)),
    "ReduceMax": single("ReduceMax", f32(-INF, -INF)),
    "ReduceMean": single("ReduceMean", np.int32([[1, -4], [2, 2]]), [1]),
    "ReduceMin": single("ReduceMin", f32(INF, INF)),
    "ReduceSumSquare": single("ReduceSumSquare", f32(-2), **NO_AXES),
    "Resize": single("Resize", IMAGE, None, None, [1, 4, 3, 3], mode="linear", antialias=1),
    "Slice": single("Slice", floats(4), starts=[1], ends=[3], opset=9),
    "Upsample": single("Upsample", IMAGE, Fixed([1, 1, 2, 2], "float32"), opset=9),
}
# TVM loses the digits of these small results.
ROUGH = {
    "Elu": (single("Elu", f32(-1e-9)), -1e-9),
    "Expm1": (single("Expm1", f32(1e-9), opset=29), 1e-9),
    "Log1p": (single("Log1p", f32(1e-9), opset=29), 1e-9),
    "MeanVarianceNormalization": (
        single("MeanVarianceNormalization", f32(19_999, 20_001), axes=[0]),
        [-1, 1],
    ),
    "Mish": (single("Mish", f32(-30)), -30 * np.exp(-30)),
    "Selu": (single("Selu", f32(-1e-9), alpha=1.0, gamma=2.0), -2e-9),
    "Softplus": (single("Softplus", f32(-30)), np.exp(-30)),
    "Swish": (single("Swish", f32(-8), alpha=4.0, opset=24), -8 * np.exp(-32)),
}
# The reference lacks these cases, or gets them wrong.
BY_ONNXRUNTIME = {"ConvTranspose", "DynamicQuantizeLinear", "MaxPool", "ReduceLogSumExp"}
# For these TVM emits the text on the right, which the compiler cannot use.
UNUSABLE = {
    "CumSum": (single("CumSum", floats(4), Fixed(0)), "R.cumsum"),
    "Gather": (single("Gather", floats(3, 2), AT), "shape_to_tensor"),
    "GatherElements": (single("GatherElements", floats(3, 2), AT), "shape_to_tensor"),
    "GatherND": (single("GatherND", floats(3, 2), AT), "shape_to_tensor"),
    "MatMulInteger": (single("MatMulInteger", ints(2, 3), ints(3, 2)), "cast("),
    "Mean": (single("Mean", floats(2), floats(2)), "stack"),
    "ScatterND": (single("ScatterND", floats(3, 2), AT, floats(1)), "shape_to_tensor"),
    "Sum": (single("Sum", floats(2), floats(2)), "stack"),
    "TopK": (single("TopK", floats(4), [2], outputs=2), "R.topk"),
}
# TVM takes these, and computes something else than they say. Its scatters would corrupt the heap.
ACCEPTED = {
    "BatchNormalization": single("BatchNormalization", IMAGE, *[floats(4)] * 4, outputs=3, opset=9),
    "Scatter": single("Scatter", floats(3, 2), Fixed([[0, 9]]), floats(1, 2), opset=9),
    "ScatterElements": single("ScatterElements", floats(3, 2), Fixed([[0, 9]]), floats(1, 2)),
    "Split": single("Split", floats(6), [2, 3], outputs=2),
}
# These give or take what only this importer has: constants and sizes that are worked out at
# import or by a run, lists for sequences, and sums in a wide type.
OF_OUR_VALUES = {
    *("Concat", "ConcatFromSequence", "Constant", "ConstantOfShape", "Einsum", "Expand", "EyeLike"),
    *("Flatten", "Identity", "IsNaN", "PRelu", "Range", "Reshape", "SequenceAt", "Shape", "Size"),
    *("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength"),
    *("SplitToSequence", "Tile", "Optional", "OptionalGetElement", "OptionalHasElement"),
    *("AffineGrid", "Compress", "MaxUnpool", "NonMaxSuppression", "NonZero", "RoiAlign", "Unique"),
}


def imported_by_tvm(proto):
    with warnings.catch_warnings(action="ignore"):
        return relax.transform.DecomposeOpsForInference()(from_onnx(proto))


def by_tvm(proto, inputs):
    machine = relax.VirtualMachine(tvm.compile(imported_by_tvm(proto), "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, inputs.values()))
    return [x.numpy() for x in (results if len(proto.graph.output) > 1 else [results])]


def answer(operator, proto, inputs):
    if operator == "GlobalLpPool":
        return [np.float16([[[500]]])]
    if operator == "GroupNormalization":  # both peers cancel, as TVM does
        x, scale, bias = (array.astype("float64") for array in inputs.values())
        x = x.reshape(2, -1)
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return [(x.reshape(IMAGE.shape) * scale[:, None, None] + bias[:, None, None]).astype("f4")]
    return (by_onnxruntime if operator in BY_ONNXRUNTIME else by_reference)(proto, inputs)


def is_left_to_tvm(name):
    convert = OPERATORS["ai.onnx", name].convert
    convert = getattr(convert, "func", convert)
    called = [convert, *(cell.cell_contents for cell in convert.__closure__ or ())]
    source = "".join(inspect.getsource(x) for x in called if inspect.isfunction(x))
    return inspect.getmodule(convert) is stock or "stock." in source or "broadcasting(" in source


def test_every_replaced_converter_has_a_case():
    own = filter(has_converter, onnx_frontend._get_convert_map())
    replaced = {name for name in own if not is_left_to_tvm(name)}
    cases = {*WRONG, *ROUGH, *UNUSABLE, *ACCEPTED, "GridSample", "LogSoftmax"}
    assert replaced <= cases | OF_OUR_VALUES
    assert all(map(has_converter, cases)) and not any(map(is_left_to_tvm, cases))


@pytest.mark.parametrize("operator", ROUGH)
def test_tvm_is_rough(operator):
    case, expected = ROUGH[operator]
    np.testing.assert_allclose(ours(*case)[0], expected, rtol=1e-5)
    with pytest.raises((AssertionError, tvm.error.OpNotImplemented)):
        np.testing.assert_allclose(by_tvm(*case)[0], expected, rtol=1e-3)


@pytest.mark.parametrize("operator", WRONG)
def test_tvm_is_wrong(operator):
    expected = answer(operator, *WRONG[operator])
    assert_same(ours(*WRONG[operator]), expected)
    with pytest.raises((AssertionError, ValueError, TypeError, AttributeError, RuntimeError)):
        assert_same(by_tvm(*WRONG[operator]), expected)


@pytest.mark.parametrize("operator", UNUSABLE)
def test_tvm_emits_what_cannot_be_used(operator):
    (proto, inputs), text = UNUSABLE[operator]
    legalize = relax.transform.LegalizeOps()
    assert text in legalize(imported_by_tvm(proto)).script()
    assert text not in legalize(load_onnx(proto, ShapeBindings()).module).script()
    assert_same(ours(proto, inputs), by_onnxruntime(proto, inputs))


@pytest.mark.parametrize("operator", ACCEPTED)
def test_tvm_accepts_what_must_be_refused(operator):
    proto, inputs = ACCEPTED[operator]
    assert "main" in imported_by_tvm(proto)
    with pytest.raises(TensorizeError, match=operator):
        ours(proto, inputs)


def test_tvm_spells_out_a_huge_grid_sample():
    attributes = {"mode": "cubic", "padding_mode": "reflection"}
    proto, _ = single("GridSample", IMAGE, floats(1, 2, 2, 2), **attributes)
    modules = imported_by_tvm(proto), load_onnx(proto, ShapeBindings()).module
    theirs, own = (len(relax.transform.LegalizeOps()(module).script()) for module in modules)
    assert theirs > 10 * own


def test_tvm_loses_a_small_log_probability():
    case = single("LogSoftmax", f32(0, -18))
    np.testing.assert_allclose(ours(*case)[0], [-np.log1p(np.exp(-18)), -18], 1e-5)
    assert by_tvm(*case)[0][0] == 0
