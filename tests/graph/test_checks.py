import numpy as np
import pytest
from support.small_models import floats, prepare, relax_model
from tvm import relax
from tvm.relax import op

import tensorize

TABLE = floats(10, 24)


@pytest.fixture(scope="module")
def lookup():
    def body(_, ids):
        return op.matmul(
            op.take(relax.const(TABLE), ids, 0), relax.const(np.eye(24, dtype="float32"))
        )

    return tensorize.compile(relax_model(body, {"ids": np.zeros(3, "int64")}))


@pytest.mark.parametrize("bad", [10, 11, 2**40, 2**63 - 1, -1, -(2**63)])
def test_an_index_outside_its_table_is_an_error(lookup, bad):
    with pytest.raises(tensorize.TensorizeError, match=r"10 entries.*'ids'.*0 to 9") as caught:
        lookup.run({"ids": np.array([0, bad, 1])})
    assert bad < 0 or str(bad) in str(caught.value)
    np.testing.assert_array_equal(lookup.run({"ids": np.array([9, 0, 3])})["out"], TABLE[[9, 0, 3]])


def test_the_input_knows_its_limit(lookup):
    assert lookup.inputs[0].index_limit == 10


def test_a_computed_index_is_checked_too():
    def body(_, ids):
        return op.take(relax.const(TABLE), op.add(ids, ids), 0)

    model = tensorize.compile(relax_model(body, {"ids": np.zeros(2, "int32")}))
    with pytest.raises(tensorize.TensorizeError, match="index 12"):
        model.run({"ids": np.array([1, 6], "int32")})


def test_a_clipped_index_is_no_error():
    ids = np.array([-5, 50])
    model = relax_model(lambda _, i: op.take(relax.const(TABLE), i, 0, mode="clip"), {"ids": ids})
    np.testing.assert_array_equal(tensorize.compile(model).run({"ids": ids})["out"], TABLE[[0, 9]])


def test_integer_division_never_traps():
    a = np.array([7, -(2**31)], "int32")
    model = tensorize.compile(relax_model(lambda _, a, b: op.divide(a, b), {"a": a, "b": a}))
    assert model.run({"a": a, "b": np.array([2, -1], "int32")})["out"].tolist() == [3, -(2**31)]
    with pytest.raises(tensorize.TensorizeError, match="by zero"):
        model.run({"a": a, "b": np.array([0, 1], "int32")})


def test_constant_indices_are_checked_once_and_for_all():
    def taking(indices):
        return relax_model(lambda _, x: op.take(x, relax.const(indices), 0), {"x": TABLE})

    assert prepare(taking([3, 9])).graph.checks == []
    with pytest.raises(tensorize.TensorizeError, match=r"index 10.*constants"):
        tensorize.compile(taking([3, 10])).run({"x": TABLE})
