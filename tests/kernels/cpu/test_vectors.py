import numpy as np
import pytest
from support.small_models import prepare, relax_model, run, small_integers
from tvm import relax
from tvm.relax import op

from tensorize.compiler.build import build

X = {"x": small_integers((9, 8))}


def by_heads(weights, size):
    def body(_, x):
        heads = op.reshape(op.matmul(x, relax.const(weights)), (9, weights.shape[1] // size, size))
        return op.abs(op.permute_dims(heads, (1, 0, 2)))

    return body


@pytest.mark.parametrize("size", [4, 8, 20, 24, 32, 40, 64])
def test_columns_that_are_split_into_heads_land_in_their_places(size):
    weights = small_integers((8, 7 * size), seed=1)
    expected = abs(X["x"] @ weights).reshape(9, 7, size).transpose(1, 0, 2)
    np.testing.assert_array_equal(run(by_heads(weights, size), X), expected)


def joined(split):
    def body(_, x):
        left, right = (op.strided_slice(x, [1], [a], [b]) for a, b in ((0, split), (split, 64)))
        return op.multiply(op.concat([op.negative(right), left], 1), x)

    return body


@pytest.mark.parametrize("split", [1, 15, 16, 17, 31, 32, 48, 63])
def test_joined_columns_come_from_their_own_parts(split):
    x = small_integers((5, 64))
    expected = np.concatenate([-x[:, split:], x[:, :split]], 1) * x
    np.testing.assert_array_equal(run(joined(split), {"x": x}), expected)


@pytest.mark.parametrize(
    ("body", "x"),
    [(by_heads(small_integers((8, 192)), 64), X["x"]), (joined(32), small_integers((5, 64)))],
)
def test_parts_of_whole_vectors_are_stored_as_vectors(body, x):
    files = build(prepare(relax_model(body, {"x": x}), "x86:avx512"), {})[0].files
    code = b"".join(text for name, text in files.items() if name.endswith(".ll"))
    assert b"store <16 x float>" in code
    assert b"store float" not in code
