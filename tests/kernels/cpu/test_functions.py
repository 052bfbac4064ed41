import math
import re

import numpy as np
import pytest
from support.small_models import relax_model, run
from tvm.relax import op

import tensorize

SPECIAL = [0, -0.0, np.inf, -np.inf, np.nan, 1e-42, 88.7, 88.8, -87.4, -103, -104.1, 1, 3.9, 9.1]
FUNCTIONS = {
    "exp": (op.exp, np.exp),
    "erf": (op.erf, np.vectorize(math.erf)),
    "tanh": (op.tanh, np.tanh),
    "log": (op.log, np.log),
    "sin": (op.sin, np.sin),
    "cos": (op.cos, np.cos),
    "sigmoid": (op.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
}
FROM_LIBM = {
    "asin": (op.asin, np.arcsin),
    "sinh": (op.sinh, np.sinh),
    "atanh": (op.atanh, np.arctanh),
    "round": (op.round, np.rint),
}


def arguments(dtype):
    magnitudes = np.concatenate([np.geomspace(1e-36, 3e38, 20_000), np.linspace(0, 110, 100_001)])
    magnitudes = np.concatenate([magnitudes, np.arange(20_000) * np.pi / 2])
    return np.concatenate([magnitudes, -magnitudes, SPECIAL]).astype(dtype)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 6e-7), ("float64", 1e-14)])
@pytest.mark.parametrize("name", [*FUNCTIONS, *FROM_LIBM])
def test_accuracy_over_the_whole_range(name, dtype, error):
    call, reference = (FUNCTIONS | FROM_LIBM)[name]
    x = arguments(dtype)
    with np.errstate(all="ignore"):
        wanted = reference(x.astype("float64")).astype(dtype)
    got = run(lambda _, x: call(x), {"x": x})
    np.testing.assert_allclose(got, wanted, rtol=error, atol=np.finfo(dtype).tiny)


def test_erf_keeps_the_last_digits_which_gelu_needs():
    x = np.linspace(-4.5, -2.5, 10_000, dtype="float32")
    error = run(lambda _, x: op.erf(x), {"x": x}) - FUNCTIONS["erf"][1](x.astype("float64"))
    assert np.abs(error).max() < 0.7 * 2**-24


@pytest.mark.parametrize("call", [op.erf, op.tanh])
def test_saturation_is_exact(call):
    x = np.array([-1e9, -10, 10, np.inf], "float32")
    assert run(lambda _, x: call(x), {"x": x}).tolist() == [-1, -1, 1, 1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_call_to_libm_is_left(name, tmp_path):
    model = relax_model(lambda _, x: FUNCTIONS[name][0](x), {"x": np.zeros(1024, "float32")})
    tensorize.compile(model, "x86:avx2", emit=tmp_path)
    (listing,) = (path.read_text() for path in tmp_path.glob("*.s"))
    assert re.search(r"vfmadd\d+ps.*%ymm", listing)
    assert "call" not in listing
