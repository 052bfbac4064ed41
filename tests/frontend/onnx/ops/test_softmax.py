import numpy as np
import pytest
from support.onnx_graphs import assert_agrees, by_reference, floats, model, node, ours

import tensorize

ATTEND = [node("Softmax", "s", "p"), node("MatMul", "p v")]


def test_the_shares_of_a_long_row_do_not_underflow():
    inputs = {"s": np.zeros((2, 70_000), "float16"), "v": np.ones((70_000, 2), "float16")}
    assert np.float16(1 / 70_000) * np.float32(70_000) > 1.001
    np.testing.assert_array_equal(ours(model(ATTEND, inputs), inputs)[0], 1)


def test_the_product_stays_on_16_bit_instructions():
    inputs = {name: floats(64, 64, dtype="float16") for name in "sv"}
    compiled = tensorize.compile(model(ATTEND, inputs), "cuda:sm_80")
    (name,) = compiled._artifact.plan.instructions
    assert "f16" in name


@pytest.mark.parametrize(("fill", "columns"), [(0, 1), (0, 4), (2, 1)])
def test_masked_rows_and_other_masks(fill, columns):
    inputs = {"s": floats(3, 4, dtype="float16"), "v": floats(4, 2, dtype="float16")}
    inputs |= {"m": floats(3, columns) > 0}
    inputs["s"][0], inputs["m"][0] = -np.inf, True
    nodes = [node("Softmax", "s", "q"), node("Where", "m fill q", "p"), ATTEND[1]]
    assert_agrees(model(nodes, inputs, {"fill": np.float16(fill)}, "Y p"), inputs, by_reference)
