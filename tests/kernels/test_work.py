"""The bytes that `check` and `bench --profile` count are those that the artifact holds."""

import pytest
from support.quantised_models import Weights, product

import tensorize
from tensorize.measure.profile import profile

K, N = 512, 256
# Codes of 4 bits, and for each 32 of them a float32 scale and a byte for the zero point.
NARROW = K * N // 2 + K * N // 32 * 5


@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("target", ["host", "aarch64:sme", "cuda:sm_90", "rocm:gfx942", "pvc"])
def test_narrow_weights_count_as_narrow(target, rows):
    proto, _ = product(Weights("int4", K, N), rows)
    (block,) = tensorize.check(proto, target, precision="fp16").blocks
    assert (block.weight_bytes, block.bytes) == (NARROW, NARROW + 4 * rows * (K + N))


@pytest.mark.parametrize(
    ("target", "options", "stored"),
    [
        ("host", {}, NARROW),
        ("rocm:gfx942", {"precision": "fp16"}, NARROW),
        ("cuda:sm_90", {"precision": "fp16", "instruction": "wgmma"}, 2 * K * N),
    ],
)
def test_the_count_is_what_is_stored(target, options, stored):
    proto, _ = product(Weights("uint4", K, N), 64)
    artifact = tensorize.compile(proto, target, **options)._artifact
    (block,) = tensorize.check(proto, target, **options).blocks
    recorded = sum(x["weight_bytes"] for x in artifact.plan.facts["work"].values())
    assert artifact.weights.size == block.weight_bytes == recorded == stored


def test_a_profile_counts_narrow_weights():
    compiled = tensorize.compile(product(Weights("int4", K, N), 1)[0])
    (kernel,) = profile(compiled, seconds=0.01)["kernels"]
    assert (kernel["weight_bytes"], kernel["bytes"]) == (NARROW, NARROW + 4 * (K + N))
