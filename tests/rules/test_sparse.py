import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_graphs import Fixed, model, node, single
from support.small_models import small_integers

import tensorize
from tensorize.runtime.model import artifact_of

SPARSE = ("mma.sp.", "smfmac.")


def pruned(shape, axis, dtype="float16"):
    random = np.random.default_rng(0)
    weights = np.moveaxis(random.choice([-2, -1, 1, 2, 3], shape), axis, -1).copy()
    *rest, k = weights.shape
    places = random.permuted(np.tile(np.arange(4), (*rest, -(-k // 4), 1)), axis=-1)
    # Some fours keep fewer than two.
    kept = random.choice([0, 1, 2, 2, 2], (*places.shape[:-1], 1))
    weights[(places >= kept).reshape(*rest, -1)[..., :k]] = 0
    return np.moveaxis(weights, -1, axis).astype(dtype)


def assert_sparse_and_exact(proto, inputs, chip, **options):
    compiled = tensorize.compile(proto, chip, **options)
    plan = artifact_of(compiled).plan
    assert all(x.startswith(SPARSE) for x in plan.instructions) and plan.instructions
    assert not any(x["spill_bytes"] for x in plan.facts["kernels"].values())
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(proto).run(None, inputs)
    for got, wanted in zip(compiled.run(inputs).values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
    return compiled


@pytest.mark.parametrize("chip", ["a100", "h100", "gfx942", "gfx950"])
def test_ragged_weights_are_halved(chip):
    x, weights = small_integers((150, 330), "float16"), pruned((330, 250), 0)
    compiled = assert_sparse_and_exact(*single("MatMul", x, Fixed(weights)), chip)
    assert artifact_of(compiled).weights.nbytes < 0.62 * weights.nbytes


@pytest.mark.parametrize("chip", ["a100", "gfx942"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_zero_weight_times_an_infinity_or_a_nan_is_nan(chip, precision):
    x, weights = small_integers((70, 200)), pruned((200, 90), 0, "float32")
    x[3, 5], x[40, 199], x[41, 0], x[41, 77], x[69, 130] = np.inf, -np.inf, np.inf, np.inf, np.nan
    assert 0 < np.count_nonzero(weights[5]) < 90
    assert_sparse_and_exact(*single("MatMul", x, Fixed(weights)), chip, precision=precision)


@pytest.mark.parametrize("chip", ["a100", "gfx942"])
def test_bytes_weights_on_the_left_and_a_long_sum(chip):
    x, weights = small_integers((40, 100), "int8"), pruned((100, 70), 0, "int8")
    assert_sparse_and_exact(*single("MatMulInteger", x, Fixed(weights)), chip)
    x, weights = small_integers((8200, 40)), pruned((72, 8200), 1, "float32")
    assert_sparse_and_exact(*single("MatMul", Fixed(weights), x), chip, precision="fp16")


@pytest.mark.parametrize("chip", ["a100", "gfx942"])
@pytest.mark.parametrize("channels", [12, 32])
def test_a_convolution_is_sparse_along_its_channels(chip, channels):
    image = small_integers((2, channels, 30, 29))
    filters = Fixed(pruned((40, channels, 3, 3), 1, "float32"))
    assert_sparse_and_exact(*single("Conv", image, filters, pads=[1] * 4), chip, precision="fp16")


def test_projections_of_one_tensor_share_a_launch():
    nodes = [node("MatMul", f"X {x}", f"{x}X") for x in "QK"] + [node("Mul", "QX KX")]
    weights = {"Q": pruned((64, 48), 0, "float32"), "K": -pruned((64, 48), 0, "float32")[::-1]}
    inputs = {"X": small_integers((33, 64))}
    assert_sparse_and_exact(model(nodes, inputs, weights), inputs, "a100", precision="fp16")


def test_one_row_that_breaks_the_pattern_is_named_and_never_pruned():
    x, weights = small_integers((64, 128), "float16"), pruned((128, 96), 0)
    weights[20:23, 7] = 1
    proto, inputs = single("MatMul", x, Fixed(weights))
    (block,) = tensorize.check(proto, "a100").blocks
    assert (block.instruction, block.reason.code) == ("mma.m16n8k16.f16.f32", "sparsity")
    assert "row 7 (an output) at k = 20 to 23" in block.reason.message
    np.testing.assert_array_equal(tensorize.compile(proto, "a100").run(inputs)["y0"], x @ weights)


def test_a_named_dense_instruction_is_kept():
    proto, _ = single("MatMul", small_integers((64, 64), "float16"), Fixed(pruned((64, 64), 0)))
    (block,) = tensorize.check(proto, "a100", instruction="mma.m16n8k16.f16.f32").blocks
    assert (block.instruction, block.reason) == ("mma.m16n8k16.f16.f32", None)
