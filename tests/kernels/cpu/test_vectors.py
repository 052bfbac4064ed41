import numpy as np
import pytest
from small_models import prepare, relax_model, run, small_integers
from tvm import relax
from tvm.relax import op

from tensorize import driver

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


def test_heads_of_whole_vectors_are_stored_as_vectors():
    program = prepare(relax_model(by_heads(small_integers((8, 192)), 64), X), "x86:avx512")
    files = driver.build(program, {})[0].files
    (code,) = (text for name, text in files.items() if name.endswith(".ll"))
    assert b"store <16 x float>" in code
    assert b"store float" not in code
