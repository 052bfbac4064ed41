import random

import numpy as np
import pytest
from support.small_models import prepare, run_program, small_integers

from tensorize.kernels.key import contraction_key

CONV = "O[y,x,f] += I[2*y+r,2*x+s,c] * W[r,s,c,f]"


def gemm(target="x86:avx2", **sizes):
    program = prepare("mk,kn->mn", target, sizes=sizes)
    return program, program.target.space(program.kernels[0])


@pytest.mark.parametrize("target", ["x86:avx2", "x86:znver4"])
@pytest.mark.parametrize("shape", [(1, 9, 2), (2, 1, 2), (97, 101, 103), (5000, 70000, 3000)])
def test_the_default_is_one_of_the_configurations(target, shape):
    _, space = gemm(target, **dict(zip("mkn", shape, strict=True)))
    assert space.normalise(space.default) == space.default
    assert all(value in space.knobs[name] for name, value in space.default.items())


@pytest.mark.parametrize(
    "change", [{"rows": 0}, {"rows": 14, "columns": 9}, {"order": "abc"}, {"rows": "6"}, {"new": 1}]
)
def test_a_stored_configuration_that_does_not_fit_is_invalid(change):
    _, space = gemm(m=97, k=101, n=103)
    assert space.normalise(space.default | change) is None


@pytest.mark.parametrize("order", ["nkm", "mnk", "knm"])
@pytest.mark.parametrize("seed", range(6))
def test_drawn_configurations_are_exact_on_a_ragged_shape(order, seed):
    program, space = gemm("host", m=67, k=131, n=101)
    draw, config = random.Random(f"{order}{seed}").choice, None
    while config is None:
        drawn = {name: draw(values) for name, values in space.knobs.items()}
        config = space.normalise(drawn | {"order": order})
    assert space.normalise(config) == config
    assert len(space.features(config)) == len(space.features(space.default))
    a, b = small_integers((67, 131)), small_integers((131, 101))
    np.testing.assert_array_equal(run_program(program, {"A": a, "B": b}, config), a @ b)


def test_the_key_that_databases_store_keeps_its_spelling():
    program = prepare(CONV, "x86:avx2", sizes="y=5,x=6,f=16,c=8,r=3,s=3")
    assert contraction_key(program.kernels[-1]) == (
        "avx2.fma.m1n8k1.f32.f32 batch=1 m=5x6 n=16 k=3x3x8 a=float32[208,16,104,8,1] "
        "b=float32[384,128,16,1] c=[96,16,1]"
    )


@pytest.mark.parametrize(
    ("target", "dtype"), [("host", "float32"), ("x86:avx2", "float32"), ("host", "float64")]
)
@pytest.mark.parametrize("change", [{}, {"order": "nkm", "k_blocks": 3}, {"order": "mnk"}])
def test_a_b_that_lies_along_k_is_transposed_exactly(target, dtype, change):
    program = prepare("mk,nk->mn", target, sizes={"m": 90, "k": 131, "n": 75}, dtype=dtype)
    config = program.target.space(program.kernels[0]).default | change
    a, b = small_integers((90, 131), dtype), small_integers((75, 131), dtype)
    np.testing.assert_array_equal(run_program(program, {"A": a, "B": b}, config), a @ b.T)


@pytest.mark.parametrize("product", ["X[i,k] * X[k,j]", "X[k,i] * X[k,j]", "X[i,k] * X[j,k]"])
def test_one_tensor_as_both_operands(product):
    program = prepare(f"Y[i,j] += {product}", sizes="i=32,j=32,k=32")
    config = program.target.space(program.kernels[0]).default | {"stage_a": 0, "pack_b": 0}
    x = small_integers((32, 32))
    wanted = np.einsum(f"{product[2]}{product[4]},{product[11]}{product[13]}->ij", x, x)
    np.testing.assert_array_equal(run_program(program, {"X": x}, config), wanted)
