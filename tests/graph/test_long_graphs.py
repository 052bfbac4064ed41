"""Graphs that once took a time exponential in their length, or more than Python's stack."""

import itertools

import numpy as np
import pytest
from support.onnx_graphs import assert_same, by_onnxruntime, floats, ints, model, node

import tensorize


def chain(operators):
    names = ["X", *(f"T{at}" for at in range(len(operators) - 1)), "Y"]
    return [node(x, *pair) for x, pair in zip(operators, itertools.pairwise(names), strict=True)]


def assert_right(proto, inputs, target="host"):
    assert_same(
        tensorize.compile(proto, target).run(inputs).values(), by_onnxruntime(proto, inputs)
    )


@pytest.mark.parametrize("target", ["host", "cuda:sm_80", "rocm:gfx942", "intel:pvc"])
def test_a_chain_of_functions(target):
    inputs = {"X": floats(3, 37)}
    assert_right(
        model(chain(["Tanh", "Softplus", "Erf", "Relu", "Mish"] * 8), inputs), inputs, target
    )


def test_a_function_under_nested_choices():
    """As in T5's buckets of positions."""
    nodes = [node("Log", "X", "L"), node("Cast", "L", "I", to=7), node("Min", "I most", "M")]
    nodes.append(node("Gather", "table M"))
    proto = model(nodes, {"X": ("rows", "length")}, {"most": np.array(3), "table": floats(4)})
    assert_right(proto, {"X": floats(3, 37) * 50 + 51})


def test_a_chain_deeper_than_the_stack():
    inputs = {"X": floats(20)}
    assert_right(model(chain(["Neg", "Abs"] * 600), inputs), inputs)


def test_named_values_stay_behind_the_test_for_padding():
    nodes = [node("Tanh", "X", "T"), node("Pad", "T pads", "P"), node("Exp", "P")]
    inputs = {"X": floats(4, 40)}
    assert_right(model(nodes, inputs, {"pads": [3, 0, 3, 0]}), inputs)


@pytest.mark.parametrize("target", ["host", "intel:pvc"])
def test_many_parts_joined(target):
    inputs = {f"X{at}": floats(2, 1 + at % 2) + np.float32(at) for at in range(530)}
    assert_right(model([node("Concat", " ".join(inputs), axis=1)], inputs), inputs, target)


@pytest.mark.parametrize("length", [0, 1, 5])
def test_parts_joined_beside_a_length(length):
    proto = model([node("Concat", "A B", axis=1)], dict.fromkeys("AB", (1, 3, "length")))
    assert_right(proto, {"A": floats(1, 3, length), "B": -floats(1, 3, length)})


def test_a_product_with_a_function_that_is_not_vectorised():
    inputs = {"X": floats(4, 33)}
    assert_right(model(chain(["Asinh", "Atan", "Gelu"]), inputs), inputs)


def test_codes_beside_a_length_that_varies():
    codes = ints(1, 3, 8, dtype="uint8")
    proto = model([node("BitwiseXor", "X C")], {"X": codes}, {"C": codes[0] // 3})
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "length"
    assert_right(proto, {"X": codes}, "intel:bmg")


def test_a_product_along_the_rows_of_an_image_whose_height_varies():
    nodes = [node("Conv", "X F", "C", pads=[1] * 4), node("MatMul", "C W")]
    weights = {"F": floats(32, 16, 3, 3), "W": floats(9, 7)}
    proto = model(nodes, {"X": (2, 16, "height", 9)}, weights)
    assert_right(proto, {"X": floats(2, 16, 6, 9)})
