"""Whole artifacts under the x86 emulator."""

import numpy as np
import pytest

import tensorize
from tensorize.executors import model_of
from tensorize.runtime.artifact import Artifact
from tensorize.support.errors import TensorizeError

M, N, K = 64, 96, 128


def product(target, dtype):
    sizes = {"m": M, "n": N, "k": K}
    model = tensorize.compile("mk,kn->mn", target, sizes=sizes, dtype=dtype, emulate=True)
    rng = np.random.default_rng(0)
    return model, {x.name: rng.integers(0, 9, x.shape).astype(x.dtype) for x in model.inputs}


@pytest.mark.parametrize(
    ("target", "dtype", "name"),
    [
        ("x86:sapphirerapids", "bfloat16", "amx.m16n16k32.bf16.f32"),
        ("x86:znver4", "bfloat16", "avx512.dot.m1n16k2.bf16.f32"),
        ("x86:cascadelake", "uint8", "avx512.vnni.m1n16k2.u8u8.s32"),
        ("x86:avx512", "float16", "avx512.fma.m1n16k1.f32.f32"),
    ],
)
def test_each_run_counts_exactly_the_work_of_the_product(target, dtype, name):
    model, inputs = product(target, dtype)
    for _ in range(2):
        out = model.run(inputs)["out"]
        np.testing.assert_array_equal(out, inputs["A"].astype(int) @ inputs["B"].astype(int))
        count = M * N * K // np.prod(tensorize.instruction(name).shape)
        assert (model.evidence, model.executed) == ("emulated", {name: count})


def test_a_kernel_that_does_not_configure_its_tiles_is_an_error():
    model, inputs = product("x86:sapphirerapids", "bfloat16")
    artifact = model._artifact
    files = {
        name: b"\n".join(x for x in text.split(b"\n") if b"call void @llvm.x86.ldtilecfg" not in x)
        for name, text in artifact.files.items()
    }
    with pytest.raises(TensorizeError, match="before LDTILECFG"):
        model_of(Artifact(artifact.plan, artifact.weights, files), emulate=True).run(inputs)
