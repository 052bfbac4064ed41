"""Relax's branches, loops and shapes from the data."""

import numpy as np
import pytest

import tensorize

HEAD = """
from typing import TypeVar
from tvm.script import ir as I, relax as R, tirx as T
n = TypeVar("n")
@I.ir_module
class Model:
"""
BRANCH = """
    @R.function
    def main(x: R.Tensor((n, 16), "float32"), w: R.Tensor((16, 16), "float32")):
        is_positive = R.greater(R.sum(x), R.const(0, "float32"))
        if is_positive:
            y = R.matmul(x, w)
        else:
            y = R.negative(x)
        return y
"""
LOOP = """
    @R.function
    def power(
        left: R.Tensor((), "int64"),
        x: R.Tensor((n, 16), "float32"),
        w: R.Tensor((16, 16), "float32"),
    ) -> R.Tensor((n, 16), "float32"):
        goes_on = R.greater(left, R.const(0, "int64"))
        if goes_on:
            y = Model.power(R.subtract(left, R.const(1, "int64")), R.matmul(x, w), w)
        else:
            y = x
        return y

    @R.function
    def main(x: R.Tensor((n, 16), "float32"), w: R.Tensor((16, 16), "float32")):
        return Model.power(R.argmax(w), x, w)
"""
UNIQUE = """
    @R.function
    def main(x: R.Tensor((n, 16), "float32"), w: R.Tensor((16, 16), "float32")):
        m = T.int64()
        values = R.match_cast(R.unique(x), R.Tensor((m,), "float32"))
        return R.multiply(values, R.max(w))
"""
# It moves each column on by one, and its first largest element is at 1.
W = np.roll(np.eye(16, dtype="float32"), 1, 1)


def script(tmp_path, text):
    (path := tmp_path / "model.py").write_text(HEAD + text)
    return path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (BRANCH, lambda x, w: x @ w if x.sum() > 0 else -x),
        (LOOP, lambda x, w: x @ np.linalg.matrix_power(w, w.argmax())),
        (UNIQUE, lambda x, w: np.unique(x) * w.max()),
    ],
    ids=["branch", "loop", "unique"],
)
def test_it_follows_the_data(text, expected, tmp_path):
    compiled = tensorize.compile(path := script(tmp_path, text))
    for rows, offset, turns in (1, 2, 1), (9, -2, 5), (40, 1, 0):
        x = np.random.default_rng(rows).integers(-5, 6, (rows, 16)).astype("float32") + offset
        inputs = {"x": x, "w": np.linalg.matrix_power(W, turns)}
        np.testing.assert_array_equal(*compiled.run(inputs).values(), expected(**inputs))
    assert tensorize.verify(path, inputs=inputs).ok


@pytest.mark.parametrize("text", [BRANCH, LOOP], ids=["branch", "loop"])
def test_a_product_in_a_body_is_matched(text, tmp_path):
    (block,) = tensorize.check(script(tmp_path, text), "cuda:sm_80", precision="fp16").blocks
    assert block.instruction.startswith("mma")


def test_other_recursion_is_refused_by_name(tmp_path):
    call = 'Model.power(R.subtract(left, R.const(1, "int64")), R.matmul(x, w), w)'
    with pytest.raises(tensorize.TensorizeError, match="not as the last step"):
        tensorize.compile(script(tmp_path, LOOP.replace(call, f"R.negative({call})")))
