"""Which graphs are attention, and what is known of their masks."""

import numpy as np
import pytest
from support.attention_models import LOWEST, attention, fused_products, unfused
from support.onnx_graphs import by_onnxruntime, floats, model, node, single

import tensorize
from tensorize.compiler import passes
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.runtime.model import artifact_of
from tensorize.sizes import typical
from tensorize.targets.parse import parse_target
from tensorize.tir.expressions import size_of

TARGET, QUERIES, KEYS = "x86:avx2", 21, 26
AXIS = {"last": np.array([-1])}


def program_of(proto):
    return passes.prepare(load_workload(proto), parse_target(TARGET), Policy())


def described(proto):
    (found,) = [x.attention for x in program_of(proto).kernels if x.attention]
    return found


def between(*nodes, constants=None, outputs="Y", keys=KEYS, **more):
    """The nodes make the shares P from the product S."""
    inputs = {"Q": floats(2, QUERIES, 8), "K": floats(2, 8, KEYS), "V": floats(2, keys, 8), **more}
    nodes = [node("MatMul", "Q K", "S"), *nodes, node("MatMul", "P V")]
    return model(nodes, inputs, constants, outputs), inputs


def biased(bias):
    nodes = node("Add", "S bias", "T"), node("Softmax", "T", "P")
    return between(*nodes, constants={"bias": np.asarray(bias, "float32")})


def assert_right(proto, inputs):
    results = tensorize.compile(proto, target=TARGET).run(inputs)
    for got, wanted in zip(results.values(), by_onnxruntime(proto, inputs), strict=True):
        is_cast = any(x.op_type == "Cast" for x in proto.graph.node)
        tolerance = 4e-3 if got.dtype == np.float16 or is_cast else 1e-5
        np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=tolerance)


def by_hand(largest_of="S", summed="E"):
    return (
        node("ReduceMax", f"{largest_of} last", "M"),
        node("Sub", "S M", "D"),
        node("Exp", "D", "E"),
        node("ReduceSum", f"{summed} last", "Z"),
        node("Reciprocal", "Z", "R"),
        node("Mul", "R E", "P"),
    )


DISTANCE = np.arange(KEYS) - np.arange(QUERIES)[:, None]
HEADS = floats(2, 4, QUERIES, 8), floats(2, 2, KEYS, 8), np.roll(floats(2, 2, KEYS, 8), 1)
HALF_HEADS = [x.astype("float16") for x in HEADS]
KEPT = (
    np.stack([np.arange(KEYS) > 2, np.arange(KEYS) < 0]).reshape(2, 1, 1, KEYS).repeat(QUERIES, 2)
)
FUSED = {
    "written by hand": between(*by_hand(), constants=AXIS),
    "a softmax in another type": between(
        node("Cast", "S", "T", to=10), node("Softmax", "T", "U"), node("Cast", "U", "P", to=1)
    ),
    "a bias by distance": biased(np.multiply.outer([0.1, 0.3], -abs(DISTANCE))),
    "a window": biased(np.where(abs(DISTANCE + 1) < 4, 0, -np.inf)),
    "any bias": biased(floats(QUERIES, KEYS)),
    "the operator": single("Attention", *HEADS, KEPT, opset=23, is_causal=1, softcap=2.0),
    "the operator in float16": single("Attention", *HALF_HEADS, opset=23, is_causal=1),
}
UNFUSED = {
    "shares that are an output": between(node("Softmax", "S", "P"), outputs="Y P"),
    "scores that are an output": between(node("Softmax", "S", "P"), outputs="Y S"),
    "a softmax over the queries": between(node("Softmax", "S", "P", axis=1)),
    "another tensor's largest": between(
        *by_hand(largest_of="X"), constants=AXIS, X=floats(2, QUERIES, KEYS)
    ),
    "another tensor's sum": between(*by_hand(summed="D"), constants=AXIS),
    "shares that are masked": between(
        node("Softmax", "S", "T"),
        node("Where", "hidden zero T", "P"),
        constants={"hidden": DISTANCE > 0, "zero": np.float32(0)},
    ),
    "a further score": between(
        node("Concat", "S X", "T", axis=-1),
        node("Softmax", "T", "P"),
        keys=KEYS + 1,
        X=floats(2, QUERIES, 1),
    ),
    "a padded score": between(
        node("Pad", "S pads", "T"),
        node("Softmax", "T", "P"),
        keys=KEYS + 1,
        constants={"pads": np.array([0, 0, 0, 0, 0, 1])},
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_forms_that_are_fused(name):
    assert len(fused_products(FUSED[name][0], target=TARGET)) == 2
    assert_right(*FUSED[name])


@pytest.mark.parametrize("name", UNFUSED)
def test_forms_that_stay_as_they_are(name):
    assert not fused_products(UNFUSED[name][0], target=TARGET)


def test_a_product_serves_only_one_attention():
    nodes = node("Softmax", "S", "T"), node("MatMul", "T X", "U"), node("Softmax", "U", "P")
    proto, inputs = between(*nodes, X=floats(2, KEYS, KEYS))
    assert [x.source for x in fused_products(proto, target=TARGET)] == ["MatMul_S", "MatMul_U"]
    assert_right(proto, inputs)


def test_products_with_weights_are_not_attention():
    nodes = [node("MatMul", "X W", "S"), node("Softmax", "S", "P"), node("MatMul", "P W")]
    assert not fused_products(model(nodes, {"X": (20, 16)}, {"W": floats(16, 16)}), target=TARGET)


@pytest.mark.parametrize("causal", ["positions", "constant", "where"])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e9])
def test_a_causal_mask_is_known_however_it_is_written(causal, fill):
    found = described(attention(37, 45, causal=causal, fill=fill)[0]).causal
    assert int(found.offset) == 45 - 37
    assert (found.fill, found.is_added) == (pytest.approx(fill), causal != "where")


def test_a_mild_fill_or_another_triangle_hides_nothing():
    assert described(attention(causal="constant", fill=-50)[0]).causal is None
    assert described(biased(np.where(DISTANCE < 0, -np.inf, 0))[0]).causal is None


def _varying_operator():
    proto, _ = single("Attention", HEADS[0], *(x[:, :, :QUERIES] for x in HEADS[1:]), opset=23)
    proto.graph.node[0].attribute.add(name="is_causal", i=1, type=2)
    for given in proto.graph.input:
        given.type.tensor_type.shape.dim[2].dim_param = "length"
    return proto


@pytest.mark.parametrize(
    "proto",
    [
        attention(128, 128, 8, causal="positions", mask="keys", guard=True)[0],
        attention(128, 128, 8, causal="positions", mask="keys", varying=True)[0],
        attention(128, 128, 8, causal="constant", dtype="float16")[0],
        single("Attention", *[floats(1, 2, 128, 8)] * 3, np.ones(128, bool), opset=23, is_causal=1)[
            0
        ],
        _varying_operator(),
    ],
)
def test_nothing_is_stored_for_each_pair(proto):
    kernels = program_of(proto).kernels
    inputs = {typical(size_of(x)) for x in program_of(proto).graph.inputs.values()}
    assert max(typical(size_of(x)) for kernel in kernels for x in kernel.parameters) <= max(inputs)


def test_memory_grows_linearly():
    def nbytes(length):
        proto, _ = attention(length, length, 8, causal="constant", mask="keys", fill=LOWEST)
        artifact = artifact_of(tensorize.compile(proto, target=TARGET))
        return artifact.plan.arena_bytes + artifact.weights.nbytes

    assert nbytes(1024) <= 4 * nbytes(256) + 256
    with unfused():
        assert nbytes(1024) > 10 * nbytes(256)


def test_check_lists_both_products():
    proto, _ = attention(37, 45, 32, 24)
    report = tensorize.check(proto, target=TARGET)
    first, second = report.blocks
    assert (first.source, second.source) == ("MatMul_S", "MatMul_O")
    assert (first.fused_with, second.fused_with) == (second.name, first.name)
    assert (first.macs, second.macs) == (2 * 37 * 45 * 32, 2 * 37 * 45 * 24)
    assert first.instruction == second.instruction == "avx2.fma.m1n8k1.f32.f32"
    assert str(report).count("fused attention") == 2
    assert first.bytes + second.bytes == 4 * 2 * (37 + 45) * (32 + 24)


def test_a_target_with_no_kernel_for_it_keeps_its_unit():
    report = tensorize.check(attention()[0], target="aarch64:sme")
    assert [(x.unit, x.fused_with) for x in report.blocks] == [("matrix", None)] * 2
