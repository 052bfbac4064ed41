import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_graphs import (
    Fixed,
    assert_agrees,
    assert_same,
    floats,
    graph,
    model,
    node,
    ours,
    single,
)
from tvm import relax

import tensorize
from tensorize.frontend.onnx import load_onnx
from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.ops.table import OPERATORS
from tensorize.frontend.onnx.order import needed_in_order
from tensorize.frontend.shapes import ShapeBindings
from tensorize.support.errors import TensorizeError

X = {"X": floats(2, 3, 4)}


def load(proto):
    return load_onnx(proto, ShapeBindings())


def bindings(workload):
    return [b for block in workload.module["main"].body.blocks for b in block.bindings]


def test_shape_arithmetic_is_folded():
    nodes = [
        node("Exp", "X", "E"),
        node("Shape", "E", "S"),
        node("Gather", "S first", "B"),
        node("Div", "minus_three B", "M"),
        node("Concat", "B M", "T", axis=0),
        node("Reshape", "X T"),
    ]
    proto = model(nodes, X, {"first": [0], "minus_three": [-3]})
    assert [binding.value.op.name for binding in bindings(load(proto))] == ["relax.reshape"]
    assert_same(ours(proto, X), [X["X"].reshape(2, 12)])


def test_a_large_weight_is_one_parameter_and_the_model_is_untouched():
    nodes = [node("MatMul", "H W"), node("MatMul", "X W", "H")]
    proto = model(nodes, {"X": [2, 16]}, {"W": floats(16, 16), "unused": floats(99)})
    before = proto.SerializeToString()
    workload = load(proto)
    assert proto.SerializeToString() == before
    np.testing.assert_array_equal(workload.weights, [floats(16, 16)])
    assert len(workload.module["main"].params) == 2
    relax.analysis.well_formed(workload.module)


def test_names_survive():
    nodes = [node("MatMul", "a.b/0 W", "1", name="/layer.0/MatMul")]
    nodes += [node("MatMul", "1 W", "2", name=""), node("MatMul", "2 W", "out:0")]
    scopes = "['', 'encoder', 'encoder.q_proj', 'linear_3']"
    nodes[2].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    inputs = {"a.b/0": floats(4, 4)}
    proto = model(nodes, inputs, {"W": floats(4, 4)}, "out:0 1")
    sources = [block.source for block in tensorize.check(proto).blocks]
    assert sources == ["/layer.0/MatMul", "MatMul:2", "encoder.q_proj"]
    assert_agrees(proto, inputs)


def test_a_convolution_that_absorbed_a_norm_goes_by_its_own_module():
    conv = node("Conv", "X stem.conv.weight")
    conv.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'stem.norm', 'bn']")
    conv.metadata_props.add(key="pkg.onnxscript.rewriter.rule_name", value="FuseBatchNormIntoConv")
    workload = load(model([conv], X, {"stem.conv.weight": floats(2, 3, 1)}))
    assert set(workload.sources.values()) == {"stem.conv"}


def test_outputs_that_are_inputs_constants_or_each_other():
    nodes = [node("Neg", "X"), node("Identity", "Y", "Z"), node("Shape", "X", "S")]
    assert_agrees(model(nodes, X, {"W": floats(100)}, "Y Z S X W"), X)


def test_an_empty_cache_is_concatenated():
    inputs = X | {"past": floats(2, 0, 4)}
    assert_agrees(model([node("Concat", "past X", axis=1)], inputs), inputs)


@pytest.mark.parametrize("size", [24, 25])
def test_if_on_a_constant_is_inlined(size):
    branches = {
        "then_branch": graph([node("Add", "N W", "T")], None, {"W": floats(4)}, "T"),
        "else_branch": graph([node("Exp", "N", "E")], outputs="E"),
    }
    nodes = [node("If", "C", **branches), node("Neg", "X", "N")]
    nodes += [node("Size", "X", "S"), node("Equal", "S size", "C")]
    expected = floats(4) - X["X"] if size == 24 else np.exp(-X["X"])
    assert_same(ours(model(nodes, X, {"size": size}), X), [expected])


def test_local_functions_are_inlined_with_their_attributes():
    leaky = node("LeakyRelu", "a", "l")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    body, default = [leaky, node("Clip", "l low", "r")], [helper.make_attribute("slope", 0.25)]
    opsets = [helper.make_opsetid("", 21)]
    function = helper.make_function("own", "F", ["a", "low"], ["r"], body, opsets, None, default)
    nodes = [node("F", "X", "H", domain="own", slope=0.5), node("F", "H low", domain="own")]
    proto = model(nodes, X, {"low": np.float32(-0.1)}, functions=[function])
    assert_same(ours(proto, X), [np.where(X["X"] < 0, X["X"] / 8, X["X"]).clip(-0.1)])
    assert "F_H/LeakyRelu_l" in load(proto).sources.values()


def test_a_standard_definition_goes_by_the_name_of_its_node():
    q = floats(1, 2, 8, 4)
    proto, inputs = single("Attention", q, q + 1, q - 1, is_causal=1, opset=23)
    assert [block.source for block in tensorize.check(proto).blocks] == ["Attention_y0"] * 2
    assert_agrees(proto, inputs)


def test_sequences_inside_a_model():
    nodes = [
        node("SplitToSequence", "X", "S", axis=1, keepdims=0),
        node("SequenceAt", "S last", "L"),
        node("SequenceErase", "S", "E"),
        node("SequenceInsert", "E L zero", "I"),
        node("ConcatFromSequence", "I", axis=1, new_axis=1),
    ]
    assert_same(ours(model(nodes, X, {"last": -1, "zero": 0}), X), [np.roll(X["X"], 1, axis=1)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", "X Z"), node("Neg", "Y", "Z")], "cycle, through Add_Y, Neg_Z"),
        ([node("Add", "X ghost")], "Add_Y reads 'ghost', which nothing defines"),
        ([node("Neg", "X", "Z")], "returns 'Y', which nothing defines"),
        ([node("Neg", "X"), node("Abs", "X")], "'Y' is defined twice"),
        ([node("MatMul", "X X")], r"MatMul_Y.*inconsistent.*float32\[2, 3, 4\]"),
        ([node("Reshape", "X five")], "Reshape_Y.*inconsistent"),
        ([node("Add", "X five")], "Add_Y.*inconsistent"),
        ([node("Conv", "X W", group=2)], "Conv_Y.*inconsistent"),
        ([node("Relu", "X", slope=2)], "Relu_Y.*slope"),
        ([node("Add", "X")], "Add_Y.*inconsistent"),
    ],
)
def test_a_malformed_graph(nodes, message, capfd):
    with pytest.raises(TensorizeError, match=message):
        load(model(nodes, X, {"five": [5], "W": floats(2, 3, 1)}))
    assert capfd.readouterr() == ("", "")


def test_a_foreign_node_is_reported_and_passed(capfd):
    nodes = [
        node("MatMul", "X W", "A"),
        node("Relu", "A", "B", domain="acme"),
        node("MatMul", "B W"),
    ]
    proto = model(nodes, X, {"W": floats(4, 4)})
    (gap,) = load(proto).not_imported
    assert (gap.source, gap.operator) == ("Relu_B", "Relu")
    assert "domain acme" in gap.message and "assumed to be float32[2, 3, 4]" in gap.message
    assert [block.macs for block in tensorize.check(proto).blocks] == [96, 96]
    assert capfd.readouterr() == ("", "")
    with pytest.raises(TensorizeError, match=r"Relu_B.*acme"):
        tensorize.compile(proto)


def test_recorded_and_inferred_shapes_carry_the_import_on():
    nodes = [node("Fused", "X", "A", domain="acme"), node("MatMul", "B W")]
    nodes.insert(1, node("MaxRoiPool", "A R", "B", pooled_shape=[1, 5]))
    proto = model(nodes, X, {"R": floats(1, 5), "W": floats(5, 7)})
    proto.graph.value_info.append(helper.make_tensor_value_info("A", 1, [1, 2, 8, 8]))
    assert [gap.operator for gap in load(proto).not_imported] == ["Fused", "MaxRoiPool"]
    assert [block.macs for block in tensorize.check(proto).blocks] == [70]


def test_nodes_behind_an_unknown_shape_are_listed():
    nodes = [node("Squeeze", "X I", "A"), node("Neg", "A", "B"), node("Abs", "B")]
    first, *rest = load(model(nodes, X | {"I": np.array([0])})).not_imported
    assert "known only at run time" in first.message
    assert [gap.source for gap in rest] == ["Neg_B", "Abs_Y"]
    assert all("result of Squeeze_A is unknown" in gap.message for gap in rest)


def test_an_unused_node_does_not_count():
    assert not load(model([node("Odd", "X", "A"), node("Neg", "X")], X)).not_imported


BRANCHES = {
    f"{side}_branch": graph([node("Constant", "", "K", **value)], outputs="K")
    for side, value in (("then", {"value_float": 1.0}), ("else", {"value_floats": [1.0]}))
}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (single("Unsqueeze", floats(4), np.array([0])), "'axes' is known only at run time"),
        (single("If", np.array(True), **BRANCHES), "the data decides the rank"),
        (single("Dropout", floats(4), None, Fixed(True)), "evaluation mode"),
        (single("Add", floats(2, 2), floats(2), broadcast=1, axis=0, opset=6), "attribute axis=0"),
    ],
)
def test_refusals_name_their_cause(case, message):
    (gap,) = load(case[0]).not_imported
    assert message in gap.message


@pytest.mark.parametrize(
    ("converter", "message"),
    [
        (lambda n: n.tensor(0), "the input 'B' is not supported"),
        (lambda n: relax.op.sum(n.tensor(0) + n.tensor(1)), "float32[] where float32[4] is due"),
        (lambda n: 1 / 0, "its conversion failed"),
    ],
)
def test_a_faulty_converter_is_caught(monkeypatch, converter, message):
    monkeypatch.setitem(OPERATORS, ("ai.onnx", "Add"), Operator(converter))
    (gap,) = load(single("Add", floats(4), floats(4))[0]).not_imported
    assert message in gap.message


def test_the_files_order_is_kept_where_it_is_valid():
    nodes = [node("Neg", "X", "A"), node("Neg", "A", "B"), node("Abs", "X", "C")]
    nodes += [node("Sum", "E C B"), node("Exp", "X", "E"), node("Cos", "X", "unused")]
    ordered = needed_in_order(nodes, ["Y"], {"X"})
    assert [x.output[0] for x in ordered] == ["A", "B", "C", "E", "Y"]
