"""Equal terms round the same way at each addition, so they show any long chain of them."""

import numpy as np
import pytest
from support.attention_models import attention
from support.every_family import FAMILIES
from support.onnx_graphs import Fixed, model, node, single
from support.small_models import run
from tvm import relax

import tensorize

TERM, CLOSE = np.float32(200.1), 3e-5


def filled(*shape, value=TERM):
    return np.full(shape, value, "float32")


def result(proto, inputs, target="host"):
    return next(iter(tensorize.compile(proto, target).run(inputs).values()))


def with_any_length(proto, *places):
    for at, dimension in places:
        proto.graph.input[at].type.tensor_type.shape.dim[dimension].dim_param = "length"
    return proto


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 21,), 0), ((200_000, 16), 0), ((3, 400_001), 1)]
)
@pytest.mark.parametrize("varies", [False, True])
def test_mean(shape, axis, varies, target):
    proto, inputs = single("ReduceMean", filled(*shape), [axis])
    proto = with_any_length(proto, (0, axis)) if varies else proto
    np.testing.assert_allclose(result(proto, inputs, target), TERM, rtol=CLOSE)


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
def test_a_long_sum_keeps_an_infinity(target):
    x = filled(2, 1 << 19)
    x[0, 5] = np.inf
    got = result(*single("ReduceSum", x, [1], keepdims=0), target)
    np.testing.assert_allclose(got, [np.inf, TERM * x.shape[1]], rtol=CLOSE)


def test_a_pool_with_a_tall_window():
    nodes = [node("Conv", "X W", "C"), node("AveragePool", "C", kernel_shape=[30_000, 2])]
    inputs, weights = {"X": filled(1, 8, 30_000, 4)}, np.eye(8, dtype="float32")[..., None, None]
    np.testing.assert_allclose(result(model(nodes, inputs, {"W": weights}), inputs), TERM, CLOSE)


def test_a_constant_that_is_folded():
    nodes = [node("ReduceMean", "C axes", "M"), node("Add", "M X")]
    constants, inputs = {"C": filled(300_000, 4), "axes": [0]}, {"X": filled(4, value=0)}
    np.testing.assert_allclose(result(model(nodes, inputs, constants), inputs), TERM, CLOSE)


@pytest.mark.parametrize(
    ("m", "n", "is_fixed"), [(1, 40, True), (1, 40, False), (7, 33, False), (7, 1, True)]
)
def test_product_on_the_host(m, n, is_fixed):
    k = 300_007
    b = filled(k, n, value=1)
    got = result(*single("MatMul", filled(m, k), Fixed(b) if is_fixed else b))
    np.testing.assert_allclose(got, float(TERM) * k, rtol=CLOSE)


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("target", FAMILIES)
def test_product_on_every_family(target, varies):
    k = 20_011
    proto, inputs = single("MatMul", filled(9, k), filled(k, 17, value=1))
    proto = with_any_length(proto, (0, 1), (1, 0)) if varies else proto
    np.testing.assert_allclose(result(proto, inputs, target), float(TERM) * k, rtol=CLOSE)


def test_convolution_with_many_channels():
    got = result(
        *single(
            "Conv", filled(1, 6000, 5, 5), Fixed(filled(16, 6000, 3, 3, value=0.5)), pads=[1] * 4
        )
    )
    np.testing.assert_allclose(got[..., 1:-1, 1:-1], float(TERM) * 27_000, rtol=CLOSE)


@pytest.mark.parametrize("queries", [1, 16])
def test_attention_over_many_keys(queries):
    proto, inputs = attention(queries, 60_000, depth=8, heads=1)
    inputs["Q"][:], inputs["V"][:] = 0, TERM
    np.testing.assert_allclose(result(proto, inputs), TERM, rtol=CLOSE)


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942", "intel:pvc"])
def test_attention_over_many_keys_on_a_gpu(target):
    proto, inputs = attention(8, 20_000, depth=8, heads=1)
    # The largest score rises once, after sums were put aside.
    inputs["Q"][:], inputs["K"][:], inputs["V"][:] = 1, 0, TERM
    inputs["K"].reshape(-1)[-40_000:], inputs["V"].reshape(-1)[-40_000:] = 0.25, TERM / 2
    compiled = tensorize.compile(proto, target)
    share = 1 / (1 + 3 * np.exp(-2 / 8**0.5))
    np.testing.assert_allclose(compiled.run(inputs)["Y"], TERM * (1 - share / 2), rtol=CLOSE)


@pytest.mark.parametrize("options", [{}, {"exclusive": 1, "reverse": 1}])
def test_running_sum(options):
    count = 300_001
    got = result(*single("CumSum", filled(2, count), Fixed(1), **options))
    wanted = np.arange(count)[::-1] if options else np.arange(1, count + 1)
    np.testing.assert_allclose(got, np.tile(wanted * float(TERM), (2, 1)), rtol=CLOSE)


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
@pytest.mark.parametrize("axis", [0, -1, None])
def test_running_sum_in_relax(axis, target):
    x = filled(20_001, 3) if axis == 0 else filled(3, 20_001)
    x[2, 2] = np.inf
    got = run(lambda _, x: relax.op.cumsum(x, axis), {"x": x}, target)
    np.testing.assert_allclose(got, x.cumsum(axis, "float64"), rtol=CLOSE)


def test_variance_beside_a_large_mean():
    x = (np.random.default_rng(0).normal(size=(2, 3, 9, 11)) + 5000).astype("float32")
    wide, over = x.astype("float64"), {"axis": (0, 2, 3), "keepdims": True}
    wanted = (wide - wide.mean(**over)) / wide.std(**over)
    np.testing.assert_allclose(result(*single("MeanVarianceNormalization", x)), wanted, 1e-5, 1e-6)
