"""Fused attention skips keys and zeroes rows only where the graph as written gives the same."""

import numpy as np
import pytest
from support.attention_models import LOWEST, attention
from support.onnx_graphs import by_reference

import tensorize
from tensorize.runtime.model import artifact_of

CHIPS = ["host", "cuda:sm_80"]
CHIPS += [
    pytest.param(x, marks=pytest.mark.slow) for x in ("rocm:gfx942", "intel:pvc", "aarch64:neon")
]
LENGTH = 200


def spoilt(inputs):
    """Copies of the inputs, each with something in a late key that earlier queries must notice."""
    for name, value in ("K", np.nan), ("K", np.inf), ("V", np.nan), ("V", -np.inf), ("Q", np.nan):
        changed = {key: x.copy() for key, x in inputs.items()}
        changed[name][0, -1, 3] = value
        yield changed
    yield {
        key: np.where(np.arange(x.shape[1])[:, None] == x.shape[1] - 1, np.float32("nan"), x)
        if key != "M"
        else x
        for key, x in inputs.items()
    }
    loud = {key: x.copy() for key, x in inputs.items()}
    loud["Q"][:], loud["K"][0, -1] = 300, 300
    yield loud


def assert_as_written(form, target):
    proto, inputs = attention(**form)
    compiled = tensorize.compile(proto, target)
    assert any(x.kernel.startswith("attention") for x in artifact_of(compiled).plan.steps)
    for each in (inputs, *spoilt(inputs)):
        (wanted,) = by_reference(proto, each)
        np.testing.assert_allclose(compiled.run(each)["Y"], wanted, rtol=0, atol=2e-3)


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(
    "form",
    [
        {"causal": "constant", "fill": -np.inf},
        {"causal": "constant", "fill": -65504, "guard": True},
        {"causal": "where", "fill": -1e4, "groups": 1},
        {"causal": "positions", "fill": LOWEST, "mask": "keys", "width": 24},
    ],
    ids=str,
)
def test_late_keys(form, target):
    assert_as_written({"queries": LENGTH, "keys": LENGTH + 9, "depth": 16, **form}, target)


def test_a_bias_can_cancel_the_fill():
    proto, inputs = attention(LENGTH, LENGTH, causal="constant", fill=-1e4, mask="bias")
    inputs["M"][:] = 0
    inputs["M"][0, 1, 2, -1] = 2e4
    got = tensorize.compile(proto).run(inputs)["Y"]
    np.testing.assert_allclose(got[0, 2, 32:], inputs["V"][0, -1, 32:], rtol=1e-6)
    np.testing.assert_allclose(got, *by_reference(proto, inputs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_row_of_zeros_still_meets_every_value(queries):
    assert_as_written({"queries": queries, "keys": 70, "mask": "added", "guard": True}, "host")
