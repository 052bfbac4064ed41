"""The functions that stand in for AMD's device library, emulated."""

import math
import re

import numpy as np
import pytest
from support.small_models import relax_model
from tvm import relax, te, tirx

import tensorize
from tensorize.targets.rocm.doubles import FUNCTIONS

ARC = {name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2")}
ARC |= {name: f"arc{name[1:]}" for name in ("asinh", "acosh", "atanh")}
REFERENCES = {
    "exp10": lambda x: np.power(10.0, x),
    "pow": np.power,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
BINARY = ("pow", "atan2", "hypot", "fmod", "copysign", "nextafter")
NAMES = [*FUNCTIONS, *BINARY[3:], "sigmoid", "sqrt", "rsqrt", "floor", "ceil", "trunc", "round"]
EDGES = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 63.0, 65.0, 88.7, 709.5, 710.4, 745.0, math.inf, math.nan]


def arguments(dtype):
    """Every pair of edge cases, then ordinary numbers, then numbers of every size."""
    facts, random = np.finfo(dtype), np.random.default_rng(0)
    edges = np.array([*EDGES, facts.max, facts.tiny, facts.smallest_subnormal])
    pairs = np.reshape(np.meshgrid(*[np.concatenate([edges, -edges])] * 2), (2, -1))
    ordinary = random.standard_normal((2, 600)) * random.choice([0.3, 3, 30], (2, 600))
    sizes = random.integers(facts.minexp, facts.maxexp - 1, (2, 600))
    wild = np.ldexp(random.uniform(-2, 2, (2, 600)), sizes)
    return np.concatenate([pairs, ordinary, wild], 1).astype(dtype)


def applied(functions, inputs, chip, **options):
    def body(builder, x, y):
        def emit(function):
            return builder.emit_te(
                lambda a, b: te.compute(a.shape, lambda i: function(a[i], b[i])), x, y
            )

        return relax.Tuple([emit(function) for function in functions])

    inputs = dict(zip("xy", inputs, strict=True))
    return list(tensorize.compile(relax_model(body, inputs), chip, **options).run(inputs).values())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-7), ("float64", 1e-14)])
@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_every_function_agrees_with_numpy(dtype, tolerance):
    def on(name, function):
        return lambda x, y: function(x, y) if name in BINARY else function(x)

    x, y = arguments(dtype)
    results = applied([on(name, getattr(tirx, name)) for name in NAMES], (x, y), "gfx942")
    for name, result in zip(NAMES, results, strict=True):
        reference = on(name, REFERENCES.get(name) or getattr(np, ARC.get(name, name)))
        wide = (x, y) if name == "nextafter" else (x.astype("float64"), y.astype("float64"))
        expected = reference(*wide).astype(dtype)
        # The error of a logarithm is multiplied by the exponent, which may reach 700.
        relative = max(tolerance, 3e-13 if name in ("pow", "exp2", "exp10") else 0)
        # Far from zero, an angle is reduced with an absolute error.
        absolute = tolerance if name in ("sin", "cos") else np.finfo(dtype).tiny
        relative = max(relative, 1e-12) if name == "tan" else relative
        np.testing.assert_allclose(result, expected, relative, absolute, err_msg=name)
        if name in ("floor", "ceil", "trunc", "round", "fmod", "copysign", "nextafter"):
            np.testing.assert_array_equal(result, expected, name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_powers_are_exact_for_negative_bases(dtype):
    x, y = np.reshape(np.meshgrid(np.arange(-7, 8), np.arange(9)), (2, -1)).astype(dtype)
    three = tirx.const(3, dtype)
    powers, cubes = applied([tirx.pow, lambda a, _: tirx.pow(a, three)], (x, y), "gfx1100")
    np.testing.assert_array_equal(powers, x**y)
    np.testing.assert_array_equal(cubes, x * x * x)


def test_the_machine_code_takes_no_logarithm_for_a_power_and_no_rough_sine(tmp_path):
    """The emulator cannot see what LLVM makes of an intrinsic."""
    x = np.float32([-2, 3])
    three = tirx.const(3, "float32")
    functions = [tirx.pow, lambda a, _: tirx.pow(a, three), lambda a, b: tirx.sin(a) + tirx.cos(b)]
    applied(functions, (x, x), "gfx1201", emit=tmp_path)
    machine_code = (tmp_path / "kernels0.s").read_text()
    assert "mul_f32" in machine_code
    assert not re.search(r"v_(s_)?(log|exp|sin|cos)_f", machine_code)


def test_a_remainder_is_not_taken_from_one_rounded_quotient(tmp_path):
    x = np.float32([1e30, 3])
    applied([tirx.fmod], (x, x), "gfx942", emit=tmp_path)
    assert "v_frexp_mant_f32" in (tmp_path / "kernels0.s").read_text()


def test_maximum_and_minimum_pass_a_nan_on():
    x, y = np.float32([np.nan, 1, 2]), np.float32([1, np.nan, 3])
    high, low = applied([tirx.max, tirx.min], (x, y), "gfx942")
    np.testing.assert_array_equal(high, np.maximum(x, y))
    np.testing.assert_array_equal(low, np.minimum(x, y))
