"""`--weights`."""

import numpy as np
import pytest
from support.command_line import refusal
from support.onnx_graphs import model, node

import tensorize
from tensorize.graph.quantised.weights import quantised

RANDOM = np.random.default_rng(0)
MATRIX = (RANDOM.standard_t(5, (300, 250)) / 16).astype("float32")


def error(got, wanted):
    return np.sqrt(np.mean(np.square(got - wanted, dtype="float64")))


def by_extremes(matrix):
    """As GGUF's Q4_0: each group's extreme is the code -8."""
    groups = matrix.reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    return (np.clip(np.rint(groups / scales), -8, 7) * scales).reshape(matrix.shape)


def test_four_bits_lose_less_than_scaling_by_the_extreme_does():
    matrix = MATRIX[:, :224]
    assert error(np.asarray(quantised(matrix, 4)), matrix) < 0.97 * error(
        by_extremes(matrix), matrix
    )


@pytest.mark.parametrize("factor", [1, 1e-30, 1e36])
@pytest.mark.parametrize("bits", [4, 8])
def test_each_weight_is_within_a_step_of_its_own_group(bits, factor):
    matrix = MATRIX * np.float32(factor)
    matrix[0], matrix[1, :32] = 0, matrix[1, :32] * 100
    steps = np.maximum.reduceat(np.abs(matrix), range(0, 250, 32), 1).repeat(32, 1)[:, :250]
    assert (np.abs(np.asarray(quantised(matrix, bits)) - matrix) <= steps / 2 ** (bits - 2)).all()


@pytest.mark.parametrize("special", [np.nan, -np.inf])
def test_a_matrix_that_codes_cannot_hold_stays_as_it_is(special):
    assert quantised(np.where(MATRIX[7, 7] == MATRIX, special, MATRIX).astype("float32"), 4) is None


@pytest.mark.parametrize(("weights", "bits"), [("int8", 8), ("int4", 4)])
def test_any_model_s_matrices_shrink_along_their_sums(weights, bits):
    nodes = [node("Gemm", "x w", "y", transB=1), node("MatMul", "y v", name="last")]
    proto = model(nodes, {"x": ["rows", 250]}, {"w": MATRIX, "v": MATRIX[::-1]})
    first, second = (np.asarray(quantised(x, bits)) for x in (MATRIX, MATRIX[::-1].T))
    compiled = tensorize.compile(proto, weights=weights)
    assert compiled._artifact.weights.size < 2 * MATRIX.size * (bits + 1.5) / 8
    x = RANDOM.normal(size=(7, 250)).astype("float32")
    np.testing.assert_allclose(compiled.run({"x": x})["Y"], x @ first.T @ second.T, atol=1e-4)
    partly = tensorize.compile(proto, weights=weights, keep_precision="last")
    np.testing.assert_allclose(partly.run({"x": x})["Y"], x @ first.T @ MATRIX[::-1], atol=1e-4)
    result = tensorize.verify(proto, weights=weights)
    assert result.ok and result.tolerance == 1e-4


def test_a_tied_table_is_held_once_in_eight_bits():
    nodes = [node("Gather", "table ids", "x"), node("MatMul", "x turned")]
    ids, table = np.array([3, 299, 0]), MATRIX[:, :224]
    proto = model(nodes, {"ids": ids}, {"table": table, "turned": table.T})
    compiled, rounded = tensorize.compile(proto, weights="int4"), np.asarray(quantised(table, 8))
    np.testing.assert_allclose(compiled.run({"ids": ids})["Y"], rounded[ids] @ rounded.T, atol=1e-5)
    assert compiled._artifact.weights.size < 1.15 * table.size


def test_an_unknown_type_is_refused():
    assert "int8 or int4" in refusal("check", "ik,kj->ij", "--weights", "int3")
