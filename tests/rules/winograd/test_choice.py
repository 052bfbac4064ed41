"""Where Winograd's form is chosen, and what `check` says of it."""

import numpy as np
import pytest
from support.onnx_graphs import Fixed, model, node, single
from support.small_models import floats, only_block, prepare, small_integers

import tensorize
from tensorize.graph.evaluate import evaluate
from tensorize.graph.policy import Policy
from tensorize.kernels.key import Signature, contraction_key
from tensorize.rules.winograd import toom_cook
from tensorize.tir.expressions import load, new_buffer

TARGET = "x86:avx512"
DATA, WEIGHTS = floats(1, 64, 28, 28), floats(64, 64, 3, 3)
FORMS = [(m, n + 1 - m) for n in toom_cook.POINTS for m in range(1, n + 1)]


def convolution(data=DATA, weights=WEIGHTS, **attributes):
    return single("Conv", data, Fixed(weights), **{"pads": [1] * 4} | attributes)[0]


def matrix_of(transform, count):
    """The factors that the generated code applies, in float32."""
    given = new_buffer([count], "float32", "given")
    values = transform([load(given, [at]) for at in range(count)])
    units = np.eye(count, dtype="float32")
    return np.array([[evaluate(x, [], {given: unit}) for unit in units] for x in values], float)


def matrices(outputs, taps):
    points = outputs + taps - 1
    return (
        matrix_of(lambda x: toom_cook.results_from(x, outputs), points),
        toom_cook.filter_matrix(outputs, taps),
        matrix_of(toom_cook.data_at_points, points),
    )


@pytest.mark.parametrize(("outputs", "taps"), FORMS)
def test_the_transforms_are_a_filter_and_their_factors_are_exact(outputs, taps):
    made = np.einsum("op,pt,pd->otd", *matrices(outputs, taps))
    o, t, d = np.indices(made.shape)
    np.testing.assert_allclose(made, d == o + t, rtol=0, atol=1e-14)


def test_errors_grow_no_more_than_the_manual_says():
    def growth(back, filters, data):
        return (abs(back) @ (abs(filters).max(axis=1) * abs(data).sum(axis=1))).max()

    used = {form: growth(*matrices(*form)) for form in FORMS if min(form) > 1}
    by_points = {3: 4, 4: 4, 5: 10, 6: 17}
    assert all(value <= by_points[sum(form) - 1] for form, value in used.items())
    assert used[4, 3] < 14


def test_check_counts_the_work_as_written_and_as_issued():
    block = only_block(convolution(), TARGET)
    assert (block.rewrite, block.status) == ("winograd", "matched")
    assert block.instruction == "avx512.fma.m1n16k1.f32.f32"
    assert block.macs == 28 * 28 * 64 * 64 * 9 == 4 * block.issued_macs
    assert block.utilization == 1
    assert "winograd" in str(tensorize.check(convolution(), TARGET))


def test_ragged_tiles_lower_the_utilization():
    assert 0.8 < only_block(convolution(floats(1, 64, 23, 23)), TARGET).utilization < 1


def test_large_weights_on_a_small_image_get_a_smaller_tile():
    def saving(batch):
        wide = convolution(floats(batch, 128, 4, 4), floats(128, 128, 3, 3))
        block = only_block(wide, TARGET)
        return block.macs / block.issued_macs

    assert saving(1) < saving(32) == 4


def with_one(value):
    weights = WEIGHTS.copy()
    weights[3, 2, 1, 0] = value
    return weights


LEFT_ALONE = {
    "exempt": (convolution(), {"keep_precision": "Conv*"}),
    "no instruction": (convolution(), {"instruction": "none"}),
    "weights that are an input": (single("Conv", DATA, WEIGHTS)[0], {}),
    "whole weights": (convolution(weights=small_integers(WEIGHTS.shape)), {}),
    "an infinite weight": (convolution(weights=with_one(np.inf)), {}),
    "a weight that is NaN": (convolution(weights=with_one(np.nan)), {}),
    "a weight that would overflow": (convolution(weights=with_one(3e38)), {}),
    "weights that would underflow": (convolution(weights=WEIGHTS * np.float32(1e-37)), {}),
    "integers": (
        single("ConvInteger", DATA.astype("uint8"), Fixed(WEIGHTS * 9, "int8"))[0],
        {},
    ),
    "float64": (convolution(DATA.astype(float), WEIGHTS.astype(float)), {}),
    "one tap": (convolution(weights=floats(64, 64, 1, 1)), {}),
    "windows apart": (convolution(strides=[3, 3]), {}),
    "dilated": (convolution(dilations=[2, 2]), {}),
    "groups": (convolution(weights=floats(64, 32, 3, 3), group=2), {}),
    "one channel": (convolution(floats(1, 1, 64, 64), floats(16, 1, 3, 3)), {}),
    "tiny": (convolution(floats(1, 8, 6, 6), floats(8, 8, 3, 3)), {}),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_others_are_summed_as_written(case):
    workload, options = LEFT_ALONE[case]
    block = only_block(workload, TARGET, **options)
    assert block.rewrite != "winograd"
    assert block.issued_macs >= block.macs


@pytest.mark.parametrize(
    ("target", "precision"),
    [("x86:sapphirerapids", "bf16"), ("cuda:sm_80", "keep"), ("aarch64:sme2", "keep")],
)
def test_other_units_keep_their_kernels(target, precision):
    assert only_block(convolution(), target, precision=precision).rewrite is None


def test_bfloat16_takes_small_tiles_and_only_with_leave_to_round():
    block = only_block(convolution(), "x86:znver4", precision="bf16")
    assert (block.rewrite, block.status, block.unit) == ("winograd", "matched", "dot")
    assert block.macs / block.issued_macs == 9 / 4
    odd = convolution(floats(1, 63, 28, 28), floats(64, 63, 3, 3))
    assert only_block(odd, "x86:znver4", precision="bf16").rewrite is None
    narrow = convolution(DATA.astype("bfloat16"), WEIGHTS.astype("bfloat16"))
    narrow.opset_import[0].version = 22
    assert only_block(narrow, "x86:znver4").rewrite is None


def test_an_exempt_layer_shares_neither_code_nor_records_with_its_twin():
    nodes = [node("Conv", f"{x} w", y, pads=[1] * 4) for x, y in ("xa", "ab", "bc", "cY")]
    workload = model(nodes, {"x": DATA}, {"w": WEIGHTS})
    kernels = prepare(workload, TARGET, Policy.parse(keep_precision="Conv_c")).kernels
    transformed, exempt = kernels[-3:-1]
    assert Signature(transformed) != Signature(exempt)
    assert contraction_key(transformed) == "winograd." + contraction_key(exempt)
