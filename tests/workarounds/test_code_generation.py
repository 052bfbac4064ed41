"""Each test shows that stock TVM still needs a workaround, and that the workaround works."""

import numpy as np
import pytest
import tvm
from support.small_models import floats, relax_model, run
from tvm import relax, te, tirx
from tvm.relax import op

NAN = np.array([np.nan, 1], "float32")
ONES = np.ones(2, "float32")


def stock(body, inputs):
    machine = relax.VirtualMachine(tvm.compile(relax_model(body, inputs), "llvm"), tvm.cpu())
    return machine["main"](*map(tvm.runtime.tensor, inputs.values())).numpy()


def test_the_pinned_ffi_serialises_an_integer():
    """Other releases of apache-tvm-ffi segfault here, and so in Schedule.tensorize."""
    assert "IntImm" in tvm.ir.save_json(tirx.IntImm("int32", 1))


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (lambda _, x, y: op.nn.relu(x), NAN),
        (lambda _, x, y: op.maximum(x, y), NAN),
        (lambda _, x, y: op.minimum(x, y), NAN),
        (lambda _, x, y: op.max(x), np.nan),
        (lambda _, x, y: op.not_equal(x, y), [True, False]),
    ],
)
def test_nan_is_kept(body, wanted):
    inputs = {"x": NAN, "y": ONES}
    assert not np.array_equal(stock(body, inputs), wanted, equal_nan=True)
    np.testing.assert_array_equal(run(body, inputs), wanted)


def test_a_running_sum_of_halves_is_kept_in_32_bits():
    inputs = {"x": np.ones(4096, "float16")}
    assert stock(lambda _, x: op.cumsum(x, 0), inputs)[-1] == 2048
    assert run(lambda _, x: op.cumsum(x, 0), inputs)[-1] == 4096


def test_a_maximum_can_be_minus_infinity():
    inputs = {"x": np.full(40, -np.inf, "float32")}
    assert stock(lambda _, x: op.max(x), inputs) != -np.inf
    assert run(lambda _, x: op.max(x), inputs) == -np.inf


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, gamma: op.nn.group_norm(x, gamma, gamma, 4, 1, [2]),
        lambda x, gamma: op.nn.instance_norm(x, gamma, gamma, 1, [2]),
    ],
)
def test_a_norm_survives_a_large_mean(norm):
    x, gamma = floats(1, 4, 64) + 3000, floats(4)
    centred = x.astype(float) - x.astype(float).mean(2, keepdims=True)
    wanted = (centred / centred.std(2, keepdims=True) + 1) * gamma[:, None]

    def body(_, x):
        return norm(x, relax.const(gamma))

    assert not np.allclose(stock(body, {"x": x}), wanted, atol=1e-2)
    np.testing.assert_allclose(run(body, {"x": x}), wanted, atol=1e-2)


def test_layer_norm_in_bfloat16():
    x, gamma = floats(4, 64).astype("bfloat16"), relax.const(np.ones(64, "bfloat16"))

    def body(_, x):
        return op.nn.layer_norm(x, gamma, gamma, -1, epsilon=0)

    with pytest.raises(Exception, match="only support"):
        stock(body, {"x": x})
    wide = x.astype(float)
    wanted = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True) + 1
    np.testing.assert_allclose(run(body, {"x": x}).astype(float), wanted, atol=2e-2)


def test_take_is_silent(capfd):
    inputs = {"x": floats(4, 3), "i": np.array([[3, 0]])}
    stock(lambda _, x, i: op.take(x, i, 0), inputs)
    assert "Fast mode" in capfd.readouterr().err
    np.testing.assert_array_equal(
        run(lambda _, x, i: op.take(x, i, 0), inputs), inputs["x"][[[3, 0]]]
    )
    assert capfd.readouterr().err == ""


def test_stock_tvm_cannot_spell_bfloat():
    x = te.placeholder((8,), "bfloat16")
    function = te.create_prim_func([x, te.compute((8,), lambda i: x[i] * x[i])])
    assert "x bfloat>" not in tirx.build(function, "llvm").inspect_source("ll")
