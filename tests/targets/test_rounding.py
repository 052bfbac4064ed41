"""Rounding to bfloat16 by AVX-512's own instruction."""

import ml_dtypes
import numpy as np
import pytest
from support.small_models import relax_model
from tvm import relax

import tensorize

SMALLEST_NORMAL = 2.0**-126
CHIPS = [("x86:znver4", False), ("x86:znver4", True), ("x86:sapphirerapids", True)]


def uses_the_instruction(folder):
    return any("vcvtneps2bf16" in path.read_text() for path in folder.glob("*.s"))


@pytest.mark.parametrize("k", [32, 43])
@pytest.mark.parametrize(("chip", "emulate"), CHIPS)
def test_operands_round_to_nearest_even(chip, emulate, k, tmp_path):
    rng = np.random.default_rng(k)
    bits = rng.integers(0, 254 << 23, (200, k)) | rng.integers(0, 2, (200, k)) << 31
    bits[::2] = bits[::2] & ~0xFFFF | 0x8000  # ties
    x = bits.astype("uint32").view("float32")
    inputs = {"x": x, "w": np.eye(k, 48, dtype="float32")}
    model = relax_model(lambda _, x, w: relax.op.matmul(x, w), inputs)
    model = tensorize.compile(model, chip, precision="bf16", emit=tmp_path, emulate=emulate)
    expected = np.where(abs(x) < SMALLEST_NORMAL, 0, x).astype(ml_dtypes.bfloat16)
    assert uses_the_instruction(tmp_path)
    (got,) = model.run(inputs).values()
    np.testing.assert_array_equal(got[:, :k], expected.astype("float32"))


@pytest.mark.parametrize(("precision", "result"), [("bf16", "bfloat16"), ("keep", "float32")])
def test_denormals_stay_in_a_result_and_without_the_flag(precision, result, tmp_path):
    inputs = {"x": np.linspace(0, SMALLEST_NORMAL, 77, dtype="float32")}
    model = relax_model(lambda _, x: x.astype("bfloat16").astype(result), inputs)
    model = tensorize.compile(model, "x86:znver4", precision=precision, emit=tmp_path)
    assert not uses_the_instruction(tmp_path)
    (got,) = model.run(inputs).values()
    expected = inputs["x"].astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(got.astype("float32"), expected.astype("float32"))
