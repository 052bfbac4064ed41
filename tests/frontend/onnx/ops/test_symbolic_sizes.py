"""A symbolic dimension anywhere gives the right result or a clear error."""

import numpy as np
import onnx
import pytest
from support import onnx_node_cases
from support.every_family import FAMILIES
from support.microsoft_nodes import microsoft
from support.onnx_graphs import (
    Fixed,
    assert_same,
    by_onnxruntime,
    floats,
    ints,
    model,
    node,
    single,
)

import tensorize
from tensorize import TensorizeError


def with_symbols(proto, places):
    """`places` are pairs of an input's name and an axis."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    inputs = {x.name: x.type.tensor_type.shape for x in copy.graph.input}
    for name, axis in places:
        inputs[name].dim[axis].dim_param = f"{name}_{axis}"
    for output in copy.graph.output:
        output.type.tensor_type.ClearField("shape")
    return copy


def longer(inputs, name, axis):
    extent = inputs[name].shape[axis]
    return inputs | {name: inputs[name].take(np.arange(extent + 1) % extent, axis)}


def weights(*shapes):
    return [Fixed(floats(*shape) + 1) for shape in shapes]


IMAGE, BYTES = floats(2, 4, 5, 5), ints(2, 4, 5, 5, dtype="uint8")
STEPS = Fixed(0.5, "float32"), Fixed(3, "uint8")
# The node, and the axis of its first input that its weights decide.
DECIDED = {
    "Attention": (microsoft("Attention", floats(2, 3, 4), *weights((4, 6), (6,)), num_heads=1), 2),
    "BatchNormalization": (single("BatchNormalization", IMAGE, *weights(*[(4,)] * 4)), 1),
    "Conv": (single("Conv", IMAGE, *weights((6, 2, 3, 3)), group=2), 1),
    "ConvInteger": (single("ConvInteger", BYTES, Fixed(BYTES)), 1),
    "ConvTranspose": (single("ConvTranspose", IMAGE, *weights((4, 3, 2, 2)), group=2), 1),
    "DequantizeLinear": (single("DequantizeLinear", BYTES, *weights((4,))), 1),
    "Einsum": (single("Einsum", IMAGE, *weights((3, 5)), equation="...j,ij->...i"), 3),
    "GRU": (single("GRU", floats(2, 1, 4), *weights((1, 6, 4), (1, 6, 2)), hidden_size=2), 2),
    "Gemm": (single("Gemm", floats(4, 3), *weights((5, 4)), transA=1, transB=1), 0),
    "GridSample": (single("GridSample", IMAGE, Fixed(floats(2, 3, 3, 2))), 0),
    "GroupNormalization": (
        single("GroupNormalization", IMAGE, *weights((4,), (4,)), num_groups=2),
        1,
    ),
    "InstanceNormalization": (single("InstanceNormalization", IMAGE, *weights((4,), (4,))), 1),
    "LayerNormalization": (single("LayerNormalization", IMAGE, *weights((5,), (5,))), 3),
    "PRelu": (single("PRelu", IMAGE, *weights((4, 1, 1))), 1),
    "QLinearMatMul": (single("QLinearMatMul", BYTES, *STEPS, Fixed(BYTES), *STEPS, *STEPS), 3),
    "SkipLayerNormalization": (
        microsoft("SkipLayerNormalization", floats(2, 3, 4), *weights((2, 3, 4), (4,))),
        2,
    ),
}


@pytest.mark.parametrize("name", DECIDED)
def test_a_weight_decides_a_symbolic_size(name):
    (proto, inputs), axis = DECIDED[name]
    compiled = tensorize.compile(with_symbols(proto, [("x0", axis)]))
    assert compiled.inputs[0].shape == inputs["x0"].shape
    assert_same(list(compiled.run(inputs).values()), by_onnxruntime(proto, inputs))
    with pytest.raises(TensorizeError, match="x0"):
        compiled.run(longer(inputs, "x0", axis))


@pytest.mark.parametrize("operator", ["LayerNormalization", "PRelu"])
def test_a_width_may_vary_with_its_parameters(operator):
    proto = model([node(operator, "x s")], {"x": ["batch", "width"], "s": ["count"]})
    compiled = tensorize.compile(proto)
    for width in 2, 21:
        inputs = {"x": floats(3, width), "s": floats(width)}
        assert_same([compiled.run(inputs)["Y"]], by_onnxruntime(proto, inputs))
    with pytest.raises(TensorizeError):
        compiled.run(longer(inputs, "s", 0))


@pytest.mark.parametrize(("operator", "axis"), [("DepthToSpace", 1), ("SpaceToDepth", 2)])
def test_a_size_that_makes_no_whole_blocks_is_refused(operator, axis):
    proto, inputs = single(operator, floats(1, 8, 4, 6), blocksize=2)
    compiled = tensorize.compile(with_symbols(proto, [("x0", axis)]))
    assert_same(list(compiled.run(inputs).values()), by_onnxruntime(proto, inputs))
    with pytest.raises(TensorizeError, match=operator):
        compiled.run(longer(inputs, "x0", axis))


@pytest.mark.parametrize("target", FAMILIES)
def test_running_sums_cross_their_blocks(target):
    nodes = [node("CumSum", "x one"), node("CumSum", "x one", "Z", reverse=1, exclusive=1)]
    proto = model(nodes, {"x": [2, "length"]}, {"one": np.array(1)}, "Y Z")
    compiled = tensorize.compile(proto, target)
    for length in 1, 65, 4200:
        inputs = {"x": ints(2, length).astype("float32")}
        np.testing.assert_array_equal(
            [*compiled.run(inputs).values()], by_onnxruntime(proto, inputs)
        )


def test_running_sums_of_two_million_values():
    """A sum for each element would take four million million steps."""
    proto = model([node("CumSum", "x zero")], {"x": ["length"]}, {"zero": np.array(0)})
    x = (ints(2 * 10**6) % 3).astype("float32")
    np.testing.assert_array_equal(tensorize.compile(proto).run({"x": x})["Y"], x.cumsum())


def one_case_for_each_operator():
    found = {}
    for case in onnx_node_cases.cases().values():
        proto, inputs, answers = onnx_node_cases.prepared(case)
        if not all(x.type.HasField("tensor_type") for x in proto.graph.input):
            continue
        if all(isinstance(x, np.ndarray) and x.size for x in (*inputs.values(), *answers)):
            found.setdefault(proto.graph.node[0].op_type, (case.name, proto, inputs, answers))
    return found.values()


@pytest.mark.slow
def test_each_dimension_of_onnxs_cases_may_be_symbolic():
    compared = 0
    for case, proto, inputs, answers in one_case_for_each_operator():
        for place in ((name, axis) for name, x in inputs.items() for axis in range(x.ndim)):
            try:
                compiled = tensorize.compile(with_symbols(proto, [place]))
            except TensorizeError:
                continue
            name, axis = place
            (extent,) = (x.shape[axis] for x in compiled.inputs if x.name == name)
            if inputs[name].shape[axis] == 1 and isinstance(extent, int) and extent > 1:
                continue  # a weight has decided it
            for got, wanted in zip(compiled.run(inputs).values(), answers, strict=True):
                sides = (x.astype("float64") for x in (got, wanted))
                np.testing.assert_allclose(*sides, 2e-2, 2e-2, err_msg=f"{case} {place}")
            compared += 1
            others = longer(inputs, *place)
            try:
                results = compiled.run(others)
            except TensorizeError:
                continue
            shapes = {name: x.shape for name, x in others.items()}
            fixed = tensorize.compile(with_symbols(proto, [place]), shapes=shapes)
            assert_same(list(results.values()), fixed.run(others).values(), 2e-2)
    assert compared > 300


def test_equal_parts_are_held_to_a_size_that_varies():
    proto, _ = single("Split", floats(6), outputs=3, opset=13)
    compiled = tensorize.compile(with_symbols(proto, [("x0", 0)]))
    assert_same(compiled.run({"x0": floats(9)}).values(), np.split(floats(9), 3))
    with pytest.raises(TensorizeError, match=r"Split.*for example to x0_0=9"):
        compiled.run({"x0": floats(7)})
