import re

import onnx
import pytest
from support.onnx_graphs import floats, model, node

from tensorize.frontend.load import load_workload
from tensorize.frontend.onnx import load_onnx
from tensorize.frontend.shapes import ShapeBindings
from tensorize.support.errors import TensorizeError

TEXT = {"ids": ["batch", "sequence"], "mask": ["batch", "sequence"], "table": [None, 8]}


def load(inputs, given=None, assume=False):
    proto = model([node("Neg", next(iter(inputs)))], inputs)
    return load_onnx(proto, ShapeBindings(given or {}, assume))


def shapes(workload):
    return [spec.shape for spec in workload.inputs]


@pytest.mark.parametrize(
    "given", [{"batch": 2, "sequence": 5}, {"mask": (2, 5)}, {"ids": (2, 5), "batch": 2}]
)
def test_binding_by_input_or_by_dimension(given):
    workload = load(TEXT, given | {"table": (3, 8)})
    assert (shapes(workload), workload.assumed) == ([(2, 5), (2, 5), (3, 8)], {})


def test_one_number_binds_a_vector_and_a_sum_follows_its_terms():
    workload = load({"x": [None], "y": ["past"], "z": ["past + 1"]}, {"x": 4, "past": 6})
    assert shapes(workload) == [(4,), (6,), (7,)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"idz": (1, 2)}, "or dimension 'idz'. Did you mean ids? Its inputs are ids [batch, seq"),
        ({"ids": (1, 2, 3)}, "has rank 3, but the input 'ids' has rank 2"),
        ({"table": (1, 9)}, "fixes axis 1 of 'table' at 8"),
        ({"ids": (1, 2), "mask": (1, 3)}, "makes 'sequence' 3, but --shape ids=1x2 makes it 2"),
        ({"batch": 4, "ids": (1, 2)}, "makes 'batch' 1, but --shape batch=4 makes it 4"),
        ({"batch": (1, 2)}, "'batch' is a dimension"),
    ],
)
def test_bad_bindings(given, message):
    with pytest.raises(TensorizeError, match=re.escape(message)):
        load(TEXT, given)


def test_assumed_sizes_are_recorded():
    workload = load(TEXT | {"image": ["n", None, "height", "w"]}, {"n": 2}, assume=True)
    assert shapes(workload) == [(1, 128), (1, 128), (1, 8), (2, 3, 224, 224)]
    named = {"batch": 1, "sequence": 128, "height": 224, "w": 224}
    assert workload.assumed == named | {"table[0]": 1, "image[1]": 3}


def test_an_unknown_rank_must_be_given():
    with pytest.raises(TensorizeError, match="--shape x=NxN"):
        load({"x": None}, assume=True)
    assert shapes(load({"x": None}, {"x": (2, 3)})) == [(2, 3)]


def test_an_input_with_an_initializer_is_a_weight():
    proto = model([node("Add", "X W")], {"X": [2], "W": [2]}, {"W": floats(2)})
    assert [spec.name for spec in load_onnx(proto, ShapeBindings()).inputs] == ["X"]


@pytest.mark.parametrize(
    ("declared", "word"),
    [
        (onnx.helper.make_tensor_value_info("X", onnx.TensorProto.STRING, [1]), "string"),
        (onnx.helper.make_tensor_sequence_value_info("X", onnx.TensorProto.FLOAT, [1]), "sequence"),
    ],
)
def test_inputs_that_are_not_numbers(declared, word):
    proto = model([node("Identity", "X")])
    proto.graph.input.append(declared)
    with pytest.raises(TensorizeError, match=f"input 'X' has .*{word}"):
        load_onnx(proto, ShapeBindings())


def test_an_array_binds_a_dimension_that_the_exporter_left_nameless():
    proto = model([node("Relu", "X")], {"X": ["?", 4]})
    assert shapes(load_workload(proto, input_shapes={"X": (3, 4)})) == [(3, 4)]
