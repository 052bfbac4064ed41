"""Outputs that are written into the caller's tensors."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from support import flow_models
from support.onnx_graphs import model, node
from support.small_models import small_integers

import tensorize

X, W = small_integers((64, 64)), small_integers((64, 64), seed=1)


@pytest.fixture(scope="module")
def compiled():
    nodes = [node("MatMul", "X w", "Y"), node("Neg", "X", "Z")]
    proto = model(nodes, {"X": X}, {"w": W})
    del proto.graph.output[:]
    for name in "YZ":
        proto.graph.output.add().name = name
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return tensorize.compile(proto)


@pytest.mark.parametrize(
    "form",
    [
        np.copy,
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x.astype(">f4"),
        tvm.runtime.tensor,
    ],
)
def test_in_any_memory_form(compiled, form):
    results = compiled.run({"X": X}, out={"Y": (out := form(np.zeros_like(X)))})
    assert results["Y"] is out
    np.testing.assert_array_equal(out if isinstance(out, np.ndarray) else out.numpy(), X @ W)
    np.testing.assert_array_equal(results["Z"], -X)


def test_an_input_may_receive_an_output(compiled):
    compiled.run({"X": (x := X.copy())}, out=[x, z := np.empty_like(X)])
    np.testing.assert_array_equal([x, z], [X @ W, -X])


def test_halves_of_one_array_are_apart(compiled):
    both = np.zeros((64, 2, 64), "float32")
    compiled.run({"X": X}, out=[both[:, 0], both[:, 1]])
    np.testing.assert_array_equal(both, np.stack([X @ W, -X], 1))


def read_only():
    return np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": X.copy()}, "no output 'y'. Did you mean Y"),
        (X.copy(), "has 1 tensors.*Y, Z"),
        ({"Y": X[:3].copy()}, r"'Y' has the shape \[64, 64\], and `out` has \[3, 64\]"),
        ({"Y": X.astype("float64")}, "'Y' is float64, and the model gives float32"),
        ({"Y": read_only()}, "'Y' cannot be written to"),
        ({"Y": list(X)}, "'Y' cannot be written to"),
        ([X.copy()] * 2, "'Y' and 'Z' share memory"),
    ],
)
def test_a_wrong_one_is_named(compiled, out, message):
    with pytest.raises(tensorize.TensorizeError, match=message):
        compiled.run({"X": X}, out=out)


def test_one_whose_shape_comes_from_the_data():
    compiled = tensorize.compile(flow_models.model_of(flow_models.unique_values))
    expected = compiled.run(inputs := flow_models.inputs(5, 3))
    compiled.run(inputs, out=(out := {name: np.zeros_like(x) for name, x in expected.items()}))
    np.testing.assert_equal(out, expected)
    with pytest.raises(tensorize.TensorizeError, match="Give a tensor of that shape"):
        compiled.run(flow_models.inputs(1, 3), out=out)


def test_bfloat16_goes_by_dlpack_both_ways():
    compiled = tensorize.compile(model([node("Add", "x x")], {"x": np.ones(5, ml_dtypes.bfloat16)}))
    x, y = (tvm.runtime.tensor(np.full(5, n, ml_dtypes.bfloat16)) for n in (1.5, 0))
    compiled.run({"x": x}, out=y)
    assert y.numpy().tolist() == [3] * 5
