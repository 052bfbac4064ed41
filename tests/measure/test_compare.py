import math

import numpy as np
import pytest
from tvm.script import relax as R

from tensorize.frontend.load import load_workload
from tensorize.measure.compare import compare, default_tolerance

NAN, INF = math.nan, math.inf


def difference(actual, expected, dtype="float32", reference_dtype=None):
    actual, expected = np.array(actual, dtype), np.array(expected, reference_dtype or dtype)
    return compare({"y": actual}, {"y": expected}, 1e-4)[0]


def test_the_error_is_relative_to_the_largest_output():
    assert difference([1024, 0.0625], [1024, 0]).ok
    wrong = difference([[8, 1]], [[8, 2]])
    assert (wrong.ok, wrong.error, wrong.detail) == (False, 0.125, "y[0, 1] is 1.0, not 2.0")


def test_a_large_output_does_not_hide_a_small_one():
    expected = {"large": np.array([1e9]), "small": np.array([1.0])}
    found = compare(expected | {"small": np.array([2.0])}, expected, 1e-4)
    assert [x.ok for x in found] == [True, False]


@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        ([NAN, INF, -INF, 1], [NAN, INF, -INF, 1], True),
        ([NAN, 1], [1, 1], False),
        ([1, 1], [NAN, 1], False),
        ([INF], [-INF], False),
        ([INF], [NAN], False),
        ([INF, 1], [INF, 2], False),
        ([0.5], [0], False),
        ([], [], True),
        ([[1]], [1], False),
        (1, 2, False),
    ],
)
def test_special_values_and_shapes(actual, expected, ok):
    assert difference(actual, expected).ok == ok


def test_agreeing_on_nothing_finite_is_said():
    assert "no value is finite" in difference([NAN], [NAN]).detail


def test_integers_are_exact():
    assert not difference([2**62 + 1], [2**62], "int64").ok
    assert not difference([True, False], [True, True], "bool").ok
    assert not difference([1], [1.5], "int32", "float32").ok


def test_a_wider_reference_overflows_as_the_output_does():
    assert difference([-(2**31)], [2**31], "int32", "int64").ok
    assert difference([INF, 1], [1e6, 1], "float16", "float64").ok


def test_the_tolerance_follows_what_is_rounded():
    @R.function
    def rounds(x: R.Tensor((2,), "float32")):
        return R.astype(R.astype(x, "bfloat16"), "float32")

    exact_products = load_workload("k,k", sizes="k=2", dtype="float16")
    assert default_tolerance(exact_products, "keep") == 1e-4
    assert default_tolerance(exact_products, "fp16") == 1e-2
    assert default_tolerance(load_workload(rounds), "keep") == 5e-2
