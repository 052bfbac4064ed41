import numpy as np
import pytest
from support.small_models import floats, leave_out, prepare, relax_model, run_program
from tvm import relax
from tvm.relax import op

from tensorize.graph.policy import Policy
from tensorize.tir.expressions import dtype_of

INPUTS = {"x": floats(1, 16, 6, 6)}
TARGETS = [("cuda:sm_80", "fp16"), ("cuda:sm_80", "bf16"), ("x86:sapphirerapids", "bf16")]


def two_layers(finish):
    def body(builder, x):
        first, second = (relax.const(floats(16, 16, 3, 3, seed=seed)) for seed in (1, 2))
        hidden = builder.emit(op.nn.relu(op.nn.conv2d(x, first, padding=1)))
        return finish(op.nn.conv2d(hidden, second, padding=1), hidden)

    return relax_model(body, INPUTS)


def hidden_type(program):
    return dtype_of(next(x for x in program.kernels if x.mapping).stages[0].output)


@pytest.mark.parametrize(("target", "precision"), TARGETS)
def test_a_tensor_that_only_feeds_products_is_stored_narrow_with_the_same_results(
    target, precision, monkeypatch
):
    model = two_layers(lambda result, hidden: result)
    narrowed = prepare(model, target, Policy(precision))
    leave_out(monkeypatch, "narrow")
    wide = prepare(model, target, Policy(precision))
    assert hidden_type(wide) == "float32"
    assert hidden_type(narrowed) == {"fp16": "float16", "bf16": "uint16"}[precision]
    config = wide.target.space(wide.kernels[-1]).default  # the same order of summation
    np.testing.assert_array_equal(*(run_program(x, INPUTS, config) for x in (narrowed, wide)))


def test_a_tensor_with_another_use_keeps_its_precision():
    assert hidden_type(prepare(two_layers(op.add), "cuda:sm_80", Policy("fp16"))) == "float32"


def test_nothing_is_narrowed_unless_it_is_asked_for():
    model = two_layers(lambda result, hidden: result)
    assert hidden_type(prepare(model, "cuda:sm_80")) == "float32"


@pytest.mark.parametrize(("target", "precision"), TARGETS)
def test_a_layer_norm_writes_the_products_type_beside_the_residuals(target, precision, monkeypatch):
    inputs = {"x": floats(24, 32)}

    def body(builder, x):
        scale, shift = (relax.const(floats(32, seed=seed)) for seed in (1, 2))
        normed = builder.emit(op.nn.layer_norm(x, scale, shift, -1))
        hidden = op.nn.relu(op.matmul(normed, relax.const(floats(32, 64))))
        return op.add(op.matmul(hidden, relax.const(floats(64, 32))), normed)

    both = prepare(relax_model(body, inputs), target, Policy(precision))
    norm, first, _ = both.kernels
    written = [dtype_of(x.output) for x in norm.stages if x.output in norm.parameters]
    assert written == ["float32", {"fp16": "float16", "bf16": "uint16"}[precision]]
    assert norm.stages[-1].output in first.parameters
    leave_out(monkeypatch, "narrow")
    wide = prepare(relax_model(body, inputs), target, Policy(precision))
    np.testing.assert_allclose(*(run_program(x, inputs) for x in (both, wide)), atol=1e-4)
