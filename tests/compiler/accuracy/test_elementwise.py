"""Every element-wise operator over a type's whole range, against float64, by relative error."""

import math

import ml_dtypes
import numpy as np
import pytest
from support.every_family import FAMILIES
from support.onnx_graphs import model, node
from support.small_models import relax_model
from tvm import relax
from tvm.relax import op

import tensorize

erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


def sigmoid(x):
    return np.exp(-softplus(-x))


def softplus(x):
    return np.logaddexp(0, x)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


def gelu_tanh(x):
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def power(exponent):
    return "Pow", {"exponent": exponent}, lambda x: np.power(x, np.full_like(x, exponent))


SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Floor Log Reciprocal Sign Sin"
OPERATORS = [
    *((name, {}, getattr(np, name.lower())) for name in f"{SAME_NAME} Sinh Sqrt Tan Tanh".split()),
    ("Celu", {"alpha": 2.0}, lambda x: 2 * elu(x / 2, 1)),
    ("Elu", {"alpha": 0.5}, lambda x: elu(x, 0.5)),
    ("Erf", {}, erf),
    ("Gelu", {}, lambda x: x * (erfc(-x / math.sqrt(2)) / 2)),
    ("Gelu", {"approximate": "tanh"}, gelu_tanh),
    ("HardSigmoid", {"alpha": 0.25}, lambda x: np.clip(x / 4 + 0.5, 0, 1)),
    ("HardSwish", {}, lambda x: x * np.clip((x + 3) / 6, 0, 1)),
    ("LeakyRelu", {"alpha": 0.125}, lambda x: np.where(x > 0, x, x / 8)),
    ("LeakyRelu", {"alpha": 0.0}, lambda x: np.where(x > 0, x, x * 0)),
    ("Mish", {}, lambda x: x * np.tanh(softplus(x))),
    ("Neg", {}, np.negative),
    ("Relu", {}, lambda x: np.maximum(x, 0)),
    ("Round", {}, np.rint),
    ("Selu", {"alpha": 1.5, "gamma": 1.25}, lambda x: 1.25 * elu(x, 1.5)),
    ("Shrink", {}, lambda x: np.where(abs(x) > 0.5, x, 0)),
    ("Sigmoid", {}, sigmoid),
    ("Softplus", {}, softplus),
    ("Softsign", {}, lambda x: x / (1 + abs(x))),
    ("Swish", {}, lambda x: x * sigmoid(x)),
    ("ThresholdedRelu", {}, lambda x: np.where(x > 1, x, 0)),
    *map(power, (0.5, -0.5, 0, 1.5, 2, 3, 7, -1, -2, -8, 11)),
]
RELAX = [
    (op.sign, np.sign),
    (op.rsqrt, lambda x: 1 / np.sqrt(x)),
    (op.nn.silu, lambda x: x * sigmoid(x)),
    (op.nn.selu, lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    (lambda x: op.nn.softplus(x, 2.0, 30.0), lambda x: np.where(x > 15, x, softplus(2 * x) / 2)),
    (lambda x: op.log_add_exp(x, x), lambda x: x + math.log(2)),
    (lambda x: op.log_add_exp(x, relax.const(0, x.ty.dtype)), softplus),
]
# In units of the type's epsilon. The tails of exp(-x^2) and the like magnify the rounding of x.
MOST_ERROR, MOST_ERROR_IN_TAILS = 8, 128
TINY = float(np.finfo("float32").tiny)
STEEP = ("Gelu", "Swish", "Mish")


def arguments(dtype, count):
    limits = ml_dtypes.finfo(dtype)
    ends = float(limits.smallest_subnormal), float(limits.max) / 2
    sizes = [*np.geomspace(*ends, count), *np.linspace(0, 110, count), *np.linspace(0, 8, count)]
    return np.array([*sizes, *np.negative(sizes), np.inf, -np.inf, np.nan, 1, -1]).astype(dtype)


def faults_of(got, x, function, units, floor=0):
    limits = ml_dtypes.finfo(x.dtype)
    with np.errstate(all="ignore"):
        wanted = function(x.astype("float64"))
        wanted = np.where(np.isinf(wanted.astype(x.dtype)), wanted * np.inf, wanted)
        # Two functions in a row may pass through float32's denormals, and lose digits there.
        least = float(limits.smallest_subnormal) if x.itemsize == 2 else 32 * float(limits.tiny)
        error = float(limits.eps) * (1 if x.itemsize == 2 else units)
        is_right = np.isclose(
            got.astype("float64"), wanted, error, max(least, floor), equal_nan=True
        )
    return list(zip(*(a[~is_right][:3].tolist() for a in (x, got, wanted)), strict=True))


def sweep(target, dtype, count):
    x, nodes, constants = arguments(dtype, count), [], {}
    for at, (name, attributes, _) in enumerate(OPERATORS):
        if name == "Pow":
            constants[f"e{at}"] = np.array(attributes["exponent"], dtype)
            nodes.append(node(name, f"X e{at}", f"y{at}"))
        elif name not in ("Celu", "Shrink") or dtype == "float32":
            nodes.append(node(name, "X", f"y{at}", **attributes))
    outputs = " ".join(x.output[0] for x in nodes)
    results = tensorize.compile(model(nodes, {"X": x}, constants, outputs, 24), target).run(
        {"X": x}
    )
    faults = {}
    for output, got in results.items():
        name, attributes, function = OPERATORS[int(output[1:])]
        units = MOST_ERROR_IN_TAILS if name in STEEP else MOST_ERROR
        faults[f"{name} {attributes}"] = faults_of(got, x, function, units, TINY * (name == "Gelu"))
    return {name: found for name, found in faults.items() if found}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_onnx_operators_on_the_host(dtype):
    assert sweep("host", dtype, 2000) == {}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", FAMILIES)
def test_onnx_operators_on_every_family(target, dtype):
    assert sweep(target, dtype, 150) == {}


@pytest.mark.parametrize("target", ["host", "cuda:sm_80", "rocm:gfx942"])
def test_the_tail_of_gelu_in_float64(target):
    x = np.linspace(-37, 1, 500)
    got = tensorize.compile(model([node("Gelu", "X")], {"X": x}), target).run({"X": x})["Y"]
    np.testing.assert_allclose(got, x * erfc(-x / math.sqrt(2)) / 2, rtol=1e-12)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_leaves_no_denormals_to_slow_the_next_product(approximate):
    inputs = {"X": np.linspace(-20, -5, 3000, dtype="float32")}
    proto = model([node("Gelu", "X", approximate=approximate)], inputs)
    sizes = abs(tensorize.compile(proto).run(inputs)["Y"])
    assert TINY < sizes[sizes > 0].min() < 1e-35


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_relax_operators(dtype):
    x = arguments(dtype, 500)
    x = x[abs(x.astype("float64") + math.log(2)) > 0.1]  # where a sum cancels

    def body(builder, x):
        return relax.Tuple([builder.emit(call(x)) for call, _ in RELAX])

    results = tensorize.compile(relax_model(body, {"x": x})).run({"x": x}).values()
    pairs = zip(results, RELAX, strict=True)
    faults = [faults_of(got, x, function, MOST_ERROR) for got, (_, function) in pairs]
    assert faults == [[]] * len(RELAX)
