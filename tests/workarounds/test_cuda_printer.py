"""Each rewrite gives the right answer, and TVM's printer alone still does not."""

import numpy as np
import pytest
from support.simt_kernels import Emulated, target
from support.small_models import run, small_integers
from tvm import relax, tirx

from tensorize.graph.ir import Stage
from tensorize.kernels.kernel import Kernel
from tensorize.support.errors import TensorizeError
from tensorize.targets.cuda import source
from tensorize.targets.simt import lowering
from tensorize.tir.expressions import cast, constant, load, new_buffer

CASES = {
    "a small float64": (np.ones(2), lambda x: x * constant(1e-20, "float64"), [1e-20] * 2),
    "a byte that wraps": (np.uint8([1, 0]), lambda x: cast("int32", ~x), [254, 255]),
    "a NaN in max": (
        np.float32([np.nan, -1]),
        lambda x: tirx.Max(x, constant(0, "float32")),
        [np.nan, 0],
    ),
}


def computed(values, change, name="x"):
    x = new_buffer(values.shape, values.dtype.name, name)
    out = new_buffer(values.shape, str(change(load(x, [0])).ty.dtype), "out")
    kernel = Kernel(
        (Stage.over(out, lambda at: change(load(x, at)), "test"),), (x, out), frozenset()
    )
    return Emulated([target("sm_80").generate(kernel, None)], "sm_80").run(0, kernel, [values])[0]


@pytest.mark.parametrize("case", CASES)
def test_values(case, monkeypatch):
    values, change, expected = CASES[case]
    np.testing.assert_array_equal(computed(values, change), expected)
    monkeypatch.setattr(source, "printable", lambda function: function)
    assert not np.array_equal(computed(values, change), expected, equal_nan=True)


def test_the_bits_of_a_literal(monkeypatch):
    def change(x):
        return x + tirx.reinterpret("int32", constant(1, "float32"))

    assert list(computed(np.int32([0, 1]), change)) == [0x3F800000, 0x3F800001]
    monkeypatch.setattr(source, "printable", lambda function: function)
    with pytest.raises(TensorizeError, match="lvalue"):
        computed(np.int32([0, 1]), change)


def test_the_lowest_int32(monkeypatch):
    x = small_integers((24, 8), "int32")

    def largest():
        return run(lambda _, x: relax.op.max(x, 1), {"x": x}, "cuda:sm_80")

    np.testing.assert_array_equal(largest(), x.max(1))
    monkeypatch.setattr(source, "printable", lambda function: function)
    with pytest.raises(TensorizeError, match="overloaded"):
        largest()


def test_names(monkeypatch):
    assert list(computed(np.int32([1, 2]), lambda x: x, "1 b/c")) == [1, 2]
    monkeypatch.setattr(lowering, "with_plain_names", lambda function: function)
    with pytest.raises(TensorizeError):
        computed(np.int32([1, 2]), lambda x: x, "1 b/c")
