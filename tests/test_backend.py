import re
import unittest
import warnings
from collections import Counter

import numpy as np
import onnx.backend.test
import pytest
from onnx.backend.test.loader import load_model_tests
from support.onnx_graphs import by_reference, model, node
from support.onnx_node_cases import DISPUTED, DRAWN, NOISY, check_refusal

import tensorize
from tensorize import TensorizeError

# The answer is LogSoftmax's, but the graph is its older definition, whose sum rounds to 1.
MISEXPANDED = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?")


def test_a_shape_may_come_from_an_input():
    inputs = {"x": [2, 6], "shape": np.array([0, 0])}
    prepared = tensorize.backend.prepare(model([node("Reshape", "x shape")], inputs))
    x = np.arange(12, dtype="float32").reshape(2, 6)
    for shape in ([3, 4], [12, 1], [3, 4]):
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])["Y"], x.reshape(shape))
    with pytest.raises(TensorizeError, match="each input: x, shape"):
        prepared.run([x])


def test_a_model_that_needs_fixed_sizes_is_compiled_for_each():
    prepared = tensorize.backend.prepare(model([node("Squeeze", "x")], {"x": ["a", "b"]}))
    assert [prepared.run(np.ones(x, "f4"))[0].shape for x in [(1, 3), (2, 3)]] == [(3,), (2, 3)]


def test_one_node_runs_or_is_refused_by_name():
    x = np.array([-1, 2], "float32")
    np.testing.assert_array_equal(tensorize.backend.run_node(node("Relu", "x"), [x])[0], [0, 2])
    with pytest.raises(TensorizeError, match="Odd"):
        tensorize.backend.run_node(node("Odd", "x"), [x])
    assert not tensorize.backend.is_compatible(model([node("Odd", "x")], {"x": x}))
    assert not tensorize.backend.supports_device("CUDA")


class Unfiltered:
    """With no `is_compatible`, so that the runner skips nothing."""

    supports_device = staticmethod(tensorize.backend.supports_device)

    def prepare(self, model, *arguments, **options):
        self.model = model
        return tensorize.backend.prepare(model, *arguments, **options)


def outcomes(wanted):
    """Under ONNX's own runner and tolerances. Its real models would be downloaded."""
    backend, found = Unfiltered(), {}
    with warnings.catch_warnings(action="ignore"):
        classes = onnx.backend.test.BackendTest(backend, __name__).test_cases

    def outcome(tests, name):
        try:
            getattr(tests(name), name)()
        except TensorizeError as error:
            return f"refused: {check_refusal(name, backend.model, str(error))}"
        return "passed"

    for kind, tests in classes.items():
        for name in unittest.defaultTestLoader.getTestCaseNames(tests):
            if "Real" not in kind and name.endswith("_cpu") and wanted(name.removesuffix("_cpu")):
                try:
                    found[name] = outcome(tests, name)
                except AssertionError as error:
                    found[name] = " ".join(str(error).split())[:300]
    return found


@pytest.mark.slow
def test_where_onnxs_reference_misses_the_stored_answer_we_give_the_references():
    with warnings.catch_warnings(action="ignore"):
        cases = [x for x in load_model_tests(kind="node") if MISEXPANDED.fullmatch(x.name)]
    assert cases
    for case in cases:
        (x,), (stored,) = case.data_sets[0]
        (computed,) = by_reference(case.model, {"x": x})
        assert not np.allclose(computed, stored, case.rtol, case.atol)
        np.testing.assert_array_equal(tensorize.backend.run_model(case.model, [x])[0], computed)


@pytest.mark.slow
def test_onnxs_own_suite():
    """The disputed and the noisy cases are in test_conformance.py."""
    aside = MISEXPANDED, DRAWN, NOISY
    found = outcomes(
        lambda name: name not in DISPUTED and not any(x.fullmatch(name) for x in aside)
    )
    print(Counter(found.values()))
    assert len(found) > 2000
    assert {name: x for name, x in found.items() if not re.match("passed|refused: ", x)} == {}
